"""Cutting feeds into passes. A pass is a rectangle, so shorter feeds in it are padded."""

from collections.abc import Callable, Iterator, Sequence

import torch

from logitkit.engine import Feed


def run_in_passes(
    run: Callable[[list[Feed]], torch.Tensor], feeds: Sequence[Feed], size: int, free_padding: int
) -> torch.Tensor:
    """The outputs of all feeds, in their order. Feeds of like length share their passes."""
    groups, outputs = _groups(feeds, free_padding), []
    for group in groups:
        for batch in _batches(group, size):
            last = run(batch)
        outputs.append(last)
    return in_order(feeds, groups, outputs)


def in_order(
    feeds: Sequence[Feed], groups: Sequence[Sequence[Feed]], outputs: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Joins the outputs of groups, which each keep the order of `feeds`."""
    if len(groups) == 1:
        return outputs[0]
    parts: dict[int, torch.Tensor] = {}
    for group, rows in zip(groups, outputs, strict=True):
        own = rows.split([feed.outputs for feed in group])  # type: ignore[no-untyped-call]
        parts |= zip((feed.sequence for feed in group), own, strict=True)
    return torch.cat([parts[feed.sequence] for feed in feeds])


def _groups(feeds: Sequence[Feed], free_padding: int) -> list[list[Feed]]:
    """Each length joins the longer feeds, unless padding it costs more than a pass of its own."""
    groups: list[set[int]] = []
    lengths = [len(feed.tokens) for feed in feeds]
    padding = longest = 0
    for length in sorted(set(lengths), reverse=True):
        padding += (longest - length) * lengths.count(length)
        if not groups or padding > free_padding:
            groups.append(set())
            padding, longest = 0, length
        groups[-1].add(length)
    return [[feed for feed in feeds if len(feed.tokens) in group] for group in groups]


def _batches(feeds: Sequence[Feed], size: int) -> Iterator[list[Feed]]:
    """Passes of about `size` tokens, padding included. The last has every output, in one tensor."""
    tail = max(size // len(feeds), *(feed.outputs for feed in feeds))
    heads = [Feed(feed.sequence, feed.tokens[:-tail], 0) for feed in feeds]
    while heads := [head for head in heads if head.tokens]:
        width = size // len(heads)
        yield [head._replace(tokens=head.tokens[:width]) for head in heads]
        heads = [head._replace(tokens=head.tokens[width:]) for head in heads]
    yield [feed._replace(tokens=feed.tokens[-tail:]) for feed in feeds]
