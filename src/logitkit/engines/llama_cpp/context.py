"""A llama.cpp context: its settings, its batches and its output buffer."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from logitkit.checks import check_bool, check_integer
from logitkit.engines.limits import (
    DEFAULT_CONTEXTS,
    DEFAULT_N_BATCH,
    DEFAULT_N_CTX,
    DEFAULT_SEQUENCES,
    MAX_BATCH,
    check_batch,
)
from logitkit.engines.llama_cpp import memory
from logitkit.engines.llama_cpp.cell_order import CellOrder
from logitkit.engines.llama_cpp.model import Model, not_a_generator
from logitkit.engines.llama_cpp.native import Handle, first_cause, native_call
from logitkit.engines.llama_cpp.outputs import Logits, Outputs
from logitkit.kernels import usable_cores

KV_TYPES = {"f32": 0, "f16": 1, "q8_0": 8, "bf16": 30}  # ggml_type
_MAX_THREADS = 512  # GGML_MAX_N_THREADS
_MAX_CONTEXT = 2**24
_CACHE_FULL = 1
_DEFAULT_CACHE_BYTES = 2**30

Entry = tuple[int, int, int]
"""A token, its position and its sequence."""


@dataclass(frozen=True)
class ContextOptions:
    """The arguments of `load` that shape a context; None stands for the default."""

    n_ctx: int | None
    n_batch: int | None
    n_threads: int | None
    max_sequences: int | None
    flash_attn: bool | None
    kv_type: str | None
    invariant: bool = False

    def __post_init__(self) -> None:
        limits = {
            "n_ctx": _MAX_CONTEXT,
            "n_batch": MAX_BATCH,
            "n_threads": _MAX_THREADS,
            "max_sequences": llama_cpp.llama_max_parallel_sequences() - self.invariant,
        }
        for name, limit in limits.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, 1, limit))
        if self.n_batch and self.max_sequences:
            check_batch(self.n_batch, self.max_sequences)
        if self.flash_attn is not None:
            check_bool("flash_attn", self.flash_attn)
        if self.kv_type not in (None, *KV_TYPES):
            raise ValueError(f"kv_type must be one of {', '.join(KV_TYPES)}, got {self.kv_type!r}")


class Context:
    """A cache that all sequences share, and the decoder that fills it. Nothing here is checked."""

    def __init__(self, model: Model, options: ContextOptions) -> None:
        self._model = model
        self._params, self.length = choose_settings(model, options)
        self.max_sequences: int = self._params.n_seq_max
        self._order = CellOrder(self._params) if options.invariant else None
        self._handle = self._open()
        spare = self._order.spare_cells if self._order else 0
        self.size: int = llama_cpp.llama_n_ctx(self.pointer) - spare
        self.batch_size = min(llama_cpp.llama_n_batch(self.pointer), self.size)
        self._width = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(model.handle.pointer)
        )
        self._window = memory.sliding_window(model.handle.pointer)
        self._batch = _Batch(self.batch_size)
        self._views: weakref.WeakSet[Outputs] = weakref.WeakSet()
        self._reserved_rows = self.max_sequences

    @property
    def pointer(self) -> Any:
        return self._handle.pointer

    def decode(self, entries: Sequence[Entry], outputs: int) -> Logits:
        """Evaluate at most `batch_size` entries, and view the rows of the last `outputs`."""
        if outputs > self._reserved_rows and self._views:
            self._move_to_new_context()
        with native_call() as errors:
            status = llama_cpp.llama_decode(self.pointer, self._batch.fill(entries, outputs))
            if status == _CACHE_FULL and self._order:
                self._order.compact(self.pointer, self.pointer)
                status = llama_cpp.llama_decode(self.pointer, self._batch.fill(entries, outputs))
            if self._order and not status:
                self._order.decoded(sequence for _, _, sequence in entries)
        if status == _CACHE_FULL:
            raise ValueError(
                f"the cache of {self.size} tokens, which all sequences "
                "share, is full: truncate one, or load the model with a larger n_ctx"
            )
        if status:
            raise RuntimeError(f"llama.cpp failed with status {status}: {first_cause(errors)}")
        self._reserved_rows = max(self._reserved_rows, outputs)
        if not outputs:
            return np.empty((0, self._width), np.float32)
        view = Outputs(self._handle, outputs, self._width)
        self._views.add(view)
        return np.asarray(view)

    def truncate(self, sequence: int, length: int) -> int:
        if self._order:
            self._order.keep_cells(self.pointer, sequence)
        kept = memory.truncate(self.pointer, self._window, sequence, length)
        if self._order:
            self._order.truncated(self.pointer, sequence, kept)
        return kept

    def copy(self, source: int, target: int) -> None:
        cells: Any = llama_cpp.llama_get_memory(self.pointer)
        llama_cpp.llama_memory_seq_cp(cells, source, target, -1, -1)
        if self._order:
            self._order.forked(source, target)

    def _open(self) -> Handle:
        with native_call() as errors:
            pointer = llama_cpp.llama_init_from_model(self._model.handle.pointer, self._params)
            if pointer is None:
                raise ValueError(
                    f"cannot make a context for {self._model.name}: {first_cause(errors)}"
                )
            handle = Handle(pointer, self._model.handle).own(llama_cpp.llama_free)
            if not (
                llama_cpp.llama_get_causal_attn(pointer) and llama_cpp.llama_get_memory(pointer)
            ):
                raise not_a_generator(self._model.name)
        if self._model.owner:
            memory.apply_lora(pointer, self._model.owner)
        return handle

    def _move_to_new_context(self) -> None:
        """Carry on in a new context: to grow its output buffer, llama.cpp frees the old one."""
        successor = self._open()
        move = self._order.compact if self._order else memory.copy_state
        move(self.pointer, successor.pointer)
        self._handle, self._reserved_rows = successor, self.max_sequences
        self._views.clear()


class _Batch:
    """A `llama_batch` over NumPy arrays."""

    def __init__(self, size: int) -> None:
        self._columns = np.zeros((3, size), np.int32)
        self._wanted = np.zeros(size, np.int8)
        tokens, positions, sequences = self._columns
        self._arrays: dict[str, NDArray[Any]] = {
            "token": tokens,
            "pos": positions,
            "n_seq_id": np.ones(size, np.int32),
            "seq_id": sequences.ctypes.data + sequences.itemsize * np.arange(size, dtype=np.uintp),
            "logits": self._wanted,
        }
        self._struct = llama_cpp.llama_batch()
        for name, array in self._arrays.items():
            setattr(self._struct, name, array.ctypes.data_as(type(getattr(self._struct, name))))

    def fill(self, entries: Sequence[Entry], outputs: int) -> llama_cpp.llama_batch:
        count = self._struct.n_tokens = len(entries)
        self._columns.T[:count] = entries
        self._wanted[: count - outputs] = 0
        self._wanted[count - outputs : count] = 1
        return self._struct


def choose_settings(
    model: Model, options: ContextOptions
) -> tuple[llama_cpp.llama_context_params, int]:
    """llama.cpp's parameters, and the most tokens that one sequence may hold."""
    pointer = model.handle.pointer
    longest = llama_cpp.llama_model_n_ctx_train(pointer)
    if model.owner:
        params = llama_cpp.llama_context_params.from_buffer_copy(model.owner.context_params)
        params.embeddings = False
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED
        longest = max(longest, params.n_ctx)  # Its owner may have stretched the rope.
    else:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = min(longest, DEFAULT_N_CTX)
        params.n_batch = params.n_ubatch = DEFAULT_N_BATCH
        params.n_threads_batch = min(usable_cores(), _MAX_THREADS)
        # The threads spin for each other hundreds of times a token. With one on every core, a
        # single busy neighbour makes generation tens of times slower.
        params.n_threads = max(params.n_threads_batch // 2, 1)
        # Without it, each token attends over the cells of all sequences.
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
        if options.kv_type == "f32":  # It would round that cache to float16.
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED

    if options.n_batch:
        params.n_batch, params.n_ubatch = options.n_batch, min(options.n_batch, DEFAULT_N_BATCH)
    if options.n_threads:
        params.n_threads = params.n_threads_batch = options.n_threads
    if options.flash_attn is not None:
        params.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if options.flash_attn
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
    if options.kv_type:
        params.type_k = params.type_v = KV_TYPES[options.kv_type]

    # A recurrent state takes its full size for every sequence, used or not.
    params.n_seq_max = options.max_sequences or min(
        8 if memory.is_recurrent(pointer) else DEFAULT_SEQUENCES, params.n_batch
    )
    params.n_batch = max(params.n_batch, params.n_seq_max)
    params.kv_unified = True  # A fork shares its cells, and costs microseconds.
    params.swa_full = True  # Cells that leave a sliding window then stay, until they are reused.

    if options.n_ctx and options.n_ctx > longest * params.n_seq_max:
        raise ValueError(
            f"n_ctx is {options.n_ctx}, but {model.name} reads at most {longest} tokens a sequence"
        )
    n_ctx = options.n_ctx or params.n_ctx
    # llama.cpp cuts a batch down to the context, and aborts if the sequences then outnumber it.
    params.n_ctx = max(n_ctx, params.n_seq_max)
    if not (options.n_ctx or model.owner):
        affordable = _DEFAULT_CACHE_BYTES // max(memory.token_bytes(pointer), 1)
        for_a_batch = min(n_ctx * min(DEFAULT_CONTEXTS, params.n_seq_max), affordable)
        params.n_ctx = max(params.n_ctx, for_a_batch)
    return params, min(n_ctx, longest)
