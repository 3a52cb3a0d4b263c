"""Draws the README's chart from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
KINDS = {"Job": ("whole jobs", "#e8871e"), "Kernel": ("kernels", "#4c8dc9")}


def draw(path: Path) -> None:
    page = (DOCS / "benchmarks.md").read_text().replace("`", "")
    rows = re.findall(r"^\| (Job|Kernel) \| (.+) \| (.+) \| ([\d.]+) \|$", page, re.MULTILINE)
    figure = Figure((9, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for kind, (label, color) in KINDS.items():
        own = [row for row in rows if row[0] == kind]
        works, gains = [row[1] for row in own], [float(row[3]) - 1 for row in own]
        bars = axes.barh(works, gains, left=1, color=color, label=label)
        axes.bar_label(bars, [f"{ratio}x {peer}" for *_, peer, ratio in own], padding=4)
    axes.set(xscale="log", xlim=(1, 2000), xlabel="times as fast as the best peer")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100, 200])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw(DOCS / "speed.png")
