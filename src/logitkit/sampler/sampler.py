"""The draws of one text."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, SupportsIndex, Unpack

import numpy as np

from logitkit.checks import Errors, bounded_list, check_choice, check_integer
from logitkit.kernels import (
    Chain,
    LogitsError,
    Rows,
    filter_logits,
    fold_prompt,
    like,
    on_device,
    report_raw,
    rows_on_host,
    sample_chains,
    to_host,
)
from logitkit.kernels.arrays import refuse_gradient
from logitkit.sampler import constraint, explaining, state
from logitkit.sampler.explanation import Explanation
from logitkit.sampler.presets import apply_preset
from logitkit.sampler.settings import (
    PresetName,
    Processor,
    Settings,
    copy_settings,
    describe_settings,
    read_only,
)

MAX_SUPPORT = 2**12
_STATE = ("_settings", "_processors", "_reports_raw", "_is_native", "_seeded", "_max_support")
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxdict = 16


class Logprobs(NamedTuple):
    """A drawn token's standing, and the best tokens. Ranks start at 1."""

    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Sampler:
    """Draws the tokens that follow a prompt, with penalties, bans and cuts that run in C.

    Without a seed, each `reset` takes a fresh one. A `preset` gives another library's order of
    stages, its scope of penalties and its values for "off". With `max_support`, `support` lists the
    tokens that each draw chose among, and `logprobs` are the final ones.
    """

    if __doc__:
        __doc__ += describe_settings()

    # An assignment such as `sampler.temperature = 0` could have no effect, so it raises.
    __slots__ = (*_STATE, "__weakref__", "_chain")

    def __init__(
        self,
        seed: int | None = None,
        preset: PresetName | None = None,
        *,
        max_support: int | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self._settings = copy_settings(settings)
        if preset is not None:
            seed, self._settings = apply_preset(preset, seed, self._settings)
        self._chain = Chain(self._settings)
        self._max_support: int | None = None
        if max_support is not None:
            self._report_support(check_integer("max_support", max_support, 1, MAX_SUPPORT))
        self._processors: tuple[Processor, ...] = self._settings.get("processors", ())
        self._reports_raw = "logprobs" in self._settings and not self._settings.get(
            "final_logprobs"
        )
        self._is_native = not (self._processors or self._reports_raw)
        self._seeded = seed is not None
        self._chain.reset(fold_prompt(seed, ()), ())

    def _report_support(self, most: int) -> None:
        """A final report lists the survivors, and one entry more shows whether that is all."""
        if not self._settings.get("final_logprobs", "logprobs" not in self._settings):
            raise ValueError(
                "with max_support, logprobs are the final ones: pass final_logprobs=True"
            )
        self._settings = {"logprobs": 0, **self._settings, "final_logprobs": True}
        self._chain = Chain(
            self._settings | {"logprobs": max(most + 1, self._settings["logprobs"])}
        )
        self._max_support = most

    def __repr__(self) -> str:
        shown = ({"seed": self.seed} if self._seeded else {}) | self._arguments
        arguments = (f"{name}={_SHORT.repr(value)}" for name, value in shown.items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def _arguments(self) -> dict[str, Any]:
        return self._settings | ({"max_support": self._max_support} if self._max_support else {})

    @property
    def settings(self) -> Mapping[str, Any]:
        """The settings that were given, with those of the preset. It is read-only."""
        settings: Mapping[str, Any] = read_only(self._settings)
        return settings

    @property
    def seed(self) -> int:
        """The seed that repeats this text."""
        return self._chain.seed

    @property
    def prompt(self) -> list[int]:
        """The token ids that `reset` was given."""
        return list(self._chain.history()[0].tolist())

    @property
    def tokens(self) -> list[int]:
        """Those drawn or accepted since the prompt."""
        return list(self._chain.history()[1].tolist())

    @property
    def logprobs(self) -> Logprobs | None:
        """The report on the token just drawn, if the `logprobs` setting asks for one."""
        if (report := self._chain.report) is None:
            return None
        found = Logprobs(*report)
        if self._max_support is None:
            return found
        count = self._settings["logprobs"]
        return found._replace(
            top_ids=found.top_ids[:count], top_logprobs=found.top_logprobs[:count]
        )

    @property
    def support(self) -> list[int] | None:
        """The ids that the last draw chose among, best first, if `max_support` asks for them.

        It raises if there were more than that. `logitkit.nll` takes them as its `support`.
        """
        if self._max_support is None or (report := self._chain.report) is None:
            return None
        if len(ids := Logprobs(*report).top_ids) > self._max_support:
            raise ValueError(
                f"more tokens survived the filters than max_support ({self._max_support}): "
                "raise it, or set a top_k that is no greater"
            )
        return ids

    @property
    def missing_on_device(self) -> str | None:
        """The setting that keeps it from drawing on a GPU, which can only be `processors`."""
        return "processors" if self._processors else None

    def reset(self, prompt: Iterable[int] = ()) -> None:
        """Start a new text after these token ids."""
        self._chain.reset(self.seed if self._seeded else fold_prompt(None, ()), prompt)

    def accept(self, token: SupportsIndex) -> None:
        """Record a token that was chosen elsewhere. `sample` records its own.

        Mirostat and adaptive-p keep their state as it is.
        """
        self._chain.accept(token)

    def rewind(self, count: SupportsIndex = 1) -> None:
        """Forget the last tokens, as if they had never been drawn. The prompt stays."""
        self._chain.rewind(count)

    def sample(
        self,
        logits: Any,
        *,
        mask: Any = None,
        logit_bias: Mapping[int, float] | None = None,
        allowed: constraint.Allowed | None = None,
        draw: float | None = None,
        errors: Errors = "raise",
    ) -> int:
        """Draw a token from one row, and record it. Nothing is recorded for a refused row.

        `mask` and `logit_bias` add to the sampler's own for this draw. `allowed` stands for a mask
        that is costly to make: given token ids it returns a boolean for each, and given None the
        whole mask. For a row on a GPU, the token is a 0-d array there, and -1 if refused.

        The token is the one that the whole mask would give, but `allowed` is asked about the best
        tokens first, and for the whole mask only if they do not settle the filters.
        """
        if allowed is None and (self._is_native or (not self._processors and on_device(logits))):
            return self._chain.sample(logits, mask, logit_bias, draw, errors, False)
        _refuse_on_device(logits, "processors" if self._processors else "allowed")
        check_choice("errors", errors, Errors)
        if mask is not None and allowed is not None:
            raise ValueError("allowed takes the place of mask: pass one of them")
        rows = logits if isinstance(logits, Rows) else Rows(logits)
        row = constraint.Row(self._chain, rows, rows.shape[-1], logit_bias, adjusted=False)
        with self._chain:
            try:
                row = self._process(row, mask)
                if allowed is None:
                    token = row.sample(mask, draw)
                else:
                    token = constraint.sample_allowed(row, allowed, draw)
            except LogitsError:
                if errors == "raise":
                    raise
                self._chain.rewind(0)  # drops the last token's report
                return -1
            if self._reports_raw:
                _report_or_rewind([self._chain], rows)
        return token

    def sample_adjusted(self, adjusted: Any, logits: Any = None) -> int:
        """Draw from a row that `filter_logits(logits, cuts=False)` gave, and record the token.

        The row may have been shifted or masked since. Logprobs, if asked for, are of `logits`.
        """
        token = self._chain.sample(adjusted, None, None, None, "raise", True)
        if self._reports_raw:
            _report_or_rewind([self._chain], Rows(adjusted if logits is None else logits))
        return token

    def filter_logits(self, logits: Any, *, cuts: bool = True) -> Any:
        """The row as the next draw would see it: adjusted, and -inf where the cuts drop a token.

        It records nothing. As in `logitkit.filter_logits`, the temperature only places the cuts.
        Mirostat and adaptive-p belong to the draw, and are left out.
        """
        refuse_gradient("Sampler.filter_logits", logits)
        rows = logits if isinstance(logits, Rows) else Rows(logits)
        if self._processors:
            _refuse_on_device(rows, "processors")
            row = constraint.Row(self._chain, rows, rows.shape[-1], None, adjusted=False)
            rows = self._process(row, None).logits
        if cuts:
            result = self._chain.filter(rows, bool(self._processors))
        elif self._processors:
            result = filter_logits(rows)
        else:
            result = self._chain.adjust(rows, None, None)
        return like(logits, result)

    def explain(
        self,
        logits: Any,
        tokenizer: Any = None,
        *,
        top: int = 5,
        mask: Any = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Explanation:
        """What each active stage of the next draw would do, and the token that it would pick.

        It records nothing, but it calls any processors. Each stage lists its `top` best candidates.
        They have their text if `tokenizer` is an engine, or has a `decode` method as transformers'
        tokenizers do. A row on a GPU is copied to the CPU, where it gives the same token.
        """
        top, text_of = check_integer("top", top, 0), explaining.text_reader(tokenizer)
        rows = rows_on_host(logits if isinstance(logits, Rows) else Rows(logits))
        mask = to_host(mask) if on_device(mask) else mask
        row = constraint.Row(self._chain.copy(), rows, rows.shape[-1], logit_bias, adjusted=False)
        processed = self._process(row, mask)
        steps = explaining.steps_of(self._settings, row, processed, mask)
        return explaining.explanation_of(steps, processed.peek(mask), top, text_of)

    def _process(self, row: constraint.Row, mask: Any) -> constraint.Row:
        if not self._processors:
            return row
        scores = row.chain.adjust(row.logits, mask, row.logit_bias)
        history = np.concatenate(row.chain.history()[:2])
        history.flags.writeable = False
        for processor in self._processors:
            if (result := processor(history, scores)) is not None:
                scores = result
            if np.shape(scores) != (row.width,):
                raise ValueError(
                    f"the processor {processor!r} must return None or shape ({row.width},), "
                    f"got shape {np.shape(scores)}"
                )
        processed = Rows(scores, vocab_size=row.logits.vocab_size)
        return row._replace(logits=processed, logit_bias=None, adjusted=True)

    def copy(self) -> Sampler:
        """A sampler that goes on exactly as this one would. Processors are shared."""
        other = object.__new__(type(self))
        for name in _STATE:
            setattr(other, name, getattr(self, name))
        if hasattr(self, "__dict__"):  # A subclass's attributes.
            vars(other).update(vars(self))
        other._chain = self._chain.copy()
        return other

    __copy__ = copy

    def state(self) -> dict[str, Any]:
        """All that `from_state` needs to resume exactly, fit for `json.dumps`."""
        chain = self._chain.copy()  # Another thread could reset it between two reads.
        prompt, tokens, controls = chain.history()
        return state.to_json(
            state.Saved(
                chain.seed,
                self._seeded,
                self._arguments,
                len(self._processors),
                prompt.tolist(),
                tokens.tolist(),
                controls or None,
            )
        )

    @classmethod
    def from_state(
        cls, saved_state: Mapping[str, Any], processors: Iterable[Processor] | None = None
    ) -> Sampler:
        """Resume a sampler. Processors are not saved, so give the same ones again."""
        saved = state.from_json(saved_state)
        sampler = cls(saved.seed, None, **{**saved.settings, "processors": processors})
        if len(sampler._processors) != saved.processors:
            raise ValueError(
                f"the state was saved with {saved.processors!r} processors, "
                f"got {len(sampler._processors)}"
            )
        sampler.reset(saved.prompt)
        sampler._seeded = bool(saved.seeded)
        sampler._chain.bitmask_words = 0  # State version 1 takes a bitmask of any length.
        for place, token in enumerate(saved.tokens):
            sampler._chain.accept(token, saved.controls[place] if saved.controls else None)
        return sampler

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_state, (self.state(), self._processors)


def _report_or_rewind(chains: list[Chain | None], logits: Any) -> None:
    """The logits are read once more, and may have expired since the draw."""
    try:
        report_raw(chains, logits)
    except BaseException:
        for chain in filter(None, chains):
            chain.rewind(1)
        raise


def _refuse_on_device(logits: Any, what: str) -> None:
    if on_device(logits):
        raise NotImplementedError(
            f"{what} would have to read the logits on the CPU: leave that out, or give this "
            "Sampler logits in CPU memory"
        )


def sample_batch(
    samplers: Sequence[Sampler], logits: Any, *, mask: Any = None, errors: Errors = "raise"
) -> Any:
    """Draw and record a token for each sampler from its row, in one threaded call.

    Each gets the token that its own `sample` would. If the call raises, no sampler has changed.
    """
    try:
        samplers = samplers if type(samplers) is list else bounded_list(samplers, "samplers")
        chains = [sampler._chain for sampler in samplers]
    except (AttributeError, TypeError):
        raise TypeError(f"samplers must be a list of Sampler, got {samplers!r:.80}") from None
    special = [sampler for sampler in samplers if not sampler._is_native]
    has_processors = any(sampler._processors for sampler in special)
    if not has_processors and (not special or on_device(logits)):
        return sample_chains(chains, logits, mask, errors)
    _refuse_on_device(logits, "processors")
    with ExitStack() as held:
        for chain in chains:
            held.enter_context(chain)
        if has_processors:
            return _sample_in_turn(samplers, logits, mask, errors)
        tokens = sample_chains(chains, logits, mask, errors)
        drawn = zip(chains, tokens.tolist(), strict=True)
        _report_or_rewind([chain if token >= 0 else None for chain, token in drawn], logits)
    return tokens


def _sample_in_turn(samplers: Sequence[Sampler], logits: Any, mask: Any, errors: Errors) -> Any:
    """Python processors need the GIL, so these rows are drawn one by one."""
    rows = logits if isinstance(logits, Rows) else Rows(logits)
    count, width = len(samplers), rows.shape[-1]
    masks = None if mask is None else np.atleast_2d(np.asarray(mask))
    if len(set(samplers)) != count:
        raise RuntimeError("a Sampler is twice in one batch")
    if rows.shape != (count, width) or (masks is not None and len(masks) not in (1, count)):
        raise ValueError(f"logits and mask must have one row per sampler ({count})")
    tokens = np.full(count, -1, np.int64)
    try:
        for row, sampler in enumerate(samplers):
            own_mask = None if masks is None else masks[row % len(masks)]
            tokens[row] = sampler.sample(rows[row], mask=own_mask, errors=errors)
    except BaseException as error:
        for sampler, token in zip(samplers, tokens, strict=True):
            sampler.rewind(int(token >= 0))
        if isinstance(error, LogitsError):
            raise LogitsError(row, error.cause) from None
        raise
    return like(logits, tokens)
