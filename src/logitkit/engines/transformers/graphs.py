"""Short passes as CUDA graphs. A graph draws from the last logits, and runs the model on that."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from logitkit.engine import MAX_SEQUENCES, MAX_SLOT_LENGTH, Feed
from logitkit.engines.transformers import paged
from logitkit.engines.transformers.cache import Cells, free_cells
from logitkit.engines.transformers.devices import pinned, upload
from logitkit.engines.transformers.modes import Snapshot, casting_afresh, evaluating, has_hooks
from logitkit.engines.transformers.runner import CachedSequence, Runner, trained_length
from logitkit.kernels import Rows
from logitkit.sampler import BatchSampler

# The kernel reads a sequence's past once for each of its new tokens. Beyond so many positions, the
# further tokens of a feed are quicker in an eager pass.
_MOST_READ_AGAIN = 2**16
# The rows of a graph's input. The last four are the places of `kernels.attend`.
_TOKENS, _SLOTS, _SEQUENCES = 0, 1, 2


class Sizes(NamedTuple):
    vocab_size: int
    context_length: int
    max_sequences: int
    cache_size: int


class _Graph(NamedTuple):
    inputs: torch.Tensor
    replay: Callable[[], None]


class Graphs:
    """One for each power of two of rows, captured at its first use. `why_eager` says why not."""

    def __init__(self, runner: Runner, sizes: Sizes, *, compiles: bool) -> None:
        self._runner, self._sizes, device = runner, sizes, runner.device
        self.batch_sampler = BatchSampler(
            sizes.max_sequences,
            vocab_size=sizes.vocab_size,
            max_length=min(sizes.context_length, MAX_SLOT_LENGTH),
            device=device,
            max_logprobs=None,
        )
        # The last row is for the check, whose 8 tokens may be more than the context.
        shape = sizes.max_sequences + 1, max(sizes.context_length, 8)
        self._table = torch.zeros(shape, dtype=torch.int32, device=device)
        self._tabled: dict[int, Cells] = {}
        self._drawn = pinned(np.zeros(MAX_SEQUENCES, np.int64), device)
        self._capturer = _Capturer(device) if device.type == "cuda" else None
        self._compiled = torch.compile(paged.paged_pass, fullgraph=True) if compiles else None
        self._graphs: dict[int, _Graph] = {}
        self._logits = self._pool = torch.empty(0, device=device)
        self._snapshot: Snapshot | None = None
        self.why_eager: str | None = None
        self.follow_model([CachedSequence()])

    def follow_model(self, sequences: Sequence[CachedSequence]) -> None:
        """A graph holds on to the model as it was, so any change but of its values starts over."""
        model = self._runner.model
        if self._snapshot and self._snapshot == Snapshot(model):
            return
        self._graphs, self._snapshot, self.why_eager = {}, None, "it has not been checked"
        try:
            if has_hooks(model):
                raise ValueError("it has forward hooks, which a graph would not call")
            with torch.inference_mode(False):
                self._check(sequences)
            self.why_eager = None
        except Exception as error:  # The model's own code may raise anything.
            self._give_up(error)
        self._snapshot = Snapshot(model)

    def choose(self, feeds: Sequence[Feed], sequences: Sequence[CachedSequence]) -> list[Feed]:
        """Those of the feeds that a graph should run: all, or those of one token, or none."""
        if self.why_eager:
            return []
        again = sum((len(each.tokens) - 1) * len(sequences[each.sequence].tokens) for each in feeds)
        if sum(len(each.tokens) for each in feeds) <= MAX_SEQUENCES and again <= _MOST_READ_AGAIN:
            return list(feeds)
        return [each for each in feeds if len(each.tokens) == 1]

    def prepare(self, rows: int, sequences: Sequence[CachedSequence]) -> Cells | None:
        """Makes the graph for so many tokens ready. Gives their cells, or None if it cannot be."""
        self._runner.check_device()
        if self.why_eager:
            return None
        cells = free_cells((each.cells for each in sequences), rows)
        self._reserve(int(cells[-1]) + 1)
        if (size := self._size_for(rows)) not in self._graphs:
            try:
                self._graphs[size] = self._capture(size)
            except Exception as error:
                self._give_up(error)
                return None
        return cells

    def run(
        self,
        feeds: Sequence[Feed],
        sequences: Sequence[CachedSequence],
        cells: Cells,
        given: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[Cells]]:
        """After `prepare`: a row for each token, until the next run, and each sequence's cells.

        `given` replaces the feeds' only tokens: it is the tokens, or logits to draw them from. Each
        sequence then draws in its slot of `batch_sampler`, and `read_drawn` has the tokens.
        """
        graph, count = self._graphs[self._size_for(len(cells))], len(cells)
        pasts = [sequences[feed.sequence].cells for feed in feeds]
        for feed, past in zip(feeds, pasts, strict=True):
            self._enter_cells(feed.sequence, past)
        inputs = _inputs(feeds, pasts, cells, graph.inputs.shape[1])
        if given is not None and given.ndim == 2:
            inputs[_SLOTS] = inputs[_SEQUENCES]
            if given.data_ptr() != self._logits.data_ptr():
                self._logits[:count] = given
        graph.inputs.copy_(pinned(inputs, self._runner.device), non_blocking=True)
        if given is not None and given.ndim == 1:
            graph.inputs[_TOKENS, :count] = given
        bounds = pairwise(accumulate((len(feed.tokens) for feed in feeds), initial=0))
        longer = [
            np.concatenate([past, cells[a:b]]) for past, (a, b) in zip(pasts, bounds, strict=True)
        ]
        tabled, self._tabled = self._tabled, {}  # Ctrl-C must not leave it ahead of the device.
        graph.replay()
        self._tabled = tabled | {
            feed.sequence: own for feed, own in zip(feeds, longer, strict=True)
        }
        return self._logits[:count], longer

    def read_drawn(self, count: int) -> list[int]:
        """It waits for the last run's draw, and not for its pass."""
        if self._capturer:
            self._capturer.drawn.synchronize()
        return self._drawn[:count].tolist()

    def _size_for(self, rows: int) -> int:
        least = 2 if self._compiled else 1  # One row would be compiled apart.
        return max(1 << (rows - 1).bit_length(), least)

    def _give_up(self, error: Exception) -> None:
        self._graphs, self.why_eager = {}, str(error).strip().partition("\n")[0] or repr(error)

    def _reserve(self, cells: int) -> None:
        """The whole cache at once, if a quarter of the free memory holds it."""
        cache, device = self._runner.cache, self._runner.device
        if not self._graphs and self._capturer:
            free, _ = torch.cuda.mem_get_info(device)
            cells = max(cells, min(self._sizes.cache_size, free // 4 // cache.cell_size))
        cache.reserve(cells)
        if self._graphs and self._pool is not cache.first_pool:
            self._graphs = {}
        self._pool = cache.first_pool

    def _enter_cells(self, sequence: int, cells: Cells) -> None:
        known = self._tabled.get(sequence, cells[:0])
        if known is not cells and not np.array_equal(known[: len(cells)], cells):
            self._tabled.pop(sequence, None)
            self._table[sequence, : len(cells)] = upload(cells, self._runner.device)

    def _pass(self, tokens: torch.Tensor, places: torch.Tensor, length: int = 0) -> torch.Tensor:
        """With a `length` for the cache to claim, it is not compiled."""
        runner, run = self._runner, paged.paged_pass
        layers = paged.paged_layers(runner.model, runner.cache)
        pool = paged.Pool(layers, self._table, paged.applies_softcap(runner.model), length)
        if self._compiled and not length:
            run, tokens, places = self._compiled, tokens.clone(), places.clone()
            torch._dynamo.maybe_mark_dynamic(tokens, 0)
            for array in places, *(each for layer in layers.values() for each in layer[:2]):
                torch._dynamo.maybe_mark_dynamic(array, 1)
        with evaluating(runner.model), casting_afresh(), paged.paged_attention(runner.model):
            return run(runner.model, runner.cache_name, pool, tokens, places)

    def _check(self, sequences: Sequence[CachedSequence]) -> None:
        """Holds two paged passes to a plain one, in free cells."""
        runner, sequence = self._runner, self._sizes.max_sequences
        tokens, plain = runner.plain_pass()
        runner.run([Feed(0, tokens[:1], 0)], [CachedSequence(), *sequences])  # It sets the dtype.
        cells = free_cells((each.cells for each in sequences), len(tokens))
        self._reserve(int(cells[-1]) + 1)

        def inputs_for(start: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
            feeds = [Feed(sequence, tokens[start:end])]
            inputs = upload(_inputs(feeds, [cells[:start]], cells[start:end], 8), runner.device)
            return inputs[_TOKENS], inputs[_SEQUENCES:]

        first, second = inputs_for(0, 5), inputs_for(5, 8)
        far = max(min(trained_length(runner.model.config), 2**20) - len(tokens), 1)
        self._pass(*first, length=1)
        with _refusing_waits(runner.device):
            early, late = (self._pass(*second, length=length) for length in (1, far))
        if runner.differs(early[:3], late[:3], tolerance=1e-4):
            raise ValueError("it takes positions from the length of its cache")
        logits = torch.cat([self._pass(*first)[:5], self._pass(*second)[:3]])
        if runner.differs(logits, plain):
            raise ValueError("its logits under paged attention differ from a plain pass's")
        self._logits = logits.new_zeros((MAX_SEQUENCES, runner.width))

    def _capture(self, size: int) -> _Graph:
        device, vocab_size = self._runner.device, self._sizes.vocab_size
        with torch.inference_mode(False):
            inputs = upload(_inputs([], [], np.empty(0, np.int64), size), device).clone()
        logits, on_host, capturer = self._logits[:size], self._drawn[:size], self._capturer

        def step(*, keeps: bool = True) -> None:
            drawn = self.batch_sampler.sample(Rows(logits, vocab_size=vocab_size), inputs[_SLOTS])
            if keeps:
                on_host.copy_(drawn, non_blocking=True)
            if keeps and capturer:
                capturer.drawn.record()
            # A bad row's -1 must not index the embedding. No feed of it will claim this pass.
            tokens = drawn.where(inputs[_SLOTS] >= 0, inputs[_TOKENS]).clamp(0, vocab_size - 1)
            found = self._pass(tokens, inputs[_SEQUENCES:])
            if keeps:
                logits.copy_(found)

        return _Graph(inputs, capturer.capture(step) if capturer else step)


class _Capturer:
    """Graphs are replayed one at a time and keep nothing, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._last: torch.cuda.CUDAGraph | None = None
        self.drawn = torch.cuda.Event(external=True)  # type: ignore[no-untyped-call]

    def capture(self, step: Callable[..., None]) -> Callable[[], None]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                step(keeps=False)  # Libraries set themselves up at their first call.
                graph.capture_begin(self._last.pool() if self._last else None, "thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)
        self._last = graph
        return graph.replay


def _inputs(feeds: Sequence[Feed], pasts: Sequence[Cells], cells: Cells, size: int) -> Cells:
    """Padding has no slot and no sequence."""
    columns = [
        (token, -1, feed.sequence, len(past) + earlier, earlier)
        for feed, past in zip(feeds, pasts, strict=True)
        for earlier, token in enumerate(feed.tokens)
    ]
    inputs = np.zeros((6, size), np.int64)
    inputs[:5] = np.transpose(columns + [(0, -1, -1, 0, 0)] * (size - len(columns)))
    inputs[5, : len(cells)] = cells
    return inputs


@contextmanager
def _refusing_waits(device: torch.device) -> Iterator[None]:
    """A wait would fail a capture halfway, and torch does not recover from every such failure."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise ValueError("its own code waits for the GPU in each pass") from None
        finally:
            torch.cuda.set_sync_debug_mode(before)
