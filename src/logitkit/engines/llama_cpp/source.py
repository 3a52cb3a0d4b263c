"""Finding the GGUF file for a path or a repo, by download or conversion if need be."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from logitkit.checks import refuse_options
from logitkit.engines.hub import Repo
from logitkit.engines.llama_cpp.convert import checkpoint
from logitkit.engines.llama_cpp.convert.cache import converted
from logitkit.engines.llama_cpp.convert.tensors import WEIGHT_TYPES

_REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PART_OF_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class SourceOptions:
    """The arguments of `load` that choose a file; None stands for the default."""

    file: str | None
    revision: str | None
    weight_type: str | None
    cache_dir: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        if self.weight_type not in (None, *WEIGHT_TYPES):
            raise ValueError(
                f"weight_type must be one of {', '.join(WEIGHT_TYPES)}, got {self.weight_type!r}"
            )

    def allow_only(self, *names: str, for_a: str) -> None:
        others = {name: value for name, value in vars(self).items() if name not in names}
        refuse_options(f"a {for_a}", **others)


def find_gguf(model: str | os.PathLike[str], options: SourceOptions) -> Path:
    if not os.fspath(model):
        raise ValueError("the model's name is empty")
    path = Path(model).expanduser()
    if path.is_file():
        options.allow_only(for_a="GGUF file")
        return path
    if path.is_dir():
        if options.file is not None:
            options.allow_only("file", for_a="GGUF file in a folder")
            return path / options.file
        options.allow_only("weight_type", "cache_dir", for_a="folder")
        _require_safetensors(str(path), [entry.name for entry in path.iterdir()])
        return converted(path, path.resolve().name, options.weight_type, options.cache_dir)

    meant_as_file = path.suffix == ".gguf" and options.file is None
    if not isinstance(model, str) or not _REPO_NAME.fullmatch(model) or meant_as_file:
        raise FileNotFoundError(f"there is no model file or folder at {path}")
    repo = Repo(model, options.revision)
    if options.file is not None:
        options.allow_only("file", "revision", for_a="GGUF file")
        return _fetch_gguf(repo, options.file)
    return converted(_fetch_safetensors(repo), path.name, options.weight_type, options.cache_dir)


def _fetch_gguf(repo: Repo, file: str) -> Path:
    """A split model needs all its parts, and is opened by the first."""
    if not file.endswith(".gguf"):
        raise ValueError(f"file must name a .gguf file, got {file!r}")
    first, *_ = map(repo.fetch, parts_of(file))
    return first


def parts_of(file: str) -> list[str]:
    """The names of all files of the model that this one belongs to."""
    if not (split := _PART_OF_SPLIT.fullmatch(file)):
        return [file]
    stem, count = split.groups()
    return [f"{stem}-{part + 1:05d}-of-{count}.gguf" for part in range(max(int(count), 1))]


def _fetch_safetensors(repo: Repo) -> Path:
    """The snapshot's folder. What cannot be converted is refused before its weights come."""
    folder = repo.cached_folder(checkpoint.SMALL_FILES)
    if folder is None or checkpoint.missing_files([entry.name for entry in folder.iterdir()]):
        files = repo.list_files()
        _require_safetensors(repo.name, files)
        folder = repo.download(checkpoint.CONFIG).parent
        for name in checkpoint.SMALL_FILES:
            if name in files:
                Repo(repo.name, folder.name).fetch(name)
    if missing := [file for file in checkpoint.weight_files(folder) if not file.exists()]:
        checkpoint.Checkpoint(folder, repo.name)
        for file in missing:
            Repo(repo.name, folder.name).fetch(file.name)
    return folder


def _require_safetensors(place: str, files: list[str]) -> None:
    if not (missing := checkpoint.missing_files(files)):
        return
    if choices := sorted(file for file in files if file.endswith(".gguf")):
        raise ValueError(
            f"choose a GGUF file of {place} with file= or --file: {', '.join(choices)}"
        )
    raise ValueError(f"{place} has no GGUF file, and lacks {', '.join(missing)} for a conversion")
