"""A Sampler for each row, behind transformers' public interface for processors."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from logitkit.hosts.transformers import batch
from logitkit.hosts.transformers.devices import require_kernels
from logitkit.sampler import Sampler
from logitkit.sampler.settings import own_copy


class LogitsProcessor(transformers.LogitsProcessor):
    """Draws each row's token, and leaves it the only one that the host can pick.

    It serves one `generate` at a time, greedy or sampling.
    """

    def __init__(
        self, seed: batch.Seed, pad_token_id: int | None, settings: dict[str, Any]
    ) -> None:
        Sampler(**settings)
        if refused := settings.keys() & {"sequence", "logprobs", "final_logprobs"}:
            raise TypeError(f"{min(refused)} is not for a LogitsProcessor")
        if not isinstance(pad_token_id, int | None):
            raise TypeError(f"pad_token_id must be an integer, got {pad_token_id!r}")
        own = {name: settings.pop(name, None) for name in ("preset", "processors")}
        self._settings: Mapping[str, Any] = own_copy(settings) | own
        self._seed, self._pad = batch.checked_seed(seed), pad_token_id
        self._ends = {pad_token_id, *self._settings.get("end_tokens", ())}
        self._samplers: list[Sampler] = []
        self._seen = self._drawn = self._finished = torch.empty(0)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._samplers and torch.equal(input_ids[:, :-1], self._seen.to(input_ids.device)):
            self._follow(input_ids[:, -1])
        else:
            require_kernels(scores.device, "the model")
            self._start(input_ids)
        # After an error, the next call starts anew.
        samplers, self._samplers = self._samplers, []
        self._drawn = batch.draw(samplers, scores, lambda row: bool(self._finished[row]))
        self._samplers, self._seen = samplers, input_ids.clone()
        return torch.full_like(scores, -torch.inf).scatter_(1, self._drawn[:, None], 0)

    def reset(self) -> None:
        """Take the next call for a new text, even if its prompt is the text so far."""
        self._samplers = []

    def _start(self, input_ids: torch.Tensor) -> None:
        mask = None if self._pad is None else (input_ids != self._pad).cumsum(1)
        seed = batch.seed_from_torch() if self._seed is None else self._seed
        rows = len(input_ids)
        copies = rows // len(seed) if isinstance(seed, list) and 0 < len(seed) <= rows else 1
        prompts = batch.prompts_of(input_ids, mask)
        self._samplers = batch.make_samplers(self._settings, seed, prompts, copies)
        self._finished = torch.zeros(rows, dtype=torch.bool, device="cpu")

    def _follow(self, taken: torch.Tensor) -> None:
        """The host puts padding in place of a finished row's token."""
        for row, (token, drawn) in enumerate(
            zip(taken.tolist(), self._drawn.tolist(), strict=True)
        ):
            if token != drawn and not self._finished[row]:
                self._samplers[row].rewind()
                self._samplers[row].accept(token)
            if token in self._ends:
                self._finished[row] = True
