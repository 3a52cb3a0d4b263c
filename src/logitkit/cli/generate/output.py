"""A result as JSON, and as a line of figures."""

from dataclasses import asdict
from typing import Any

from logitkit.cli import drafts, replies
from logitkit.decoding.result import Generation
from logitkit.engine import Tokenizer
from logitkit.sampler import Logprobs


def as_fields(result: Generation, tokenizer: Tokenizer) -> dict[str, Any]:
    return replies.public_fields(result) | {
        "timings": asdict(result.timings),
        "logprobs": [_describe_logprobs(entry, tokenizer) for entry in result.logprobs],
        "drafting": drafts.as_fields(result.drafting),
        "error": result.error and str(result.error),
    }


def _describe_logprobs(entry: Logprobs, tokenizer: Tokenizer) -> dict[str, Any]:
    def entry_of(token: int, logprob: float) -> dict[str, Any]:
        text = tokenizer.token_bytes(token, special=True).decode(errors="replace")
        return {"token": int(token), "text": text, "logprob": logprob}

    top = list(map(entry_of, entry.top_ids, entry.top_logprobs))
    return entry_of(entry.token, entry.logprob) | {"rank": entry.rank, "top": top}


def describe(generation: Generation) -> str:
    return (
        f"seed {generation.seed}; "
        f"{len(generation.prompt_tokens)} prompt tokens in {generation.timings.prompt:.2f} s; "
        f"{len(generation.tokens)} tokens at {generation.tokens_per_second:.1f} a second; "
        f"{' + '.join(generation.models)} ({generation.method}); "
        f"{drafts.describe(generation.drafting)}"
        f"{f'no CUDA graphs, as {generation.why_eager}; ' if generation.why_eager else ''}"
        f"finish reason: {generation.finish_reason}"
    )
