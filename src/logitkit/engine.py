"""The protocol between decoding methods and the hosts that run models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from logitkit.kernels import Rows

Message = Mapping[str, str]


class Feed(NamedTuple):
    """Tokens to append to one sequence. The last `outputs` of them get a row of logits."""

    sequence: int
    tokens: Sequence[int]
    outputs: int = 1


@runtime_checkable
class Engine(Protocol):
    """A model with a cache of numbered token sequences. One thread uses it at a time."""

    @property
    def name(self) -> str: ...

    @property
    def vocab_size(self) -> int:
        """The number of real tokens; rows may be padded beyond it."""

    @property
    def end_tokens(self) -> frozenset[int]: ...

    @property
    def context_length(self) -> int:
        """The most tokens that one sequence holds."""

    @property
    def max_sequences(self) -> int: ...

    @property
    def max_outputs(self) -> int:
        """The most rows that one `feed` returns."""

    def tokenize(self, text: str, *, start: bool = True, special: bool = False) -> list[int]:
        """`start` adds what the model expects before a text; `special` reads control tokens."""

    def tokenize_chat(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the assistant's next turn. The messages' text stays text."""

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """What the token adds to a text. Control tokens add nothing unless `special`."""

    def tokens(self, sequence: int) -> Sequence[int]:
        """What the cache holds for this sequence."""

    def feed(self, feeds: Sequence[Feed]) -> Rows:
        """Append to many sequences at once. The rows, in order, expire at the next `feed`."""

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`."""

    def truncate(self, sequence: int, length: int) -> int:
        """Keep the first `length` tokens, and return how many were kept.

        A recurrent model cannot step back and keeps fewer; the caller feeds the rest again.
        """

    def close(self) -> None: ...
