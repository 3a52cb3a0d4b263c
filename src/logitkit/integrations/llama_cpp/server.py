"""llama-cpp-python's own OpenAI-compatible server, with its models attached."""

import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llama_cpp
import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from llama_cpp.server import app as stock
from llama_cpp.server.errors import ErrorResponse, RouteErrorHandler
from llama_cpp.server.model import LlamaProxy
from llama_cpp.server.settings import ModelSettings, ServerSettings
from llama_cpp.server.types import CreateChatCompletionRequest, CreateCompletionRequest
from pydantic import BaseModel, BeforeValidator

from logitkit.engines.llama_cpp.context import ContextOptions, choose_settings
from logitkit.engines.llama_cpp.loading import open_model
from logitkit.engines.llama_cpp.source import SourceOptions
from logitkit.integrations.llama_cpp.attachment import attach
from logitkit.integrations.llama_cpp.private_api import API
from logitkit.kernels import LogitsError

# Fields of OpenAI's API that have no bearing on the text.
_WITHOUT_EFFECT = {
    *("stream_options", "metadata", "store", "service_tier", "parallel_tool_calls"),
    *("safety_identifier", "prompt_cache_key"),
}


def serve(
    models: Sequence[ModelSettings],
    settings: Mapping[str, Any],
    listener: socket.socket,
    origins: Sequence[str],
    on_ready: Callable[[], None],
) -> None:
    """Run until a signal ends it. It patches the stock server, so it needs its own process."""
    if "CONFIG_FILE" in os.environ:
        raise ValueError("unset CONFIG_FILE: the server would load its models in place of these")
    API.require(LlamaProxy, "load_llama_from_model_settings")
    API.require(RouteErrorHandler, "error_message_wrapper", "pattern_and_formatters")
    API.require(stock, "get_event_publisher")
    _attach_on_load(settings)
    _report_errors()
    _stream_through_overrides()
    _accept_token_prompts()
    _refuse_ignored_fields([each.model_alias or each.model for each in models])
    # By default, a new request silently cuts off the stream before it. Here it waits.
    app = stock.create_app(None, ServerSettings(interrupt_requests=False), list(models))
    _allow_only(app, origins)
    on_ready()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def describe_model(
    name: str,
    *,
    file: str | None,
    revision: str | None,
    weight_type: str | None,
    cache_dir: str | None,
    n_gpu_layers: int | None,
    **context: Any,
) -> ModelSettings:
    """What makes the server load a model as `load` would. One that cannot be loaded raises now."""
    options = ContextOptions(**context)
    model = open_model(name, SourceOptions(file, revision, weight_type, cache_dir), n_gpu_layers)
    params, length = choose_settings(model, options)
    return ModelSettings(
        model=str(model.path),
        model_alias=name,
        n_gpu_layers=-1 if n_gpu_layers is None else n_gpu_layers,
        n_ctx=length,
        flash_attn=params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
        logits_all=False,
        verbose=False,
        **{
            field: getattr(params, field)
            for field in ("n_batch", "n_ubatch", "n_threads", "n_threads_batch", "type_k", "type_v")
        },
    )


def _attach_on_load(settings: Mapping[str, Any]) -> None:
    load = LlamaProxy.load_llama_from_model_settings

    def load_attached(model: ModelSettings) -> llama_cpp.Llama:
        attach(llm := load(model), dict(settings))
        # The stock server answers with this when a request names no model.
        llm.model_path = model.model_alias or model.model
        return llm

    setattr(LlamaProxy, load.__name__, staticmethod(load_attached))


def _stream_through_overrides() -> None:
    """For a stream, the stock server calls the method of `Llama`, and not the model's own."""
    publish = stock.get_event_publisher

    async def publish_attached(*, llama_call: Any, **request: Any) -> None:
        def call(llm: llama_cpp.Llama, **given: Any) -> Any:
            return getattr(llm, llama_call.__name__)(**given)

        await publish(llama_call=call, **request)

    stock.get_event_publisher = publish_attached  # type: ignore[assignment]


def _accept_token_prompts() -> None:
    """Evaluation harnesses send ids, which the stock server takes for a batch of prompts."""

    def batched(prompt: Any) -> Any:
        if not isinstance(prompt, list) or not prompt:
            return prompt
        if isinstance(prompt[0], int):
            return [prompt]
        if len(prompt) > 1:
            raise ValueError(f"send one prompt in a request, not {len(prompt)}")
        return prompt

    field: Any = CreateCompletionRequest.model_fields["prompt"]
    field.annotation = str | list[int] | list[str] | list[list[int]]
    field.metadata.append(BeforeValidator(batched))
    CreateCompletionRequest.model_rebuild(force=True)


def _refuse_ignored_fields(names: Sequence[str]) -> None:
    """The stock server ignores them, and answers a wrong name with its first model."""

    def checked_dump(request: Any, **options: Any) -> dict[str, Any]:
        if len(names) > 1 and request.model and request.model not in names:
            raise ValueError(f"model must be one of {', '.join(names)}, got {request.model!r}")
        fields = BaseModel.model_dump(request, **options)
        extra = {name: fields.pop(name) for name in request.model_extra}
        if (limit := extra.pop("max_completion_tokens", None)) is not None:
            if type(limit) is not int or limit < 1:
                raise ValueError(f"max_completion_tokens must be at least 1, got {limit!r}")
            fields["max_tokens"] = limit
        counts = {name: getattr(request, name, 1) for name in ("n", "best_of")}
        extra |= {name: count for name, count in counts.items() if count != 1}
        for name, value in extra.items():
            if value is not None and name not in _WITHOUT_EFFECT:
                raise ValueError(f"this server does not support {name}={value!r:.60}")
        return fields

    request_types: list[Any] = [CreateCompletionRequest, CreateChatCompletionRequest]
    for request_type in request_types:
        request_type.model_config["extra"] = "allow"
        request_type.model_dump = checked_dump
        request_type.model_rebuild(force=True)


def _report_errors() -> None:
    """The stock server answers a bad argument with 500, or drops the stream."""
    describe, publish = RouteErrorHandler.error_message_wrapper, stock.get_event_publisher

    def describe_error(route: Any, error: Exception, body: Any = None) -> tuple[int, ErrorResponse]:
        known = RouteErrorHandler.pattern_and_formatters
        if isinstance(error, RequestValidationError):
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            error = ValueError("; ".join(faults))
        if not _is_the_clients(error) or any(pattern.search(str(error)) for pattern in known):
            return describe(route, error, body)
        return 400, {
            "message": str(error),
            "type": "invalid_request_error",
            "param": None,
            "code": None,
        }

    async def publish_with_errors(*, inner_send_chan: Any, **request: Any) -> None:
        async with inner_send_chan.clone() as channel:  # The stock server closes its end.
            try:
                await publish(inner_send_chan=inner_send_chan, **request)
            except Exception as error:
                _, message = describe_error(RouteErrorHandler, error, request["body"])
                await channel.send({"data": json.dumps({"error": message})})

    setattr(RouteErrorHandler, describe.__name__, describe_error)
    setattr(stock, publish.__name__, publish_with_errors)


def _is_the_clients(error: Exception) -> bool:
    return isinstance(error, ValueError) and not isinstance(error, LogitsError)


def _allow_only(app: FastAPI, origins: Sequence[str]) -> None:
    """The stock server lets every web page that the user visits call the server."""
    for middleware in app.user_middleware:
        if middleware.cls is CORSMiddleware:  # type: ignore[comparison-overlap]
            middleware.kwargs["allow_origins"] = list(origins)
