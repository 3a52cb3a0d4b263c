"""The search: all live beams advance in one batch, on a cache that is forked and never refilled."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from logitkit.decoding.beam.beams import Finished, Hypothesis, Path
from logitkit.decoding.beam.rules import Rules
from logitkit.decoding.reply import ReplyGrammar
from logitkit.decoding.reply.answer import FinishReason
from logitkit.decoding.request import PreparedRequest
from logitkit.decoding.scheduling import Job, TokenSequence
from logitkit.kernels import LogitsError, Rows, filter_logits, to_host
from logitkit.sampler import Sampler
from logitkit.sampler.beams import Candidate, extend


class Beam(NamedTuple):
    path: Path
    sampler: Sampler
    sequence: TokenSequence
    grammar: ReplyGrammar | None


class Child(NamedTuple):
    parent: Beam
    path: Path


@dataclass
class Group:
    live: list[Beam]
    finished: list[Finished] = field(default_factory=list)


class Search(Job):
    def __init__(
        self,
        request: PreparedRequest,
        rules: Rules,
        sampler: Sampler,
        history: Mapping[str, Any] | None,
    ) -> None:
        """`history` is None, or the softcap and vocab_size of the rows to keep."""
        self.request, self._rules, self._history = request, rules, history
        sampler.reset(request.prompt)
        start = Path(None, 0, 0.0, -1, 0.0, None, request.reply.parser())
        self.sequences = [TokenSequence(list(request.prompt), len(request.prompt))]
        self.width, self._length = rules.beams, 0
        root = Beam(start, sampler, self.sequences[0], request.reply.grammar())
        self._groups = [Group([root]) for _ in range(rules.groups)]
        # Enough that, whichever of them are end tokens, a group's worth is left.
        self._candidates = max(2, 1 + len(request.stop_token_ids)) * rules.group_size
        if request.max_tokens == 0:
            self._groups = [Group([], [Finished(0.0, root.path, "length")])]
            self.done = True

    @property
    def remaining(self) -> int:
        return self.request.token_limit - self._length

    def advance(self, rows: Rows) -> None:
        taken: Counter[int] = Counter()
        children, start = [], 0
        for group in self._groups:
            # All groups start from the prompt's one row.
            own = rows[start : (start := start + len(group.live))] if self._length else rows
            children.append(self._step(group, own, taken))
        self._length += 1
        self._extend(children)
        if beams := [beam for group in self._groups for beam in group.live]:
            self.sequences = [beam.sequence for beam in beams]
        elif any(group.finished for group in self._groups):
            self.done = True
        else:
            raise LogitsError(0, "no token is left for any beam: all are -inf, masked or banned")

    def hypotheses(self, *, interrupted: bool = False) -> list[Hypothesis]:
        finished = [each for group in self._groups for each in group.finished]
        if interrupted:
            paths = (beam.path for group in self._groups for beam in group.live if beam.path.length)
            finished += [self._finish(path, "interrupted") for path in paths]
        # Groups may arrive at the same text.
        best = self._best_distinct(finished, self._rules.results)
        return [each.hypothesis(self.request, self._history is not None) for each in best]

    def _best_distinct(self, finished: list[Finished], count: int) -> list[Finished]:
        """A constraint leaves so few texts that the spellings of one would fill all places."""
        reply, distinct = self.request.reply, dict[object, Finished]()
        for each in sorted(finished, key=lambda each: -each.score):
            tokens = tuple(step.token for step in each.path.steps())
            key = b"".join(map(reply.piece, tokens)) if reply.is_constrained else tokens
            distinct.setdefault(key, each)
        return list(distinct.values())[:count]

    def _finish(self, path: Path, reason: FinishReason) -> Finished:
        return Finished(self._rules.score(path.total, path.length), path, reason)

    def _step(self, group: Group, rows: Rows, taken: Counter[int]) -> list[Child]:
        """Files the group's hypotheses that end, and returns the beams that go on."""
        rules, wanted = self._rules, self._candidates
        if not group.live:
            return []
        kept = self._rows_to_keep(rows, len(group.live))
        while True:
            candidates = self._best_candidates(group, rows, taken, wanted)
            children, finished = self._split_finished(group, candidates, kept)
            # Only stop strings can end more candidates than was allowed for.
            last_step = group.live[0].path.length + 1 == self.request.token_limit
            if len(children) == rules.group_size or len(candidates) < wanted or last_step:
                break
            wanted *= 2
        taken.update(candidate.token for candidate in candidates[: rules.group_size])
        if finished:
            group.finished = self._best_distinct(group.finished + finished, rules.group_size)
        if children and len(group.finished) == rules.group_size:
            best = max((child.path for child in children), key=lambda path: path.total)
            if rules.is_settled(
                group.finished[-1].score, best.total, best.length, self.request.token_limit
            ):
                return []
        return children

    def _rows_to_keep(self, rows: Rows, count: int) -> list[Any]:
        if self._history is None:
            return [None] * count
        return [to_host(filter_logits(rows[beam], **self._history)) for beam in range(count)]

    def _best_candidates(
        self, group: Group, rows: Rows, taken: Counter[int], count: int
    ) -> list[Candidate]:
        """The diversity penalty steers this choice, and is no part of any score."""
        samplers = [beam.sampler for beam in group.live]
        totals = [beam.path.total for beam in group.live]
        masks = [beam.grammar.bitmask() for beam in group.live if beam.grammar]
        mask = np.stack(masks) if masks else None
        found = extend(samplers, rows, totals, count + len(taken) * len(samplers), mask)
        penalty = self._rules.diversity_penalty
        return sorted(found, key=lambda each: penalty * taken[each.token] - each.score)[:count]

    def _split_finished(
        self, group: Group, candidates: list[Candidate], kept: list[Any]
    ) -> tuple[list[Child], list[Finished]]:
        """As in transformers, a hypothesis may end only among the group's best candidates."""
        request, size = self.request, self._rules.group_size
        children: list[Child] = []
        finished: list[Finished] = []
        for rank, (total, logprob, beam, token) in enumerate(candidates):
            if len(children) == size:
                break
            parent = group.live[beam]
            length, parser = parent.path.length + 1, parent.path.parser
            reason = request.finish_reason(token, length)
            if request.has_stop_strings:
                parser = parser.copy()
                parser.push(request.reply.piece(token), last=reason is not None)
            path = Path(parent.path, length, total, token, logprob, kept[beam], parser)
            if (reason := "stop" if parser.stopped else reason) is None:
                children.append(Child(parent, path))
            elif rank < size:
                finished.append(self._finish(path, reason))
        return children, finished

    def _extend(self, children: list[list[Child]]) -> None:
        """A beam's first child takes over its state. The others get copies, and fork its cache."""
        claimed: set[TokenSequence] = set()

        def assigned(child: Child) -> Beam:
            _, sampler, sequence, grammar = child.parent
            if sequence in claimed:
                sequence = TokenSequence(list(sequence.tokens), sequence.prompt_length)
                sampler, grammar = sampler.copy(), grammar and grammar.copy()
            claimed.add(sequence)
            return Beam(child.path, sampler, sequence, grammar)

        live = [[assigned(child) for child in group] for group in children]
        for group, beams in zip(self._groups, live, strict=True):
            group.live = beams
            for beam in beams:
                beam.sequence.tokens.append(beam.path.token)
                beam.sampler.accept(beam.path.token)
                if beam.grammar:
                    beam.grammar.accept(beam.path.token)
