"""The `logitkit` model of lm-evaluation-harness. Importing this module registers it."""

from __future__ import annotations

import logging
import random
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  # The harness lists its own only while its registry is empty.
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from logitkit.checks import check_integer
from logitkit.decoding.generation import run_all
from logitkit.decoding.options import Request
from logitkit.decoding.progress import reporting
from logitkit.decoding.scoring.scorer import Scorer
from logitkit.decoding.scoring.tokenized import TextTokenizer
from logitkit.decoding.stops import stop_strings
from logitkit.decoding.streams import Scheduler
from logitkit.engine import Engine, Message
from logitkit.integrations.lm_eval.loading import engine_of
from logitkit.token_text import text_of_prompt, tokenize_mid_text

_LOGGER = logging.getLogger(__name__)
_DEFAULT_MAX_TOKENS = 256  # That of the harness's own models.

Pair = tuple[list[int], list[int]]


@register_model("logitkit")
class LogitkitLM(TemplateLM):  # type: ignore[misc]
    """It splits, truncates and windows texts as the harness's `hf` model does.

    `pretrained` is an engine, what `load` takes, or several of those to fuse. Other keywords go to
    `load` and `fuse`. The scheduler forms the batches, so the harness's batch size is not used.
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        max_length: int | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.engine: Engine = engine_of(pretrained, max_length, options)
        longest = self.engine.context_length
        self.max_length = check_integer("max_length", max_length or longest, 1, longest)
        self._prefix = getattr(self.engine, "bos_token", None)
        if prefix_token_id is not None:
            most = self.engine.vocab_size - 1
            self._prefix = check_integer("prefix_token_id", prefix_token_id, 0, most)
        self._think_end, self._template_args = think_end_token, chat_template_args

    @property
    def eot_token_id(self) -> int:
        own = getattr(self.engine, "eos_token", None)
        return min(self.engine.end_tokens) if own is None else int(own)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._prefix is None else self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self.engine.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self.engine.tokenize(string, start=add_special_tokens is not False, special=True)

    def apply_chat_template(
        self, chat_history: Sequence[Message], add_generation_prompt: bool = True
    ) -> str:
        tokens = self.engine.tokenize_chat(
            chat_history,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._template_args,
        )
        return text_of_prompt(self.engine, tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = []
        for (_, continuation), context, text in requests:
            # One that merges into the context's last token would else be certain, and always win.
            text = text or tokenize_mid_text(self.engine, continuation, special=True)
            pairs.append((context or [self.prefix_token_id], text))
        return self._score(pairs, not disable_tqdm)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, pairs = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for each in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                pairs.append(make_disjoint_window(each))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._score(pairs, not disable_tqdm), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self._request(*each.args) for each in requests]
        # Sorted, so that prompts with the same examples run together.
        order = sorted(enumerate(prompts), key=lambda each: requests[each[0]].args[0])
        texts = [""] * len(requests)
        with reporting(not disable_tqdm, len(requests), "prompts") as report:
            for index, outcome in run_all(Scheduler(self.engine), order, {}, {}):
                if isinstance(outcome, Exception):
                    raise outcome
                if outcome.error:  # An empty answer would count as a wrong one.
                    raise outcome.error
                arguments, text = requests[index].args, outcome.generation.text
                until = normalize_gen_kwargs(arguments[1])["until"]
                texts[index] = postprocess_generated_text(text, until, self._think_end)
                self.cache_hook.add_partial("generate_until", arguments, texts[index])
                report(1)
        return texts

    def _request(self, context: str, given: dict[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(given, _DEFAULT_MAX_TOKENS))
        count, until = options.pop("max_gen_toks"), options.pop("until")
        stop = [*stop_strings(options.pop("stop", None)), *filter(None, until)]
        for name in options.keys() & {"n", "num_beams", "num_return_sequences"}:
            if (value := options.pop(name)) != 1:
                raise ValueError(f"{name} must be 1 in generate_until, got {value}")
        if count >= self.max_length:
            raise ValueError(f"max_gen_toks is {count}, but max_length is only {self.max_length}")
        if options.pop("do_sample"):
            options.setdefault("seed", random.getrandbits(64))  # The harness has seeded `random`.
        else:
            options["temperature"] = 0
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        stop = [] if self._think_end else stop  # They must not end a thought.
        prompt = self._last(tokens, self.max_length - count)
        return Request(prompt, max_tokens=count, stop=stop, **options)

    def _score(self, pairs: Sequence[Pair], progress: bool) -> list[tuple[float, bool]]:
        scorer, tokenizer = Scorer(self.engine), TextTokenizer(self.engine, {})
        jobs = []
        for context, text in pairs:
            if len(text) > self.max_length:
                raise ValueError(
                    f"a continuation has {len(text)} tokens, but max_length is {self.max_length}"
                )
            context = self._last(context, self.max_length + 1 - len(text))
            jobs.append(scorer.job_without_windows(tokenizer.tokenize(text, context)))
        scorer.run(jobs, progress)
        results = []
        for job in jobs:
            if job.error:
                raise job.error
            score = job.accumulator.result()
            results.append((score.logprob, bool(np.all(score.ranks == 1))))
        return results

    def _last(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) > count:
            _LOGGER.warning("%d tokens are cut from a context, for max_length", len(tokens) - count)
        return tokens[-count:]
