"""The kernels, on logits that are computed as they are read."""

import math
from collections.abc import Callable
from typing import Any

from logitkit import kernels
from logitkit.checks import MAX_ROWS, Errors, check_bool, check_integer
from logitkit.kernels import public
from logitkit.kernels.arrays import (
    is_compiling,
    is_tensor,
    needs_gradient,
    refuse_gradient,
    refuse_gradient_of_settings,
)
from logitkit.kernels.bias import with_bans
from logitkit.kernels.head.blocks import Settings, even_spans, in_blocks
from logitkit.kernels.head.layer import Layer
from logitkit.kernels.head.tiles import Tiles
from logitkit.kernels.support import read_support

# A product streams the weights once for each block of positions, so blocks should be tall. The CPU
# therefore slices the vocabulary, into tiles that stay in the cache. A draw needs whole rows, and a
# GPU does best with them too: they take one launch, where combining slices takes dozens.
SLICE_BYTES, ROWS_BYTES, DEVICE_ROWS_BYTES = 2**24, 80 * 10**6, 118 * 10**6
BLOCK_POSITIONS = 1024
_BLOCK_FEATURES = 2**21
_LONGEST_LIST = 64  # Beyond it, combining the slices' lists costs more than whole rows do.

Sliced = Callable[[Tiles, Any, Settings], Any]


