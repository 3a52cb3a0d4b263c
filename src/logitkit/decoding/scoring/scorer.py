"""`score`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Unpack, overload

from logitkit.checks import check_integer
from logitkit.decoding.cache import common_length
from logitkit.decoding.fusion import engines_in, incompatibility
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.scoring.accumulator import Accumulator
from logitkit.decoding.scoring.reader import Reader
from logitkit.decoding.scoring.result import Score
from logitkit.decoding.scoring.tokenized import Text, TokenizedText, listed, tokenize_texts
from logitkit.decoding.scoring.windows import Chunking, Window, Windowing, even_chunks
from logitkit.engine import ChatOptions, Engine, check_engine

Progress = Callable[[int, int], object]
_MOST_CHANGED = 4


class Scorer:
    """Scores texts one after another. Those in a row with the same context share its cache."""

    def __init__(
        self,
        engine: Engine,
        top: int,
        window: int | None,
        stride: int | None,
        chunking: Chunking,
        against: Engine | None,
    ) -> None:
        self.engine = engine
        self._engines = engines = [engine] if against is None else [engine, against]
        for each in engines:
            check_engine(each)
        if against is engine:
            raise ValueError("against is the engine itself: load the model a second time")
        if against is not None and (both := engines_in(engine) & engines_in(against)):
            raise ValueError(
                f"a fusion cannot be compared with its own member {both.pop().name}, since they "
                "share a cache: load that model a second time"
            )
        if against is not None and (reason := incompatibility(engines)):
            raise ValueError(f"the models cannot be compared: {reason}")
        self._vocab_size = min(each.vocab_size for each in engines)
        self._top = check_integer("top", top, 0, self._vocab_size)
        longest = min(each.context_length for each in engines)
        self.windowing = Windowing(chunking, window, stride, longest)
        self._chunk_size = min(each.max_outputs for each in engines)
        self._readers = [Reader(each, whole_rows=against is not None) for each in engines]
        self._bos = engine.tokenize("")
        self._prefix: list[int] = []

    def prepare(
        self, texts: Sequence[Text], context: Prompt | None, **chat: Unpack[ChatOptions]
    ) -> list[Accumulator]:
        """An empty accumulator for each text. All that is wrong with the input shows here."""
        if context is not None and self.windowing.whole_chunks:
            raise ValueError("llama.cpp's chunking takes no context")
        tokenized_texts = tokenize_texts(self.engine, texts, context, **chat)
        for index, tokenized in enumerate(tokenized_texts):
            self._check(tokenized, f"text {index}" if len(texts) > 1 else "the text")
        return [
            Accumulator(each, self._engines, self._top, self.windowing) for each in tokenized_texts
        ]

    def count(self, tokenized: TokenizedText) -> int:
        """How many of its tokens get a score."""
        return sum(window.end - window.first for window in self._windows(tokenized))

    def fill(self, accumulator: Accumulator) -> Iterator[int]:
        """Run the model, and yield the number of tokens that each pass scores."""
        tokenized = accumulator.tokenized
        has_bos = tokenized.cut(0, len(self._bos)) == self._bos
        for start, first, end in self._windows(tokenized):
            tokens = tokenized.cut(start, end)
            if has_bos:  # A model that wants one is lost without it.
                tokens[: len(self._bos)] = self._bos
            unscored = first - start - 1
            # Engines round differently when a token is fed alone. So a one-token prefix goes with
            # the next, and the last token is fed although its row predicts nothing in the window.
            shared = first == len(tokenized.context)
            prefix = self._reusable(tokens[:unscored]) if shared else unscored
            self._prefix = tokens[: (prefix := prefix if prefix > 1 else 0)]
            for reader in self._readers:
                reader.start(self._prefix, shared=shared)
            for low, high in even_chunks(prefix, len(tokens), self._chunk_size):
                wanted = range(max(low, unscored), min(high, len(tokens) - 1))
                position = start + wanted.start + 1 - len(tokenized.context)
                self._pass(
                    accumulator, tokens[low:high], high - wanted.start, len(wanted), position
                )
                if wanted:
                    yield len(wanted)

    def _reusable(self, context: list[int]) -> int:
        """Texts may each change the last tokens of their context. Those are fed with the text."""
        common = common_length(context, self._prefix)
        return common if len(context) - common <= min(_MOST_CHANGED, common) else len(context)

    def _pass(
        self, accumulator: Accumulator, tokens: list[int], outputs: int, used: int, first: int
    ) -> None:
        """No row outlives this call, so the engine is free to reuse or grow its buffer."""
        batches = [reader.feed(tokens, outputs, used) for reader in self._readers]
        if used:
            accumulator.add(range(first, first + used), batches)

    def _windows(self, tokenized: TokenizedText) -> Iterator[Window]:
        return self.windowing.windows(tokenized.length, len(tokenized.context))

    def _check(self, tokenized: TokenizedText, name: str) -> None:
        if not len(tokenized.text):
            raise ValueError(f"{name} is empty")
        highest = max(tokenized.text.max(), tokenized.context.max(initial=0))
        check_integer("a token id", highest, 0, self._vocab_size - 1)
        if any(self._windows(tokenized)):
            return
        if self.windowing.whole_chunks:
            raise ValueError(
                f"{name} has {tokenized.length} tokens, but llama.cpp's chunking scores only whole "
                f"windows of {self.windowing.window}"
            )
        if tokenized.length == 1:
            raise ValueError(
                f"{name} is one token, and the first token has no score, since nothing comes "
                "before it: give a longer text or a context"
            )
        raise ValueError(f"{name} is one token, which starts a window: use a smaller stride")


@overload
def score(  # type: ignore[overload-overlap]  # A str is a sequence of texts too.
    engine: Engine,
    text_or_tokens: Text,
    context: Prompt | None = None,
    top: int = 0,
    *,
    window: int | None = None,
    stride: int | None = None,
    chunking: Chunking = "sliding",
    against: Engine | None = None,
    progress: Progress | None = None,
    **chat: Unpack[ChatOptions],
) -> Score: ...


@overload
def score(
    engine: Engine,
    text_or_tokens: Sequence[Text],
    context: Prompt | None = None,
    top: int = 0,
    *,
    window: int | None = None,
    stride: int | None = None,
    chunking: Chunking = "sliding",
    against: Engine | None = None,
    progress: Progress | None = None,
    **chat: Unpack[ChatOptions],
) -> list[Score]: ...


def score(
    engine: Engine,
    text_or_tokens: Text | Sequence[Text],
    context: Prompt | None = None,
    top: int = 0,
    *,
    window: int | None = None,
    stride: int | None = None,
    chunking: Chunking = "sliding",
    against: Engine | None = None,
    progress: Progress | None = None,
    **chat: Unpack[ChatOptions],
) -> Score | list[Score]:
    """Score a text or a list of token ids. A list of either gives a list of scores.

    The engine's cache is cleared first. An exception on the way, Ctrl-C included, carries the
    result so far as `.score`.

    Args:
        context: What comes before, unscored: a text, token ids or chat messages. It is read once
            for all texts. With no context and no BOS, the first token has no score.
        top: How many of the best tokens to keep at each position.
        window: The most tokens read together; by default, the engine's context length.
        stride: How far each window is from the last; by default, half a window.
        chunking: "llama.cpp" scores the tokens that `llama-perplexity -c window` does.
        against: A reference model, for `.comparison`.
        progress: Called after each pass with the tokens scored so far, and their total.
        chat: For messages: `tools`, `chat_template_kwargs` and `continue_final_message`.
    """
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function, got {progress!r}")
    scorer = Scorer(engine, top, window, stride, chunking, against)
    texts, several = _read_texts(text_or_tokens)
    accumulators = scorer.prepare(texts, context, **chat)

    def result() -> Score | list[Score]:
        return (
            [accumulator.result() for accumulator in accumulators]
            if several
            else accumulators[0].result()
        )

    done, total = 0, sum(scorer.count(accumulator.tokenized) for accumulator in accumulators)
    try:
        for accumulator in accumulators:
            for count in scorer.fill(accumulator):
                done += count
                if progress is not None:
                    progress(done, total)
    except BaseException as error:
        vars(error)["score"] = result()
        raise
    return result()


def _read_texts(given: Text | Sequence[Text]) -> tuple[list[Any], bool]:
    """The texts, and whether they came as a list."""
    if isinstance(given, str):
        return [given], False
    forms = "a text or a list of token ids"
    items = listed(given, "text_or_tokens", f"{forms}, or a list of those")
    if not items or not isinstance(items[0], Iterable) or getattr(items[0], "ndim", None) == 0:
        return [items], False
    return [
        item if isinstance(item, str) else listed(item, f"text {index}", forms)
        for index, item in enumerate(items)
    ], True
