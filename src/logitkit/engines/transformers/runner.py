"""Forward passes of a transformers model over many sequences, and the models that allow them."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from logitkit.engine import Feed
from logitkit.engines.transformers import head
from logitkit.engines.transformers.cache import CellCache, Cells, Layout, free_cells
from logitkit.engines.transformers.devices import HostMask, require_kernels, upload
from logitkit.engines.transformers.modes import evaluating
from logitkit.kernels.head import Layer

_KEY_VALUE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
_NO_LIMIT = 2**24


class CachedSequence(NamedTuple):
    """A sequence in the cache. It is replaced, never changed, so forks can share it."""

    tokens: tuple[int, ...] = ()
    cells: Cells = np.empty(0, np.int64)


class Runner:
    """A model with a cache. One that it would run wrongly is refused."""

    def __init__(self, model: PreTrainedModel, name: str) -> None:
        self.model = model
        self.cache = CellCache(count_layers(model.config, name))
        self.device = _only_device(model, name)
        if not model.can_generate():
            raise ValueError(f"{name} has no head for text: load it with AutoModelForCausalLM")
        self._longest_padded = _longest_padded(model.config)
        self._accepted = inspect.signature(model.forward).parameters.keys()
        # Its name before transformers 5.24.
        self.cache_name = "past_key_values" if "past_key_values" in self._accepted else "cache"
        self._measured: tuple[torch.nn.Linear, Layer | None] | None = None
        try:
            self.width = self._check_against_plain_pass()
        except Exception as error:  # The model's own code may raise anything.
            raise ValueError(f"the engine cannot run {name}: {error}") from error

    def run(
        self,
        feeds: Sequence[Feed],
        sequences: list[CachedSequence],
        device_tokens: torch.Tensor | None = None,
        *,
        hidden: bool = False,
    ) -> torch.Tensor:
        """One pass. It writes to free cells only, and puts the longer sequences in the list.

        `device_tokens` has a token for each feed, in place of the feed's only one. With `hidden`,
        the result is the output layer's input, and no logit is computed.
        """
        device = self.check_device()
        pasts = [sequences[feed.sequence] for feed in feeds]
        counts = np.array([[len(feed.tokens)] for feed in feeds])
        lengths = {len(past.tokens) for past in pasts}
        is_padded = len(lengths) > 1 or counts.min() < counts.max()
        if is_padded and max(lengths) + counts.max() > self._longest_padded:
            return torch.cat([self.run([feed], sequences, hidden=hidden) for feed in feeds])
        columns = np.arange(counts.max())
        # A shorter feed repeats its last token, where causal attention hides it from the real ones.
        places = np.minimum(columns, counts - 1)
        ids = np.array([np.take(feed.tokens, at) for feed, at in zip(feeds, places, strict=True)])
        positions = places + np.array([[len(past.tokens)] for past in pasts])
        first_outputs = counts - np.array([[feed.outputs] for feed in feeds])
        is_output = (first_outputs <= columns) & (columns < counts)
        wanted = torch.from_numpy(is_output).as_subclass(HostMask)
        new = free_cells((each.cells for each in sequences), ids.size).reshape(ids.shape)
        layout = Layout([past.cells for past in pasts], new, device)
        self.cache.arrange(layout)

        optional = {"position_ids": upload(positions, device), "logits_to_keep": wanted}
        capturing_hidden_states = (
            head.capturing_hidden_states(self.model) if hidden else nullcontext(None)
        )
        with evaluating(self.model), capturing_hidden_states as states:
            logits: torch.Tensor = self.model(
                input_ids=upload(ids, device) if device_tokens is None else device_tokens[:, None],
                attention_mask=layout.attention_mask,
                use_cache=True,
                return_dict=True,
                **{self.cache_name: self.cache},
                **{name: value for name, value in optional.items() if name in self._accepted},
            ).logits
        for (sequence, tokens, _), past, cells in zip(feeds, pasts, new, strict=True):
            sequences[sequence] = CachedSequence(
                (*past.tokens, *tokens), np.concatenate([past.cells, cells[: len(tokens)]])
            )
        outputs = logits if states is None else states[0]
        return outputs.flatten(0, -2) if "logits_to_keep" in self._accepted else outputs[wanted]

    def check_device(self) -> torch.device:
        if (device := self.model.device) != self.device:
            raise ValueError(f"the model has moved from {self.device} to {device}: load it again")
        return device

    def plain_pass(self) -> tuple[list[int], torch.Tensor]:
        """Eight tokens, and their logits with no cache."""
        tokens = list(range(10, 18))
        ids = torch.tensor([tokens], device=self.device)
        with evaluating(self.model):
            return tokens, self.model(input_ids=ids, use_cache=False, return_dict=True).logits[0]

    def differs(self, logits: torch.Tensor, expected: torch.Tensor, tolerance: float = 0) -> bool:
        """By default, whether by more than this model's rounding."""
        logits, expected = logits.float(), expected.float()
        finite = expected.abs() < 1e30  # Some heads ban tokens.
        error = (logits - expected)[finite].norm() / expected[finite].norm()
        return bool(error > (tolerance or self._tolerance()))

    def output_layer(self) -> Layer | None:
        """None unless it gives the model's logits. Each of the model's layers is measured once."""
        try:
            linear = head.plain_linear(self.model)
        except head.UnsupportedHead:
            return None
        if self._measured is None or self._measured[0] is not linear:
            self._measured = linear, self._measure_head()
        layer = self._measured[1]
        return layer and layer._replace(**head.weights_of(linear))  # They may have been cast.

    def _measure_head(self) -> Layer | None:
        with suppress(head.UnsupportedHead):
            return head.read_layer(self.model)
        return None

    def _check_against_plain_pass(self) -> int:
        """Holds padded forks and a lone step to a plain pass. Returns the width of the rows."""
        tokens, plain = self.plain_pass()
        sequences = [CachedSequence(), CachedSequence()]
        self.run([Feed(0, tokens[:7], 0)], sequences)
        sequences[1] = CachedSequence(sequences[0].tokens[:2], sequences[0].cells[:2])
        batch = self.run([Feed(0, tokens[7:], 1), Feed(1, tokens[2:5], 2)], sequences)
        logits = torch.cat([batch, self.run([Feed(1, tokens[5:6])], sequences)])
        if self.differs(logits, plain[[7, 3, 4, 5]]):
            raise ValueError("its logits in a padded batch with a cache differ from a plain pass's")
        return logits.shape[1]

    def _tolerance(self) -> float:
        if self.model.dtype.itemsize < 4 or torch.is_autocast_enabled(self.device.type):
            return 0.2
        return 0.02 if self.device.type == "cuda" else 1e-3  # TF32 may be on.


