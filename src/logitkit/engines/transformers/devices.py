"""Where the kernels run, and copies to and from there that leave the device's queue running."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitkit.kernels import argmax


def require_kernels(device: torch.device, subject: str) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{subject} is on {device}, but logitkit runs on the CPU and on CUDA")
    if device.type == "cuda":
        argmax(torch.zeros(1, dtype=torch.float32, device=device))  # A CPU-only build says so.


def checked_device(name: object) -> torch.device:
    if not isinstance(name, str | torch.device):
        raise TypeError(f"device must be a string or a torch.device, got {name!r}")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device}, but torch finds {count} CUDA devices")
    require_kernels(device, "the device asked for")
    return device


def pinned(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """From pageable memory, a copy would wait for all that the device has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return pinned(array, device).to(device, non_blocking=True)


def download_later(tokens: torch.Tensor) -> Callable[[], list[int]]:
    """Starts the copy. The function returned waits for it, and for nothing queued after it."""
    if not tokens.is_cuda:
        return tokens.tolist
    copy = torch.empty(tokens.shape, dtype=tokens.dtype, device="cpu", pin_memory=True)
    copy.copy_(tokens, non_blocking=True)
    copied = torch.cuda.current_stream(tokens.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return copy.tolist()

    return read


class HostMask(torch.Tensor):
    """A boolean [batch, position] that stays on the host, and indexes tensors on any device.

    With a plain one, torch would wait for the device to learn the size of the result.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and not isinstance(args[0], cls):
            states, index = args
            # Older models write `states[:, mask, :]`, and expect to get three axes.
            mask = index[1] if isinstance(index, tuple) else index
            places = upload(np.flatnonzero(mask.numpy(force=True)), states.device)
            chosen = states.flatten(0, 1).index_select(0, places)
            return chosen[None] if isinstance(index, tuple) else chosen
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
