"""What a run found, as a table and as a plot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

OURS, READ = "logitkit", "read"
# A goal: twice the fastest peer, or within 1.3 reads.
FAR_AHEAD = "far ahead"
# Contenders that are yardsticks, and do not do the same work.
NOT_PEERS = {
    *(READ, "goal", "product", "opening", "logits", "llama_decode", "decode", "members", "without"),
    *("1 thread", "one by one", "history of 1k", "lk.sample", "numpy.argmax", "prefill", "library"),
}


class Result(NamedTuple):
    module: str
    work: str
    microseconds: dict[str, float]
    goals: Mapping[str, float]

    @property
    def ratios(self) -> dict[str, float]:
        """Each other contender's time over ours; "best" is the fastest peer's."""
        ours = self.microseconds[OURS]
        ratios = {name: time / ours for name, time in self.microseconds.items() if name != OURS}
        best = min(
            (ratio for name, ratio in ratios.items() if name not in NOT_PEERS), default=np.inf
        )
        return ratios | {"best": best, FAR_AHEAD: max(best / 2, 1.3 * ratios.get(READ, 0))}

    @property
    def misses(self) -> list[str]:
        def wording(name: str, goal: float) -> str:
            if name == FAR_AHEAD:
                return "2x, and 1.3 reads"
            return f"{1 / goal:.3g} reads" if name == READ else f"{goal:.3g}x {name}"

        return [
            wording(name, goal) for name, goal in self.goals.items() if self.ratios[name] < goal
        ]

    def __str__(self) -> str:
        times, ratios = self.microseconds, self.ratios
        cells = [
            f"{times[OURS]:8.2f} us",
            f"{1 / ratios[READ]:5.2f} reads" if READ in times else "",
        ]
        cells += [
            f"{name} {time:.4g} ({ratios[name]:.3g}x)"
            for name, time in times.items()
            if name not in (OURS, READ)
        ]
        cells += [f"MISSED {miss}" for miss in self.misses]
        return f"{self.work:58}" + "  ".join(f"{cell:11}" for cell in cells)


def family(result: Result) -> str:
    name, _, parameters = result.work.partition("[")
    if name in ("kernel", "sampler", "c"):
        return f"{name}: {parameters.split('-')[0]}"
    return f"{result.module}: {name}"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """A line for each family of tests, and a dot for each of its cases."""
    from matplotlib.figure import Figure

    families = defaultdict(list)
    for result in results:
        if np.isfinite(result.ratios["best"]):
            families[family(result)].append(result.ratios)
    figure = Figure((8, 1.2 + 0.19 * len(families)), layout="constrained")
    peers, reads = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for line, cases in enumerate(families.values()):
        for axes, found in (
            (peers, [case["best"] for case in cases]),
            (reads, [1 / case[READ] for case in cases if READ in case]),
        ):
            axes.plot(found, [line] * len(found), "o", color="C0", alpha=0.55, markersize=4)
    peers.set_yticks(range(len(families)), list(families), fontsize=8)
    peers.set_ylim(len(families), -1)
    for axes, label in (peers, "times as fast as the best peer"), (reads, "time in plain reads"):
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(alpha=0.25)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
