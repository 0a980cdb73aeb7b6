"""Draw docs/speed.png from the table of the benchmark's part `traffic` in docs/performance.md."""

import itertools
import sys
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
CORES = 14
# The rows of the chart, each with the start of its workloads' names, and then its columns.
KINDS = {"Baseline JPEG": "", "Mixed": "mixed-", "PNG": "png-"}
SOURCES = ("coco", "1080p")
# For each of the table's columns that is drawn, its label and its colour.
BARS = {"DALI": ("DALI at its best", "#7d838b"), "Ours": ("triton-letterbox", "#1f6fc0")}

Rows = dict[str, dict[str, str]]


def traffic_table(page: str) -> Rows:
    """Return the first table that has the columns of BARS, by row label and then by column."""
    for is_table, lines in itertools.groupby(page.splitlines(), lambda line: line.startswith("|")):
        heading, *rows = (
            [cell.replace("`", "").strip("* ") for cell in line.split("|")[1:-1]] for line in lines
        )
        if is_table and set(BARS) <= set(heading):
            return {row[0]: dict(zip(heading, row, strict=True)) for row in rows[1:]}
    raise ValueError(f"no table has the columns {' and '.join(BARS)}")


def draw(rows: Rows) -> Figure:
    """Draw one panel for each workload, on its own scale. Raises ValueError for a missing one."""
    labels, colours = zip(*BARS.values(), strict=True)
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(len(KINDS), len(SOURCES), sharey=True).flat
    for axes, (kind, source) in zip(panels, itertools.product(KINDS, SOURCES), strict=True):
        if (label := f"{KINDS[kind]}{source}, {CORES} cores") not in rows:
            raise ValueError(f"the table has no row {label!r}")
        figures = [rows[label][column] for column in BARS]
        rates = [float(text.replace(",", "")) for text in figures]
        axes.bar_label(axes.barh(labels, rates, color=colours), figures, padding=3)
        axes.set(title=f"{kind}, {source}", xticks=[], xlim=(0, 1.2 * max(rates)))
        axes.set_ylim(len(BARS) - 0.5, -0.5)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Images per second at batch 32, with {CORES} cores each")
    return figure


def main() -> None:
    try:
        figure = draw(traffic_table((DOCS / "performance.md").read_text()))
    except ValueError as error:
        sys.exit(f"docs/performance.md: {error}")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