def _only_device(model: PreTrainedModel, name: str) -> torch.device:
    device, *others = dict.fromkeys(each.device for each in model.parameters())
    if others:
        raise ValueError(
            f"{name} has weights on {device} and on {others[0]}: the engine runs on one device"
        )
    require_kernels(device, name)
    return device


def count_layers(config: PreTrainedConfig, name: str) -> int:
    """Raises unless the model is a decoder whose whole state is keys and values."""
    if config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder: the engine runs decoder-only models")
    kinds, _ = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if others := set(kinds) - _KEY_VALUE_LAYERS:
        raise ValueError(
            f"{name} has recurrent or compressed layers ({min(others)}), which the transformers "
            "engine cannot fork or truncate: load a GGUF of it"
        )
    return len(kinds)


def _longest_padded(config: PreTrainedConfig) -> int:
    """The longest batch in which padding changes nothing.

    Some models have masks or biases of a fixed size. Llama 4 scales its queries from `floor_scale`
    on, and takes a token's column in the batch for its position.
    """
    text = config.get_text_config(decoder=True)
    if getattr(text, "attn_temperature_tuning", False):
        return min(trained_length(config), int(text.floor_scale) - 1)
    return trained_length(config)


def trained_length(config: PreTrainedConfig) -> int:
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None)
    if isinstance(rope, Mapping) and rope.get("rope_type") == "longrope":
        # Past this, the rotation of every position changes, and all that is cached goes stale.
        return int(rope["original_max_position_embeddings"])
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if length and length > 0), _NO_LIMIT)
