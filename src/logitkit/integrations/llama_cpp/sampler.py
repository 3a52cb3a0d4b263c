"""What an attached `Llama` has in place of llama.cpp's sampler chain."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from logitkit.decoding.sampling import sample_token
from logitkit.engine import Grammar
from logitkit.engines.llama_cpp.native import require_open
from logitkit.engines.llama_cpp.outputs import Logits
from logitkit.integrations.llama_cpp.view import borrow_row
from logitkit.sampler import Sampler

Processor = Callable[[NDArray[np.intc], Logits], Any]


class Bias:
    """A call's `logit_bias`, which travels to the sampler as the last of its processors."""

    def __init__(self, offsets: Mapping[Any, Any]) -> None:
        try:
            self.offsets = {int(token): float(offset) for token, offset in offsets.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"logit_bias must map token ids to offsets: {error}") from error

    def __call__(self, _tokens: NDArray[np.intc], scores: Logits) -> Logits:
        """For llama-cpp-python's sampler, if the `Llama` is detached before a stream starts."""
        scores[list(self.offsets)] += np.array(list(self.offsets.values()), np.float32)
        return scores


class AttachedSampler:
    """The draws of one call. llama-cpp-python asks for each position once, and keeps every answer.

    So the history holds only what was drawn, and a rejected draft token never enters it.
    """

    def __init__(
        self,
        llm: llama_cpp.Llama,
        sampler: Sampler,
        processors: Sequence[Processor],
        grammar: Grammar | None,
    ) -> None:
        self._llm = weakref.ref(llm)
        self._sampler = sampler
        self._processors = processors
        self._grammar = grammar
        self._started = False

    def continues(self, tokens: NDArray[np.intc]) -> bool:
        """Whether these tokens are its prompt and all that it drew."""
        return bool(tokens.tolist() == self._sampler.prompt + self._sampler.tokens)

    def sample(self, _context: object, idx: int = -1) -> int:
        """`idx` counts from the end of the evaluated tokens, which may hold a draft."""
        llm = self._llm()
        assert llm is not None
        row = borrow_row(llm, idx)
        tokens = llm.input_ids[: llm.n_tokens + idx + 1]
        if not self._started:
            # The places of an image hold whatever was in memory.
            self._sampler.reset(tokens[(tokens >= 0) & (tokens < len(row))])
            self._started = True
        if self._processors:
            row = _process(self._processors, tokens, row.copy())
            require_open(llm)
        return sample_token(self._sampler, row, self._grammar)


def _process(processors: Sequence[Processor], tokens: NDArray[np.intc], scores: Logits) -> Logits:
    """llama-cpp-python runs its processors first, on the raw logits; a Sampler's own come later."""
    for processor in processors:
        result = processor(tokens, scores)
        if result is None or result is scores:
            continue
        if np.size(result) != len(scores):
            raise ValueError(
                f"a logits_processor must return {len(scores)} scores, got shape {np.shape(result)}"
            )
        scores[:] = result
    return scores
