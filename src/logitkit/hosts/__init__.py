"""Programs that run models. Each is an extra, imported when it is first used."""

from __future__ import annotations

import os
import sys
import warnings
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from logitkit.engine import Engine, check_bool
from logitkit.hosts.extras import needs_extra

if TYPE_CHECKING:
    from llama_cpp import Llama
    from torch import device as Device
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from logitkit.hosts.llama_cpp.engine import LlamaEngine
    from logitkit.hosts.llama_cpp.view import Logits
    from logitkit.hosts.transformers.batch import Seed
    from logitkit.hosts.transformers.engine import TransformersEngine
    from logitkit.hosts.transformers.processor import LogitsProcessor

__all__ = ["attach", "detach", "for_transformers", "load", "logits_view"]

_Model = TypeVar("_Model")


def load(
    model: str | os.PathLike[str] | Llama | PreTrainedModel,
    *,
    engine: str | None = None,
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
    device: str | Device | None = None,
    file: str | None = None,
    revision: str | None = None,
    weight_type: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    n_ctx: int | None = None,
    n_batch: int | None = None,
    n_threads: int | None = None,
    n_gpu_layers: int | None = None,
    max_sequences: int | None = None,
    flash_attn: bool | None = None,
    kv_type: str | None = None,
    invariant: bool = False,
) -> Engine:
    """Load a model with llama.cpp or transformers. An option that does not apply raises.

    Args:
        model: A GGUF file; a Hugging Face repo or a folder, with `file`; a repo or folder of
            safetensors, converted once; or a `llama_cpp.Llama`, whose weights are shared and
            whose settings are the defaults. For transformers: a repo, a folder or a loaded model.
        engine: "llama.cpp" or "transformers"; by default the first, unless `model` is the second's.
            transformers takes `revision`, `weight_type` ("f32", the default, "bf16" or "f16"),
            `n_ctx` (for each sequence), `n_batch` and `max_sequences`.
        tokenizer: For transformers: a tokenizer, or its repo or folder. A loaded model needs it.
        device: For transformers: where a repo or folder is loaded. "cpu" (the default), "cuda" or
            "cuda:N". A loaded model runs where it is.
        file: The GGUF file to take from the repo or folder.
        revision: The repo's branch, tag or commit.
        weight_type: What safetensors become: "q8_0" (the default), "f16" or "f32".
        cache_dir: Where conversions are kept; by default `$LOGITKIT_CACHE` or `~/.cache/logitkit`.
        n_ctx: Tokens in the cache, for all sequences together; by default up to 4,096.
        n_batch: Tokens in one pass, and so the most rows from one `feed`; by default 512.
        n_threads: By default, the cores that this process may use; half for single tokens.
        n_gpu_layers: Layers on the GPU; by default (-1) all, if the build has a GPU back end.
        max_sequences: By default 16, or 4 for a recurrent model.
        flash_attn: Off by default.
        kv_type: The cache's type: "f16" (the default), "f32", "bf16" or "q8_0".
        invariant: Choose settings under which logits do not depend on batching, and measure whether
            that holds. `engine.invariant` has the verdict, and a warning says why if it does not.
    """
    check_bool("invariant", invariant)
    if engine not in (None, "llama.cpp", "transformers"):
        raise ValueError(f"engine must be 'llama.cpp' or 'transformers', got {engine!r}")
    torch = sys.modules.get("torch")
    if engine == "transformers" or (not engine and torch and isinstance(model, torch.nn.Module)):
        with needs_extra("transformers"):
            from logitkit.hosts.transformers import loading

        loaded = loading.load_engine(
            model,
            tokenizer,
            device=device,
            file=file,
            revision=revision,
            weight_type=weight_type,
            cache_dir=cache_dir,
            n_ctx=n_ctx,
            n_batch=n_batch,
            n_threads=n_threads,
            n_gpu_layers=n_gpu_layers,
            max_sequences=max_sequences,
            flash_attn=flash_attn,
            kv_type=kv_type,
        )
        return _measured(loaded) if invariant else loaded
    if tokenizer is not None:
        raise ValueError("tokenizer does not apply to llama.cpp: a GGUF holds its own")
    if device is not None:
        raise ValueError("device is for the transformers engine: llama.cpp takes n_gpu_layers")
    with needs_extra("llama"):
        from logitkit.hosts.llama_cpp.context import ContextOptions
        from logitkit.hosts.llama_cpp.loading import load_engine
        from logitkit.hosts.llama_cpp.source import SourceOptions

        opened = load_engine(
            model,
            SourceOptions(file, revision, weight_type, cache_dir),
            ContextOptions(n_ctx, n_batch, n_threads, max_sequences, flash_attn, kv_type),
            n_gpu_layers,
            invariant,
        )
    return _measured(opened) if invariant else opened


def _measured(engine: LlamaEngine | TransformersEngine) -> Engine:
    from logitkit.hosts.invariance import find_variation

    variation = find_variation(engine)
    engine.invariant = variation is None
    if variation:
        warnings.warn(f"{engine.name} is not invariant: {variation}", RuntimeWarning, stacklevel=3)
    return engine


def logits_view(llm: Llama, row: int | None = -1) -> Logits:
    """The logits of a `llama_cpp.Llama`'s last evaluation, in llama.cpp's own memory.

    `row` counts that evaluation's outputs; `None` gives them all. The next one overwrites them.
    """
    with needs_extra("llama"):
        from logitkit.hosts.llama_cpp.view import llama_logits

    rows = llama_logits(llm)
    return rows if row is None else rows[row]


def attach(model: _Model, **settings: Any) -> _Model:
    """Make a `llama_cpp.Llama` or a transformers model draw with logitkit's kernels, and return it.

    Its methods keep their arguments. `settings` are those of `Sampler` that the host lacks, such as
    `dry_multiplier`. They hold for every call, until another `attach` replaces them. A transformers
    model also takes the `tokenizer` that spells their strings.
    """
    _adapter_for(model).attach(model, settings)
    return model


def detach(model: _Model) -> _Model:
    """Give a model its own sampler back, if it was attached, and return it."""
    _adapter_for(model).detach(model)
    return model


def for_transformers(
    seed: Seed = None, *, pad_token_id: int | None = None, **settings: Any
) -> LogitsProcessor:
    """A `transformers.LogitsProcessor` that draws each row's token with a `Sampler`.

    `seed` is one integer, or one per prompt; without it, torch's generator gives one.
    `pad_token_id` keeps left padding out of the seed and the penalties.
    """
    with needs_extra("transformers"):
        from logitkit.hosts.transformers.processor import LogitsProcessor

    return LogitsProcessor(seed, pad_token_id, settings)


class _Adapter(Protocol):
    def attach(self, model: Any, settings: dict[str, Any], /) -> None: ...

    def detach(self, model: Any, /) -> None: ...


def _adapter_for(model: object) -> _Adapter:
    """A host that has not been imported has made no model, so none is imported to find out."""
    if (host := sys.modules.get("llama_cpp")) and isinstance(model, host.Llama):
        from logitkit.hosts.llama_cpp import attachment

        return attachment
    if (host := sys.modules.get("transformers")) and isinstance(model, host.GenerationMixin):
        from logitkit.hosts.transformers import attachment as adapter

        return adapter
    raise TypeError(
        "expected a llama_cpp.Llama or a transformers model that can generate, "
        f"got {type(model).__name__}"
    )
