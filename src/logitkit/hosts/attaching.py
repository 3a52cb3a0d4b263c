"""Ways into a model that its own host runs."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from logitkit.extras import needs_extra
from logitkit.hosts.wrappers import unwrap

if TYPE_CHECKING:
    from llama_cpp import Llama

    from logitkit.hosts.llama_cpp.view import Logits
    from logitkit.hosts.transformers.batch import Seed
    from logitkit.hosts.transformers.processor import LogitsProcessor

_Model = TypeVar("_Model")


def attach(model: _Model, **settings: Any) -> _Model:
    """Make a `llama_cpp.Llama` or a transformers model draw with logitkit's kernels, and return it.

    Its methods keep their arguments. `settings` are those of `Sampler` that the host lacks, such as
    `dry_multiplier`. They hold for every call, until another `attach` replaces them. A transformers
    model also takes the `tokenizer` that spells their strings.
    """
    inner = unwrap(model)
    _adapter_for(inner).attach(inner, settings)
    return model


def detach(model: _Model) -> _Model:
    """Give a model its own sampler back, if it was attached, and return it."""
    inner = unwrap(model)
    _adapter_for(inner).detach(inner)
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


def logits_view(llm: Llama, row: int | None = -1) -> Logits:
    """The logits of a `llama_cpp.Llama`'s last evaluation, in llama.cpp's own memory.

    `row` counts that evaluation's outputs; `None` gives them all. The next one overwrites them.
    """
    with needs_extra("llama"):
        from logitkit.hosts.llama_cpp.view import llama_logits

    rows = llama_logits(llm)
    return rows if row is None else rows[row]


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
