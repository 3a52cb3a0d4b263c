"""Running a sampler's stages one at a time, with the kernels that its draws use."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitkit.kernels import log_softmax, top_k
from logitkit.sampler.constraint import Row
from logitkit.sampler.explanation import Candidate, Explanation, Stage

Step = tuple[str, NDArray[Any]]
"""A stage's name, and the log-probabilities that it leaves."""

_BANS = ("logit_bias", "mask", "banned_sequences")
_BANS_UNLESS_ZERO = ("no_repeat_ngram_size", "min_tokens")
# The settings that a stage is shown by, where that is not the one of its name.
_SHOWN_BY = {
    "penalties": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    "dry": ("dry_multiplier",),
    "temperature": ("temperature", "dynatemp_range"),
    "xtc": ("xtc_probability", "xtc_threshold"),
    "mirostat": ("mirostat", "mirostat_tau"),
}


def steps_of(settings: Mapping[str, Any], row: Row, processed: Row, mask: Any) -> Iterator[Step]:
    """`processed` is the row that the Python processors made of `row`, or else that row."""

    def after(count: int, own: Row) -> NDArray[Any]:
        return row.chain.log_softmax_after(own.logits, count, mask, own.logit_bias, own.adjusted)

    def title(stage: str) -> str:
        names = (name for name in _SHOWN_BY.get(stage, [stage]) if name in settings)
        return ", ".join(f"{name}={settings[name]:.8g}" for name in names)

    own = {name: settings.get(name) for name in ("softcap", "vocab_size")}
    yield "model", log_softmax(row.logits, errors="mark", **own).reshape(-1)
    has_bans = settings.keys() & _BANS or any(map(settings.get, _BANS_UNLESS_ZERO))
    if mask is not None or row.logit_bias or has_bans:
        yield "masks, biases and bans", after(0, row)
    early, late = row.chain.stages()
    for count, stage in enumerate(early, 1):
        yield title(stage), after(count, row)
    if processed is not row:
        yield "processors", after(len(early), processed)
    late += ["mirostat"] * bool(settings.get("mirostat"))
    late += ["adaptive_target"] * ("adaptive_target" in settings)
    for count, stage in enumerate(late, len(early) + 1):
        yield title(stage), after(count, processed)


def explanation_of(
    steps: Iterable[Step], token: int, top: int, text_of: Callable[[int], str | None]
) -> Explanation:
    stages: list[Stage] = []
    best: list[Candidate] = []
    for name, logprobs in steps:
        probabilities, is_left = np.exp(logprobs, dtype=np.float64), logprobs > -np.inf
        if not stages:
            model = probabilities
        ids = top_k(logprobs, min(top, len(logprobs)), errors="mark")[0].tolist()
        before = best
        best = [Candidate(i, float(probabilities[i]), text_of(i)) for i in ids if i >= 0]
        share = float(model[is_left].sum() / model.sum())
        stages.append(Stage(name, int(is_left.sum()), share, before if stages else best, best))
    return Explanation(stages, Candidate(token, float(probabilities[token]), text_of(token)))


def text_reader(tokenizer: Any) -> Callable[[int], str | None]:
    if tokenizer is None:
        return lambda _: None
    if hasattr(tokenizer, "token_bytes"):
        return lambda token: (
            tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")
            if token < tokenizer.vocab_size
            else None
        )
    if not hasattr(tokenizer, "decode"):
        raise TypeError(
            "tokenizer must be an engine from logitkit.load, or have a decode method as "
            f"transformers' do, got {type(tokenizer).__name__}"
        )
    return lambda token: str(tokenizer.decode([token]))
