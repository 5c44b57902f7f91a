"""Draws the chart of docs/reference/scoreboard.md, with a dot for each row that is timed against a peer."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from report import HEADS, parse

PAGE = Path(__file__).parents[1] / "docs/reference/scoreboard.md"
CHART = PAGE.with_suffix(".svg")
TITLES = {device: (f"Your commands on a {device}", f"{device} kernels") for device in ("GPU", "CPU")}
WIN, LOSS = "#1f6fb5", "#d1452e"


def sections() -> dict[str, str]:
    """Returns the text of each of the page's sections, by title."""
    return dict(each.split("\n\n", 1) for each in PAGE.read_text().split("\n## ")[1:])


def speed_ups(section: str) -> dict[str, list[float]]:
    """Returns each benchmark's speed-ups, under a label that names its peers."""
    ratios, peers = defaultdict(list), defaultdict(dict)
    for row in (dict(zip(HEADS, cells, strict=False)) for cells in parse(section)):
        if row["speed-up"] and row["unit"] not in ("MB", "GB"):
            ratios[row["benchmark"]].append(float(row["speed-up"]))
            peers[row["benchmark"]][row["best peer"].rpartition(" ")[0].removesuffix(", amax")] = None
    return {f"{job}\n{', '.join(peers[job])}": each for job, each in ratios.items()}


def draw(path: Path = CHART) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    devices = {device: speed_ups("".join(sections()[title] for title in titles)) for device, titles in TITLES.items()}
    with rc_context({"svg.hashsalt": "narrowfloat", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(11, 6.4), layout="constrained")
        for axes, (title, jobs) in zip(figure.subplots(1, len(devices)), devices.items(), strict=True):
            for line, (label, ratios) in enumerate(jobs.items()):
                heights = line + 0.5 * ((np.arange(len(ratios)) * 0.618 + 0.5) % 1 - 0.5)
                axes.scatter(ratios, heights, 16, [WIN if ratio >= 1 else LOSS for ratio in ratios], alpha=0.75, lw=0)
                for text, shift, color in zip(label.split("\n"), (3, -7), ("black", "gray"), strict=True):
                    place = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points", "ha": "right"}
                    axes.annotate(text, (0, line), (-5, shift), color=color, size=9 if shift > 0 else 7.5, **place)
            ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
            axes.set(xscale="log", title=title, yticks=[], ylim=(len(jobs) - 0.5, -0.5))
            axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
            axes.minorticks_off()
            axes.grid(axis="x", alpha=0.3)
            axes.axvline(1, color="black", linewidth=0.8)
        figure.supxlabel(
            "Speed against the best peer, named in gray. Each dot is one case; we lose the red ones.", size=9
        )
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    draw()
