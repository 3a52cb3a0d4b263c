"""The two ways of generating that the gate compares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from logitkit.checks import check_integer, check_tokens
from logitkit.decoding.result import Generation

Generator = Callable[..., Any]
Logits = Callable[[Any, Sequence[int]], Iterable[Any]]


@dataclass(frozen=True)
class Generators:
    plain: Generator
    drafted: Generator
    # The row before each token of a prompt's continuation.
    logits: Logits | None = None
    # How far batching moves the logits of a prompt's continuation, around an index in it.
    batch_effect: Callable[[Any, Sequence[int], int], float] | None = None
    # Further keywords for the many short runs of one prompt.
    repeating: Mapping[str, Any] = field(default_factory=dict)


class Output(NamedTuple):
    tokens: list[int]
    counts: tuple[int, int] | None  # Draft tokens accepted, and rejections.


def read_output(arm: str, returned: Any, max_tokens: int) -> Output:
    """What a generator returned: ids, a dict with ids and counts, or a `Generation`."""
    counts = None
    if isinstance(returned, Generation):
        tokens: Any = returned.tokens
        drafting = returned.drafting
        counts = (drafting.accepted, drafting.rejections) if drafting else (0, 0)
    elif isinstance(returned, Mapping):
        if returned.keys() != {"tokens", "accepted", "rejections"}:
            raise ValueError(
                f"the {arm} callable's dict must have the keys tokens, accepted and rejections, "
                f"got {list(returned)}"
            )
        tokens = returned["tokens"]
        counts = (
            check_integer("accepted", returned["accepted"], 0),
            check_integer("rejections", returned["rejections"], 0),
        )
    else:
        tokens = returned
    try:
        ids = check_tokens(tokens, 2**63)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the {arm} callable must return token ids: {error}") from error
    if len(ids) > max_tokens:
        raise ValueError(
            f"the {arm} callable returned {len(ids)} tokens for max_tokens={max_tokens}: "
            "leave out the prompt and any surplus"
        )
    return Output(ids, counts)
