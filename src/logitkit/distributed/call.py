"""One call across the ranks, which all finish it or all raise.

Each exchange carries, to_device_of its numbers, all that could make ranks part ways: a failure, the
shard's place, and fingerprints of the arguments. What follows an exchange depends on nothing else.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import Errors, check_choice, check_integer
from logitkit.distributed import agreement
from logitkit.distributed.communicator import Communicator, Message
from logitkit.kernels import Rows, fresh_seed, like, on_device, to_host
from logitkit.kernels.arrays import to_device_of
from logitkit.kernels.partial import Partial, Slice
from logitkit.kernels.partial.summary import MAX_VOCABULARY

_ADJUSTMENTS = ("softcap", "logit_bias", "mask", "vocab_size")
# A rank reads only its own ids of these, so their contents need not agree.
_LOCAL = ("logit_bias", "mask")


@dataclass
class _Memory:
    """What a group's earlier exchanges settled, which saves each call an exchange of its own."""

    full_widths: dict[tuple[int, int], int] = field(default_factory=dict)  # by (offset, width)
    fresh_seed: int = 0


_MEMORIES: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()


class _Header(NamedTuple):
    failed: int
    offset: int
    width: int  # -1 if the rank failed before it knew
    assumed_full_width: int
    fresh_seed: int
    fingerprint_count: int
    columns: int


_HEADER = len(_Header._fields)


class _WidthChanged(Exception):
    """Some rank assumed another vocabulary, or none. All start again."""


class Call:
    def __init__(self, group: Any, logits: Any = None) -> None:
        self._communicator = Communicator(group, logits)
        self._memory = _MEMORIES.setdefault(self._communicator.group, _Memory())
        self._logits = logits
        self._span = (0, -1)
        self._fingerprints: dict[str, int] = {}
        self._has_exchanged = False
        self.batch: tuple[int, ...] = ()
        self.full_width = 0

    @property
    def width(self) -> int:
        return self._span[1]

    @property
    def is_wide(self) -> bool:
        """Whether the kernels give float64 values for these logits."""
        return not str(self._logits.dtype).endswith(("float16", "float32"))

    @property
    def fresh_seed(self) -> int:
        """The same on all ranks, and new after each exchange."""
        return self._memory.fresh_seed

    def run(self, work: Callable[..., Any], offset: Any, **arguments: Any) -> Any:
        """Calls `work(self, shard, **arguments)`, less the adjustments, which go into the shard.

        After its first exchange, `work` may fail on one rank alone only inside `exchange`.
        """
        while True:
            try:
                return self._deliver(self._attempt(work, offset, arguments))
            except _WidthChanged:
                self._has_exchanged = False

    def fail(self, error: Exception) -> NoReturn:
        """Takes the place of this rank's next exchange."""
        self._gather(agreement.pack_error(error), error=error)
        raise AssertionError("an exchange with a failure returned")

    def exchange(
        self, reduce: Callable[[], Partial], rows: NDArray[np.bool_] | None = None
    ) -> list[Partial]:
        """Every rank's Partial. With `rows`, the others are not sent, and hold 0."""
        try:
            table = reduce().table
        except Exception as error:
            self.fail(error)
        parts = []
        sent = table if rows is None else table[rows]
        for columns, numbers in self._gather(sent.ravel(), table.shape[-1]):
            if rows is None:
                table = numbers.reshape(*self.batch, columns)
            else:
                table = np.zeros((*self.batch, columns))
                table[rows] = numbers.reshape(-1, columns)
            parts.append(Partial(table))
        return parts

    def _attempt(self, work: Callable[..., Any], offset: Any, given: Mapping[str, Any]) -> Any:
        try:
            arguments = self._prepare(work.__name__, offset, given)
            if not self.full_width:
                self._gather(np.empty(0))
            check_choice("errors", arguments["errors"], Errors)
            return work(self, self._shard(arguments), **arguments)
        except Exception as error:
            if self._has_exchanged:
                raise
            self.fail(error)

    def _prepare(self, function: str, offset: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        shape = tuple(getattr(self._logits, "shape", ()))
        if not shape or isinstance(self._logits, Rows):
            found = "a scalar" if hasattr(self._logits, "ndim") else type(self._logits).__name__
            raise TypeError(f"logits must be an array with a last axis of tokens, got {found}")
        first_id = check_integer("offset", offset, 0, MAX_VOCABULARY)
        self.batch, self._span = shape[:-1], (first_id, shape[-1])
        self.full_width = self._memory.full_widths.get(self._span, 0)
        arguments = {
            name: to_host(value) if name not in _LOCAL and on_device(value) else value
            for name, value in given.items()
        }
        shared = {"the function": function, "the batch's shape": self.batch, **arguments}
        self._fingerprints = {
            name: agreement.fingerprint(value)
            for name, value in shared.items()
            if name not in _LOCAL
        }
        return arguments

    def _shard(self, arguments: dict[str, Any]) -> Slice:
        adjustments = {name: arguments.pop(name) for name in _ADJUSTMENTS}
        if self.width:
            return Slice(self._logits, self._span[0], self.full_width, **adjustments)
        nothing = np.full((*self.batch, 1), -math.inf)
        if on_device(self._logits):  # where its mask may lie
            nothing = to_device_of(self._logits, nothing)
        return Slice(nothing, 0, self.full_width, **adjustments)

    def _gather(
        self, numbers: Message, columns: int = 0, error: Exception | None = None
    ) -> list[tuple[int, Message]]:
        """Each rank's (columns, numbers), or the same exception on all."""
        self._has_exchanged = True
        prints = list(self._fingerprints.values())
        own = _Header(
            error is not None,
            *self._span,
            self.full_width,
            fresh_seed(),
            len(prints),
            columns,
        )
        headers, fingerprints, bodies = [], [], []
        for message in self._communicator.gather(np.concatenate([[*own, *prints], numbers])):
            headers.append(header := _Header(*map(int, message[:_HEADER].tolist())))
            fingerprints.append(message[_HEADER : _HEADER + header.fingerprint_count].tolist())
            bodies.append(message[_HEADER + header.fingerprint_count :])
        self._memory.fresh_seed = headers[0].fresh_seed
        failed = [rank for rank, header in enumerate(headers) if header.failed]
        # A failure under a wrong width may be none, but one before the width was used is certain.
        certain = [rank for rank in failed if not headers[rank].fingerprint_count]
        if not certain:
            self._settle_width(headers)
        for rank in certain or failed:
            raise agreement.unpack_error(bodies[rank], rank) from error
        agreement.check_fingerprints(list(self._fingerprints), fingerprints)
        return [(header.columns, body) for header, body in zip(headers, bodies, strict=True)]

    def _settle_width(self, headers: list[_Header]) -> None:
        full_width = agreement.full_width_of([(each.offset, each.width) for each in headers])
        self._memory.full_widths[self._span] = full_width
        if any(each.assumed_full_width != full_width for each in headers):
            raise _WidthChanged

    def _deliver(self, result: Any) -> Any:
        """As the kernels would give it for these logits."""
        if isinstance(result, tuple):
            return tuple(map(self._deliver, result))
        if on_device(self._logits):
            return to_device_of(self._logits, result)
        return like(self._logits, result) if result.ndim else result.item()
