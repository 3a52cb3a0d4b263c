"""The record of one test while it runs."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from logitkit.decoding.gate.generators import Generators, read_output
from logitkit.decoding.gate.histograms import Position
from logitkit.decoding.gate.report import Check

Progress = Callable[[str, int, int], object]
ARMS = ("plain", "drafted")
_FAILURES_SHOWN = 2


class Recorder:
    def __init__(self, test: str, generators: Generators, progress: Progress | None) -> None:
        self.generators = generators
        self.planned_runs = 0
        self.positions: list[Position] = []
        self.remarks: list[str] = []
        self.doubts: list[str] = []  # Why finding no fault would prove little.
        self._test = test
        self._progress = progress
        self._started = perf_counter()
        self._runs = 0
        self._counts: list[tuple[int, int]] = []
        self._failures: list[str] = []
        self._evidence: tuple[Any, Sequence[int], int] | None = None

    def run(self, arm: str, prompt: Any, max_tokens: int, **settings: Any) -> list[int]:
        generator = self.generators.plain if arm == "plain" else self.generators.drafted
        # A generator that appends to its prompt must not change the next run's.
        own = prompt.copy() if isinstance(prompt, list) else prompt
        output = read_output(arm, generator(own, max_tokens=max_tokens, **settings), max_tokens)
        if arm == "drafted" and output.counts is not None:
            self._counts.append(output.counts)
        self._runs += 1
        if self._progress:
            self._progress(self._test, self._runs, self.planned_runs)
        return output.tokens

    def fail(self, message: str, prompt: Any, text: Sequence[int], index: int) -> None:
        self._failures.append(message)
        self._evidence = self._evidence or (prompt, text, index)

    def finish(self) -> Check:
        accepted = rejections = difference = None
        if self._counts:
            accepted, rejections = map(sum, zip(*self._counts, strict=True))
            for count, what in ((accepted, "accepted"), (rejections, "rejected")):
                if not count:
                    self.doubts.append(
                        f"The run never {what} a draft token, so that path is untested. "
                        "Try another prompt or draft."
                    )
        else:
            self.remarks.append(
                "The drafted callable gave no counts, so this holds only if it both accepted and "
                "rejected draft tokens."
            )
        if self._evidence and self.generators.batch_effect:
            difference = self.generators.batch_effect(*self._evidence)
            self.remarks.append(_explain_batching(difference))
        failures = self._failures[:_FAILURES_SHOWN]
        if more := len(self._failures) - len(failures):
            failures.append(f"{more} more failed.")
        return Check(
            test=self._test,
            verdict="fail" if self._failures else "inconclusive" if self.doubts else "pass",
            runs=self._runs,
            accepted=accepted,
            rejections=rejections,
            seconds=perf_counter() - self._started,
            notes=list(dict.fromkeys([*failures, *self.doubts, *self.remarks])),
            positions=self.positions,
            logit_difference=difference,
        )


def _explain_batching(difference: float) -> str:
    if not difference:
        return (
            "The engine's own logits for the failing text were identical for single tokens and in "
            "batches, so batching does not explain this."
        )
    return (
        f"The engine's own logits for the failing text differed by up to {difference:.2g} between "
        "single tokens and batches. That can change a text under a correct rule."
    )
