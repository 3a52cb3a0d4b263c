"""From the harness's `--model_args` to an engine."""

from typing import Any

from logitkit.checks import refuse_options
from logitkit.decoding.fusion import fuse
from logitkit.engine import Engine
from logitkit.engines.loading import load

_FUSION_OPTIONS = ("weights", "mode", "plausibility", "fallback")


def engine_of(pretrained: Any, max_length: int | None, options: dict[str, Any]) -> Engine:
    device = options.pop("device", None)
    if isinstance(pretrained, Engine):
        refuse_options("an engine that is already loaded", **options)
        return pretrained
    fusion = {name: options.pop(name) for name in _FUSION_OPTIONS if name in options}
    if max_length is not None:
        options.setdefault("n_ctx", max_length)
    if options.get("weight_type") == "f32" and options.get("engine") != "transformers":
        options.setdefault("kv_type", "f32")  # A float16 cache would undo the weights' precision.
    options |= _device_options(device, options.get("engine"))
    models = _listed(pretrained)
    if len(models) == 1:
        refuse_options("a single model", **fusion)
        return load(models[0], **options)
    if "weights" in fusion:
        fusion["weights"] = [float(each) for each in _listed(fusion["weights"])]
    return fuse([load(model, **options) for model in models], **fusion)


def _listed(value: Any) -> list[Any]:
    """The harness splits its arguments at commas, so a list is written with semicolons."""
    if isinstance(value, str):
        return value.split(";")
    return list(value) if isinstance(value, list | tuple) else [value]


def _device_options(device: str | None, engine: str | None) -> dict[str, Any]:
    """The harness passes "cuda:0" unless it is told otherwise, on any machine."""
    if engine != "transformers":
        return {"n_gpu_layers": 0} if device == "cpu" else {}
    import torch

    return {} if device == "cuda:0" and not torch.cuda.is_available() else {"device": device}
