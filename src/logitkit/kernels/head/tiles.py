"""The logits of a block of positions, as whole rows or as slices of the vocabulary."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from logitkit.kernels import report_tokens, to_host
from logitkit.kernels.head.blocks import Settings, even_spans
from logitkit.kernels.head.layer import Layer
from logitkit.kernels.partial import Partial, Slice, combine

_PARTS_AT_ONCE = 16
_QUERIED = ("targets", "temperature", "ignore_index")


class Tiles:
    """Computes the first `width` logits of rows in one buffer of `size`, again and again."""

    def __init__(self, layer: Layer, width: int, size: int) -> None:
        self._layer, self._width, self._size = layer, width, size
        self._buffer = layer.matrix.empty((size,), layer.matrix.dtype)

    def rows(self, states: Any) -> Any:
        return self._tile(states, slice(0, self._width))

    def slices(self, states: Any) -> Iterator[tuple[slice, Any]]:
        for span in even_spans(self._width, self._size // len(states)):
            yield span, self._tile(states, span)

    def reduce(self, states: Any, settings: Settings, **query: Any) -> Partial:
        return self._combined(self.slices(states), settings, query)

    def report(self, states: Any, targets: Any, n: int) -> tuple[Any, ...]:
        """As `report_tokens`, for targets that exist.

        Every slice is ranked against the target's logit, so that is computed first. It then stands
        in for the one in its own slice, which may round differently.
        """
        layer, ids, rows = self._layer, to_host(targets), np.arange(len(states))
        square = layer.matrix.empty((len(ids), len(ids)), layer.matrix.dtype)
        layer.of_tokens(ids).fill(states, 0, square)
        own, ranks = square[rows, rows], np.ones(len(ids), np.int64)

        def ranked() -> Iterator[tuple[slice, Any]]:
            for span, tile in self.slices(states):
                # From outside, a target takes the nearest column, so that ties fall as they should.
                nearest = ids.clip(span.start, span.stop - 1)
                columns = nearest - span.start
                displaced, tile[rows, columns] = tile[rows, columns], own
                ranks[:] += report_tokens(tile, columns, errors="mark")[1] - 1
                ranks[:] += (nearest < ids) & to_host(displaced >= own)
                ranks[:] += (nearest > ids) & to_host(displaced > own)
                outside = rows[nearest != ids]
                tile[outside, columns[outside]] = displaced[outside]
                yield span, tile

        whole = self._combined(ranked(), {"softcap": layer.softcap}, {"k": n, "targets": ids})
        logprobs = 0 - whole.nll()
        ranks[~np.isfinite(logprobs)] = -1
        return logprobs, ranks, *whole.top_logprobs(wide=True)

    def _combined(
        self, tiles: Iterator[tuple[slice, Any]], settings: Settings, query: dict[str, Any]
    ) -> Partial:
        query |= {name: settings[name] for name in _QUERIED if name in settings}
        adjustments = {name: settings.get(name) for name in ("softcap", "logit_bias", "mask")}
        parts: list[Partial] = []
        for span, tile in tiles:
            parts.append(Slice(tile, span.start, self._width, **adjustments).reduce(**query))
            if len(parts) == _PARTS_AT_ONCE:
                parts = [combine(parts)]
        return combine(parts)

    def _tile(self, states: Any, span: slice) -> Any:
        shape = len(states), span.stop - span.start
        tile = self._buffer[: shape[0] * shape[1]].reshape(shape)
        self._layer.fill(states, span.start, tile)
        return tile
