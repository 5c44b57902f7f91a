"""Shows how far a job has come."""

import rich.progress
from rich import filesize
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, TimeRemainingColumn

from narrowfloat.cli import display


class Progress:
    """Shows a bar on a terminal, or logs a line every 10%. It starts on the first update, after any download's bar."""

    def __init__(self, label: str, unit: str | None = None) -> None:
        """Progress is counted in bytes, unless a `unit` is given."""
        self._label, self._unit = label, unit
        columns = (label, BarColumn(), MofNCompleteColumn() if unit else DownloadColumn(), TimeRemainingColumn())
        self._bar = rich.progress.Progress(*columns, console=display.console(stderr=True), transient=True)
        self._task = self._bar.add_task("")
        self._tenths = 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int, total: int) -> None:
        if self._bar.console.is_interactive:
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
        elif (tenths := 10 * done // max(total, 1)) > self._tenths:
            self._tenths = tenths
            whole = f"{total} {self._unit}" if self._unit else filesize.decimal(total)
            self._bar.console.print(f"{self._label}: {10 * tenths}% of {whole}")
