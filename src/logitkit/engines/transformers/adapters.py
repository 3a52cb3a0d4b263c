"""The folders and repos of PEFT adapters, such as LoRA."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from logitkit.engines.wrappers import unwrap_for_passes
from logitkit.extras import needs_extra


def find_file(place: str, name: str, revision: str | None) -> str | None:
    return cached_file(place, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def base_of_adapter(place: str, revision: str | None) -> tuple[str, str | None] | None:
    """The model that an adapter is for, and its revision. None if this is a model itself."""
    if not Path(place).is_dir() and find_file(place, "config.json", revision):
        return None
    file = find_file(place, "adapter_config.json", revision)
    if file is None or any(Path(file).parent.glob("model*.safetensors")):
        return None
    config = json.loads(Path(file).read_bytes())
    if not (base := config.get("base_model_name_or_path")):
        raise ValueError(f"the adapter {place} names no base model: load it with PEFT, and pass it")
    return base, config.get("revision")


def with_adapter(
    model: PreTrainedModel, place: str, revision: str | None, token_count: int
) -> PreTrainedModel:
    """`token_count` is the tokenizer's, to which training may have added."""
    with needs_extra("peft"):
        import peft

    has_tokenizer = find_file(place, "tokenizer_config.json", revision)
    if has_tokenizer and token_count > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(token_count, mean_resizing=False)
    config: Any = peft.PeftConfig.from_pretrained(place, revision=revision)
    config.inference_mode = True
    adapted = peft.PeftModel(model, config)
    unwrap_for_passes(adapted)
    report = adapted.load_adapter(place, "default", revision=revision, torch_device="cpu")
    if report.missing_keys:  # They would keep their initial values, which change nothing.
        raise ValueError(f"the adapter {place} lacks weights for {min(report.missing_keys)}")
    if find_file(place, "generation_config.json", revision):
        model.generation_config = GenerationConfig.from_pretrained(
            place, revision=revision or "main"
        )
    model.train(False)
    return model
