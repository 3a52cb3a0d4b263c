"""The prompt of a text, and the request of a line of `--input`."""

import argparse
from collections.abc import Mapping
from typing import Any

from logitkit.decoding.options import GenerationOptions, Request
from logitkit.decoding.prompt import Prompt
from logitkit.sampler.hints import hint

_OPTIONS = {"n", *GenerationOptions.__annotations__} - {"processors", "mask", "explain"}


def as_prompt(text: str, arguments: argparse.Namespace) -> Prompt:
    if arguments.raw:
        return text
    return _with_system([{"role": "user", "content": text}], arguments)


def checked_text(text: str, arguments: argparse.Namespace) -> str:
    if not arguments.raw and not text.strip():
        raise ValueError("the prompt is empty")
    return text


def as_request(line: object, arguments: argparse.Namespace) -> Request:
    """With `--field`, a line is a row of a data set, and its other keys are no options."""
    if isinstance(line, str):
        line = {arguments.field or "prompt": line}
    names = ["prompt", "messages"] if arguments.field is None else [arguments.field]
    if not isinstance(line, dict) or len(found := line.keys() & names) != 1:
        keys = " or ".join(f'"{name}"' for name in names)
        raise ValueError(f"expected a string, or an object with {keys} (--field names another key)")
    prompt = line[key := found.pop()]
    if isinstance(prompt, str) and key != "messages":
        prompt = as_prompt(checked_text(prompt, arguments), arguments)
    elif not isinstance(prompt, list):
        raise TypeError(f'"{key}" must be a {"list" if key == "messages" else "text or a list"}')
    elif prompt and isinstance(prompt[0], Mapping) and prompt[0].get("role") != "system":
        prompt = _with_system(prompt, arguments)
    rest = {name: value for name, value in line.items() if name not in (key, "id")}
    return Request(prompt, **(_checked_options(rest) if arguments.field is None else {}))


def _with_system(messages: list[Any], arguments: argparse.Namespace) -> list[Any]:
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    return system + messages


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - _OPTIONS:
        raise ValueError(
            f'"{name}" is no option{hint(name, _OPTIONS)} (with --field, other keys are left alone)'
        )
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings.
        options["logit_bias"] = {int(token): offset for token, offset in bias.items()}
    return options
