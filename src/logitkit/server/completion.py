"""One request to either endpoint, from its fields to the updates of its choices."""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from logitkit.checks import check_integer
from logitkit.decoding.beam import make_search
from logitkit.decoding.beam.rules import Rules
from logitkit.decoding.continuation import Continuation
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.scheduling import Job
from logitkit.decoding.scoring.job import ScoreJob
from logitkit.decoding.scoring.scorer import Scorer
from logitkit.decoding.scoring.tokenized import TextTokenizer
from logitkit.decoding.streams import make_samples, to_submit
from logitkit.server.choices import BeamChoices, SampledChoice, Update, echoed_logprobs
from logitkit.server.defaults import for_beams, for_sampling
from logitkit.server.errors import ApiError, blamed
from logitkit.server.fields import BEAM_OPTIONS, MAX_CHOICES, Fields, boolean, convert_options
from logitkit.server.prompts import listed_prompts, read_messages, read_prompts
from logitkit.server.worker import Worker
from logitkit.token_text import text_of_prompt

_COMPLETION_TOKENS = 16  # OpenAI's default.
_MAX_LOGPROBS, _LONG_REPLY = 2**20, 4096
_MAX_OPTION_BYTES = 2**23
_CLIENTS_FAULTS = (ValueError, TypeError, NotImplementedError)


