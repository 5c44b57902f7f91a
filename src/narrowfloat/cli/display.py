"""Terminal output. Names come from other people's files, so nothing printed is read as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def console(*, stderr: bool = False) -> Console:
    # In a pipe or a log, nothing is folded to fit a terminal that is not there.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """`text` with an escape sequence, such as \\x1b, for whatever is invisible or cannot be encoded."""
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def table(headings: Sequence[str], *sections: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> Table:
    """A table with a gap between its sections, and the `numeric` columns aligned on the right."""
    result = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        right = heading in numeric
        result.add_column(heading, justify="right" if right else "left", overflow="fold", no_wrap=right)
    for rows in sections:
        result.add_section()
        for row in rows:
            result.add_row(*(printable(str(cell)) for cell in row))
    return result
