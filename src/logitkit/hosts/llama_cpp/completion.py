"""`logprobs` and `echo`, added to a completion that the host makes without them."""

import functools
import itertools
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llama_cpp import Llama

from logitkit.hosts.llama_cpp.listing import Entry, Listing, in_hosts_shape, placed_in
from logitkit.hosts.llama_cpp.reports import report_drawn, report_prompt
from logitkit.hosts.llama_cpp.vocabulary import Vocabulary

Chunk = dict[str, Any]
_Generate = Callable[..., Iterator[int]]


class Completion:
    """One call. It watches the tokens that the host's `generate` is given, and those it yields."""

    def __init__(
        self, llm: Llama, vocabulary: Vocabulary, prompt: str | list[int], given: Mapping[str, Any]
    ) -> None:
        self._llm, self._vocabulary = llm, vocabulary
        self._top = _top_count(given.get("logprobs"), vocabulary.vocab_size)
        self._echo, self._stream = given.get("echo"), given.get("stream")
        # To the host, 0 is no limit. But this is how OpenAI's clients ask to score a text.
        self._scores_only = self._echo and self._top is not None and given.get("max_tokens") == 0
        self._from_text = isinstance(prompt, str)
        self._prompt = prompt if isinstance(prompt, str) else self._spelled(prompt)
        # The host opens the completion of an empty prompt with a BOS that nothing drew.
        self._opening = [] if len(prompt) else [vocabulary.bos]
        self._echoed: list[Entry] = []
        self._drawn: deque[Entry] = deque()

    def added_to(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        if self._top is None:
            first = next(chunks)
        else:
            with _next_generate_through(self._llm, functools.partial(self._generate, self._top)):
                first = next(chunks)
        echoed = self._prompt if self._echo else ""
        if not self._stream:
            text = echoed + first["choices"][0]["text"]
            yield self._filled(first, text, [*self._echoed, *self._drawn])
            return
        if self._echo:
            yield self._filled(first, echoed, self._echoed, finish_reason=None)
        chunks = itertools.chain([first], chunks)
        if self._top is None:
            yield from chunks
            return
        for chunk in itertools.islice(chunks, len(self._opening), None):
            yield from self._by_token(chunk)

    def _generate(
        self, top: int, generate: _Generate, prompt: Sequence[int], **given: Any
    ) -> Iterator[int]:
        if not prompt:
            raise ValueError("the prompt is empty, and this model adds no token to start from")
        if self._echo:
            self._echoed = self._list_prompt(prompt, top)
        if self._scores_only:
            return
        listing, history = Listing(self._vocabulary, len(self._prompt)), list(prompt)
        opening = [] if self._stream else self._opening  # After it, the host strips a space.
        for token in generate(prompt, **given):
            if token not in self._vocabulary.end_tokens:
                report = report_drawn(self._llm, token, len(history), top)
                piece = self._llm.detokenize([*opening, token], prev_tokens=history)
                self._drawn.append(listing.entry(piece, report))
                history.append(token)
                opening = []
            yield token

    def _list_prompt(self, tokens: Sequence[int], top: int) -> list[Entry]:
        """As in the host, a BOS that it added is not listed, and the first entry has no values."""
        added = self._vocabulary.tokenize("", start=True) if self._from_text else []
        first = len(added) if tokens[: len(added)] == added else 0
        reports = itertools.islice(report_prompt(self._llm, tokens, top), first, None)
        listing = Listing(self._vocabulary)
        entries = [listing.entry(self._piece(token), None) for token in tokens[first : first + 1]]
        entries += [listing.entry(self._piece(report.token), report) for report in reports]
        return list(placed_in(self._prompt, entries))

    def _by_token(self, chunk: Chunk) -> Iterator[Chunk]:
        """The host's chunk is one token, cut short by a stop string, or those of one character."""
        choice = chunk["choices"][0]
        if choice["finish_reason"] is not None:
            while self._drawn:  # The rest of a stop string.
                yield self._filled(chunk, "", [self._drawn.popleft()], finish_reason=None)
            yield chunk
            return
        entries, size = [self._drawn.popleft()], len(choice["text"].encode())
        while self._drawn and sum(len(entry.piece) for entry in entries) < size:
            entries.append(self._drawn.popleft())
        # At the end, the host decodes token by token, and so loses a character that is split.
        cut = len(entries[0].piece.decode(errors="ignore")) - len(choice["text"])
        for entry in entries:
            yield self._filled(chunk, entry.text[:-cut] if cut > 0 else entry.text, [entry])

    def _filled(self, chunk: Chunk, text: str, entries: Sequence[Entry], **fields: Any) -> Chunk:
        logprobs = None if self._top is None else in_hosts_shape(entries)
        choice = chunk["choices"][0] | {"text": text, "logprobs": logprobs} | fields
        return chunk | {"choices": [choice]}

    def _piece(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token, special=True)

    def _spelled(self, tokens: Sequence[int]) -> str:
        # The places of an image hold whatever was in memory.
        known = (token for token in tokens if 0 <= token < self._vocabulary.vocab_size)
        return b"".join(map(self._piece, known)).decode(errors="ignore")


def check_prompt(llm: Llama, prompt: str | list[int]) -> None:
    """The host would blame its decoder, or wrap a large id around."""
    size = llm._n_vocab
    if isinstance(prompt, str) or not prompt or 0 <= min(prompt) <= max(prompt) < size:
        return
    evaluated = llm.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), prompt)
    for token in prompt[evaluated:]:  # An image comes evaluated.
        if not 0 <= token < size:
            raise ValueError(f"the prompt holds the id {token}, but the model has {size} tokens")


def _top_count(logprobs: Any, vocab_size: int) -> int | None:
    if logprobs is None:
        return None
    if not isinstance(logprobs, numbers.Integral) or int(logprobs) < 0:
        raise ValueError(f"logprobs must be a count of tokens, 0 or more, got {logprobs!r}")
    return min(int(logprobs), vocab_size)


@contextmanager
def _next_generate_through(llm: Llama, wrapper: _Generate) -> Iterator[None]:
    """The host's next `generate(...)` is `wrapper(generate, ...)`, even if `llm` is detached."""
    attributes, generate = vars(llm), llm.generate
    own = {"generate": generate} if "generate" in attributes else {}

    def restore() -> None:
        attributes.pop("generate", None)
        attributes.update(own)

    def once(*positional: Any, **given: Any) -> Iterator[int]:
        restore()
        return wrapper(generate, *positional, **given)

    attributes["generate"] = once
    try:
        yield
    finally:
        restore()
