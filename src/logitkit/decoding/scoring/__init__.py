"""How probable a model finds a text."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack, overload

import numpy as np

from logitkit.checks import Errors, check_choice
from logitkit.decoding.progress import Progress
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.scoring.job import ScoreJob
from logitkit.decoding.scoring.result import Comparison, Score
from logitkit.decoding.scoring.scorer import Scorer
from logitkit.decoding.scoring.tokenized import Text, TextTokenizer, TokenizedText, listed, naming
from logitkit.decoding.scoring.windows import Chunking
from logitkit.engine import ChatOptions, Engine

__all__ = ["Comparison", "Score", "score"]

_NO_TEXT = TokenizedText(*np.empty((3, 0), np.int64))


@overload
def score(  # type: ignore[overload-overlap]  # A str is a sequence of texts too.
    engine: Engine,
    text_or_tokens: Text,
    context: Prompt | None = None,
    top: int = 0,
    *,
    contexts: Sequence[Prompt | None] | None = None,
    window: int | None = None,
    stride: int | None = None,
    chunking: Chunking = "sliding",
    against: Engine | None = None,
    progress: Progress = None,
    errors: Errors = "raise",
    **chat: Unpack[ChatOptions],
) -> Score: ...


@overload
def score(
    engine: Engine,
    text_or_tokens: Sequence[Text],
    context: Prompt | None = None,
    top: int = 0,
    *,
    contexts: Sequence[Prompt | None] | None = None,
    window: int | None = None,
    stride: int | None = None,
    chunking: Chunking = "sliding",
    against: Engine | None = None,
    progress: Progress = None,
    errors: Errors = "raise",
    **chat: Unpack[ChatOptions],
) -> list[Score]: ...


def score(
    engine: Engine,
    text_or_tokens: Text | Sequence[Text],
    context: Prompt | None = None,
    top: int = 0,
    *,
    contexts: Sequence[Prompt | None] | None = None,
    window: int | None = None,
    stride: int | None = None,
    chunking: Chunking = "sliding",
    against: Engine | None = None,
    progress: Progress = None,
    errors: Errors = "raise",
    **chat: Unpack[ChatOptions],
) -> Score | list[Score]:
    """Score a text or a list of token ids. A list of either gives a list of scores.

    Many texts share each pass, and a prefix that they share is evaluated once. The engine's cache
    is cleared first. An exception on the way, Ctrl-C included, carries the
    result so far as `.score`.

    Args:
        context: What comes before, unscored: a text, token ids or chat messages. With no context
            and no BOS, the first token has no score.
        contexts: One for each of a list of texts, in place of `context`.
        top: How many of the best tokens to keep at each position.
        window: The most tokens read together; by default, the engine's context length.
        stride: How far each window is from the last; by default, half a window.
        chunking: "llama.cpp" scores the tokens that `llama-perplexity -c window` does.
        against: A reference model, for `.comparison`.
        progress: True for a bar, or a function of the tokens scored so far and their total.
        errors: With "mark", a text that is bad or fails has an `error`, and nothing is raised.
        chat: For messages: `tools`, `chat_template_kwargs` and `continue_final_message`.

    A text is tokenised together with its context, unless that would leave no token of the context.
    Token ids are taken as they are, and no end token is added after messages.

    If the tokens start with the model's BOS, it replaces every window's first token. With
    `stride=window`, the first token of each window has no score. "llama.cpp" takes no stride or
    context, and drops what is left after the last whole window.
    """
    check_choice("errors", errors, Errors)
    scorer = Scorer(engine, top, window, stride, chunking, against)
    texts, several = _read_texts(text_or_tokens)
    if (context is not None or contexts is not None) and scorer.windowing.whole_chunks:
        raise ValueError("llama.cpp's chunking takes no context")
    tokenizer = TextTokenizer(engine, chat)
    if contexts is None:
        tokenizer.read_context(context)
        contexts = [context] * len(texts)
    else:
        contexts = _checked_contexts(contexts, context, len(texts) if several else None)
    jobs: list[ScoreJob] = []
    for index, (text, before) in enumerate(zip(texts, contexts, strict=True)):
        name = f"text {index}" if len(texts) > 1 else None
        try:
            with naming(name):
                tokenized = tokenizer.tokenize(text, before)
            jobs.append(scorer.job(tokenized, name or "the text"))
        except (ValueError, TypeError) as error:
            if errors == "raise":
                if name and name not in str(error):
                    error.add_note(f"It came from {name}.")
                raise
            jobs.append(ScoreJob(scorer.accumulator(_NO_TEXT), [], [], 1))
            jobs[-1].stop(error)

    def result() -> Score | list[Score]:
        scores = [job.accumulator.result(job.error) for job in jobs]
        return scores if several else scores[0]

    try:
        scorer.run([job for job in jobs if not job.done], progress)
        if errors == "raise" and (failure := next((job.error for job in jobs if job.error), None)):
            raise failure
    except BaseException as error:
        vars(error)["score"] = result()
        raise
    return result()


def _checked_contexts(contexts: object, context: object, count: int | None) -> list[Any]:
    if context is not None:
        raise ValueError("give context or contexts, not both")
    if count is None:
        raise ValueError("contexts needs a list of texts: one text takes a context")
    if isinstance(contexts, str):
        raise TypeError("contexts must be a list with a context for each text, got str")
    items = listed(contexts, "contexts", "a list with a context for each text")
    if len(items) != count:
        raise ValueError(f"contexts has {len(items)} entries, but there are {count} texts")
    return items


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
