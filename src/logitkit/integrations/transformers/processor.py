"""A Sampler for each row, behind transformers' public interface for processors."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from logitkit.engines.transformers.devices import require_kernels
from logitkit.integrations.transformers import batch
from logitkit.sampler import Sampler
from logitkit.sampler.settings import SamplerOptions, copy_settings


class LogitsProcessor(transformers.LogitsProcessor):
    """Draws each row's token, and leaves it the only one that transformers can pick.

    It serves one `generate` at a time, greedy or sampling.
    """

    def __init__(
        self, seed: batch.Seed, pad_token_id: int | None, settings: SamplerOptions
    ) -> None:
        Sampler(**settings)
        if refused := settings.keys() & {"sequence", "logprobs", "final_logprobs"}:
            raise TypeError(f"{min(refused)} is not for a LogitsProcessor")
        if not isinstance(pad_token_id, int | None):
            raise TypeError(f"pad_token_id must be an integer, got {pad_token_id!r}")
        preset: dict[str, Any] = {"preset": settings.pop("preset", None)}
        self._settings: Mapping[str, Any] = {**copy_settings(settings), **preset}
        self._seed, self._pad = batch.checked_seed(seed), pad_token_id
        self._ends = {pad_token_id, *(self._settings.get("end_tokens") or ())}
        self._samplers: list[Sampler] = []
        self._text_seed: int | list[int] = 0
        self._finished: list[bool] = []
        self._seen = self._drawn = torch.empty(0)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"cannot set {name}: give the settings to for_transformers")
        super().__setattr__(name, value)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not self._follow(input_ids):
            require_kernels(scores.device, "the model")
            self._text_seed = batch.seed_from_torch() if self._seed is None else self._seed
            self._samplers = self._new_samplers(input_ids)
            self._finished = [False] * len(input_ids)
        # After an error, the next call starts anew.
        samplers, self._samplers = self._samplers, []
        self._drawn = batch.draw(samplers, scores, self._finished.__getitem__)
        self._samplers, self._seen = samplers, input_ids.clone()
        return torch.full_like(scores, -torch.inf).scatter_(1, self._drawn[:, None], 0)

    def reset(self) -> None:
        """Take the next call for a new text, even if its prompt is the text so far."""
        self._samplers = []

    def _new_samplers(self, input_ids: torch.Tensor) -> list[Sampler]:
        mask = None if self._pad is None else (input_ids != self._pad).cumsum(1)
        seed, rows = self._text_seed, len(input_ids)
        copies = rows // len(seed) if isinstance(seed, list) and 0 < len(seed) <= rows else 1
        return batch.make_samplers(self._settings, seed, batch.prompts_of(input_ids, mask), copies)

    def _follow(self, input_ids: torch.Tensor) -> bool:
        """Whether these are the last call's texts, each with one more token.

        A row that did not get its drawn token has a new prompt, or has finished and got padding.
        Starting it anew is right for the first, and harmless for the second.
        """
        if not self._samplers or not torch.equal(
            input_ids[:, :-1], self._seen.to(input_ids.device)
        ):
            return False
        taken = input_ids[:, -1].tolist()
        follows = list(map(operator.eq, taken, self._drawn.tolist()))
        if not any(follows):
            return False
        new = None
        for row, token in enumerate(taken):
            if token in self._ends:
                self._finished[row] = True
            elif not follows[row] and not self._finished[row]:
                new = new or self._new_samplers(input_ids)
                self._samplers[row] = new[row]
        return True
