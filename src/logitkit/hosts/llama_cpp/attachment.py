"""`attach` and `detach` for a `Llama`.

An attached `Llama` changes to a subclass of its class. Wrappers stored on the object would refer
to it, and `del llm` would no longer free the model.
"""

import contextlib
import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from llama_cpp import Llama, LogitsProcessorList

from logitkit.decoding.drawing import settings_in_tokens
from logitkit.hosts.llama_cpp import arguments, hooks
from logitkit.hosts.llama_cpp.attached_sampler import AttachedSampler, Bias
from logitkit.hosts.llama_cpp.completion import Completion, check_prompt
from logitkit.hosts.llama_cpp.grammar import Grammar, gbnf_of
from logitkit.hosts.llama_cpp.native import Handle, require_open
from logitkit.hosts.llama_cpp.reports import every_row, has_room_in_scores
from logitkit.hosts.llama_cpp.vocabulary import Vocabulary
from logitkit.sampler import Sampler
from logitkit.sampler.settings import own_copy

_Tokens = Generator[int, Sequence[int] | None, None]


@dataclass(frozen=True)
class _Attachment:
    stock_class: type[Llama]
    vocabulary: Vocabulary
    """It does not keep the model alive: see that the `Llama` is open before each use."""
    settings: dict[str, Any]


class _Attached(Llama):
    _logitkit: _Attachment
    _sampler: Any

    def _init_sampler(self, **given: Any) -> AttachedSampler:  # type: ignore[override]
        require_open(self)
        settings = arguments.settings_of(given, self.last_n_tokens_size) | self._logitkit.settings
        if not given["penalize_nl"]:
            newline = [token for token in [self.token_nl()] if token >= 0]
            settings["penalty_exempt"] = [*settings.get("penalty_exempt", ()), *newline]
        processors = _listed(given["logits_processor"])
        if processors and isinstance(processors[-1], Bias):
            settings["logit_bias"] = processors.pop().offsets
        sampler = Sampler(arguments.seed_of(self._seed), **settings)
        gbnf = "" if given["grammar"] is None else gbnf_of(given["grammar"])
        grammar = Grammar(self._logitkit.vocabulary, gbnf) if gbnf else None
        return AttachedSampler(self, sampler, processors, grammar)

    @functools.wraps(Llama.sample)
    def sample(self, *positional: Any, **given: Any) -> int:
        require_open(self)
        in_use = self._sampler
        # A sampler left from before `attach` would override these arguments. Streams give `idx`.
        if given.get("idx") is None:
            self._sampler = None
        try:
            return int(super().sample(*positional, **given))
        finally:
            self._sampler = in_use

    @functools.wraps(Llama.generate)
    def generate(self, *positional: Any, **given: Any) -> _Tokens:
        return _with_own_sampler(self, super().generate(*positional, **given))

    @functools.wraps(Llama.eval)
    def eval(self, tokens: Sequence[int]) -> None:
        # Under `draft_model` the host stores every row, but makes room only given `logits_all`.
        overflows = self._logits_all and not has_room_in_scores(self, len(tokens))
        with every_row(self, len(tokens)) if overflows else contextlib.nullcontext():
            super().eval(tokens)

    @functools.wraps(Llama.create_chat_completion)
    def create_chat_completion(self, *positional: Any, **given: Any) -> Any:
        # Without a count, the host ignores `logprobs`.
        if given.get("logprobs") and given.get("top_logprobs") is None:
            given["top_logprobs"] = 0
        return super().create_chat_completion(*positional, **given)

    def _create_completion(self, prompt: str | list[int], *positional: Any, **given: Any) -> Any:
        require_open(self)
        check_prompt(self, prompt)
        # Given a bias and processors, the host drops both.
        if (bias := given.pop("logit_bias", None)) is not None:
            processors = _listed(given.get("logits_processor"))
            given["logits_processor"] = LogitsProcessorList([*processors, Bias(bias)])
        plain: Any = given | {"logprobs": None, "echo": False}
        chunks: Any = super()._create_completion(prompt, *positional, **plain)
        if given.get("logprobs") is not None or given.get("echo"):
            chunks = Completion(self, self._logitkit.vocabulary, prompt, given).added_to(chunks)
        return _while_open(self, chunks)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self._logitkit.stock_class, self.__getstate__(), self._logitkit.settings)  # type: ignore[no-untyped-call]


def attach(llm: Llama, settings: dict[str, Any], /) -> None:
    _require_hooks(llm)
    require_open(llm)
    settings = {name: value for name, value in settings.items() if value is not None}
    arguments.check_attached_settings(settings)
    if isinstance(llm, _Attached):
        stock_class, vocabulary = llm._logitkit.stock_class, llm._logitkit.vocabulary
    else:
        stock_class, vocabulary = type(llm), Vocabulary(Handle(llm._model.model))
    settings = own_copy(settings_in_tokens(vocabulary, settings))
    Sampler(preset="llama.cpp", **settings)
    vars(llm)["_logitkit"] = _Attachment(stock_class, vocabulary, settings)
    llm.__class__ = _attached_class(stock_class)  # type: ignore[arg-type]


def detach(llm: Llama, /) -> None:
    if isinstance(llm, _Attached):
        llm.__class__ = vars(llm).pop("_logitkit").stock_class


def _require_hooks(llm: Llama) -> None:
    hooks.require_parameters(Llama, "_init_sampler", arguments.SAMPLER_ARGUMENTS, only=True)
    hooks.require_parameters(
        Llama, "_create_completion", arguments.COMPLETION_ARGUMENTS, only=False
    )
    hooks.require(llm, "_sampler", "_seed", "_requires_eval", "_n_vocab", "_model", "_ctx")
    hooks.require(llm, "_logits_all", "_batch")
    hooks.require_parameters(type(llm._batch), "set_batch", ["logits_all"], only=False)
    hooks.require(llm._model, "model")
    hooks.require(llm._ctx, "ctx")


@functools.cache
def _attached_class(stock_class: type) -> type[Llama]:
    return type(f"Attached{stock_class.__name__}", (_Attached, stock_class), {})


def _revive(stock_class: type[Llama], state: Any, settings: dict[str, Any]) -> Llama:
    llm = stock_class.__new__(stock_class)
    llm.__setstate__(state)  # type: ignore[no-untyped-call]
    attach(llm, {name: value for name, value in settings.items() if name != "end_tokens"})
    return llm


def _listed(processors: Any) -> list[Any]:
    if processors is None:
        return []
    return list(processors) if hasattr(processors, "__iter__") else [processors]


def _with_own_sampler(llm: Any, tokens: _Tokens) -> _Tokens:
    """The host keeps a call's sampler on the `Llama`, for good. Here it stays with the call.

    So none is left behind by `detach`, and a stream that has begun ends as it began.
    """
    sampler = sent = None
    while True:
        require_open(llm)
        llm._sampler = sampler
        try:
            token = tokens.send(sent)
        except StopIteration:
            return
        finally:
            sampler, llm._sampler = llm._sampler, None
        sent = yield token


def _while_open(llm: Llama, chunks: Any) -> Generator[Any, None, None]:
    """The host would read the freed model."""
    require_open(llm)
    for chunk in chunks:
        yield chunk
        require_open(llm)
