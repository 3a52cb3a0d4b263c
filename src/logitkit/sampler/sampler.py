"""The draws of one text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from logitkit.kernels import fold_prompt, sample
from logitkit.sampler.settings import SETTINGS

_NAMES = {setting.name for setting in SETTINGS} | {"logit_bias", "mask", "sequence"}


class Sampler:
    """Draws the tokens that follow a prompt, counting the steps itself."""

    def __init__(self, seed: int | None = None, *, shared_noise: bool = False, **settings: Any):
        if unknown := settings.keys() - _NAMES:
            raise TypeError(f"unknown setting {min(unknown)!r}")
        cuts = {name: settings.get(name) for name in _NAMES - {"logit_bias", "mask", "vocab_size"}}
        sample(np.zeros(1), **cuts)  # type: ignore[call-overload]
        self.seed = fold_prompt(seed, ())
        self._shared_noise = shared_noise
        self._settings = settings
        self.reset()

    def reset(self, prompt: Iterable[int] = ()) -> None:
        self._text_seed = self.seed if self._shared_noise else fold_prompt(self.seed, prompt)
        self._step = 0

    def sample(self, logits: Any) -> int:
        token = int(sample(logits, seed=self._text_seed, step=self._step, **self._settings))
        self._step += 1
        return token
