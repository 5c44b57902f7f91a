"""Terminal output. Names come from other people's files, so nothing printed is read as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_WIDEST_COLUMN = 100  # a longer cell overflows its own row instead of widening the column


def console(*, stderr: bool = False) -> Console:
    # Output to a pipe or a log is not wrapped.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Returns `text` with an escape sequence, such as \\x1b, for each character that is unprintable or unencodable."""
    if text.isascii() and text.isprintable():
        return text
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    print(printable(text))


def say_notes(notes: Iterable[str], resumed_shards: int = 0) -> None:
    for note in notes:
        say(f"Note: {note}")
    if resumed_shards:
        say(f"Kept {resumed_shards} of the files from an earlier run that was stopped.")


def say_loaders(loaders: Sequence[str]) -> None:
    if loaders:
        say(f"Written for {' and '.join(loaders)}.")
    else:
        say("Written for no loader in particular, since the source has no transformers config.")


def print_columns(headings: Sequence[str], rows: Iterable[Sequence[str]], n_numeric: int = 0) -> None:
    """Prints a plain table, if there are rows. Rich would take minutes for the 100,000 rows of a large checkpoint."""
    lines = [headings, *([printable(cell) for cell in row] for row in rows)]
    if len(lines) == 1:
        return
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    signs = "<" * (len(widths) - n_numeric) + ">" * n_numeric
    template = "  ".join(f"{{:{sign}{width}}}" for sign, width in zip(signs, widths, strict=True))
    print("", *(template.format(*line).rstrip() for line in lines), sep="\n")


def table(headings: Sequence[str], *sections: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> Table:
    """Returns a Rich table with a gap between its sections, and the `numeric` columns aligned on the right."""
    result = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        right = heading in numeric
        result.add_column(heading, justify="right" if right else "left", overflow="fold", no_wrap=right)
    for rows in sections:
        result.add_section()
        for row in rows:
            result.add_row(*(printable(str(cell)) for cell in row))
    return result
