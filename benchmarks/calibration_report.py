"""Writes the results that calibration_accuracy.py saved into docs/accuracy.md, as tables and a chart."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from report import markdown

PAGE = Path(__file__).parents[1] / "docs/accuracy.md"
TEXTS = ("prose", "code")
TOOLS = {"calibrated": "narrowfloat `--calibrate`", "peer": "llm-compressor GPTQ", "nearest": "narrowfloat, nearest"}
STYLES = {"calibrated": ("#1f6fb5", "o"), "peer": ("#d1452e", "s"), "nearest": ("gray", "x")}
# Each target has our row, the prefix of the rows whose best it is divided by, the required ratio and the hoped-for one.
TARGETS = {
    "NVFP4, over the peer's best": ("nvfp4", "nvfp4-peer", 0.75, 0.5),
    "MXFP4, over the peer's best": ("mxfp4", "mxfp4-peer", 0.85, 0.65),
    "NVFP4 W4A4, over the peer's best": ("w4a4", "w4a4-peer", 0.85, 0.65),
    "`--bits 5.5`, over our calibrated NVFP4": ("bits-5.5", "nvfp4", 0.7, 0.5),
}
EXPANDED_TARGETS = {"NVFP4, over nearest rounding": ("nvfp4", "nvfp4-nearest", 0.6, None)}

Rows = dict[str, dict[str, Any]]


def model_table(rows: Rows) -> str:
    heads = ["scheme", "method", "MB", "bits per weight", *(f"KL, {kind}" for kind in TEXTS), "top-1", "seconds"]

    def order(row: dict[str, Any]) -> tuple[Any, ...]:
        return (
            row["activations"],
            round(row["bits_per_weight"], 1),
            list(TOOLS).index(row["tool"]),
            str(row["observer"]),
        )

    cells = [
        [
            row["label"],
            TOOLS[row["tool"]] + (f", `{row['observer']}`" if row["observer"] else ""),
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['bits_per_weight']:.2f}",
            *(f"{row[kind]['kl']:.4f} ± {row[kind]['standard_error']:.4f}" for kind in TEXTS),
            " / ".join(f"{row[kind]['top1_agreement']:.1%}" for kind in TEXTS),
            f"{row['seconds']:.0f}",
        ]
        for row in sorted(rows.values(), key=order)
    ]
    return markdown(heads, cells, aligned=False)


def target_rows(model: str, rows: Rows) -> list[list[str]]:
    """Returns the ratios of KL that `rows` allow. A target is met only if it is met on both texts."""
    cells, is_expanded = [], any(row["expanded"] for row in rows.values())
    for label, (ours, base, required, hoped) in (EXPANDED_TARGETS if is_expanded else TARGETS).items():
        others = [
            row for name, row in rows.items() if name == base or (base.endswith("peer") and name.startswith(base))
        ]
        if ours in rows and others:
            ratios = [rows[ours][kind]["kl"] / min(row[kind]["kl"] for row in others) for kind in TEXTS]
            verdicts = [
                f"{goal} {'met' if all(each <= goal for each in ratios) else '**missed**'}" if goal else ""
                for goal in (required, hoped)
            ]
            cells.append([model, label, *(f"{each:.2f}" for each in ratios), *verdicts])
    return cells


def accuracy_tables(results: dict[str, Any]) -> str:
    """Returns Markdown: each model's rows, the targets, and how they were measured."""
    models = {name: rows for name, rows in results["models"].items() if rows}
    parts = []
    for name, rows in models.items():
        counts = sorted({row["calibration_tokens"] for row in rows.values() if "calibration_tokens" in row})
        note = f"Calibration used {' or '.join(f'{each:,}' for each in counts)} tokens.\n\n" if counts else ""
        parts.append(f"### {name}\n\n{note}{model_table(rows)}")
    if targets := [cells for name, rows in models.items() for cells in target_rows(name, rows)]:
        heads = ["model", "our KL", *TEXTS, "target", "stretch target"]
        parts.append("### Targets\n\n" + markdown(heads, targets, aligned=False))
    setup, settings = dict(results.get("setup", {})), results["settings"]
    jobs = max((row["jobs"] for rows in models.values() for row in rows.values()), default=1)
    device = setup.pop("device", settings["device"])
    parts.append(
        f"The device was {device}, with {', '.join(map(' '.join, setup.items()))}.\n"
        f"Each text has {settings['windows']} windows of {settings['window']} tokens, "
        f"and the seed is {settings['seed']}.\n"
        + (f"Up to {jobs} rows shared the machine, so the seconds are not a measure of speed.\n" if jobs > 1 else "")
    )
    return "\n".join(parts)


def draw(results: dict[str, Any], path: Path) -> None:
    """Draws KL against size, with a column for each model and a row for each text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = {name: rows for name, rows in results["models"].items() if rows}
    models = {
        name: rows for name, rows in models.items() if not any(row["expanded"] for row in rows.values())
    } or models
    with rc_context({"svg.hashsalt": "narrowfloat", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(max(7, 5.5 * len(models)), 8), layout="constrained")
        for kind, line in zip(TEXTS, figure.subplots(len(TEXTS), len(models), squeeze=False), strict=True):
            for axes, (name, rows) in zip(line, models.items(), strict=True):
                for tool, (color, marker) in STYLES.items():
                    worst_first = sorted(rows.values(), key=lambda row, kind=kind: -row[kind]["kl"])
                    best = {row["label"].strip("`"): row for row in worst_first if row["tool"] == tool}
                    sizes = [row["bytes"] / 1e6 for row in best.values()]
                    kls, errors = ([row[kind][key] for row in best.values()] for key in ("kl", "standard_error"))
                    axes.errorbar(sizes, kls, errors, fmt=marker, color=color, ms=5, label=TOOLS[tool].replace("`", ""))
                    for label, point in zip(best, zip(sizes, kls, strict=True), strict=True):
                        shift = {"MXFP4": -6, "NVFP4 W4A4": 40}.get(label, 6)  # these are close in size to NVFP4
                        place = {"textcoords": "offset points", "ha": "right" if shift < 0 else "left", "va": "center"}
                        leader = {"arrowstyle": "-", "color": color, "lw": 0.4} if shift > 6 else None
                        axes.annotate(label, point, (shift, 0), color=color, size=7.5, arrowprops=leader, **place)
                axes.set(yscale="log", title=f"{name}, {kind}", xlabel="checkpoint size (MB)", ylabel="KL (nats)")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "235" else "")
                axes.margins(x=0.15)
                axes.grid(alpha=0.3, which="both")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(TOOLS))
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="JSON files; a later file's rows replace an earlier one's"
    )
    parser.add_argument("--page", type=Path, default=PAGE, help="the chart is written beside it")
    options = parser.parse_args()
    results, *others = (json.loads(file.read_text()) for file in options.results)
    for other in others:
        if other["settings"] != results["settings"]:
            parser.error("the files were measured with different settings or texts")
        for name, rows in other["models"].items():
            results["models"].setdefault(name, {}).update(rows)
    if not any(results["models"].values()):
        parser.error("the files hold no finished row")
    chart = options.page.with_suffix(".svg")
    body = f"![KL against checkpoint size; lower is better]({chart.name})\n\n{accuracy_tables(results)}"
    pattern = re.compile(r"(<!-- results: begin.*?-->\n).*(<!-- results: end -->)", re.DOTALL)
    text, count = pattern.subn(lambda found: f"{found[1]}\n{body}\n{found[2]}", options.page.read_text("utf-8"))
    if not count:
        parser.error(f"{options.page} has no place marked for the results")
    draw(results, chart)
    options.page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
