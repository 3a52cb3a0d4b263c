"""The Engine for transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from logitkit.base_engine import BaseEngine
from logitkit.checks import check_integer
from logitkit.engine import ChatOptions, Feed, Grammar, Message, check_feeds
from logitkit.engines.chat import tokenize_chat
from logitkit.engines.limits import DEFAULT_CONTEXTS, DEFAULT_N_CTX
from logitkit.engines.transformers.cache import Cells
from logitkit.engines.transformers.devices import download_later, upload
from logitkit.engines.transformers.graphs import Graphs, Sizes
from logitkit.engines.transformers.head import suppressed_tokens
from logitkit.engines.transformers.passes import in_order, run_in_passes
from logitkit.engines.transformers.runner import CachedSequence, Runner
from logitkit.engines.transformers.vocabulary import Vocabulary
from logitkit.kernels import Rows, on_device
from logitkit.kernels.head import TiledHead
from logitkit.sampler import BatchSampler

# A further pass costs about so many tokens on a CPU, and so many tokens times bytes on a GPU.
_FREE_PADDING, _FREE_WORK_ON_GPU = 24, 8 * 10**12


class Limits(NamedTuple):
    context_length: int
    max_sequences: int
    max_outputs: int


class Capture(NamedTuple):
    """None for `graphs` captures where that works."""

    graphs: bool | None
    compiles: bool


class _Parts(NamedTuple):
    runner: Runner
    vocabulary: Vocabulary
    graphs: Graphs | None


class _Ahead(NamedTuple):
    """One row of a pass that was queued ahead. Its new cell still counts as free."""

    past: CachedSequence
    longer: CachedSequence
    row: int

    def answers(self, feed: Feed, past: CachedSequence) -> bool:
        return past is self.past and feed[1:] == ([self.longer.tokens[-1]], 1)


class TransformersEngine(BaseEngine[_Parts]):
    """See `logitkit.Engine` and, in `logitkit.engine`, `Pipelined`, `Captured` and `Headed`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        limits: Limits,
        generation_config: Any,
        capture: Capture,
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
        sizes = Sizes(self.vocab_size, self.context_length, self.max_sequences, self.cache_size)
        is_on_gpu = on_device(torch.empty(1, device=runner.device))
        graphs = None
        if is_on_gpu and capture.graphs is not False:
            graphs = Graphs(runner, sizes, compiles=capture.compiles)
        self.why_eager = graphs.why_eager if graphs else "cuda_graphs is off" if is_on_gpu else None
        if (capture.graphs or capture.compiles) and (self.why_eager or not is_on_gpu):
            raise ValueError(
                f"{'compile' if capture.compiles else 'cuda_graphs'} needs a model that can be "
                f"captured, which {name} cannot: {self.why_eager or 'it is not on a GPU'}"
            )
        super().__init__(_Parts(runner, vocabulary, graphs))
        self._sequences = [CachedSequence()] * self.max_sequences
        self._ahead: tuple[dict[int, _Ahead], torch.Tensor] | None = None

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
            runner, _, graphs = self._parts
            blanks = self._check_feeds([Feed(sequence, [0]) for sequence in sequences])
            _check_device_tokens(tokens, len(blanks), runner.device)
            self._ahead, read = None, download_later(tokens)
            self._expire_rows()
            if graphs and (cells := self._prepare(graphs, blanks, self._sequences)) is not None:
                logits, longer = graphs.run(blanks, self._sequences, cells, tokens)
            else:
                # A bad row's -1 must not index the embedding. No feed of it will claim this pass.
                after = list(self._sequences)
                logits = runner.run(blanks, after, tokens.clamp(0, self.vocab_size - 1))
                longer = [after[each.sequence].cells for each in blanks]
            return self._keep_ahead(blanks, read(), logits, longer)

    @property
    def batch_sampler(self) -> BatchSampler | None:
        return graphs.batch_sampler if (graphs := self._parts.graphs) else None

    def draw_ahead(self, sequences: Sequence[int], rows: Rows) -> list[int] | None:
        with self._lock:
            graphs, (last,) = self._parts.graphs, rows.buffers
            pasts = (self._sequences[self._check_sequence(each)] for each in sequences)
            if not graphs or any(len(each.tokens) == self.context_length for each in pasts):
                return None
            blanks = self._check_feeds([Feed(sequence, [0]) for sequence in sequences])
            if last.shape != (len(blanks), self._parts.runner.width):
                raise ValueError(f"rows must have a row for each sequence, got shape {rows.shape}")
            if (cells := self._prepare(graphs, blanks, self._sequences)) is None:
                return None
            self._ahead = None
            self._expire_rows()
            logits, longer = graphs.run(blanks, self._sequences, cells, last)
            return self._keep_ahead(blanks, graphs.read_drawn(len(blanks)), logits, longer)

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
        feeds, graphs = self._check_feeds(feeds), None if hidden else self._parts.graphs
        self._expire_rows()
        (ahead, logits), self._ahead = self._ahead or ({}, None), None
        self.version += 1
        sequences = list(self._sequences)  # A feed that fails leaves the real ones alone.
        groups, outputs = list[list[Feed]](), list[torch.Tensor]()

        def rest() -> list[Feed]:
            taken = {feed.sequence for group in groups for feed in group}
            return [feed for feed in feeds if feed.sequence not in taken]

        if logits is not None and not hidden:
            claimed = [
                feed
                for feed in feeds
                if (own := ahead.get(feed.sequence)) and own.answers(feed, sequences[feed.sequence])
            ]
            for feed in claimed:
                sequences[feed.sequence] = ahead[feed.sequence].longer
            if rows := [ahead[feed.sequence].row for feed in claimed]:
                is_all = len(rows) == len(feeds) and rows == list(range(len(logits)))
                groups.append(claimed)
                outputs.append(logits if is_all else _select(logits, rows))
        if graphs and any(not sequences[feed.sequence].tokens for feed in feeds):
            graphs.follow_model(sequences)
            self.why_eager = graphs.why_eager
        chosen = graphs.choose(rest(), sequences) if graphs else []
        if graphs and chosen and (cells := self._prepare(graphs, chosen, sequences)) is not None:
            groups.append(chosen)
            outputs.append(_replay(graphs, chosen, sequences, cells))
        if others := rest():
            groups.append(others)
            outputs.append(self._run_eagerly(others, sequences, hidden=hidden))
        result = in_order(feeds, groups, outputs)
        self._sequences = sequences
        return result

    def _run_eagerly(
        self, feeds: list[Feed], sequences: list[CachedSequence], *, hidden: bool
    ) -> torch.Tensor:
        runner = self._parts.runner
        is_gpu = runner.device.type == "cuda"
        free = min(_FREE_WORK_ON_GPU // self.size, self.max_outputs) if is_gpu else _FREE_PADDING
        return run_in_passes(
            lambda batch: runner.run(batch, sequences, hidden=hidden), feeds, self.max_outputs, free
        )

    def _prepare(
        self, graphs: Graphs, feeds: list[Feed], sequences: list[CachedSequence]
    ) -> Cells | None:
        cells = graphs.prepare(sum(len(feed.tokens) for feed in feeds), sequences)
        self.why_eager = graphs.why_eager
        return cells

    def _keep_ahead(
        self, blanks: list[Feed], tokens: list[int], logits: torch.Tensor, cells: list[Cells]
    ) -> list[int]:
        ahead = {}
        for row, (feed, token, own) in enumerate(zip(blanks, tokens, cells, strict=True)):
            past = self._sequences[feed.sequence]
            ahead[feed.sequence] = _Ahead(past, CachedSequence((*past.tokens, token), own), row)
        self._ahead = ahead, logits
        return tokens

    def _check_feeds(self, feeds: Sequence[Feed]) -> list[Feed]:
        return check_feeds(self, feeds, [len(each.tokens) for each in self._sequences])


def _select(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    return logits.index_select(0, upload(np.array(rows, np.int64), logits.device))


def _replay(
    graphs: Graphs, feeds: list[Feed], sequences: list[CachedSequence], cells: Cells
) -> torch.Tensor:
    """As `Runner.run`."""
    logits, longer = graphs.run(feeds, sequences, cells)
    wanted, end = list[int](), 0
    for (sequence, tokens, outputs), own in zip(feeds, longer, strict=True):
        sequences[sequence] = CachedSequence((*sequences[sequence].tokens, *tokens), own)
        end += len(tokens)
        wanted += range(end - outputs, end)
    return logits if len(wanted) == end else _select(logits, wanted)


def _check_device_tokens(tokens: object, count: int, device: torch.device) -> None:
    if not isinstance(tokens, torch.Tensor):
        raise TypeError(f"tokens must be a tensor, got {type(tokens).__name__}")
    if (tokens.dtype, tokens.shape, tokens.device) != (torch.int64, (count,), device):
        raise ValueError(
            f"tokens must be int64 of shape ({count},) on {device}, "
            f"got {tokens.dtype} of shape {tuple(tokens.shape)} on {tokens.device}"
        )
