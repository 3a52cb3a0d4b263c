"""Choosing the library that runs a model."""

from __future__ import annotations

import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from logitkit.checks import check_bool, refuse_options
from logitkit.engine import LoadedEngine
from logitkit.engines.invariance import find_variation
from logitkit.extras import needs_extra
from logitkit.kernels import usable_cores

if TYPE_CHECKING:
    from llama_cpp import Llama
    from torch import device as Device
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from logitkit.engines.llama_cpp.engine import LlamaEngine
    from logitkit.engines.transformers.engine import TransformersEngine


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
    cuda_graphs: bool | None = None,
    compile: bool | None = None,
) -> LoadedEngine:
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
        n_ctx: Tokens in the cache, for all sequences together. By default a sequence holds up to
            4,096, and the cache four such sequences, as far as they fit into 1 GiB.
        n_batch: Tokens in one pass, and so the most rows from one `feed`; by default 512, and
            more for transformers on a GPU.
        n_threads: By default, the cores that this process may use; half for single tokens.
        n_gpu_layers: Layers on the GPU; by default (-1) all, if the build has a GPU back end.
        max_sequences: By default 64, or 8 for a recurrent model.
        flash_attn: By default on, where llama.cpp supports it, unless `kv_type` is "f32".
        kv_type: The cache's type: "f16" (the default), "f32", "bf16" or "q8_0".
        invariant: Choose settings under which logits do not depend on batching, and measure whether
            that holds. `engine.invariant` has the verdict, and a warning says why if it does not.
        cuda_graphs: For transformers on a GPU: whether short passes are CUDA graphs. By default
            they are if the model can be captured, and `engine.why_eager` says why if it cannot.
        compile: Run those passes through `torch.compile`, which makes `load` take a minute longer.

    A local path wins over a repo of the same name, and a split GGUF is named by its first part. A
    shared `Llama` keeps its own cache, and the engine raises after `llm.close()`. With llama.cpp,
    `engine.path` is the GGUF file. `invariant=True` turns on flash attention with a "q8_0" cache,
    or "bf16", and keeps its verdict in `cache_dir`. The transformers engine runs a compiled model
    uncompiled, and a model that also takes images on text alone.
    """
    check_bool("invariant", invariant)
    if engine not in (None, "llama.cpp", "transformers"):
        raise ValueError(f"engine must be 'llama.cpp' or 'transformers', got {engine!r}")
    if engine == "transformers" or (engine is None and _needs_transformers(model, file)):
        with needs_extra("transformers"):
            from logitkit.engines.transformers import loading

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
            cuda_graphs=cuda_graphs,
            compile=compile,
        )
        return _with_verdict(loaded, find_variation(loaded)) if invariant else loaded
    if tokenizer is not None:
        raise ValueError("tokenizer does not apply to llama.cpp: a GGUF holds its own")
    if device is not None:
        raise ValueError("device is for the transformers engine: llama.cpp takes n_gpu_layers")
    refuse_options("llama.cpp", cuda_graphs=cuda_graphs, compile=compile)
    with needs_extra("llama"):
        from logitkit.engines.llama_cpp.context import ContextOptions
        from logitkit.engines.llama_cpp.loading import load_engine
        from logitkit.engines.llama_cpp.source import SourceOptions
        from logitkit.engines.llama_cpp.verdicts import cached_variation

        source = SourceOptions(file, revision, weight_type, cache_dir)
        context = ContextOptions(n_ctx, n_batch, n_threads, max_sequences, flash_attn, kv_type)
        opened = load_engine(model, source, context, n_gpu_layers, invariant)
    if not invariant:
        return opened
    measure = partial(find_variation, opened)
    # A Llama has settings that its path does not tell, so its verdict is not kept.
    if not isinstance(model, str | os.PathLike):
        return _with_verdict(opened, measure())
    options = (context, n_gpu_layers, usable_cores())
    return _with_verdict(opened, cached_variation(opened.path, options, cache_dir, measure))


def _needs_transformers(model: object, file: str | None) -> bool:
    """A model in memory, or the folder of a PEFT adapter."""
    if isinstance(model, str | os.PathLike):
        folder = Path(model).expanduser()
        has_weights = file is not None or any(folder.glob("model*.safetensors"))
        return (folder / "adapter_config.json").is_file() and not has_weights
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _with_verdict(engine: LlamaEngine | TransformersEngine, variation: str | None) -> LoadedEngine:
    engine.invariant = variation is None
    if variation:
        warnings.warn(f"{engine.name} is not invariant: {variation}", RuntimeWarning, stacklevel=3)
    return engine
