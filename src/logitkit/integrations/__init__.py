"""Plugging logitkit into another library's decoding loop. Each is imported at first use."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack

from logitkit.engines.wrappers import unwrap
from logitkit.extras import needs_extra
from logitkit.sampler.settings import SamplerOptions, Settings

if TYPE_CHECKING:
    from llama_cpp import Llama
    from transformers import PreTrainedTokenizerBase

    from logitkit.engines.llama_cpp.outputs import Logits
    from logitkit.integrations.transformers.batch import Seed
    from logitkit.integrations.transformers.processor import LogitsProcessor

_Model = TypeVar("_Model")


def attach(
    model: _Model,
    *,
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
    **settings: Unpack[Settings],
) -> _Model:
    """Make a `llama_cpp.Llama` or a transformers model draw with logitkit's kernels, and return it.

    Its methods keep their arguments. `settings` are those of `Sampler` that the library lacks, such
    as `dry_multiplier`. They hold for every call, until another `attach` replaces them. A
    transformers model also takes the `tokenizer` for the strings in them.

    While attached, the model belongs to a subclass of its class, and a pickle of it is attached
    too. Strings in the settings are read as in `generate`.

    For a `Llama`, the order is `logits_processor`, `logit_bias`, penalties, grammar, top-k,
    typical, top-p, min-p and the temperature, with a DRY window of 64. A temperature of 0 or less
    skips the call's filters, and `mirostat_mode` replaces them. The low 32 bits of a seed count,
    and -1 takes a fresh one. Processors and stopping criteria get a copy of the raw logits.

    For transformers, `output_scores` works as before, but under dynamic temperature, mirostat,
    adaptive-p or `order` it gives the log-probabilities that the token was drawn from. With
    `penalty_window`, `penalize_prompt`, `penalty_exempt`, `softcap` or `order`, the call's
    `repetition_penalty` follows those. Embeddings, images and sound are not folded into the seed.
    """
    inner = unwrap(model)
    _adapter_for(inner).attach(inner, {**settings, "tokenizer": tokenizer})
    return model


def detach(model: _Model) -> _Model:
    """Give a model its own sampler back, if it was attached, and return it."""
    inner = unwrap(model)
    _adapter_for(inner).detach(inner)
    return model


def for_transformers(
    seed: Seed = None, *, pad_token_id: int | None = None, **settings: Unpack[SamplerOptions]
) -> LogitsProcessor:
    """A `transformers.LogitsProcessor` that draws each row's token with a `Sampler`.

    `seed` is one integer, or one per prompt; without it, torch's generator gives one.
    `pad_token_id` keeps left padding out of the seed and the penalties.

    It serves one `generate` at a time. Given exactly its last output as the prompt, it continues
    that text. Any other prompt, or `reset()`, starts a new one. A row counts as finished after
    `pad_token_id` or one of `end_tokens`.
    """
    with needs_extra("transformers"):
        from logitkit.integrations.transformers.processor import LogitsProcessor

    return LogitsProcessor(seed, pad_token_id, settings)


def for_mlx(
    seed: int | None = None, *, prompt: Iterable[int] | None = None, **settings: Unpack[Settings]
) -> dict[str, Any]:
    """The `sampler` and `logits_processors` of mlx-lm's `generate` and `stream_generate`.

    Pass both, as in `generate(model, tokenizer, text, **for_mlx(top_p=0.9))`. They serve one
    generation at a time, and any number in turn.

    Args:
        seed: The prompt is folded into it. Without one, each generation is fresh.
        prompt: The whole prompt's token ids. mlx-lm hides those that are in a `prompt_cache`, and
            all but the last with a `draft_model`. The result then serves this prompt alone.
        settings: Those of `Sampler`, under the "mlx" preset.

    mlx-lm's `temp`, `min_tokens_to_keep`, `xtc_special_tokens` and context sizes are named
    `temperature`, `min_keep`, `xtc_exempt` and `penalty_window` here. With `repetition_penalty`, an
    `order` that names "penalties" must begin with it. Your own processors may join the list. The
    result's `["sampler"]` has the latest `seed`, and with `logprobs` a report for each token.
    """
    with needs_extra("mlx"):
        from logitkit.integrations.mlx.sampler import MlxSampler

    sampler = MlxSampler(seed, prompt, settings)
    return {"sampler": sampler, "logits_processors": [sampler.process]}


def logits_view(llm: Llama, row: int | None = -1) -> Logits:
    """The logits of a `llama_cpp.Llama`'s last evaluation, in llama.cpp's own memory.

    `row` counts that evaluation's outputs; `None` gives them all. The next one overwrites them.

    The view is writable, and its memory stays valid while you hold it. If llama.cpp needs a larger
    buffer meanwhile, the `Llama` moves to a new context with a copy of its cache. Drop old views to
    avoid that copy.
    """
    with needs_extra("llama"):
        from logitkit.integrations.llama_cpp.view import llama_logits

    rows = llama_logits(llm)
    return rows if row is None else rows[row]


class _Adapter(Protocol):
    def attach(self, model: Any, settings: dict[str, Any], /) -> None: ...

    def detach(self, model: Any, /) -> None: ...


def _adapter_for(model: object) -> _Adapter:
    """A library that has not been imported has made no model, so none is imported to find out."""
    if (library := sys.modules.get("llama_cpp")) and isinstance(model, library.Llama):
        from logitkit.integrations.llama_cpp import attachment

        return attachment
    if (library := sys.modules.get("transformers")) and isinstance(model, library.GenerationMixin):
        from logitkit.integrations.transformers import attachment as adapter

        return adapter
    raise TypeError(
        "expected a llama_cpp.Llama or a transformers model that can generate, "
        f"got {type(model).__name__}"
    )
