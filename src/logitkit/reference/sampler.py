"""The sampler: the contract with a history and more stages. It takes no presets."""

import secrets
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from logitkit.kernels import STAGES, setting_table
from logitkit.reference import contract, history, stages
from logitkit.reference.contract import Floats, Row
from logitkit.reference.noise import TOKEN_USE, XTC_USE, fold_prompt, philox

_DEFAULTS = {
    **{name: default for name, _, default, _ in setting_table()},
    **dict.fromkeys(["penalty_exempt", "xtc_exempt", "end_tokens"], ()),
    **dict.fromkeys(["banned_sequences", "dry_breakers"], ()),
    **dict.fromkeys(["order", "logit_bias", "mask"]),
}


class Sampler:
    def __init__(self, seed: int | None = None, **settings: Any) -> None:
        self.seed = secrets.randbits(64) if seed is None else seed
        self.settings = s = SimpleNamespace(**_DEFAULTS | settings)
        order = s.order or sorted(
            STAGES, key=lambda name: s.temperature_last and name == "temperature"
        )
        self.order = [name for name in ("penalties", "dry") if name not in order] + list(order)
        self.reset()

    def reset(self, prompt: Iterable[int] = ()) -> None:
        s = self.settings
        self.prompt, self.tokens = list(prompt), list[int]()
        self.text_seed = fold_prompt(self.seed, () if s.shared_noise else self.prompt)
        # Mirostat's mu, or adaptive-p's moving average.
        self.feedback = 2 * s.mirostat_tau if s.mirostat else s.adaptive_target

    def accept(self, token: int) -> None:
        self.tokens.append(token)

    def sample(self, logits: ArrayLike) -> int:
        with np.errstate(all="ignore"):
            row, temperature, logprobs = self.distribution(logits)
            token = self.gumbel_max(row, temperature, TOKEN_USE)
        self.record(token, logprobs)
        return token

    def gumbel_max(self, row: Row, temperature: float, use: int) -> int:
        noise = self.text_seed, len(self.tokens), self.settings.sequence, use
        return int(row.ranked[contract.scores(row, temperature, *noise).argmax()])

    def uniform(self, use: int) -> float:
        counter = (0, len(self.tokens), self.settings.sequence, 4 * use)
        return float(philox(counter, self.text_seed)[0, 0] + 0.5) / 2**32

    def record(self, token: int, logprobs: Floats) -> None:
        s = self.settings
        if s.mirostat:
            self.feedback -= s.mirostat_eta * (-logprobs[token] / np.log(2) - s.mirostat_tau)
        elif s.adaptive_target is not None:
            decay = s.adaptive_decay
            self.feedback = decay * self.feedback + (1 - decay) * np.exp(logprobs[token])
        self.accept(token)

    def distribution(self, logits: ArrayLike) -> tuple[Row, float, Floats]:
        """The survivors, their temperature, and each id's log-probability before adaptive-p."""
        s, past = self.settings, self.prompt + self.tokens
        logits, capped = np.asarray(logits), s.softcap is not None
        banned = (token for token in history.bans(past, len(self.prompt), s) if token < len(logits))
        bias = {**(s.logit_bias or {}), **dict.fromkeys(banned, -np.inf)}
        x, y = contract.adjust(logits, s.softcap, bias, s.mask, s.vocab_size)
        row, temperature = contract.rank(x, y, capped), 1.0
        for stage in self.order:
            if stage in ("penalties", "dry"):
                y = _spread(row, row.y[row.ranked])
                if stage == "penalties":
                    history.penalise(y, past, len(self.prompt), temperature, s)
                elif s.dry_multiplier:
                    history.dry(y, past, temperature, s)
                row = contract.rank(x, y, capped)
            elif stage == "temperature":
                temperature = s.temperature
                if s.dynatemp_range:
                    temperature = stages.dynamic_temperature(
                        row, temperature, s.dynatemp_range, s.dynatemp_exponent
                    )
                if temperature == 0:
                    row, temperature = contract.keep_first(row, 1), 1.0
            else:
                row = self._cut(stage, row, temperature)
        if s.mirostat == 1:
            row = stages.mirostat_1(row, temperature, self.feedback, s.vocab_size or len(x))
        if s.mirostat == 2:
            row = stages.epsilon_cutoff(row, temperature, np.exp2(-self.feedback), 1)
        logprobs = _spread(row, stages.log_probabilities(row, temperature))
        if s.adaptive_target is not None:
            target = np.clip(2 * s.adaptive_target - self.feedback, 0, 1)
            y = _spread(row, stages.adaptive_logits(row, temperature, target))
            row, temperature = contract.rank(x, y, capped), 1.0
        return row, temperature, logprobs

    def _cut(self, stage: str, row: Row, temperature: float) -> Row:
        s = self.settings
        min_keep = 1 if s.min_keep_min_p_only and stage != "min_p" else s.min_keep
        if stage == "xtc":
            if self.uniform(XTC_USE) >= s.xtc_probability:
                return row
            return stages.xtc(row, temperature, s.xtc_threshold, s.xtc_exempt, min_keep)
        value = getattr(s, stage)
        if value == _DEFAULTS[stage]:
            return row
        if stage == "top_k":
            return contract.cut(row, top_k=value)
        if stage == "top_n_sigma":
            return stages.top_n_sigma(row, value)
        if stage == "top_h":
            return stages.top_h(row, temperature, value)
        cut: Row = getattr(stages, stage)(row, temperature, value, min_keep)
        return cut


def _spread(row: Row, values: Floats) -> Floats:
    """The survivors' values by id, and -inf elsewhere."""
    by_id = np.full(len(row.y), -np.inf)
    by_id[row.ranked] = values
    return by_id
