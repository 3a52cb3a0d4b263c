"""Models inside PEFT's, `torch.compile`'s and data-parallel wrappers."""

import sys
from typing import Any


def unwrap(model: Any) -> Any:
    """The innermost model. LoRA and its kin are layers within that, so they stay in effect."""
    return wrappers_of(model)[-1]


def wrappers_of(model: Any) -> list[Any]:
    """From the outermost object to the model. A library that was not imported has made none."""
    torch, peft = sys.modules.get("torch"), sys.modules.get("peft")
    if not torch or not isinstance(model, torch.nn.Module):
        return [model]
    if "_orig_mod" in model._modules:
        inner = model._orig_mod
    elif peft and isinstance(model, peft.PeftModel):
        inner = model.get_base_model()
    elif peft and isinstance(model, peft.PeftMixedModel):
        inner = model.base_model.model
    elif isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        inner = model.module
    else:
        return [model]
    return [model, *wrappers_of(inner)]


def unwrap_for_passes(model: Any) -> Any:
    """As `unwrap`, for a caller that runs the model itself and so bypasses the wrappers."""
    wrappers = wrappers_of(model)
    for each in wrappers:
        for config in getattr(each, "peft_config", {}).values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    f"this {config.peft_type.value} adapter acts on the prompt, and logitkit runs "
                    "only adapters that act on layers, such as LoRA: attach to the model instead"
                )
    return wrappers[-1]
