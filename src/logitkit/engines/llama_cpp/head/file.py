"""A GGUF's keys and tensors, by ggml's parser: the Python one takes seconds over a vocabulary."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.engines.llama_cpp.head import ggml
from logitkit.engines.llama_cpp.native import Handle, first_cause, native_call
from logitkit.engines.llama_cpp.source import parts_of

_READERS = {2: ggml.short_value, 6: ggml.float_value, 8: ggml.string_value}  # by gguf_type
_INT32, _ARRAY = 5, 9


class Tensor(NamedTuple):
    name: str
    type: int
    shape: tuple[int, ...]
    path: Path
    start: int
    size: int

    def mapped(self) -> NDArray[np.uint8]:
        if not self.size or self.start + self.size > self.path.stat().st_size:
            raise ValueError(f"{self.path} is truncated or damaged: it lacks data of {self.name}")
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.start, self.size))

    @property
    def type_name(self) -> str:
        return str(ggml.type_name(self.type).decode())


class GgufFile:
    """The parts of a split model count as one file, which has the keys of the first."""

    def __init__(self, path: Path) -> None:
        self.path = path
        paths = [path.with_name(name) for name in parts_of(path.name)]
        headers = list(map(_read_header, paths))
        self._header = headers[0]
        if (count := self.value("split.count", int) or 1) != len(paths):
            raise ValueError(f"{path} is one of {count} parts, but its name does not say so")
        self.tensors = {
            tensor.name: tensor
            for each, header in zip(paths, headers, strict=True)
            for tensor in _list_tensors(each, header)
        }

    def integers(self, key: str) -> list[int]:
        """An array of int32; empty if there is no such key."""
        pointer = self._header.pointer
        if (index := ggml.find_key(pointer, key.encode())) < 0:
            return []
        if ggml.key_type(pointer, index) != _ARRAY or ggml.array_type(pointer, index) != _INT32:
            raise ValueError(f"{self.path} is damaged: {key} has the wrong type")
        count = ggml.array_length(pointer, index)
        return list(ggml.int32_array(pointer, index)[:count]) if count else []

    def value(self, key: str, kind: type) -> Any:
        """None if there is no such key."""
        pointer = self._header.pointer
        if (index := ggml.find_key(pointer, key.encode())) < 0:
            return None
        read = _READERS.get(ggml.key_type(pointer, index))
        if not isinstance(value := read and read(pointer, index), kind):
            raise ValueError(f"{self.path} is damaged: {key} has the wrong type")
        return value


def _read_header(path: Path) -> Handle:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file")
    with native_call() as errors:
        pointer = ggml.open_gguf(os.fsencode(path), ggml.GgufParams(no_alloc=True))
        if pointer is None:
            raise ValueError(f"{path} is truncated or damaged: {first_cause(errors)}")
        return Handle(pointer).own(ggml.free_gguf)


def _list_tensors(path: Path, header: Handle) -> list[Tensor]:
    pointer = header.pointer
    return [
        Tensor(
            ggml.tensor_name(pointer, index).decode(errors="replace"),
            ggml.tensor_type(pointer, index),
            tuple(reversed(ggml.tensor_sizes(pointer, index).contents)),
            path,
            ggml.data_offset(pointer) + ggml.tensor_offset(pointer, index),
            ggml.tensor_bytes(pointer, index),
        )
        for index in range(ggml.tensor_count(pointer))
    ]
