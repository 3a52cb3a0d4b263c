"""Keys and values in a pool of cells, one for each token. Forks share cells, and copy none."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import Cache, CacheLayerMixin

from logitkit.engines.transformers.devices import upload

Cells = NDArray[np.int64]


def free_cells(taken: Iterable[Cells], count: int) -> Cells:
    """The lowest ones, so that a sequence on its own lies in one piece."""
    cells = np.concatenate(list(taken))
    free = np.ones(cells.max(initial=-1) + 1 + count, bool)
    free[cells] = False
    return np.flatnonzero(free)[:count]


class Layout:
    """The batch of one pass. Pasts are padded on the left, as in transformers' own batches."""

    def __init__(self, pasts: Sequence[Cells], new: Cells, device: torch.device) -> None:
        self.past_length = max(map(len, pasts))
        lines = [np.concatenate([past, line]) for past, line in zip(pasts, new, strict=True)]
        length = self.past_length + new.shape[1]
        read = np.empty((len(lines), length), np.int64)
        mask = np.zeros_like(read)
        for row, line in enumerate(lines):
            # NaN would come through the mask, so padding repeats a cell of the same sequence.
            read[row] = line[0]
            read[row, -len(line) :] = line
            mask[row, -len(line) :] = 1
        # transformers would read a mask back from the device, to find that it hides nothing.
        self.attention_mask = None if mask.all() else upload(mask, device)
        self.capacity = int(read.max()) + 1
        self._shape = read.shape
        in_one_piece = len(lines) == 1 and (np.diff(read[0]) == 1).all()
        self._first = int(read[0, 0]) if in_one_piece else None
        if not in_one_piece:
            self._written, self._read = upload(new.ravel(), device), upload(read.ravel(), device)

    def extend(self, pool: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Store the new states in [head, cell, feature], and return them behind their pasts."""
        if self._first is not None:
            # One call for each view, where indexing makes three.
            heads, cells, features = pool.shape
            strides, start = (pool.numel(), cells * features, features, 1), self._first * features
            pool.as_strided(states.shape, strides, start + self.past_length * features).copy_(
                states
            )
            return pool.as_strided((1, heads, self._shape[1], features), strides, start)
        pool.index_copy_(1, self._written, states.transpose(0, 1).flatten(1, 2))
        whole = pool.index_select(1, self._read)
        return whole.view(len(pool), *self._shape, pool.shape[2]).transpose(0, 1)


class CellCache(Cache):
    def __init__(self, layer_count: int) -> None:
        self._pools = [_Layer() for _ in range(layer_count)]  # type: ignore[no-untyped-call]
        super().__init__(layers=list(self._pools))

    def arrange(self, layout: Layout) -> None:
        for layer in self._pools:
            layer.layout, layer.length = layout, layout.past_length
            # For such a cache transformers takes a mask as it is, and does not read it back.
            layer.is_compileable = layout.attention_mask is not None

    def pools(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """The keys and values, as [head, cell, feature], of each layer that has stored any."""
        layers = enumerate(self._pools)
        return {index: (each._keys, each._values) for index, each in layers if each.is_initialized}

    @property
    def first_pool(self) -> torch.Tensor:
        """All pools grow together, and this one is replaced when they do."""
        return next(each._keys for each in self._pools if each.is_initialized)

    @property
    def cell_size(self) -> int:
        return sum(pool[:, 0].nbytes for pair in self.pools().values() for pool in pair)

    def reserve(self, capacity: int) -> None:
        if capacity <= self.first_pool.shape[1]:
            return
        with torch.inference_mode(False):
            for each in reversed(self._pools):  # So the first tells whether all have room.
                if each.is_initialized:
                    each._values = _with_room(each._values, capacity, each._values.dtype)
                    each._keys = _with_room(each._keys, capacity, each._keys.dtype)


class _Layer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """It keeps what has left a sliding window, which the model masks, and so can step back."""

    is_sliding = False
    layout: Layout
    length: int

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self._keys, self._values = key_states[0, :, :0], value_states[0, :, :0]
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        layout = self.layout
        self._keys = _with_room(self._keys, layout.capacity, key_states.dtype)
        self._values = _with_room(self._values, layout.capacity, value_states.dtype)
        self.length += key_states.shape[2]
        return layout.extend(self._keys, key_states), layout.extend(self._values, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1


def _with_room(pool: torch.Tensor, capacity: int, dtype: torch.dtype) -> torch.Tensor:
    heads, cells, features = pool.shape
    if cells >= capacity and pool.dtype == dtype:
        return pool
    larger = pool.new_empty((heads, max(cells, capacity + capacity // 2), features), dtype=dtype)
    larger[:, :cells] = pool
    return larger
