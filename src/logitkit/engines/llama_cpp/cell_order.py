"""Keeps each sequence's cells in the order of its tokens, which invariant logits need.

llama.cpp adds up attention in the order of the cells, and gives a new token the lowest free cell.
So once a cell has been freed, a sequence's logits depend on what else the cache has held. Here a
spare sequence holds on to freed cells, and so new ones come last. When none is left, the cache is
saved and restored, which closes its gaps and keeps its order.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import count
from typing import Any

import llama_cpp

from logitkit.engines.llama_cpp.memory import copy_state


class CellOrder:
    spare_cells = 512  # A nearly full cache is compacted at most once in so many tokens.

    def __init__(self, params: llama_cpp.llama_context_params) -> None:
        """It adds the room that it needs to `params`."""
        self._spare: int = params.n_seq_max
        # llama.cpp must not be told to give the spare sequence a cell twice, so cells are numbered.
        self._cells: list[list[int]] = [[] for _ in range(self._spare)]
        self._numbers, self._kept = count(), set[int]()
        params.n_seq_max += 1
        params.n_ctx += self.spare_cells
        params.n_batch = max(params.n_batch, params.n_seq_max)

    def decoded(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._cells[sequence].append(next(self._numbers))

    def forked(self, source: int, target: int) -> None:
        self._cells[target] = list(self._cells[source])

    def keep_cells(self, context: Any, sequence: int) -> None:
        """Call it before the sequence is truncated. What is kept of a sequence is its start."""
        cells = self._cells[sequence]
        if (start := bisect_left(cells, True, key=lambda cell: cell not in self._kept)) < len(
            cells
        ):
            llama_cpp.llama_memory_seq_cp(_memory(context), sequence, self._spare, start, -1)
            self._kept.update(cells[start:])

    def truncated(self, context: Any, sequence: int, length: int) -> None:
        del self._cells[sequence][length:]
        if not any(self._cells):
            self._free_kept(context)

    def compact(self, source: Any, target: Any) -> None:
        """Move the cells that are in use to the start of `target`, which may be `source`."""
        self._free_kept(source)
        copy_state(source, target)
        # The search for a cell now starts at 0, and would take one that has left a sliding window,
        # unless two sequences hold it.
        for sequence in range(self._spare):
            self.keep_cells(target, sequence)

    def _free_kept(self, context: Any) -> None:
        llama_cpp.llama_memory_seq_rm(_memory(context), self._spare, -1, -1)
        self._kept.clear()


def _memory(context: Any) -> Any:
    return llama_cpp.llama_get_memory(context)
