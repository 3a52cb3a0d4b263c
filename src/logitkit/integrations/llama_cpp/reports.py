"""Log-probabilities of a `Llama`'s tokens, reduced in llama.cpp's buffer as each pass ends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llama_cpp import Llama

from logitkit.engines.llama_cpp.outputs import Logits
from logitkit.integrations.llama_cpp.view import borrow_row, borrow_rows
from logitkit.integrations.openai_logprobs import Report, make_report
from logitkit.kernels import report_tokens


def report_prompt(llm: Llama, tokens: Sequence[int], top: int) -> Iterator[Report]:
    """On each token but the first. llama-cpp-python then finds the whole prompt in its cache."""
    # A cached prefix has left no logits.
    llm.reset()  # type: ignore[no-untyped-call]
    for start in range(0, len(tokens), llm.n_batch):
        batch = tokens[start : start + llm.n_batch]
        with every_row(llm, len(batch)):
            llm.eval(batch)
        if targets := tokens[start + 1 : start + 1 + len(batch)]:
            yield from _reports(borrow_rows(llm)[: len(targets)], targets, top)


def report_drawn(llm: Llama, token: int, position: int, top: int) -> Report:
    """On the token just drawn for this position, which a draft may have gone past."""
    row = borrow_row(llm, position - 1 - llm.n_tokens)
    return _reports(row[None], [token], top)[0]


def _reports(rows: Logits, targets: Sequence[int], top: int) -> list[Report]:
    logprobs, _, top_ids, top_logprobs = (
        column.tolist() for column in report_tokens(rows, targets, top)
    )
    return list(map(make_report, targets, logprobs, top_ids, top_logprobs))


@contextmanager
def every_row(llm: Llama, count: int) -> Iterator[None]:
    """An `eval` of `count` tokens leaves a row of logits for each in its last batch.

    It copies them to `scores` only if it would have anyway, and they fit.
    """
    stock: Any = llm
    before = stock._batch, stock._logits_all
    stock._batch = _EveryRow(stock._batch)
    stock._logits_all = stock._logits_all and has_room_in_scores(llm, count)
    try:
        yield
    finally:
        stock._batch, stock._logits_all = before


def has_room_in_scores(llm: Llama, count: int) -> bool:
    return llm.n_tokens + count <= len(llm.scores)


class _EveryRow:
    """Stands in for llama-cpp-python's batch."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def set_batch(self, **given: Any) -> None:
        self._original.set_batch(**given | {"logits_all": True})
