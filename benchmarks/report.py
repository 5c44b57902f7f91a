"""The table that every benchmark prints: our figure, the best peer's, the ceiling, and whether each goal is met."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

HEADS = ["benchmark", "case", "unit", "ours", "best peer", "speed-up", "ceiling", "share of ceiling", "goals"]
BEST, CEILING = "best peer", "ceiling"
COSTS = ("µs", "ms", "s", "MB", "GB")  # in any other unit, more is better


@dataclass(frozen=True)
class Row:
    """`goals` gives the least speed-up over BEST, CEILING, a peer, or one of `marks`, which are no peers."""

    job: str
    case: str
    unit: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    goals: dict[str, float] = field(default_factory=dict)
    ceiling: float | None = None
    marks: dict[str, float] = field(default_factory=dict)

    def over(self, figure: float) -> float:
        return figure / self.ours if self.unit in COSTS else self.ours / figure

    def cells(self) -> list[str]:
        figures, peer, ceiling = self.peers | self.marks, ["", ""], ["", ""]
        if self.peers:
            best = min(self.peers, key=lambda name: self.over(self.peers[name]))
            figures[BEST] = self.peers[best]
            peer = [f"{best} {_number(figures[BEST])}", f"{self.over(figures[BEST]):.2f}"]
        if self.ceiling:
            figures[CEILING] = self.ceiling
            ceiling = [_number(self.ceiling), f"{self.over(self.ceiling):.0%}"]
        verdicts = [_verdict(name, least, self.over(figures[name])) for name, least in self.goals.items()]
        return [self.job, self.case, self.unit, _number(self.ours), *peer, *ceiling, "; ".join(verdicts)]


def _number(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"


def _verdict(name: str, least: float, ratio: float) -> str:
    goal = {BEST: f"{least:.3g}x", CEILING: f"{least:.0%}"}.get(name, f"{least:.3g}x {name} ({ratio:.2f})")
    return f"{goal} met" if ratio >= least else f"{goal} **missed**"


def print_table(rows: Iterable[Row]) -> None:
    print(markdown(HEADS, [row.cells() for row in rows]), flush=True)


def markdown(heads: Sequence[str], rows: Sequence[Sequence[str]], aligned: bool = True) -> str:
    widths = [max(map(len, column)) * aligned for column in zip(heads, *rows, strict=True)]
    lines = [heads, ["-" * max(width, 3) for width in widths], *rows]
    return "".join("| " + " | ".join(map(str.ljust, line, widths)) + " |\n" for line in lines)


def parse(text: str) -> list[list[str]]:
    """The cells of every row that `print_table` wrote in `text`, with or without the last column."""
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return [
        cells for cells in lines if len(HEADS) - len(cells) in (0, 1) and cells[0] != HEADS[0] and cells[0].strip("-")
    ]