class TiledHead:
    """Each method is the kernel of its name, on the logits of `hidden`: [..., hidden size].

    `normalized=True` skips the norm, for states that have been through it.
    """

    def __init__(self, layer: Layer, vocab_size: int | None = None) -> None:
        self._layer, self.device_rows_bytes = layer, DEVICE_ROWS_BYTES
        tokens, self.hidden_size = layer.matrix.shape
        self.vocab_size = (
            tokens if vocab_size is None else check_integer("vocab_size", vocab_size, 1, tokens)
        )
        self._suppressed = [token for token in layer.suppressed if token < self.vocab_size]

    @property
    def softcap(self) -> float | None:
        return self._layer.softcap

    def argmax(
        self,
        hidden: Any,
        *,
        logit_bias: Any = None,
        mask: Any = None,
        errors: Errors = "raise",
        normalized: bool = False,
    ) -> Any:
        """`logitkit.argmax` of the logits of these hidden states."""

        def sliced(tiles: Tiles, states: Any, own: Settings) -> Any:
            return tiles.reduce(states, own, k=1).argmax(errors)

        logit_bias = with_bans(logit_bias, self._suppressed)
        settings = {"logit_bias": logit_bias, "mask": mask, "errors": errors}
        return self._run(kernels.argmax, sliced, hidden, normalized, settings)

    def nll(
        self,
        hidden: Any,
        targets: Any,
        *,
        temperature: Any = 1.0,
        logit_bias: Any = None,
        mask: Any = None,
        ignore_index: int = -100,
        support: Any = None,
        return_entropy: bool = False,
        errors: Errors = "raise",
        normalized: bool = False,
    ) -> Any:
        """`logitkit.nll` of the logits. With `support`, only its rows of the weight are read."""

        def sliced(tiles: Tiles, states: Any, own: Settings) -> Any:
            return tiles.reduce(states, own).nll(errors)

        settings = {"targets": targets, "temperature": temperature, "ignore_index": ignore_index}
        settings |= {"logit_bias": logit_bias, "mask": mask, "errors": errors}
        check_bool("return_entropy", return_entropy)
        if targets is None:
            raise ValueError("targets must be token ids, got None")
        if support is not None:
            return self._nll_over(support, hidden, normalized, return_entropy, settings)
        if not return_entropy and not self._needs_operator(hidden, normalized):
            return self._run(kernels.nll, sliced, hidden, normalized, settings)
        found = self._statistics(hidden, normalized, return_entropy, settings)
        return found[1:] if return_entropy else found[1]

    def entropy(
        self,
        hidden: Any,
        *,
        temperature: Any = 1.0,
        logit_bias: Any = None,
        mask: Any = None,
        errors: Errors = "raise",
        normalized: bool = False,
    ) -> Any:
        """`logitkit.entropy` of the logits of these hidden states."""
        settings = {"temperature": temperature, "logit_bias": logit_bias}
        return self._statistics(
            hidden, normalized, True, settings | {"mask": mask, "errors": errors}
        )[-1]

    def whole_statistics(self, hidden: Any, normalized: bool, settings: Settings) -> Any:
        """`kernels.statistics`, with no gradient. The torch operator runs this."""
        return self._run(kernels.statistics, None, hidden, normalized, settings)

    def _statistics(
        self, hidden: Any, normalized: bool, with_entropy: bool, settings: Settings
    ) -> Any:
        if not self._needs_operator(hidden, normalized):
            return self.whole_statistics(
                hidden, normalized, {**settings, "with_entropy": with_entropy}
            )
        from logitkit.kernels.autograd import head

        self._flatten(hidden, normalized)
        return head.statistics(
            self._layer, self.vocab_size, hidden, normalized, with_entropy, **settings
        )

    def _nll_over(
        self,
        support: Any,
        hidden: Any,
        normalized: bool,
        return_entropy: bool,
        settings: dict[str, Any],
    ) -> Any:
        layer = self._layer
        self._refuse_lost_gradient(hidden)
        flat, batch = self._flatten(hidden, normalized)
        states, targets = flat.reshape(*batch, self.hidden_size), settings.pop("targets")
        listed = read_support(support, targets, states, self.vocab_size, settings)
        ids = listed.ids
        logits: Any
        if is_tensor(flat):
            from logitkit.kernels.autograd import head

            logits = head.logits(layer, self.vocab_size, states, normalized, ids)
            logits = logits if is_tensor(hidden) else logits.detach()
        else:
            logits = layer.listed(layer.prepare(flat, normalized), ids.reshape(-1, ids.shape[-1]))
            logits = logits.reshape(ids.shape)
        settings |= {"softcap": layer.softcap, "return_entropy": return_entropy}
        found = public.nll(listed.hide_padding(logits), listed.columns, **settings)
        return found if is_tensor(hidden) and is_tensor(logits) else _like(hidden, found)

    def _needs_operator(self, hidden: Any, normalized: bool) -> bool:
        """Whether autograd or torch.compile must see a call."""
        self._refuse_lost_gradient(hidden)
        if not is_tensor(hidden) or self._layer.matrix.parameter is None:
            return False
        return is_compiling() or needs_gradient(hidden, *self._layer.parameters(normalized))

    def _refuse_lost_gradient(self, hidden: Any) -> None:
        if self._layer.matrix.parameter is None:
            refuse_gradient("a head with a NumPy or GGUF weight", hidden)

    def _logits_by_torch(self, hidden: Any, normalized: bool) -> Any:
        from logitkit.kernels.autograd import head

        self._flatten(hidden, normalized)
        return head.logits(self._layer, self.vocab_size, hidden, normalized)

    def top_logprobs(
        self,
        hidden: Any,
        n: int,
        *,
        temperature: Any = 1.0,
        logit_bias: Any = None,
        mask: Any = None,
        errors: Errors = "raise",
        normalized: bool = False,
    ) -> Any:
        """`logitkit.top_logprobs` of the logits. With a gradient, it stores them all."""

        def sliced(tiles: Tiles, states: Any, own: Settings) -> Any:
            whole = tiles.reduce(states, own, k=n, weigh=True)
            return whole.top_logprobs(errors, wide=states.dtype.itemsize > 4)

        is_short = check_integer("n", n, 0, self.vocab_size) <= _LONGEST_LIST
        settings = {"n": n, "temperature": temperature}
        settings |= {"logit_bias": logit_bias, "mask": mask, "errors": errors}
        if self._needs_operator(hidden, normalized):
            logits = self._logits_by_torch(hidden, normalized)
            return public.top_logprobs(logits, softcap=self.softcap, **settings)
        kernel = kernels.top_logprobs
        return self._run(kernel, sliced if is_short else None, hidden, normalized, settings)

    def sample(self, hidden: Any, *, normalized: bool = False, **settings: Any) -> Any:
        """`logitkit.sample` of the logits of these hidden states."""
        if fixed := settings.keys() & {"softcap", "vocab_size"}:
            raise TypeError(f"{min(fixed)} belongs to the head: give it to Head")
        settings["logit_bias"] = with_bans(settings.get("logit_bias"), self._suppressed)
        return self._run(kernels.sample, None, hidden, normalized, {"sequence": None, **settings})

    def report_targets(self, normalized: Any, targets: Any, n: int) -> Any:
        """`report_tokens`, for normalised hidden states. Scoring reads its results with this."""

        def sliced(tiles: Tiles, states: Any, own: Settings) -> Any:
            return tiles.report(states, own["targets"], n)

        chosen, settings = sliced if n <= _LONGEST_LIST else None, {"targets": targets, "n": n}
        return self._run(kernels.report_tokens, chosen, normalized, True, settings)

    def logits(self, hidden: Any, *, normalized: bool = False) -> Any:
        """All logits, in float32; in float64 for such weights. NaN is passed on."""
        layer, matrix, width = self._layer, self._layer.matrix, self.vocab_size
        if self._needs_operator(hidden, normalized):
            logits = self._logits_by_torch(hidden, normalized).to(matrix.wide_dtype)
            return public.softcap(logits, layer.softcap, errors="mark") if layer.softcap else logits
        flat, batch = self._flatten(hidden, normalized)
        logits = matrix.empty((len(flat), width), matrix.wide_dtype)
        for rows in even_spans(len(flat), self._block_height):
            states, out = layer.prepare(flat[rows], normalized), logits[rows]
            if out.dtype == matrix.dtype:
                layer.fill(states, 0, out)
            elif len(out):
                for span, tile in self._slicing(len(out)).slices(states):
                    out[:, span] = tile
        if layer.softcap is not None:
            kernels.softcap(logits, layer.softcap, out=logits, errors="mark")
        return _like(hidden, logits.reshape(*batch, width))

    def _run(
        self,
        kernel: Callable[..., Any],
        sliced: Sliced | None,
        hidden: Any,
        normalized: bool,
        settings: Settings,
    ) -> Any:
        """`kernel` reduces whole rows, and `sliced` gives the same from slices."""
        layer, width = self._layer, self.vocab_size
        flat, batch = self._flatten(hidden, normalized)
        if kernel not in (kernels.sample, kernels.argmax):
            refuse_gradient_of_settings(settings)
        settings = {**settings, "softcap": layer.softcap}
        if kernels.on_device(flat):
            sliced, room = None, self.device_rows_bytes
        else:
            room = SLICE_BYTES if sliced else ROWS_BYTES
        height = min(max(room // (width * layer.matrix.dtype.itemsize), 1), self._block_height)
        if (positions := flat.shape[0]) <= height:
            logits = layer.matrix.empty((positions, width), layer.matrix.dtype)
            layer.fill(layer.prepare(flat, normalized), 0, logits)
            return _like(hidden, kernel(_shaped(logits, (*batch, width)), **settings))
        if sliced:
            height = min(self._block_height, positions)
        tiles = self._slicing(height) if sliced else Tiles(layer, width, height * width)

        def compute(span: slice, own: Settings) -> Any:
            states = layer.prepare(flat[span], normalized)
            if sliced:
                return sliced(tiles, states, own)
            return kernel(tiles.rows(states), **own)

        return _like(hidden, in_blocks(batch, height, settings, compute))

    @property
    def _block_height(self) -> int:
        return max(min(BLOCK_POSITIONS, _BLOCK_FEATURES // self.hidden_size), 1)

    def _slicing(self, height: int) -> Tiles:
        size = max(SLICE_BYTES // self._layer.matrix.dtype.itemsize, height)
        return Tiles(self._layer, self.vocab_size, min(size, height * self.vocab_size))

    def _flatten(self, hidden: Any, normalized: object) -> tuple[Any, tuple[int, ...]]:
        """The states as [position, feature], and the shape of their batch."""
        check_bool("normalized", normalized)
        states = self._layer.matrix.accept(hidden, "hidden")
        shape = tuple(states.shape)
        if shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"the head's hidden size is {self.hidden_size}, but hidden has shape {shape}"
            )
        if (positions := math.prod(shape[:-1])) > MAX_ROWS:
            raise ValueError(f"hidden must have at most {MAX_ROWS} rows, got shape {shape}")
        return _shaped(states, (positions, self.hidden_size)), shape[:-1]


def _shaped(array: Any, shape: tuple[int, ...]) -> Any:
    """A torch view takes microseconds, even one that changes nothing."""
    return array if array.shape == shape else array.reshape(shape)


def _like(hidden: Any, result: Any) -> Any:
    """In the library of the hidden states, which need not be that of the weights."""
    if isinstance(result, tuple):
        return tuple(_like(hidden, each) for each in result)
    if is_tensor(result) and not is_tensor(hidden):
        return kernels.to_host(result)
    return kernels.like(hidden, result)
