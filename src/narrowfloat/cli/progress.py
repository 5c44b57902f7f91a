"""Shows how far a job has come."""

import time
from datetime import timedelta

import rich.progress
from rich import filesize
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, TimeRemainingColumn

from narrowfloat.cli import display


class Progress:
    """Shows a bar on a terminal, or logs a line every 10%. It starts on the first update, after any download's bar."""

    def __init__(self, label: str, unit: str | None = None, *, logs_time_left: bool = False) -> None:
        """Progress is counted in bytes, unless a `unit` is given."""
        self._logs_time_left = logs_time_left
        self._start: tuple[float, int] | None = None  # a resumed job does not start at zero
        self._label, self._unit = label, unit
        columns = (label, BarColumn(), MofNCompleteColumn() if unit else DownloadColumn(), TimeRemainingColumn())
        # A step of calibration can outlast the 30 seconds over which Rich estimates the speed by default.
        self._bar = rich.progress.Progress(
            *columns,
            speed_estimate_period=3600 if logs_time_left else 30,
            console=display.console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._tenths, self._done = 0, 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int, total: int) -> None:
        if done < self._done:  # each of a pipeline's models is counted on its own
            self._start, self._tenths = None, 0
            self._bar.reset(self._task)
        self._start, self._done = self._start or (time.monotonic(), done), done
        if self._bar.console.is_interactive:
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
        elif (tenths := 10 * done // max(total, 1)) > self._tenths:
            self._tenths = tenths
            whole = f"{total} {self._unit}" if self._unit else filesize.decimal(total)
            line, (since, first) = f"{self._label}: {10 * tenths}% of {whole}", self._start
            if self._logs_time_left and first < done < total:
                seconds = (time.monotonic() - since) * (total - done) / (done - first)
                line += f", {timedelta(seconds=round(seconds))} left"
            self._bar.console.print(line)


class Stages:
    """Shows the progress of one stage after another, and then that of writing the output."""

    def __init__(self, writing_label: str) -> None:
        self._writing_label, self._label = writing_label, ""
        self._current: Progress | None = None

    def __enter__(self) -> "Stages":
        return self

    def __exit__(self, *_: object) -> None:
        if self._current:
            self._current.__exit__()

    def update_stage(self, stage: str, done: int, total: int) -> None:
        self._show(stage[:1].upper() + stage[1:], "steps").update(done, total)

    def update_bytes(self, done: int, total: int) -> None:
        self._show(self._writing_label, None).update(done, total)

    def _show(self, label: str, unit: str | None) -> Progress:
        if not self._current or label != self._label:
            self.__exit__()
            self._current, self._label = Progress(label, unit, logs_time_left=bool(unit)), label
        return self._current
