"""The drafts of one text, round by round."""

from collections.abc import Sequence
from dataclasses import replace

from logitkit.decoding.arrays import check_same_side, checked_token, widened
from logitkit.decoding.request import PreparedRequest
from logitkit.decoding.result import Drafting
from logitkit.decoding.scheduling import JobScheduler, TokenSequence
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
    """A round is `propose`, the target's pass over `sequence`, and `advance`."""

    def __init__(
        self,
        options: DraftOptions,
        request: PreparedRequest,
        sampler: Sampler,
        sequence: TokenSequence,
    ) -> None:
        options.check_engines(request.engine)
        self.by_ratio = options.rule == "ratio"
        self.drafting = Drafting(identical=request.engine.invariant and not self.by_ratio)
        self._request, self._sampler, self._forced = request, sampler, options.length
        self._sequence = sequence
        self._drafter: Drafter
        if isinstance(options.source, str | None):
            self._drafter = Lookup(request.prompt)
        else:
            self._drafter = ModelDrafter(options.source, request, sampler, options.rule)
        # llama.cpp multiplies two tokens at a time. Elsewhere, other lengths would change the text.
        self._chooser = DraftLengthChooser(self._drafter, in_pairs=self.drafting.identical)
        self._proposal = Proposal(sequence)
        self._has_proposed = self._had_caught_up = False
        self._unread = 0

    def propose(self, scheduler: JobScheduler) -> None:
        self._unread = len(self._sequence.tokens) - self._sequence.computed
        if self._has_proposed:  # Its rows did not fit into the last pass.
            return
        remaining = self._request.token_limit - self.drafting.tokens
        longest = min(LONGEST_DRAFT, self._request.engine.max_outputs - 1, remaining - 1)
        if self._forced is not None:
            length = min(self._forced, longest)
        elif self.drafting.tokens < 2:
            length = 0  # The first token is not kept waiting, and the second times a plain step.
        else:
            replay = len(self._sequence.tokens) if self._sequence.forgets else 0
            # Under the ratio rule the length changes the text, which the batch must not.
            batch_size = 1 if self.by_ratio else len(scheduler.running)
            length = self._chooser.length(longest, remaining, replay, batch_size)
        self._has_proposed, self._had_caught_up = True, self._drafter.backlog <= 1
        self._proposal = Proposal(self._sequence)
        self._drafter.propose(length, self._proposal, scheduler)

    def check_drafter(self) -> None:
        if self._proposal.error:
            raise self._proposal.error

    def record(self, seconds: float) -> None:
        """The clock has a say only where the drafts' lengths cannot change the text."""
        if not self.drafting.identical or self._has_proposed:
            return
        guesses, guessing = len(self._proposal.tokens), self._proposal.seconds
        if guesses and self._had_caught_up:
            self._chooser.time_guess(guessing / guesses)
        self._chooser.time_target(self._unread + guesses, max(seconds - guessing, 0))

    def verify_by_ratio(self, rows: Rows) -> list[int]:
        tokens, logits = self._proposal.tokens, self._proposal.logits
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
        self._has_proposed = False
        self._drafter.advance(tokens)

    def skip(self, tokens: Sequence[int]) -> None:
        """These tokens were forced, between two rounds."""
        self.drafting = replace(self.drafting, tokens=self.drafting.tokens + len(tokens))
        self._drafter.advance(tokens)
