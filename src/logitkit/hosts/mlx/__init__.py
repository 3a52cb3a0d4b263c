"""Drawing mlx-lm's tokens with logitkit's kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from logitkit.extras import needs_extra

__all__ = ["for_mlx"]


def for_mlx(
    seed: int | None = None, *, prompt: Iterable[int] | None = None, **settings: Any
) -> dict[str, Any]:
    """The `sampler` and `logits_processors` of mlx-lm's `generate` and `stream_generate`.

    Pass both, as in `generate(model, tokenizer, text, **for_mlx(top_p=0.9))`. They serve one
    generation at a time, and any number in turn.

    Args:
        seed: The prompt is folded into it. Without one, each generation is fresh.
        prompt: The whole prompt's token ids. mlx-lm hides those that are in a `prompt_cache`, and
            all but the last with a `draft_model`. The result then serves this prompt alone.
        settings: Those of `Sampler`, under the "mlx" preset.
    """
    with needs_extra("mlx"):
        from logitkit.hosts.mlx.sampler import MlxSampler

    sampler = MlxSampler(seed, prompt, settings)
    return {"sampler": sampler, "logits_processors": [sampler.process]}
