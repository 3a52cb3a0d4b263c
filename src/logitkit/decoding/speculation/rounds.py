"""The drafts of one text, round by round."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

from logitkit.decoding.arrays import check_same_side, checked_token, widened
from logitkit.decoding.request import Request
from logitkit.decoding.result import Drafting
from logitkit.decoding.speculation.draft_length import DraftLengthChooser
from logitkit.decoding.speculation.drafter import Drafter, Proposal
from logitkit.decoding.speculation.lookup import Lookup
from logitkit.decoding.speculation.model import ModelDrafter
from logitkit.decoding.speculation.options import DraftOptions
from logitkit.engine import LONGEST_DRAFT
from logitkit.kernels import Rows, to_host
from logitkit.kernels.arrays import library_of
from logitkit.sampler import Sampler, verify


class Speculation:
    """A round is `propose`, one call of the target, and `advance`."""

    def __init__(self, options: DraftOptions, request: Request, sampler: Sampler) -> None:
        options.check_engines(request.engine)
        self.by_ratio = options.rule == "ratio"
        self.drafting = Drafting(identical=request.engine.invariant and not self.by_ratio)
        self._request, self._sampler, self._forced = request, sampler, options.length
        self._drafter: Drafter
        if isinstance(options.source, str | None):
            self._drafter = Lookup(request.prompt)
        else:
            self._drafter = ModelDrafter(options.source, request, sampler, options.rule)
        self._chooser = DraftLengthChooser(self._drafter)
        self._proposal = Proposal([])

    def propose(self, *, target_forgets: bool) -> list[int]:
        remaining = self._request.token_limit - self.drafting.tokens
        longest = min(LONGEST_DRAFT, self._request.engine.max_outputs - 1, remaining - 1)
        if self._forced is not None:
            length = min(self._forced, longest)
        elif self.drafting.tokens < 2:
            length = 0  # The first token is not kept waiting, and the second times a plain step.
        else:
            replay = len(self._request.prompt) + self.drafting.tokens if target_forgets else 0
            length = self._chooser.length(longest, remaining, replay)
        caught_up, started = self._drafter.backlog <= 1, perf_counter()
        self._proposal = self._drafter.propose(length)
        if self._proposal.tokens and caught_up and self.drafting.identical:
            self._chooser.time_guess((perf_counter() - started) / len(self._proposal.tokens))
        return self._proposal.tokens

    def time_target(self, tokens: int, seconds: float) -> None:
        """The clock has a say only where the drafts' lengths cannot change the text."""
        if self.drafting.identical:
            self._chooser.time_target(tokens, seconds)

    def verify_by_ratio(self, rows: Rows) -> list[int]:
        tokens, logits = self._proposal
        padded = None
        if logits:
            check_same_side("the ratio rule", [("the target", rows), ("the draft", logits[0])])
            padded = widened(library_of(logits[0]).stack(logits), rows.shape[-1])
        found = verify(self._sampler, rows, tokens, rule="ratio", draft_logits=padded)
        first, *rest = found if isinstance(found, list) else to_host(found).tolist()
        return [checked_token(first), *(token for token in rest if token >= 0)]

    def advance(self, tokens: Sequence[int]) -> None:
        """These tokens came of the round. All but the last are the draft's."""
        draft, before = self._proposal.tokens, self.drafting
        hits = [guess == token for guess, token in zip(draft, tokens, strict=False)]
        self.drafting = replace(
            before,
            proposed=before.proposed + len(draft),
            accepted=before.accepted + sum(hits),
            rejections=before.rejections + (not all(hits)),
            target_calls=before.target_calls + 1,
            tokens=before.tokens + len(tokens),
        )
        self._drafter.advance(tokens)

    def skip(self, tokens: Sequence[int]) -> None:
        """These tokens were forced, between two rounds."""
        self.drafting = replace(self.drafting, tokens=self.drafting.tokens + len(tokens))
        self._drafter.advance(tokens)
