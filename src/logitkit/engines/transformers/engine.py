"""The Engine for transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from logitkit.base_engine import BaseEngine
from logitkit.checks import check_integer
from logitkit.engine import ChatOptions, Feed, Grammar, Message, check_feeds
from logitkit.engines.chat import tokenize_chat
from logitkit.engines.limits import DEFAULT_CONTEXTS, DEFAULT_N_CTX
from logitkit.engines.transformers.devices import download_later
from logitkit.engines.transformers.head import suppressed_tokens
from logitkit.engines.transformers.passes import run_in_passes
from logitkit.engines.transformers.runner import CachedSequence, Runner
from logitkit.engines.transformers.vocabulary import Vocabulary
from logitkit.kernels import Rows
from logitkit.kernels.head import TiledHead

# A further pass costs about so many tokens on a CPU, and so many tokens times bytes on a GPU.
_FREE_PADDING, _FREE_WORK_ON_GPU = 24, 8 * 10**12


class Limits(NamedTuple):
    context_length: int
    max_sequences: int
    max_outputs: int


class _Parts(NamedTuple):
    runner: Runner
    vocabulary: Vocabulary


class _Pass(NamedTuple):
    """What these feeds make of the cache at this version. Its new cells still count as free."""

    version: int
    feeds: list[Feed]
    logits: torch.Tensor
    sequences: list[CachedSequence]


class TransformersEngine(BaseEngine[_Parts]):
    """See `logitkit.Engine` and, in `logitkit.engine`, `Pipelined` and `Headed`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        limits: Limits,
        generation_config: Any,
    ) -> None:
        runner, vocabulary = Runner(model, name), Vocabulary(tokenizer)
        if tokenizer.vocab_size > runner.width:
            raise ValueError(
                f"the tokenizer has {tokenizer.vocab_size} tokens, but {name} only "
                f"{runner.width}: it belongs to another model"
            )
        self.name = name
        self.vocab_size = min(vocabulary.vocab_size, runner.width)
        ends = generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, Sequence) else [ends]), tokenizer.eos_token_id]
        self.end_tokens = frozenset(token for token in ends if token in range(self.vocab_size))
        self.bos_token, self.eos_token = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.suppressed_tokens = frozenset(
            token for token in suppressed_tokens(generation_config) if token < self.vocab_size
        )
        self.context_length, self.max_sequences, self.max_outputs = limits
        # Its own pool grows as needed. This bounds what the scheduler keeps in it.
        self.cache_size = DEFAULT_CONTEXTS * max(self.context_length, DEFAULT_N_CTX)
        self.size = sum(weight.nbytes for weight in model.parameters())
        self.invariant = False
        self.version = 0
        super().__init__(_Parts(runner, vocabulary))
        self._sequences = [CachedSequence()] * self.max_sequences
        self._ahead: _Pass | None = None

    def __repr__(self) -> str:
        return f"<transformers engine for {self.name}{'' if self._open_parts else ', closed'}>"

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._parts.vocabulary

    def tokenize_chat(
        self, messages: Sequence[Message], **options: Unpack[ChatOptions]
    ) -> list[int]:
        vocabulary = self._parts.vocabulary
        return tokenize_chat(messages, vocabulary.chat_template, vocabulary, self.name, **options)

    def _gbnf_grammar(self, gbnf: str | None) -> Grammar:
        raise ValueError(
            f"GBNF grammars need llama.cpp, but {self.name} runs on transformers: give "
            "json_schema, regex, choices or lark (a fusion takes GBNF from its first member)"
        )

    def tokens(self, sequence: int) -> list[int]:
        return list(self._sequences[self._check_sequence(sequence)].tokens)

    def feed(self, feeds: Sequence[Feed]) -> Rows:
        with self._lock:
            self._rows = rows = Rows(self._advance(feeds, hidden=False), vocab_size=self.vocab_size)
            return rows

    def output_head(self) -> TiledHead | None:
        with self._lock:
            layer = self._parts.runner.output_layer()
            return layer and TiledHead(layer, self.vocab_size)

    def feed_hidden(self, feeds: Sequence[Feed]) -> torch.Tensor:
        with self._lock:
            return self._advance(feeds, hidden=True)

    def read_ahead(self, sequences: Sequence[int], tokens: torch.Tensor) -> list[int]:
        with self._lock:
            runner = self._parts.runner
            blanks = self._check_feeds([Feed(sequence, [0]) for sequence in sequences])
            _check_device_tokens(tokens, len(blanks), runner.device)
            self._expire_rows()
            self._ahead = None
            read, longer = download_later(tokens), list(self._sequences)
            # A bad row's -1 must not index the embedding. No feed of it will claim this pass.
            logits = runner.run(blanks, longer, tokens.clamp(0, self.vocab_size - 1))
            ids = read()
            feeds = [Feed(each.sequence, [token]) for each, token in zip(blanks, ids, strict=True)]
            for sequence, new, _ in feeds:
                held = longer[sequence]
                longer[sequence] = CachedSequence((*held.tokens[:-1], *new), held.cells)
            self._ahead = _Pass(self.version, feeds, logits, longer)
            return ids

    def fork(self, source: int, target: int) -> None:
        with self._lock:
            source, target = self._check_sequence(source), self._check_sequence(target)
            if source != target:
                self.version += 1
                self._sequences[target] = self._sequences[source]

    def truncate(self, sequence: int, length: int) -> int:
        with self._lock:
            tokens, cells = self._sequences[sequence := self._check_sequence(sequence)]
            if (length := check_integer("length", length, 0, len(tokens))) < len(tokens):
                self.version += 1
                self._sequences[sequence] = CachedSequence(tokens[:length], cells[:length])
            return length

    def close(self) -> None:
        with self._lock:
            self._ahead = None
            super().close()

    def _advance(self, feeds: Sequence[Feed], *, hidden: bool) -> torch.Tensor:
        runner, feeds = self._parts.runner, self._check_feeds(feeds)
        self._expire_rows()
        ahead, self._ahead = self._ahead, None
        self.version += 1
        if ahead and not hidden and (ahead.version, ahead.feeds) == (self.version - 1, feeds):
            outputs, sequences = ahead.logits, ahead.sequences
        else:
            sequences = list(self._sequences)  # A feed that fails leaves the real ones alone.
            is_gpu = runner.device.type == "cuda"
            free = (
                min(_FREE_WORK_ON_GPU // self.size, self.max_outputs) if is_gpu else _FREE_PADDING
            )
            outputs = run_in_passes(
                lambda batch: runner.run(batch, sequences, hidden=hidden),
                feeds,
                self.max_outputs,
                free,
            )
        self._sequences = sequences
        return outputs

    def _check_feeds(self, feeds: Sequence[Feed]) -> list[Feed]:
        return check_feeds(self, feeds, [len(each.tokens) for each in self._sequences])


def _check_device_tokens(tokens: object, count: int, device: torch.device) -> None:
    if not isinstance(tokens, torch.Tensor):
        raise TypeError(f"tokens must be a tensor, got {type(tokens).__name__}")
    if (tokens.dtype, tokens.shape, tokens.device) != (torch.int64, (count,), device):
        raise ValueError(
            f"tokens must be int64 of shape ({count},) on {device}, "
            f"got {tokens.dtype} of shape {tuple(tokens.shape)} on {tokens.device}"
        )
