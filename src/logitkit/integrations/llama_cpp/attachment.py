"""`attach` and `detach` for a `Llama`.

An attached `Llama` changes to a subclass of its class. Wrappers stored on the object would refer
to it, and `del llm` would no longer free the model.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llama_cpp import Llama

from logitkit.checks import check_tokens
from logitkit.decoding.sampling import settings_in_tokens
from logitkit.engines.llama_cpp import memory
from logitkit.engines.llama_cpp.grammar import Grammar, gbnf_of
from logitkit.engines.llama_cpp.native import Handle, require_open
from logitkit.engines.llama_cpp.vocabulary import Vocabulary
from logitkit.integrations.llama_cpp import arguments
from logitkit.integrations.llama_cpp.chat import ChatHandler
from logitkit.integrations.llama_cpp.completion import Completion
from logitkit.integrations.llama_cpp.private_api import check_private_api
from logitkit.integrations.llama_cpp.prompts import has_own_tokenizer
from logitkit.integrations.llama_cpp.reports import every_row, has_room_in_scores
from logitkit.integrations.llama_cpp.sampler import AttachedSampler, Bias
from logitkit.integrations.llama_cpp.schemas import SchemaGrammar
from logitkit.integrations.llama_cpp.view import borrow_row
from logitkit.kernels.bias import with_bans
from logitkit.sampler import Sampler
from logitkit.sampler.settings import copy_settings

_Tokens = Generator[int, Sequence[int] | None, None]


@dataclass
class _Attachment:
    stock_class: type[Llama]
    vocabulary: Vocabulary
    """It does not keep the model alive: see that the `Llama` is open before each use."""
    sliding_window: int
    settings: dict[str, Any]
    last_sample: tuple[Mapping[str, Any], AttachedSampler] | None = None
    """The arguments and sampler of the last `sample`, if its stages have a state."""


class _Attached(Llama):
    _logitkit: _Attachment
    _sampler: Any

    def _init_sampler(self, **given: Any) -> AttachedSampler:  # type: ignore[override]
        return _make_sampler(self, given, penalize_prompt=False)

    @functools.wraps(Llama.sample)
    def sample(self, *positional: Any, **given: Any) -> int:
        require_open(self)
        in_use = self._sampler
        # `generate` gives `idx`, and has a sampler. One left from before `attach` does not count.
        if given.get("idx") is None or in_use is None:
            self._sampler = _sampler_for_loop(self, _bind(Llama.sample, self, positional, given))
        try:
            return int(super().sample(*positional, **given))
        finally:
            self._sampler = in_use

    @functools.wraps(Llama.generate)
    def generate(self, *positional: Any, **given: Any) -> _Tokens:
        if given.get("stopping_criteria") is not None:
            given["stopping_criteria"] = _seeing_logits(self, given["stopping_criteria"])
        return _with_own_sampler(self, super().generate(*positional, **given))

    @functools.wraps(Llama.eval)
    def eval(self, tokens: Sequence[int]) -> None:
        require_open(self)
        # A reused prefix or a rejected draft steps back, which not every model's memory can do.
        length, window = self.n_tokens, self._logitkit.sliding_window
        if memory.truncate(self._ctx.ctx, window, 0, length) < length:
            self.n_tokens = 0
            _Attached.eval(self, self.input_ids[:length].tolist())
        # Under `draft_model` a `Llama` stores every row, but has room only given `logits_all`.
        overflows = self._logits_all and not has_room_in_scores(self, len(tokens))
        with every_row(self, len(tokens)) if overflows else contextlib.nullcontext():
            super().eval(tokens)

    @functools.wraps(Llama.detokenize)
    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        require_open(self)
        if has_own_tokenizer(self):
            return super().detokenize(tokens, prev_tokens, special)
        # The stock method garbles a token of over 32 bytes.
        vocabulary = self._logitkit.vocabulary
        ids = check_tokens(tokens, vocabulary.vocab_size)
        data = b"".join(vocabulary.token_bytes(token, special=special) for token in ids)
        return data.removeprefix(b" ") if ids[:1] == [vocabulary.bos] else data

    @functools.wraps(Llama.create_chat_completion)
    def create_chat_completion(self, *positional: Any, **given: Any) -> Any:
        require_open(self)
        own, self.chat_handler = self.chat_handler, ChatHandler(self, self._logitkit.vocabulary)
        try:
            return super().create_chat_completion(*positional, **given)
        finally:
            self.chat_handler = own

    def _create_completion(self, *positional: Any, **given: Any) -> Any:
        require_open(self)
        given = _bind(Llama._create_completion, self, positional, given)
        return _while_open(self, Completion(self, self._logitkit.vocabulary, given).chunks())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._logitkit.stock_class, self.__getstate__(), self._logitkit.settings)  # type: ignore[no-untyped-call]


def attach(llm: Llama, settings: dict[str, Any], /) -> None:
    check_private_api(llm)
    require_open(llm)
    settings = {name: value for name, value in settings.items() if value is not None}
    arguments.check_attached_settings(settings)
    if isinstance(llm, _Attached):
        stock_class, vocabulary = llm._logitkit.stock_class, llm._logitkit.vocabulary
    else:
        stock_class, vocabulary = type(llm), Vocabulary(Handle(llm._model.model))
    settings = copy_settings(settings_in_tokens(vocabulary, settings))
    Sampler(preset="llama.cpp", **settings)
    window = memory.sliding_window(llm.model)
    vars(llm)["_logitkit"] = _Attachment(stock_class, vocabulary, window, settings)
    llm.__class__ = _attached_class(stock_class)  # type: ignore[arg-type]


def detach(llm: Llama, /) -> None:
    if isinstance(llm, _Attached):
        llm.__class__ = vars(llm).pop("_logitkit").stock_class


@functools.cache
def _attached_class(stock_class: type) -> type[Llama]:
    return type(f"Attached{stock_class.__name__}", (_Attached, stock_class), {})


def _unpickle(stock_class: type[Llama], state: Any, settings: dict[str, Any]) -> Llama:
    llm = stock_class.__new__(stock_class)
    llm.__setstate__(state)  # type: ignore[no-untyped-call]
    derived = ("end_tokens", "logit_bias")  # They came from the vocabulary.
    attach(llm, {name: value for name, value in settings.items() if name not in derived})
    return llm


_signature = functools.cache(inspect.signature)


def _bind(
    method: Callable[..., Any], llm: Llama, positional: Sequence[Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """All arguments of a call by name, with their defaults."""
    bound = _signature(method).bind(llm, *positional, **given)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def _make_sampler(
    llm: _Attached, given: Mapping[str, Any], *, penalize_prompt: bool
) -> AttachedSampler:
    require_open(llm)
    vocabulary = llm._logitkit.vocabulary
    settings = arguments.settings_of(given, llm.last_n_tokens_size)
    settings |= {"penalize_prompt": penalize_prompt} | llm._logitkit.settings
    if not given["penalize_nl"]:
        newline = [token for token in [llm.token_nl()] if token >= 0]
        settings["penalty_exempt"] = [*settings.get("penalty_exempt", ()), *newline]
    processors = arguments.listed(given["logits_processor"])
    if processors and isinstance(processors[-1], Bias):
        settings["logit_bias"] = with_bans(processors.pop().offsets, vocabulary.suppressed_tokens)
    sampler = Sampler(arguments.seed_of(llm._seed), **settings)
    if isinstance(given["grammar"], SchemaGrammar):
        return AttachedSampler(llm, sampler, processors, given["grammar"].start())
    gbnf = "" if given["grammar"] is None else gbnf_of(given["grammar"])
    return AttachedSampler(llm, sampler, processors, Grammar(vocabulary, gbnf) if gbnf else None)


def _sampler_for_loop(llm: _Attached, given: Mapping[str, Any]) -> AttachedSampler:
    """For the caller's own loop of `eval` and `sample`, in which all earlier tokens are prompt.

    A grammar, mirostat and adaptive-p go on for as long as each drawn token is evaluated next.
    """
    attachment, tokens = llm._logitkit, llm.input_ids[: llm.n_tokens]
    given = {name: given[name] for name in arguments.SAMPLER_ARGUMENTS}
    if attachment.last_sample:
        before, sampler = attachment.last_sample
        goes_on = before == given and sampler.continues(tokens)
        if goes_on and tokens[-1] not in attachment.vocabulary.end_tokens:
            return sampler
    sampler = _make_sampler(llm, given, penalize_prompt=True)
    stateful = (
        given["grammar"] or given["mirostat_mode"] or "adaptive_target" in attachment.settings
    )
    attachment.last_sample = (given, sampler) if stateful else None
    return sampler


def _seeing_logits(llm: Llama, criteria: Any) -> Callable[[Any, Any], bool]:
    """A `Llama` shows its stopping criteria a row of `scores` that it never filled."""
    listed = arguments.listed(criteria)

    def stops(tokens: Any, _unfilled: Any) -> bool:
        row = borrow_row(llm, len(tokens) - 1 - llm.n_tokens).copy()
        verdicts = [criterion(tokens, row) for criterion in listed]
        return any(verdicts)

    return stops


def _with_own_sampler(llm: Any, tokens: _Tokens) -> _Tokens:
    """A `Llama` keeps a call's sampler for good. Here it stays with the call.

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
        evaluated = llm.input_ids[: llm.n_tokens].copy()
        sent = yield token
        if not np.array_equal(llm.input_ids[: llm.n_tokens], evaluated):
            raise RuntimeError(
                "the Llama was used for something else while this stream was paused: "
                "finish one stream before the next, or make a Llama for each"
            )


def _while_open(llm: Llama, chunks: Any) -> Generator[Any, None, None]:
    """llama-cpp-python would read the freed model."""
    require_open(llm)
    for chunk in chunks:
        yield chunk
        require_open(llm)
