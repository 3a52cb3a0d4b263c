"""A folder of safetensors, config and tokenizer, and writing it as a GGUF."""

import json
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from tqdm import tqdm

from logitkit.engines.llama_cpp.convert.architecture import Architecture
from logitkit.engines.llama_cpp.convert.supported import Json, UnsupportedError
from logitkit.engines.llama_cpp.convert.tensors import WEIGHT_TYPES, Tensor
from logitkit.engines.llama_cpp.convert.tokenizer import Tokenizer

CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"
_TEMPLATE = "chat_template.jinja"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_REQUIRED = (CONFIG, _TOKENIZER, _TOKENIZER_CONFIG)
# In the order of download: one that was cut short must lack a required file, to be noticed.
SMALL_FILES = (_GENERATION_CONFIG, _TEMPLATE, _INDEX, *_REQUIRED)


def missing_files(present: Collection[str]) -> list[str]:
    needed = (*_REQUIRED, _INDEX if _INDEX in present else _WEIGHTS)
    return [name for name in needed if name not in present]


def weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    with _explaining(str(folder)):
        names = _read_json(folder / _INDEX)["weight_map"].values()
        return sorted({folder / Path(name).name for name in names})


class Checkpoint:
    """Making one checks all but the weights, which need not be there yet."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        with _explaining(name):
            config = _read_json(folder / CONFIG)
            self._architecture = Architecture(config)
            if (folder / _GENERATION_CONFIG).exists():
                config = {**config, **_read_json(folder / _GENERATION_CONFIG)}
            ends = config.get("eos_token_id")
            self._suppressed = config.get("suppress_tokens") or []
            template = folder / _TEMPLATE
            self._tokenizer = Tokenizer(
                _read_json(folder / _TOKENIZER),
                _read_json(folder / _TOKENIZER_CONFIG),
                template.read_text("utf-8-sig") if template.exists() else None,
                [ends] if isinstance(ends, int) else ends or [],
            )
            if (count := len(self._tokenizer.tokens)) != self._architecture.vocab_size:
                raise UnsupportedError(
                    f"its tokenizer has {count} tokens, and its weights "
                    f"{self._architecture.vocab_size}"
                )

    def write_gguf(self, path: Path, weight_type: str) -> None:
        """Only one tensor is in memory at a time."""
        files = weight_files(self._folder)
        with _explaining(self._name), closing(gguf.GGUFWriter(path, "llama")) as writer:
            tensors = self._find_tensors(files, weight_type)
            writer.add_name(self._name)
            writer.add_file_type(WEIGHT_TYPES[weight_type][1])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            self._architecture.describe(writer)
            self._tokenizer.describe(writer)
            if self._suppressed:
                writer.add_array("tokenizer.ggml.suppress_tokens", list(map(int, self._suppressed)))
            names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._architecture.layers)
            for name, tensor in tensors.items():
                renamed = names.get_name(name, try_suffixes=(".weight",))
                assert renamed is not None
                writer.add_tensor_info(
                    renamed, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.type
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()

            total = sum(tensor.nbytes for tensor in tensors.values())
            title = f"Converting {self._name} to {weight_type}"
            with tqdm(desc=title, total=total, unit="B", unit_scale=True, leave=False) as progress:
                for name, tensor in tensors.items():
                    writer.write_tensor_data(
                        tensor.convert(self._architecture.rotary_head_size(name))
                    )
                    progress.update(tensor.nbytes)

    def _find_tensors(self, files: list[Path], weight_type: str) -> dict[str, Tensor]:
        stored = {}
        for file in files:
            try:
                stored.update(SafetensorsLocal(file).tensors)
            except ValueError as error:
                raise ValueError(f"{file.name} is truncated or damaged: {error}") from error
        shapes = self._architecture.shapes()
        for name in sorted(stored.keys() | shapes.keys()):
            if name not in shapes:
                raise UnsupportedError(f"it has the unexpected tensor {name}")
            if name not in stored or stored[name].shape != shapes[name]:
                raise ValueError(f"it lacks a tensor {name} of shape {shapes[name]}")
        return {name: Tensor(name, stored[name], weight_type) for name in shapes}


def _read_json(path: Path) -> Json:
    try:
        content: Json = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    return content


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise ValueError(
            f"cannot convert {name}: {error}, and only models built like SmolLM2 are converted. "
            "Load a GGUF of it: a published one, or one from llama.cpp's convert_hf_to_gguf.py. "
            'Or run it as it is, with engine="transformers" (--engine transformers)'
        ) from None
    except KeyError as error:
        raise ValueError(f"cannot convert {name}: its files lack {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot convert {name}: {error}") from error
