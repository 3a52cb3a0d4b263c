"""`attach` and `detach` for a transformers model.

transformers looks its loop up on the model's class, so an attached model changes to a subclass.
That has the same names, by which transformers saves a model, checks a pipeline and records outputs.
"""

import copy
import functools
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin

from logitkit.engines.transformers.devices import require_kernels
from logitkit.integrations.transformers import arguments, batch, strings
from logitkit.integrations.transformers.private_api import check_private_api
from logitkit.integrations.transformers.step import SamplingProcessor, TrackedCriteria
from logitkit.sampler import Sampler
from logitkit.sampler.settings import copy_settings


@dataclass
class _Call:
    """One `generate`, which hands nothing of ours down to its loop."""

    settings: Mapping[str, Any]
    seed: int | list[int] | None = None
    inputs: torch.Tensor | None = None
    reached_loop: bool = False

    def leave_to_transformers(self, mode: str) -> None:
        if unused := [*(["seed"] if self.seed is not None else []), *self.settings]:
            raise ValueError(
                f"{unused[0]} cannot take effect in {mode}, which stays with transformers: "
                "leave it out, or detach the model"
            )


_current: ContextVar[_Call] = ContextVar("logitkit_generate")


class _Attached:
    _logitkit_stock_class: Any
    _logitkit_settings: Mapping[str, Any] = {}
    config: Any
    device: torch.device

    @functools.wraps(GenerationMixin.generate, assigned=("__doc__",))
    def generate(self, *positional: Any, seed: batch.Seed = None, **given: Any) -> Any:
        call = _Call(self._logitkit_settings, batch.checked_seed(seed))
        token = _current.set(call)
        try:
            result = self._logitkit_stock_class.generate(self, *positional, **given)
        finally:
            _current.reset(token)
        if not call.reached_loop:
            call.leave_to_transformers("a custom or paged decoding loop")
        return result

    def _validate_generation_mode(self, generation_mode: Any, *rest: Any, **given: Any) -> Any:
        if generation_mode not in ("greedy_search", "sample"):
            _call_of(self).leave_to_transformers(generation_mode.value.replace("_", " "))
        stock = self._logitkit_stock_class._validate_generation_mode
        return stock(self, generation_mode, *rest, **given)

    def _get_logits_processor(self, *positional: Any, **given: Any) -> Any:
        _call_of(self).inputs = given.get("encoder_input_ids")
        return self._logitkit_stock_class._get_logits_processor(self, *positional, **given)

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **given: Any,
    ) -> Any:
        call, config = _call_of(self), generation_config
        call.reached_loop = True
        loop = functools.partial(self._logitkit_stock_class._sample, self, input_ids, **given)
        if config.is_assistant:  # Drafts belong to another model's assisted generation.
            return loop(logits_processor, stopping_criteria, config)
        # transformers moves the logits to where the ids are.
        require_kernels(input_ids.device, "input_ids")

        mask, encoded = given.get("attention_mask"), None
        if self.config.is_encoder_decoder:
            encoded = _encoded_prompts(call.inputs, mask, len(input_ids))
            mask = given.get("decoder_attention_mask")
        seed = call.seed
        if seed is None:
            seed = batch.seed_from_torch() if config.do_sample else 0
        prompts = batch.prompts_of(input_ids, mask)
        make_samplers = functools.partial(
            batch.make_samplers,
            seed=seed,
            prompts=prompts,
            copies=config.num_return_sequences or 1,
            encoded=encoded,
        )
        padded = any(len(prompt) < input_ids.shape[1] for prompt in prompts)
        plan = arguments.plan_call(logits_processor, config, call.settings, padded=padded)
        stops = TrackedCriteria(stopping_criteria, len(input_ids), input_ids.device)
        keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        greedy = copy.copy(config)
        greedy.do_sample = False
        return loop(
            SamplingProcessor(plan, make_samplers, stops, keeps_scores=keeps_scores), stops, greedy
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_attached, (self._logitkit_stock_class,), self.__getstate__()


def attach(model: Any, settings: dict[str, Any], /) -> None:
    check_private_api()
    stock_class: Any = getattr(model, "_logitkit_stock_class", type(model))
    if stock_class._sample is not GenerationMixin._sample or "generate" in vars(model):
        raise TypeError(f"this {stock_class.__name__} has a decoding loop of its own")
    # Offloaded weights are on "meta" between their turns.
    if model.device.type != "meta":
        require_kernels(model.device, "the model")
    settings = {name: value for name, value in settings.items() if value is not None}
    arguments.check_attached_settings(settings)
    tokenizer = settings.pop("tokenizer", None)
    settings = copy_settings(strings.in_tokens(settings, tokenizer, model.name_or_path))
    Sampler(preset="transformers", **settings)  # Bad settings raise now.
    model._logitkit_settings = settings
    model.__class__ = _attached_class(stock_class)


def detach(model: Any, /) -> None:
    if isinstance(model, _Attached):
        vars(model).pop("_logitkit_settings", None)
        model.__class__ = model._logitkit_stock_class


def _call_of(model: _Attached) -> _Call:
    """Some callers go past `generate`, to transformers' own."""
    return _current.get(None) or _Call(model._logitkit_settings)


def _encoded_prompts(
    inputs: torch.Tensor | None, mask: torch.Tensor | None, rows: int
) -> list[batch.Prompt] | None:
    """An encoder's tokens for each row. Sound, images and embeddings have none."""
    if inputs is None or inputs.ndim != 2 or inputs.is_floating_point() or rows % len(inputs):
        return None
    return batch.prompts_of(inputs.repeat_interleave(rows // len(inputs), dim=0), mask)


@functools.cache
def _attached_class(stock_class: type) -> type:
    names = {name: getattr(stock_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = names | {"_logitkit_stock_class": stock_class}
    return type(stock_class.__name__, (_Attached, stock_class), members)


def _new_attached(stock_class: type) -> Any:
    return object.__new__(_attached_class(stock_class))
