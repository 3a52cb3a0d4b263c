"""Beam search."""

from collections.abc import Mapping
from typing import Any, Unpack

from logitkit.checks import check_bool
from logitkit.decoding.beam.beams import Hypothesis
from logitkit.decoding.beam.rules import EarlyStopping, LengthForm, Rules
from logitkit.decoding.beam.search import Search
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.reply import ReplyOptions, split_reply_options
from logitkit.decoding.request import PreparedRequest
from logitkit.decoding.sampling import make_sampler
from logitkit.decoding.scheduling import JobScheduler
from logitkit.decoding.stops import Stop
from logitkit.engine import Engine, check_engine
from logitkit.sampler.beams import check_beam_settings
from logitkit.sampler.settings import Settings

__all__ = ["Hypothesis", "beam_search"]


class BeamOptions(Settings, ReplyOptions, total=False):
    """The further keywords of `beam_search`."""


def beam_search(
    engine: Engine,
    prompt: Prompt,
    beams: int = 4,
    *,
    max_tokens: int | None = None,
    stop: Stop = None,
    results: int | None = None,
    length_penalty: float | None = None,
    length_form: LengthForm = "transformers",
    early_stopping: EarlyStopping = False,
    diversity_penalty: float = 0.0,
    groups: int | None = None,
    history: bool = False,
    **options: Unpack[BeamOptions],
) -> list[Hypothesis]:
    """The likeliest continuations that a search of this width finds, best first.

    Args:
        engine, prompt, max_tokens, stop: As for `generate`.
        beams: How many continuations are kept at each step.
        results: How many to return; by default, `beams`. There may be fewer.
        length_penalty: A score is the log-probability over `length ** length_penalty` (default 1),
            or with `length_form="gnmt"` over `((5 + length) / 6) ** length_penalty` (default 0.6).
        early_stopping: transformers' rule for when to end: True, False or "never".
        diversity_penalty: What a token loses for each beam of an earlier group that has just
            taken it.
        groups: By default one, or with a diversity penalty one for each beam.
        history: Keep each step's logits and log-probabilities.
        options: A Sampler's penalties, bans, bias, mask, temperature, top-k, top-p and min-p; and
            the constraints and chat options of `generate`.

    An exception on the way, Ctrl-C included, carries the best so far as `.hypotheses`.

    Once `beams` hypotheses have ended, `early_stopping=True` stops. False, the default, stops if
    the best live beam scores no better than the worst of them, and "never" tries that beam at the
    greatest length. The diversity penalty is no part of any score. If the bans leave no hypothesis,
    it raises LogitsError, and if the beams fill the cache, ValueError.
    """
    rules = Rules.checked(
        beams, results, length_penalty, length_form, early_stopping, diversity_penalty, groups
    )
    check_engine(engine)
    search = make_search(engine, prompt, rules, max_tokens, stop, history, options)
    scheduler = JobScheduler(engine)
    scheduler.submit(search)
    try:
        scheduler.drain()
        if search.error:
            raise search.error
    except BaseException as error:
        vars(error)["hypotheses"] = search.hypotheses(interrupted=True)
        raise
    return search.hypotheses()


def make_search(
    engine: Engine,
    prompt: Prompt,
    rules: Rules,
    max_tokens: int | None,
    stop: Stop,
    history: bool,
    options: Mapping[str, Any],
) -> Search:
    """The job of one search, checked."""
    reply, settings = split_reply_options(options)
    check_beam_settings(settings)
    check_bool("history", history)
    request = PreparedRequest(engine, prompt, max_tokens, stop, settings.get("end_tokens"), reply)
    if rules.beams > (most := min(engine.max_sequences, engine.max_outputs)):
        raise ValueError(
            f"beams is {rules.beams}, but {engine.name} runs at most {most} sequences at once: "
            "load it with a larger max_sequences"
        )
    sampler = make_sampler(engine, 0, request.sampler_settings(settings))
    shape = {"softcap": settings.get("softcap"), "vocab_size": settings.get("vocab_size")}
    return Search(request, rules, sampler, shape if history else None)
