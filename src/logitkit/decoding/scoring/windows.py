"""Which tokens are read together, and which of them are scored."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from logitkit.checks import check_choice, check_integer

Chunking = Literal["sliding", "llama.cpp"]
CHUNKINGS = get_args(Chunking)
_LLAMA_CPP_WINDOW = 512


class Window(NamedTuple):
    """The tokens from `start` up to `end` are read, and those from `first` on are scored."""

    start: int
    first: int
    end: int


class Windowing:
    """The rule that lays windows over a text, checked against the longest that a model reads."""

    def __init__(
        self, chunking: Chunking, window: int | None, stride: int | None, context_length: int
    ) -> None:
        check_choice("chunking", chunking, Chunking)
        self.whole_chunks = chunking == "llama.cpp"
        if window is None:
            window = min(context_length, _LLAMA_CPP_WINDOW) if self.whole_chunks else context_length
        self.window = check_integer("window", window, 3 if self.whole_chunks else 2)
        if self.window > context_length:
            raise ValueError(
                f"window is {window}, but the context holds {context_length} tokens: "
                "shorten it, or load the model with a larger n_ctx"
            )
        if stride is None:
            self.stride = self.window if self.whole_chunks else self.window // 2
        elif self.whole_chunks:
            raise ValueError("llama.cpp's chunking takes no stride: its windows do not overlap")
        else:
            self.stride = check_integer("stride", stride, 1, self.window)

    def windows(self, length: int, first: int) -> Iterator[Window]:
        """Over `length` tokens, of which those before `first` are only context."""
        for start in range(0, length, self.stride):
            end = min(start + self.window, length)
            if self.whole_chunks and end - start < self.window:
                return
            first = max(first, start + 1 + (self.window // 2 if self.whole_chunks else 0))
            if first < end:
                yield Window(start, first, end)
                first = end
            if end == length:
                return


def even_chunks(start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    """The fewest chunks of at most `size`. They are alike in length, so none is a lone token."""
    count = -((start - end) // size)
    return pairwise(start + (end - start) * index // count for index in range(count + 1))
