"""The table that every benchmark prints: our figure, what it is measured against, and whether the target is met."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    """Higher figures are better. `target` is the least ratio to the best of `against`."""

    case: str
    ours: float
    against: dict[str, float]
    target: float | None = None
    others: dict[str, float] = field(default_factory=dict)  # shown, but not what the target is about

    def cells(self) -> list[str]:
        best = max(self.against, key=self.against.__getitem__)
        ratio = self.ours / self.against[best]
        verdict = "" if self.target is None else f"{self.target:g} {'met' if ratio >= self.target else 'MISSED'}"
        rest = {name: figure for name, figure in (self.against | self.others).items() if name != best}
        also = ", ".join(f"{name} {figure:.4g}{' (beats us)' * (figure > self.ours)}" for name, figure in rest.items())
        return [self.case, f"{self.ours:.4g}", f"{best} {self.against[best]:.4g}", f"{ratio:.3f}", verdict, also]


def print_table(title: str, rows: list[Row]) -> None:
    """Prints Markdown. The title should give the unit."""
    print_cells(title, ["case", "ours", "against", "ratio", "target", "also"], [row.cells() for row in rows])


def print_cells(title: str, heads: list[str], rows: list[list[str]]) -> None:
    lines = [heads, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)
