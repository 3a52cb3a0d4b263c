"""The Engine for llama.cpp. It checks every argument, because llama.cpp aborts on bad ones."""

from collections.abc import Sequence
from typing import NamedTuple, Unpack

import llama_cpp

from logitkit.base_engine import BaseEngine
from logitkit.checks import check_integer
from logitkit.engine import ChatOptions, Feed, Message, check_feeds
from logitkit.engines.chat import tokenize_chat
from logitkit.engines.llama_cpp.chat import ChatTemplate
from logitkit.engines.llama_cpp.context import Context, ContextOptions, Entry
from logitkit.engines.llama_cpp.grammar import Grammar
from logitkit.engines.llama_cpp.grammar_process import GrammarProcess, RemoteGrammar
from logitkit.engines.llama_cpp.model import Model
from logitkit.engines.llama_cpp.native import native_call
from logitkit.engines.llama_cpp.vocabulary import Vocabulary
from logitkit.kernels import Rows


class _Parts(NamedTuple):
    context: Context
    vocabulary: Vocabulary
    chat: ChatTemplate | None
    grammars: GrammarProcess | None = None


class LlamaEngine(BaseEngine[_Parts]):
    """See `logitkit.Engine`."""

    _closed_state = "is closed, or its Llama is"

    def __init__(self, model: Model, options: ContextOptions) -> None:
        context, vocabulary = Context(model, options), Vocabulary(model.handle)
        chat = ChatTemplate(vocabulary) if vocabulary.chat_template else None
        self.name = model.name
        self.path = model.path
        self.vocab_size = vocabulary.vocab_size
        self.end_tokens = vocabulary.end_tokens
        self.bos_token, self.eos_token = (
            token if token >= 0 else None for token in (vocabulary.bos, vocabulary.eos)
        )
        self.fim_tokens = vocabulary.fim_tokens
        self.suppressed_tokens = vocabulary.suppressed_tokens
        self.context_length = context.length
        self.cache_size = context.size
        self.max_sequences = context.max_sequences
        self.max_outputs = context.batch_size
        self.size: int = llama_cpp.llama_model_size(model.handle.pointer)
        self.invariant = False
        self.version = 0
        super().__init__(_Parts(context, vocabulary, chat))
        self._cached: list[list[int]] = [[] for _ in range(self.max_sequences)]
        model.handle.users.add(self)

    def __repr__(self) -> str:
        return f"<llama.cpp engine for {self.name}{'' if self._open_parts else ', closed'}>"

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._parts.vocabulary

    def tokenize_chat(
        self, messages: Sequence[Message], **options: Unpack[ChatOptions]
    ) -> list[int]:
        return tokenize_chat(
            messages, self._parts.chat, self._parts.vocabulary, self.name, **options
        )

    def isolate_grammars(self) -> None:
        """From now on, a GBNF grammar that takes too long raises, and cannot hang this process."""
        self._open_parts = self._parts._replace(grammars=GrammarProcess(self.path))

    def _gbnf_grammar(self, gbnf: str | None) -> Grammar | RemoteGrammar:
        if process := self._parts.grammars:
            return RemoteGrammar(process, gbnf)
        return Grammar(self._parts.vocabulary, gbnf)

    def tokens(self, sequence: int) -> list[int]:
        return list(self._cached[self._check_sequence(sequence)])

    def feed(self, feeds: Sequence[Feed]) -> Rows:
        with self._lock:
            context = self._parts.context
            feeds = check_feeds(self, feeds, [len(tokens) for tokens in self._cached])
            lengths = {feed.sequence: len(self._cached[feed.sequence]) for feed in feeds}
            *leading, last = self._batches(feeds)
            self._expire_rows()
            self.version += 1
            try:
                for batch in leading:
                    context.decode(batch, 0)
                self._rows = rows = Rows(context.decode(last, sum(f.outputs for f in feeds)))
                for feed in feeds:
                    self._cached[feed.sequence] += feed.tokens
            except BaseException:
                with native_call():
                    for sequence, length in lengths.items():
                        self._step_back(sequence, length)
                raise
            return rows

    def fork(self, source: int, target: int) -> None:
        with self._lock, native_call():
            source, target = self._check_sequence(source), self._check_sequence(target)
            if source != target:
                self._step_back(target, 0)
                self._parts.context.copy(source, target)
                self._cached[target] = list(self._cached[source])

    def truncate(self, sequence: int, length: int) -> int:
        with self._lock:
            sequence = self._check_sequence(sequence)
            cached = self._cached[sequence]
            if (length := check_integer("length", length, 0, len(cached))) < len(cached):
                with native_call():
                    self._step_back(sequence, length)
            return len(cached)

    def _step_back(self, sequence: int, length: int) -> None:
        del self._cached[sequence][self._parts.context.truncate(sequence, length) :]
        self.version += 1

    def _batches(self, feeds: Sequence[Feed]) -> list[list[Entry]]:
        """Every output goes at the end of the last batch, since each decode overwrites the rows."""
        silent: list[Entry] = []
        wanted: list[Entry] = []
        for sequence, tokens, outputs in feeds:
            start = len(self._cached[sequence])
            entries = [(token, at, sequence) for at, token in enumerate(tokens, start)]
            silent += entries[: len(entries) - outputs]
            wanted += entries[len(entries) - outputs :]
        size = self.max_outputs
        batches = [silent[start : start + size] for start in range(0, len(silent), size)]
        if batches and len(batches[-1]) + len(wanted) <= size:
            wanted = batches.pop() + wanted
        return [*batches, wanted]