class Completion:
    """Making one checks the request and tokenises it, which is no work for the event loop."""

    def __init__(
        self, fields: Fields, worker: Worker, is_chat: bool, abandoned: threading.Event
    ) -> None:
        self._worker, self._names, engine = worker, fields.names, worker.engine
        self._echoes = bool(fields.take("echo", boolean))
        if self._echoes and fields.values.get("suffix"):
            raise ApiError("echo does not apply to a suffix", "echo")
        prompts = [read_messages(fields, engine)] if is_chat else read_prompts(fields, engine)
        self._count = fields.take("n", _check_count) or 1
        _check_size(fields, len(prompts) * self._count)
        self._one_call = fields.take("parallel_tool_calls", boolean) is False
        reuse = fields.take("reuse_prompt", boolean)
        rules = self._read_beams(fields)
        convert_options(fields, engine, is_chat=is_chat)
        options = (for_beams if rules else for_sampling)(fields.values, worker.defaults)
        if not is_chat and "max_tokens" not in fields.names:
            options["max_tokens"] = _COMPLETION_TOKENS
        # Logits depend on what the cache holds, and a seed is there to repeat a text.
        repeats = options.get("seed") is not None and options.get("temperature") != 0
        self._reuse = (engine.invariant or not repeats) if reuse is None else reuse

        self._jobs: list[Job] = []
        self._followers: list[Job] = []
        self._choices: list[SampledChoice | BeamChoices] = []
        self._echoed: list[tuple[str, list[int], int, ScoreJob | None]] = []
        self._top: int | None = options.get("logprobs")
        self.prompt_tokens = self._entries = 0
        for place, prompt in enumerate(prompts):
            if abandoned.is_set():
                break
            self._add(place * self._count, prompt, rules, options)

    async def updates(self) -> AsyncGenerator[list[Update], None]:
        """An echoed prompt is scored first, and its text then goes on from the cache."""
        scoring = [job for *_, job in self._echoed if job]
        if scoring:
            async with aclosing(self._worker.progress(scoring, [], reuse=self._reuse)) as steps:
                async for _ in steps:
                    self._check(scoring)
        unsent = await asyncio.to_thread(self._echo) if self._echoes else []
        reuse = self._reuse or bool(scoring)
        async with aclosing(
            self._worker.progress(self._jobs, self._followers, reuse=reuse)
        ) as steps:
            async for _ in steps:
                unsent += [update for choice in self._choices for update in choice.updates()]
                self._check(self._jobs + self._followers)
                for update in unsent if self._one_call else ():
                    update.tool_calls = update.tool_calls[:1]
                yield unsent
                unsent = []

    def _read_beams(self, fields: Fields) -> Rules | None:
        """vLLM asks for beams with `use_beam_search`, and counts them with `best_of` or `n`."""
        best_of = fields.take("best_of", _check_count)
        if fields.take("use_beam_search", boolean):
            fields.set(
                "beams", best_of or fields.values.get("beams", self._count), "use_beam_search"
            )
        elif best_of not in (None, 1, self._count):
            raise ApiError("best_of is supported only as n, or with use_beam_search", "best_of")
        given = {name: value for name in BEAM_OPTIONS if (value := fields.take(name)) is not None}
        if "beams" in given:
            fields.names["results"] = fields.names.get("n", "n")
            # A search holds its sequences to its end, and others must find some too.
            engine = self._worker.engine
            check_integer("beams", given["beams"], 1, max(engine.max_sequences // 2, 1))
            return Rules.checked(results=self._count, **given)
        for name in given:
            raise ApiError(f"{name} needs beams", name)
        return None

    def _add(
        self, index: int, prompt: Prompt, rules: Rules | None, given: Mapping[str, Any]
    ) -> None:
        engine, options = self._worker.engine, dict(given)
        if rules:
            limit, stop = options.pop("max_tokens", None), options.pop("stop", None)
            search = make_search(engine, prompt, rules, limit, stop, False, options)
            samples, tokens = list[Continuation](), search.request.prompt
            self._jobs.append(search)
            self._choices.append(BeamChoices(range(index, index + self._count), search))
        else:
            samples = make_samples(engine, prompt, n=self._count, **options)
            tokens = samples[0].request.prompt
            self._followers += samples[0].followers
            self._jobs += to_submit(samples)
        self.prompt_tokens += len(tokens)
        if self._top is not None:
            listed = self._echoes * len(tokens) + min(samples[0].request.token_limit, _LONG_REPLY)
            self._entries += listed * (1 + self._top) * self._count
            if self._entries > _MAX_LOGPROBS:
                message = f"logprobs would list over {_MAX_LOGPROBS} values: ask for fewer at once"
                raise ApiError(message, "logprobs")
        text = ""
        if self._echoes or self._top is not None:  # Offsets of logprobs count from its start.
            text = prompt if isinstance(prompt, str) else text_of_prompt(engine, tokens)
        self._choices += [
            SampledChoice(index + i, each, len(text), lists_end=self._echoes)
            for i, each in enumerate(samples)
        ]
        if self._echoes:
            own = engine.tokenize(text, start=False, special=True)
            added = len(tokens) - len(own) if isinstance(prompt, str) else 0
            self._echoed.append((text, tokens, added, self._score_job(tokens)))

    def _score_job(self, tokens: list[int]) -> ScoreJob | None:
        if self._top is None or len(tokens) < 2:
            return None
        engine = self._worker.engine
        scorer = Scorer(engine, self._top, rows=self._worker.max_prefill)
        return scorer.job(TextTokenizer(engine, {}).tokenize(tokens, None), "prompt").start()

    def _echo(self) -> list[Update]:
        updates = []
        for place, (text, tokens, added, job) in enumerate(self._echoed):
            entries = None
            if self._top is not None:
                score = job.accumulator.result() if job else None
                entries = echoed_logprobs(self._worker.engine, text, tokens, score, added)
            for index in range(place * self._count, (place + 1) * self._count):
                updates.append(Update(index, text=text, logprobs=entries))
        return updates

    def _check(self, jobs: list[Job] | list[ScoreJob]) -> None:
        for error in filter(None, (job.error for job in jobs)):
            raise blamed(error, self._names, 400 if isinstance(error, _CLIENTS_FAULTS) else 500)


def count_choices(fields: Fields) -> int:
    """How much of the queue a request takes, judged before it is checked."""
    counts = map(fields.values.get, ("n", "beams", "best_of"))
    valid = (count for count in counts if type(count) is int and 0 < count <= MAX_CHOICES)
    return len(listed_prompts(fields.values.get("prompt"))) * max(valid, default=1)


def _check_size(fields: Fields, choices: int) -> None:
    """Each choice holds a copy of the options."""
    if choices == 1:
        return
    sizes = {name: len(json.dumps(value)) for name, value in fields.values.items()}
    if choices * sum(sizes.values()) > _MAX_OPTION_BYTES:
        largest = fields.names[max(sizes, key=sizes.__getitem__)]
        raise ApiError(f"{largest} is too large for {choices} choices: ask for fewer", largest)


def _check_count(name: str, value: Any) -> int:
    return check_integer(name, value, 1, MAX_CHOICES)
