"""A pass whose attention reads the pool of cells in place, and so has no shape but its rows.

Each row is one token, of any sequence. The model gets no mask, and logitkit's attention function.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import Cache, get_layer_types_and_kwargs

from logitkit import kernels
from logitkit.engines.transformers.cache import CellCache

_NAME = "logitkit_paged"
_HARMLESS_TENSORS = {"position_ids", "cache_position"}


class PagedLayer(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    window: int
    chunk: int


def paged_layers(model: PreTrainedModel, cache: CellCache) -> dict[int, PagedLayer]:
    """The spans are those to which transformers' own cache would cut the keys."""
    kinds, options = get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))
    layers = {}
    for index, pools in cache.pools().items():
        own: Any = options if isinstance(options, Mapping) else options[index]
        window, chunk = (
            own["sliding_window"] if kinds[index] == kind else 0
            for kind in ("sliding_attention", "chunked_attention")
        )
        layers[index] = PagedLayer(*pools, window, chunk)
    return layers


class Pool(NamedTuple):
    layers: dict[int, PagedLayer]
    table: torch.Tensor
    """The cell of each position of each sequence."""
    applies_softcap: bool
    length: int
    """What the model is told of the cache's length. No one length is true of all rows."""


class _PagedCache(Cache):
    """Hands the new keys and values straight on. The attention kernel stores them."""

    def __init__(self, pool: Pool, places: torch.Tensor) -> None:
        super().__init__(layers=[])
        self.pool, self.places = pool, places
        self.updates: list[tuple[torch.Tensor, torch.Tensor, PagedLayer]] = []
        self.calls = 0

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.updates.append((key_states, value_states, self.pool.layers[layer_idx]))
        return key_states, value_states

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self.pool.length


# Nothing else in a pass touches the pools, so the compiler need not know that they are written.
@torch.library.custom_op("logitkit::attend", mutates_args=())
def _attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    key_pool: torch.Tensor,
    value_pool: torch.Tensor,
    places: torch.Tensor,
    table: torch.Tensor,
    sinks: torch.Tensor | None,
    window: int,
    chunk: int,
    scale: float,
    softcap: float,
) -> torch.Tensor:
    out = queries.new_empty(queries.shape)
    new = (each if each.stride(2) == 1 else each.contiguous() for each in (queries, keys, values))
    kernels.attend(
        (*new, key_pool, value_pool, out), places, table, sinks, window, chunk, scale, softcap
    )
    return out


_attend.register_fake(lambda queries, *_: queries.new_empty(queries.shape))


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    logitkit_cache: _PagedCache | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if (cache := logitkit_cache) is None:
        raise ValueError("it does not pass keywords on to its attention")
    # A layer may share the keys and values of an earlier one.
    stored = [layer for keys, values, layer in cache.updates if keys is key and values is value]
    if not stored:
        raise ValueError("it changes its keys or values after caching them")
    layer = stored[-1]
    tensors = {name for name, each in others.items() if isinstance(each, torch.Tensor)}
    if (
        attention_mask is not None
        or tensors - _HARMLESS_TENSORS
        or others.get("sliding_window") not in (None, layer.window)
    ):
        raise ValueError("its attention has a mask or a bias of its own")
    cache.calls += 1
    out = _attend(
        *(each[:, :, 0] for each in (query, key, value)),
        *(layer.keys, layer.values, cache.places, cache.pool.table),
        None if s_aux is None else s_aux.float(),
        *(layer.window, layer.chunk),
        query.shape[3] ** -0.5 if scaling is None else float(scaling),
        float(softcap or 0) if cache.pool.applies_softcap else 0.0,
    )
    return out[:, None], None


AttentionInterface.register(_NAME, _attention)


def applies_softcap(model: PreTrainedModel) -> bool:
    """Some releases of transformers leave it out under sdpa."""
    return bool(model.config.get_text_config(decoder=True)._attn_implementation != "sdpa")


@contextmanager
def paged_attention(model: PreTrainedModel) -> Iterator[None]:
    config = model.config.get_text_config(decoder=True)
    before, config._attn_implementation_internal = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def paged_pass(
    model: PreTrainedModel, cache_name: str, pool: Pool, tokens: torch.Tensor, places: torch.Tensor
) -> torch.Tensor:
    """The logits of each row. It needs `paged_attention`, and `kernels.attend`'s places."""
    cache = _PagedCache(pool, places)
    logits: torch.Tensor = model(
        input_ids=tokens[:, None],
        position_ids=places[1, :, None],
        use_cache=True,
        return_dict=True,
        logitkit_cache=cache,
        **{cache_name: cache},
    ).logits
    if cache.calls < len(pool.layers):
        raise ValueError("it does not use transformers' attention interface")
    return logits[:, 0]
