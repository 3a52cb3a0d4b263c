"""From the arguments of `load` to a transformers engine."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from logitkit.checks import check_bool, check_integer, refuse_options
from logitkit.engine import MAX_SEQUENCES
from logitkit.engines.limits import (
    DEFAULT_N_BATCH,
    DEFAULT_N_CTX,
    DEFAULT_SEQUENCES,
    MAX_BATCH,
    check_batch,
)
from logitkit.engines.transformers.adapters import base_of_adapter, find_file, with_adapter
from logitkit.engines.transformers.devices import checked_device
from logitkit.engines.transformers.engine import Capture, Limits, TransformersEngine
from logitkit.engines.transformers.runner import count_layers, trained_length
from logitkit.engines.wrappers import unwrap_for_passes

_WEIGHT_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def load_engine(
    model: object,
    tokenizer: object,
    *,
    revision: str | None,
    weight_type: str | None,
    device: object,
    n_ctx: int | None,
    n_batch: int | None,
    max_sequences: int | None,
    cuda_graphs: bool | None,
    compile: bool | None,
    **others: object,
) -> TransformersEngine:
    refuse_options("the transformers engine", **others)
    for option, value in ("cuda_graphs", cuda_graphs), ("compile", compile):
        if value is not None:
            check_bool(option, value)
    if compile and cuda_graphs is False:
        raise ValueError("compile applies to the passes that are captured, so it needs cuda_graphs")
    capture = Capture(cuda_graphs, bool(compile))
    # A PEFT model may have a generation config of its own.
    generation_config = getattr(model, "generation_config", None)
    if isinstance(model := unwrap_for_passes(model), PreTrainedModel):
        refuse_options(
            "a model that is already loaded",
            revision=revision,
            weight_type=weight_type,
            device=device,
        )
        if tokenizer is None:
            raise TypeError("a transformers model needs its tokenizer: pass tokenizer=")
        name = model.name_or_path or type(model).__name__
        limits = _limits(model.config, name, model.device, n_ctx, n_batch, max_sequences)
        return TransformersEngine(
            model, load_tokenizer(tokenizer), name, limits, generation_config, capture
        )
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            "model must be a folder, a Hugging Face repo or a transformers model, "
            f"got {type(model).__name__}"
        )
    if weight_type not in (None, *_WEIGHT_TYPES):
        raise ValueError(
            f"weight_type must be one of {', '.join(_WEIGHT_TYPES)} for transformers, "
            f"got {weight_type!r}"
        )
    target = checked_device("cpu" if device is None else device)

    name, place = os.fspath(model), _place(model, revision)
    # What can be refused without the weights is refused before they are downloaded.
    base = base_of_adapter(place, revision)
    source, version = (_place(*base), base[1]) if base else (place, revision)
    config = _config(source, version)
    count_layers(config, name)
    limits = _limits(config, name, target, n_ctx, n_batch, max_sequences)
    if tokenizer is not None:
        tokenizer = load_tokenizer(tokenizer)
    elif base and not find_file(place, "tokenizer_config.json", revision):
        tokenizer = load_tokenizer(source, version)
    else:
        tokenizer = load_tokenizer(model, revision)
    # Some models that also take images, such as mistral3, are listed only as that.
    kind = type(config)
    takes_images = (
        kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    loader: Any = AutoModelForImageTextToText if takes_images else AutoModelForCausalLM
    loaded, report = loader.from_pretrained(
        source,
        revision=version,
        dtype=_WEIGHT_TYPES[weight_type or "f32"],
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ValueError(f"{name} lacks weights that {type(loaded).__name__} needs: {min(missing)}")
    if base:
        loaded = with_adapter(loaded, place, revision, len(tokenizer))
    return TransformersEngine(
        loaded.to(target), tokenizer, name, limits, loaded.generation_config, capture
    )


def _place(source: str | os.PathLike[str], revision: str | None) -> str:
    if not (name := os.fspath(source)):
        raise ValueError("the model's name is empty")
    path = Path(name).expanduser()
    if path.is_dir():
        refuse_options("a folder", revision=revision)
        return str(path)
    if path.is_file() or path.suffix == ".gguf":
        raise ValueError(f"the transformers engine takes a folder or a repo, not the file {name}")
    if not isinstance(source, str) or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no folder at {path}")
    return name


def _config(place: str, revision: str | None) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            place, revision=revision, trust_remote_code=False
        )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        # transformers' message advises an option that `load` does not have.
        raise ValueError(f"{place} needs code of its own, which logitkit never runs") from None
    return config


def load_tokenizer(source: object, revision: str | None = None) -> PreTrainedTokenizerBase:
    if isinstance(source, PreTrainedTokenizerBase):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "tokenizer must be a transformers tokenizer, a folder or a Hugging Face repo, "
            f"got {type(source).__name__}"
        )
    place = _place(source, revision)
    # AutoTokenizer rebuilds the steps of tokenizer.json from a class, and may lose some.
    has_json = find_file(place, "tokenizer.json", revision)
    loader: Any = TokenizersBackend if has_json else AutoTokenizer
    tokenizer: PreTrainedTokenizerBase = loader.from_pretrained(
        place, revision=revision, trust_remote_code=False
    )
    if tokenizer.vocab_size <= len(
        tokenizer.all_special_ids
    ):  # Made up by transformers, from no file.
        raise ValueError(f"{place} has no tokenizer: pass tokenizer=")
    return tokenizer


def _usual_batch(device: torch.device) -> int:
    """On a GPU, Python's launches outlast a short pass, so passes are as long as memory allows."""
    if device.type != "cuda":
        return DEFAULT_N_BATCH
    return 8192 if torch.cuda.get_device_properties(device).total_memory > 32 * 2**30 else 2048


def _limits(
    config: PreTrainedConfig,
    name: str,
    device: torch.device,
    n_ctx: int | None,
    n_batch: int | None,
    max_sequences: int | None,
) -> Limits:
    longest = trained_length(config)
    context = min(longest, DEFAULT_N_CTX) if n_ctx is None else n_ctx
    batch = _usual_batch(device) if n_batch is None else n_batch
    batch = check_integer("n_batch", batch, 1, MAX_BATCH)
    sequences = min(batch, DEFAULT_SEQUENCES) if max_sequences is None else max_sequences
    sequences = check_integer("max_sequences", sequences, 1, MAX_SEQUENCES)
    check_batch(batch, sequences)
    return Limits(check_integer(f"n_ctx for {name}", context, 1, longest), sequences, batch)
