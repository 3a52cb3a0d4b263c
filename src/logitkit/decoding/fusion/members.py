"""Where each member keeps its sequences, and what it is fed."""

from collections.abc import Sequence
from typing import NamedTuple

from logitkit.decoding.fusion.merging import Merger
from logitkit.decoding.prompt import Prompt, tokenize_prompt
from logitkit.engine import Engine, Feed, own_prompt_length_of


class Member(NamedTuple):
    weight_index: int
    engine: Engine
    prompt: list[int] | None
    # Members that share an engine take its sequences in turn.
    slot: int
    slots: int

    def sequence(self, sequence: int) -> int:
        return sequence * self.slots + self.slot

    def length(self, length: int, prompt_length: int | None) -> int:
        """How many tokens it holds when the fusion holds `length`."""
        if self.prompt is None:
            return length
        if prompt_length is None or length < prompt_length:
            return 0
        return len(self.prompt) + length - prompt_length

    def feed(self, feed: Feed, past_prompt: bool) -> Feed | None:
        """The prompt is all up to the first token whose logits are asked for."""
        tokens = list(feed.tokens)
        if self.prompt is not None and not past_prompt:
            if not feed.outputs:
                return None
            tokens = self.prompt + tokens[len(tokens) - feed.outputs + 1 :]
        return Feed(self.sequence(feed.sequence), tokens, feed.outputs)


def assign_slots(
    engines: Sequence[Engine], merger: Merger, prompts: Sequence[Prompt | None] | None
) -> list[Member]:
    if prompts is None:
        prompts = [None] * len(engines)
    if isinstance(prompts, str) or len(prompts) != len(engines):
        raise ValueError(f"prompts must have an entry for each of the {len(engines)} engines")
    indices = [index for index in range(len(engines)) if merger.needs(index)]
    members = []
    for index in indices:
        engine, prompt = engines[index], prompts[index]
        tokens = None if prompt is None else tokenize_prompt(engine, prompt)[0]
        if tokens == []:
            raise ValueError(f"prompts[{index}] is empty: the model needs a token to continue from")
        sharers = [other for other in indices if engines[other] is engine]
        if len(sharers) > min(engine.max_sequences, engine.max_outputs):
            raise ValueError(
                f"{engine.name} is a member {len(sharers)} times: it needs as many max_sequences"
            )
        members.append(Member(index, engine, tokens, sharers.index(index), len(sharers)))
    return members


def context_length(members: Sequence[Member]) -> int:
    """Members on one engine share its cache, and a prompt of their own takes room too."""
    return min(
        max(each.engine.context_length - _own_prompts(each, members), 0) // each.slots
        for each in members
    )


def own_prompt_length(members: Sequence[Member]) -> int:
    """The most room that the members' own prompts take in one sequence of the fusion."""
    return max(
        -(-_own_prompts(each, members) // each.slots) + own_prompt_length_of(each.engine)
        for each in members
    )


def _own_prompts(member: Member, members: Sequence[Member]) -> int:
    return sum(len(other.prompt or ()) for other in members if other.engine is member.engine)
