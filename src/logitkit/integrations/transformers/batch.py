"""The samplers of a batch's rows: their seeds and prompts, and a draw for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from logitkit.kernels import LogitsError, fold_prompt, on_device, to_host
from logitkit.kernels.errors import refused_on_device
from logitkit.sampler import Sampler, sample_batch

Seed = int | Sequence[int] | NDArray[Any] | torch.Tensor | None
Prompt = NDArray[np.int64]


def checked_seed(seed: Any) -> int | list[int] | None:
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if seed is None:
        return None
    if not isinstance(seed, list | tuple | range):
        return fold_prompt(seed, ())
    if None in seed:
        raise TypeError("seed must hold an integer for each prompt, got None")
    return [fold_prompt(each, ()) for each in seed]


def seed_from_torch() -> int:
    """So that `set_seed` and `torch.manual_seed` make runs repeat."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def prompts_of(ids: torch.Tensor, mask: torch.Tensor | None) -> list[Prompt]:
    """Each row's tokens, without padding and the negative ids that stand for other inputs."""
    real = ids >= 0
    # The mask also covers what a cache or embeddings hold.
    if mask is not None and (own := mask[..., -ids.shape[1] :]).shape == ids.shape:
        real &= own.to(ids.device) != 0
    return [row[kept] for row, kept in zip(ids.cpu().numpy(), real.cpu().numpy(), strict=True)]


def make_samplers(
    settings: Mapping[str, Any],
    seed: int | list[int],
    prompts: Sequence[Prompt],
    copies: int,
    encoded: Sequence[Prompt] | None = None,
) -> list[Sampler]:
    """`prompts` has `copies` rows for each prompt. An encoder's input only joins the seed."""
    if isinstance(seed, list) and len(seed) * copies != len(prompts):
        raise ValueError(
            f"seed must be one integer, or one per prompt ({len(prompts) // copies}), "
            f"got {len(seed)}"
        )
    samplers = []
    for row, prompt in enumerate(prompts):
        own, sequence = (
            (seed[row // copies], row % copies) if isinstance(seed, list) else (seed, row)
        )
        if not settings.get("shared_noise"):
            own = fold_prompt(own, prompt if encoded is None else np.append(encoded[row], prompt))
        sampler = Sampler(own, **{**settings, "sequence": sequence, "shared_noise": True})
        sampler.reset(prompt)
        samplers.append(sampler)
    return samplers


def draw(
    samplers: Sequence[Sampler], scores: torch.Tensor, is_finished: Callable[[int], bool]
) -> torch.Tensor:
    """transformers goes on asking for finished rows. One that has no answer gets token 0."""
    if on_device(scores):
        tokens = cast(torch.Tensor, sample_batch(samplers, scores))
        # Read at once, or a streamer would get the stand-in for a refused row's token.
        for row, token in enumerate(to_host(tokens).tolist()):
            if token < 0 and not is_finished(row):
                raise refused_on_device(row)
        return tokens.clamp(min=0)
    try:
        return cast(torch.Tensor, sample_batch(samplers, scores))
    except LogitsError:
        tokens = cast(torch.Tensor, sample_batch(samplers, scores, errors="mark"))
    # Drawing again from a refused row tells the cause.
    for row in (tokens < 0).nonzero().flatten().tolist():
        try:
            tokens[row] = 0 if is_finished(row) else samplers[row].sample(scores[row])
        except LogitsError as error:
            raise LogitsError(row, error.cause) from None
    return tokens
