"""The completions of an attached `Llama`: its arguments and replies, with `lk.generate`'s text."""

import itertools
import numbers
import random
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from llama_cpp import Llama, LogitsProcessorList

from logitkit.checks import check_integer
from logitkit.decoding.stops import special_tokens_in, stop_strings, stop_tokens
from logitkit.decoding.text import TextStream
from logitkit.engines.llama_cpp.vocabulary import Vocabulary
from logitkit.integrations.llama_cpp import arguments, prompts
from logitkit.integrations.llama_cpp.reports import report_drawn, report_prompt
from logitkit.integrations.llama_cpp.sampler import Bias
from logitkit.integrations.openai_logprobs import (
    LogprobsBuilder,
    TokenLogprobs,
    WithBytes,
    as_logprobs,
    placed_in,
)
from logitkit.token_text import puts_space_before_texts

Chunk = dict[str, Any]
_REPLACEMENT = "\ufffd".encode()


class Completion:
    """One call of `create_completion`, whose arguments are `given` with their defaults."""

    def __init__(self, llm: Llama, vocabulary: Vocabulary, given: Mapping[str, Any]) -> None:
        self._llm, self._vocabulary, self._given = llm, vocabulary, given
        self._prompt = prompts.tokenize(llm, vocabulary, given["prompt"], given["suffix"])
        self._top = _top_count(given["logprobs"], vocabulary.vocab_size)
        strings = stop_strings(given["stop"])
        self._own_tokenizer = prompts.has_own_tokenizer(llm)
        # The caller's own tokenizer may show special tokens, so that any string can match.
        lone = [each for each in strings if special_tokens_in(vocabulary, each).keys() <= {each}]
        self._stop_tokens = stop_tokens(vocabulary, lone if self._own_tokenizer else strings)
        self._strips_space = not len(given["prompt"]) and puts_space_before_texts(vocabulary)
        self._text = TextStream(strings, strip_space=self._strips_space)
        self._tokens: list[int] = []
        self._detokenized = self._held_back = b""
        self._entries: deque[TokenLogprobs] = deque()
        self._finish_reason = "length"
        self._header = {
            "id": f"cmpl-{uuid.uuid4()}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": llm.model_path if given["model"] is None else given["model"],
        }

    def chunks(self) -> Iterator[Chunk]:
        """A stream's chunks, or else the whole reply."""
        given, llm = self._given, self._llm
        prompt = given["prompt"]
        prompt_text = (
            prompt if isinstance(prompt, str) else prompts.text_of(self._vocabulary, prompt)
        )
        self._load_cached_state()
        echoed = prompt_text if given["echo"] else ""
        listed = self._list_prompt(echoed) if given["echo"] and self._top is not None else []
        texts = self._generate(LogprobsBuilder(self._vocabulary, len(prompt_text)))
        suffix = "" if self._vocabulary.fim_tokens else given["suffix"] or ""
        if not given["stream"]:
            text = echoed + "".join(texts) + suffix
            counts = {"prompt_tokens": len(self._prompt), "completion_tokens": len(self._tokens)}
            usage = counts | {"total_tokens": sum(counts.values())}
            last = self._chunk(text, [*listed, *self._entries], self._finish_reason)
            last["usage"] = usage
        else:
            if given["echo"]:
                yield self._chunk(echoed, listed)
            if self._top is None:
                yield from map(self._chunk, filter(None, texts))
            else:
                yield from self._by_token(texts)
            if suffix:
                yield self._chunk(suffix)
            last = self._chunk("", None, self._finish_reason)
        if llm.cache:
            llm.cache[self._prompt + self._tokens] = llm.save_state()
        yield last

    def _generate(self, builder: LogprobsBuilder) -> Iterator[str]:
        """The text that becomes final with each token, and then what was held back."""
        llm, most = self._llm, self._token_limit()
        if llm.verbose:
            llm._ctx.reset_timings()  # type: ignore[no-untyped-call]
        for token in self._sample() if most else ():
            if token in self._vocabulary.end_tokens:
                self._finish_reason = "stop"
                break
            position, piece = len(self._prompt) + len(self._tokens), self._append(token)
            if self._top is not None:
                report = report_drawn(llm, token, position, self._top)
                entry = builder.entry(piece, report, strip_space=self._strips_space)
                self._strips_space &= not piece
                self._entries.append(entry)
            yield self._text.push(piece)
            if self._text.stopped or token in self._stop_tokens:
                self._finish_reason = "stop"
                break
            if len(self._tokens) == most:
                break
        else:
            self._finish_reason = "stop" if most else "length"  # By `stopping_criteria`.
        if self._entries:
            self._entries.append(builder.finish(self._entries.pop()))
        rest = self._text.push(self._held_back, last=True)
        if self._text.stopped:
            self._finish_reason = "stop"
        if llm.verbose:
            llm._ctx.print_timings()  # type: ignore[no-untyped-call]
        yield rest

    def _token_limit(self) -> int:
        room, asked = len(self._llm.input_ids) - len(self._prompt), self._given["max_tokens"]
        # To a `Llama`, 0 is no limit. But this is how OpenAI's clients ask to score a text.
        if asked == 0 and self._given["echo"] and self._top is not None:
            return 0
        if asked is None or asked <= 0 or asked >= room:
            return room
        return check_integer("max_tokens", int(asked) if asked == int(asked) else asked, 1)

    def _sample(self) -> Iterator[int]:
        """`generate` reads its seed from the `Llama` as it starts. No later call sees this one."""
        llm, given = self._llm, self._given
        processors = arguments.listed(given["logits_processor"])
        if given["logit_bias"] is not None:
            processors.append(Bias(given["logit_bias"]))
        tokens = llm.generate(
            self._prompt,
            temp=given["temperature"],
            logits_processor=LogitsProcessorList(processors) if processors else None,
            **{name: given[name] for name in arguments.PASSED_TO_GENERATE},
        )
        if (seed := given["seed"]) is None:
            if arguments.seed_of(llm._seed) is not None:  # A seeded `Llama` repeats its calls.
                llm._seed = random.Random(llm._seed).randint(0, 2**32)
            seed = llm._seed
        own, llm._seed = llm._seed, seed
        try:
            first = list(itertools.islice(tokens, 1))
        finally:
            llm._seed = own
        return itertools.chain(first, tokens)

    def _append(self, token: int) -> bytes:
        """Record a token, and return the bytes that it adds to the text."""
        self._tokens.append(token)
        if not self._own_tokenizer:
            return self._vocabulary.token_bytes(token)
        # Such a tokenizer replaces a half-written character, so that has to wait.
        whole = self._llm.detokenize(self._tokens, prev_tokens=self._prompt)
        piece = whole[len(self._detokenized) :]
        if whole.endswith(_REPLACEMENT):
            self._held_back = piece
            return b""
        self._detokenized, self._held_back = whole, b""
        return piece

    def _by_token(self, texts: Iterator[str]) -> Iterator[Chunk]:
        """A chunk for each token, once all of its text is final."""
        final = ""
        for text in texts:
            final += text
            # The newest may end in half a character, and gets U+FFFD if the text ends there.
            while self._entries and final.startswith(self._entries[0].text):
                if len(self._entries) == 1 and self._entries[0].is_open:
                    break
                entry = self._entries.popleft()
                final = final[len(entry.text) :]
                yield self._chunk(entry.text, [entry])
        for entry in self._entries:  # Those of a stop string.
            text, final = final[: len(entry.text)], final[len(entry.text) :]
            yield self._chunk(text, [entry])
        if final:
            yield self._chunk(final)

    def _list_prompt(self, text: str) -> list[TokenLogprobs]:
        """As in a `Llama`, a BOS that was added is not listed. The first entry has no values."""
        assert self._top is not None
        tokens, vocabulary = self._prompt, self._vocabulary
        is_added = isinstance(self._given["prompt"], str) and not text.startswith(
            vocabulary.token_text(vocabulary.bos)
        )
        first = len(vocabulary.with_start([])) if is_added else 0
        reports = list(report_prompt(self._llm, tokens, self._top))[first:]
        builder = LogprobsBuilder(vocabulary)
        entries = [
            builder.entry(vocabulary.token_bytes(token, special=True), report)
            for token, report in zip(tokens[first:], [None, *reports], strict=False)
        ]
        return list(placed_in(text, entries))

    def _load_cached_state(self) -> None:
        llm = self._llm
        if not llm.cache:
            return
        with suppress(KeyError):
            state = llm.cache[self._prompt]
            cached, evaluated = (
                llm.longest_token_prefix(each.input_ids[: each.n_tokens].tolist(), self._prompt)
                for each in (state, llm)
            )
            if cached > evaluated:
                seed = llm._seed
                llm.load_state(state)
                llm._seed = seed

    def _chunk(
        self,
        text: str,
        entries: Sequence[TokenLogprobs] | None = None,
        finish_reason: str | None = None,
    ) -> Chunk:
        logprobs = None
        if entries is not None and self._top is not None:
            logprobs = as_logprobs(entries, isinstance(self._given["logprobs"], WithBytes))
        choice = {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._header | {"choices": [choice]}


def _top_count(logprobs: Any, vocab_size: int) -> int | None:
    if logprobs is None:
        return None
    if not isinstance(logprobs, numbers.Integral) or int(logprobs) < 0:
        raise ValueError(f"logprobs must be a count of tokens, 0 or more, got {logprobs!r}")
    return min(int(logprobs), vocab_size)
