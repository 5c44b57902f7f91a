"""The chart of `narrowfloat compare --plot`."""

import math
import re
from collections import defaultdict
from pathlib import Path

from narrowfloat.architectures.names import with_wildcards
from narrowfloat.checkpoints import Comparison
from narrowfloat.checkpoints.storage import staging
from narrowfloat.cli.display import printable
from narrowfloat.errors import InvalidValueError, require

_UNDATED = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}  # keeps the bytes reproducible
_FORMATS = tuple(f".{kind}" for kind in _UNDATED)
_LAYER = re.compile(r"(?:^|\.)([0-9]{1,9})\.")
_MOST_IN_LEGEND = 20


def check(path: Path) -> None:
    """Checks the path and that matplotlib is installed, so that neither fails after the slow comparison."""
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir() or path.is_dir():
        raise InvalidValueError(
            f"compare: cannot plot to {path}", f"name a {', '.join(_FORMATS)} file in an existing folder"
        )
    require("matplotlib", "--plot")


def error_by_layer(comparison: Comparison, title: str, path: Path) -> None:
    """Plots each layer's worst SQNR, with one line per kind of tensor. Tensors outside the layers are dashed lines."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines: dict[str, dict[int | None, float]] = defaultdict(dict)
    for each in comparison.tensors:  # the worst first
        if math.isfinite(each.sqnr):
            layer = _LAYER.search(each.name)
            lines[with_wildcards(each.name).removesuffix(".weight")].setdefault(
                int(layer[1]) if layer else None, each.sqnr
            )
    n_flagged = sum(bool(each.problem) for each in comparison.tensors)

    with rc_context({"text.parse_math": False, "svg.hashsalt": "narrowfloat"}):
        figure = Figure(figsize=(11, 5), layout="constrained")
        axes = figure.subplots()
        for number, (name, points) in enumerate(lines.items()):
            style = {"color": f"C{number}", "label": printable(name) if number < _MOST_IN_LEGEND else None}
            if None in points:
                axes.axhline(points[None], linestyle="--", **style)  # type: ignore[arg-type]
            else:
                axes.plot(*zip(*sorted(points.items()), strict=True), marker="os^D"[number // 10 % 4], ms=4, **style)  # type: ignore[arg-type]
        if lines:
            figure.legend(loc="outside right center", fontsize="small", frameon=False)
        else:
            axes.text(0.5, 0.5, "No tensor has an error to draw.", ha="center", transform=axes.transAxes)
        axes.set(xlabel="layer", ylabel="SQNR, dB (higher is better)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        figure.suptitle(printable(title) + f"\n{n_flagged} flagged tensors are not drawn" * bool(n_flagged))
        kind = path.suffix[1:].lower()
        with staging.staged_file(path) as temporary:
            figure.savefig(temporary, format=kind, dpi=120, metadata=_UNDATED[kind])
