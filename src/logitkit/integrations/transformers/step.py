"""One step of transformers' loop, drawn by logitkit.

The loop runs as if greedy: it calls its processors, and takes the argmax of what they return.
Those scores answer with the sampled tokens, so torch makes no pass over the vocabulary.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from logitkit.integrations.transformers import batch
from logitkit.integrations.transformers.arguments import Plan
from logitkit.integrations.transformers.private_api import API
from logitkit.kernels import LogitsError, log_softmax
from logitkit.sampler import Sampler

# With these, the survivors' logits and the temperature do not tell the distribution.
_RESHAPING = ("dynatemp_range", "mirostat", "order")


class _SampledScores(torch.Tensor):
    """Scores whose first argmax is the tokens drawn. After that they are a plain tensor."""

    tokens: torch.Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> torch.Tensor:
        if func not in (torch.argmax, torch.Tensor.argmax):
            raise API.unsupported(f"its loop reads the scores with {func.__name__}, not argmax")
        args[0].__class__ = torch.Tensor
        tokens: torch.Tensor = vars(args[0]).pop("tokens")
        return tokens


class TrackedCriteria(StoppingCriteriaList):
    """transformers' criteria, remembering which rows they have ended."""

    def __init__(self, criteria: StoppingCriteriaList, rows: int, device: torch.device) -> None:
        super().__init__(criteria)
        self._criteria = criteria
        self._finished = torch.zeros(rows, dtype=torch.bool, device=device)

    def __call__(self, input_ids: Any, scores: Any, **given: Any) -> Any:
        done = self._criteria(input_ids, scores, **given)
        self._finished |= done
        return done

    def is_finished(self, row: int) -> bool:
        return bool(self._finished[row])


class SamplingProcessor(LogitsProcessorList):
    """Takes the place of transformers' processors."""

    def __init__(
        self,
        plan: Plan,
        make_samplers: Callable[[Mapping[str, Any]], list[Sampler]],
        stops: TrackedCriteria,
        *,
        keeps_scores: bool,
    ) -> None:
        super().__init__(plan.processors)
        self._plan, self._make_samplers, self._stops = plan, make_samplers, stops
        self._keeps_scores = keeps_scores
        self._uses_reports = keeps_scores and (
            any(map(plan.settings.get, _RESHAPING)) or "adaptive_target" in plan.settings
        )
        self._samplers: list[Sampler] = []

    def __call__(self, input_ids: Any, scores: Any, **given: Any) -> Any:
        scores = super().__call__(input_ids, scores, **given)
        if not self._samplers:
            reports = {"logprobs": scores.shape[-1], "final_logprobs": True}
            self._samplers = self._make_samplers(
                self._plan.settings | (reports if self._uses_reports else {})
            )
        kept = self._filtered(scores) if self._keeps_scores and not self._uses_reports else scores
        tokens = batch.draw(self._samplers, scores, self._stops.is_finished)
        if self._uses_reports:
            kept = self._reported(scores)
        elif self._keeps_scores and self._plan.renormalize:
            kept = log_softmax(kept, errors="mark")
        drawn = kept.as_subclass(_SampledScores)
        drawn.tokens = tokens
        return drawn

    def _filtered(self, scores: torch.Tensor) -> torch.Tensor:
        temperature = self._plan.settings.get("temperature", 1)
        filtered = scores.clone()
        for row, sampler in enumerate(self._samplers):
            with contextlib.suppress(LogitsError):  # The draw judges such a row.
                filtered[row] = sampler.filter_logits(scores[row], cuts=temperature > 0)
        return filtered.div_(temperature or 1)

    def _reported(self, scores: torch.Tensor) -> torch.Tensor:
        logprobs = torch.full_like(scores, -torch.inf)
        for row, sampler in enumerate(self._samplers):
            if report := sampler.logprobs:
                logprobs[row, report.top_ids] = scores.new_tensor(report.top_logprobs)
        return logprobs
