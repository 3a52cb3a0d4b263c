"""Keeping a Sampler's history in step with the tokens that mlx-lm shows to processors.

mlx-lm does not say when a generation starts, draws a token that it never yields, and takes
drafted tokens back. All of this has to be read off the tokens, and their dtype helps: a
prompt is int32 until mlx-lm appends a drawn token, which makes it int64. Speculative decoding
alone casts it to uint32.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from logitkit.sampler import Sampler

Tokens = NDArray[np.integer]


class History:
    def __init__(self, sampler: Sampler, prompt: Iterable[int] | None) -> None:
        if isinstance(prompt, str | bytes):
            raise TypeError("prompt takes token ids, such as tokenizer.encode(text), not text")
        self._sampler = sampler
        self._prompt: Tokens | None = None
        if prompt is not None:
            sampler.reset(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
            self._prompt = np.array(sampler.prompt, np.int64)
        # The part of the prompt that mlx-lm showed, and then the drawn tokens.
        self._known: Tokens = np.empty(0, np.int64)
        self._shown = 0
        self._began_narrow = self._is_wide = False
        # Hashes of earlier texts, by which to notice that one goes on.
        self._left: deque[int] = deque(maxlen=256)

    @property
    def drawn(self) -> int:
        return len(self._known) - self._shown

    def record(self, token: int) -> None:
        self._known = np.append(self._known, token)

    def follow(self, tokens: Tokens) -> None:
        """Make the sampler ready to draw the token after these."""
        count, is_wide = len(tokens), tokens.dtype == np.int64
        taken_back = len(self._known) - count
        goes_on = count > self._shown and np.array_equal(tokens, self._known[:count])
        if self._is_wide and not is_wide:
            goes_on = False
        # Only drafts are taken back, and they need the prompt. Else this is a new, longer prompt.
        if goes_on and (not taken_back or self._prompt is not None):
            self._sampler.rewind(taken_back)
            self._known = self._known[:count]
        else:
            self._begin(tokens, is_wide)
        self._is_wide = is_wide

    def _begin(self, shown: Tokens, is_wide: bool) -> None:
        if is_wide and hash(shown.tobytes()) in self._left:
            raise RuntimeError("two generations at once share a sampler: call for_mlx for each")
        self._sampler.reset(self._whole_prompt(shown))
        if self._began_narrow:
            self._left.append(hash(self._known.tobytes()))
        self._known, self._shown = shown.astype(np.int64), len(shown)
        self._began_narrow = not is_wide

    def _whole_prompt(self, shown: Tokens) -> Tokens:
        if self._prompt is None:
            if len(shown) == 1 and shown.dtype == np.uint32:
                raise ValueError(
                    "with a draft_model, mlx-lm shows only the prompt's last token: "
                    "pass all its ids, as in for_mlx(prompt=ids)"
                )
            return shown
        if not np.array_equal(shown, self._prompt[-len(shown) :]):
            raise ValueError(
                "mlx-lm's tokens do not follow the prompt that was given to for_mlx: "
                "call for_mlx for each prompt, and keep num_draft_tokens above 0"
            )
        return self._prompt
