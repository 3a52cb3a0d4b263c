"""The figures that `logitkit score` reports, by the names that they have in JSON."""

from collections.abc import Iterator
from typing import Any

from logitkit.decoding.scoring import Score
from logitkit.decoding.scoring.result import Moments, bits_per_byte, perplexity, perplexity_error
from logitkit.engine import Tokenizer


class Summary:
    """Of any number of scores, which it does not keep."""

    def __init__(self) -> None:
        self.texts = self._bytes = 0
        self._nll = self._is_greedy = self._reference_nll = self._kl = self._agrees = Moments()

    def add(self, score: Score) -> None:
        self.texts += 1
        self._bytes += score.byte_count
        self._nll += Moments.of(score.nll)
        self._is_greedy += Moments.of(score.ranks == 1)
        if comparison := score.comparison:
            self._reference_nll += Moments.of(comparison.reference.nll)
            self._kl += Moments.of(comparison.kl)
            self._agrees += Moments.of(comparison.agrees)

    def figures(self) -> dict[str, Any]:
        figures = {
            "token_count": self._nll.count,
            "byte_count": self._bytes,
            "logprob": -self._nll.total,
            "perplexity": perplexity(self._nll),
            "perplexity_error": perplexity_error(self._nll),
            "bits_per_byte": bits_per_byte(self._nll, self._bytes),
            "top1_accuracy": self._is_greedy.mean,
        }
        if self._kl.count:
            figures |= {
                "reference_perplexity": perplexity(self._reference_nll),
                "reference_perplexity_error": perplexity_error(self._reference_nll),
                "mean_kl": self._kl.mean,
                "mean_kl_error": self._kl.error,
                "top1_agreement": self._agrees.mean,
            }
        return figures


def token_figures(score: Score, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    def describe(token: int) -> dict[str, Any]:
        # A reference's best token may be one that the model has as padding.
        piece = tokenizer.token_bytes(token, special=True) if token < tokenizer.vocab_size else b""
        return {"token": int(token), "text": piece.decode(errors="backslashreplace")}

    for index, token in enumerate(score.tokens):
        top = zip(score.top_ids[index], score.top_logprobs[index], strict=True)
        figures = {
            "position": int(score.positions[index]),
            **describe(token),
            "nll": float(score.nll[index]),
            "rank": int(score.ranks[index]),
            "greedy": describe(score.greedy[index]),
            "top": [describe(each) | {"logprob": float(value)} for each, value in top if each >= 0],
        }
        if comparison := score.comparison:
            figures |= {
                "reference_nll": float(comparison.reference.nll[index]),
                "reference_greedy": describe(comparison.reference.greedy[index]),
                "kl": float(comparison.kl[index]),
            }
        yield figures
