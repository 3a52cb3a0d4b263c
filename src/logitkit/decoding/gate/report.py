"""What the gate returns."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from logitkit.decoding.gate.histograms import Position

Verdict = Literal["pass", "fail", "inconclusive"]

_COLUMNS = {
    "position": ("position", "d"),
    "chi-square": ("statistic", ".1f"),
    "  df": ("degrees_of_freedom", "d"),
    " bound": ("bound", ".1f"),
    "total variation": ("total_variation", ".3f"),
    "support": ("support", "d"),
    "pooled": ("pooled", ".0%"),
    "resolution": ("resolution", ".3f"),
}


@dataclass(frozen=True)
class Check:
    """One test's outcome. The counts are None if the drafted callable gave none.

    After a failure on an engine, `logit_difference` is the most by which its logits for the failing
    text differed between single tokens and batches.
    """

    test: str
    verdict: Verdict
    runs: int
    accepted: int | None
    rejections: int | None
    seconds: float
    notes: list[str]
    positions: list[Position]
    logit_difference: float | None

    def __str__(self) -> str:
        counts = f"{self.accepted} draft tokens accepted, {self.rejections} rejections, "
        lines = [_row(each) for each in self.positions]
        if lines:
            lines.insert(0, "  ".join(_COLUMNS))
        for note in self.notes:
            lines += textwrap.wrap(note, 96, initial_indent="- ", subsequent_indent="  ")
        figures = f"{self.runs} runs, {counts * (self.accepted is not None)}{self.seconds:.0f} s"
        return "\n  ".join([f"{self.test}: {self.verdict} ({figures})", *lines])


@dataclass(frozen=True)
class GateReport:
    """The tests by name, in the order in which they ran. It is true only if all passed.

    Each of its `checks` has `test`, `verdict`, `notes`, `runs`, `seconds`, `accepted`, `rejections`
    and `logit_difference`. That of "hist" also has `positions`, with the fields below. At each
    position, tokens that came under 10 times in all are pooled into one cell.

    Attributes:
        statistic, degrees_of_freedom: Those of the two-sample chi-square test.
        bound: The 0.999 quantile. A statistic above it fails.
        total_variation: Between the two samples, before pooling. Chance keeps it above 0.
        support: The number of different tokens.
        pooled: The share of the draws in the pooled cell.
        resolution: The total variation that would fail about every other run. If it is above 0.25,
            or above the share outside the pooled cell, the test is inconclusive.
    """

    checks: dict[str, Check]

    @property
    def verdict(self) -> Verdict:
        """The worst of its tests': "pass", "inconclusive" or "fail"."""
        return _worst(check.verdict for check in self.checks.values())

    @property
    def passed(self) -> bool:
        """Whether the verdict is "pass"."""
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([*map(str, self.checks.values()), f"gate: {self.verdict}"])


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=["fail", "inconclusive", "pass"].index)


def _row(position: Position) -> str:
    cells = []
    for heading, (name, form) in _COLUMNS.items():
        value = getattr(position, name)
        cells.append(("-" if value is None else format(value, form)).rjust(len(heading)))
    return "  ".join(cells) + "  over the bound" * position.failed
