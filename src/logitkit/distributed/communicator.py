"""Gathering a message of any length from every rank."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

Message = NDArray[np.float64]

# Ranks that gather unequal sizes hang or abort. So they first gather this many numbers, which say
# how long each message is, and are enough for the whole of a short one.
_FRAME = 256


class Communicator:
    def __init__(self, group: dist.ProcessGroup | None, logits: Any) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not a member of the group")
        self.group: Any = dist.group.WORLD if group is None else group
        self._size = dist.get_world_size(group)
        # By the group alone, since ranks may disagree on all else.
        self._gpu = None
        if "cpu:" not in dist.get_backend_config(group):
            self._gpu = logits.device if getattr(logits, "is_cuda", False) else "cuda"

    def gather(self, message: Message) -> list[Message]:
        framed = np.concatenate([[len(message)], message])
        gathered = self._gather_padded(framed[:_FRAME], _FRAME)
        ends = [int(length) + 1 for length in gathered[:, 0].tolist()]
        if (rest := max(ends) - _FRAME) > 0:
            gathered = np.concatenate([gathered, self._gather_padded(framed[_FRAME:], rest)], 1)
        return [row[1:end] for row, end in zip(gathered, ends, strict=True)]

    def _gather_padded(self, numbers: Message, length: int) -> Message:
        # One hop to each rank, where all_gather goes round a ring.
        copies = np.zeros((self._size, length))
        copies[:, : len(numbers)] = numbers
        own, gathered = torch.from_numpy(copies), np.empty_like(copies)
        if self._gpu is None:
            dist.all_to_all_single(torch.from_numpy(gathered), own, group=self.group)
        else:
            received = torch.empty_like(own, device=self._gpu)
            dist.all_to_all_single(received, own.to(self._gpu), group=self.group)
            torch.from_numpy(gathered).copy_(received)
        return gathered
