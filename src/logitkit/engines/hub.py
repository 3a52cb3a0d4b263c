"""Files from the Hugging Face Hub. What is in its cache is used without asking the network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError


@dataclass(frozen=True)
class Repo:
    name: str
    revision: str | None = None

    def list_files(self) -> list[str]:
        with self._explaining("the list of files"):
            return huggingface_hub.list_repo_files(self.name, revision=self.revision)

    def cached_folder(self, names: Sequence[str]) -> Path | None:
        """The cached snapshot, unless it is known to lack one of these files that the repo has."""
        with suppress(LocalEntryNotFoundError):
            return Path(
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=list(names),
                    local_files_only=True,
                )
            )
        return None

    def fetch(self, file: str) -> Path:
        """The file's place in the cache, beside the other files of its commit."""
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else self.download(file)

    def download(self, file: str) -> Path:
        """Like `fetch`, but ask the hub which commit the revision is now."""
        with self._explaining(file):
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client's own errors, and those of its HTTP library.
            raise OSError(
                f"{self.name} is not a local path, and Hugging Face did not give {what}: "
                + " ".join(str(error).split())
            ) from error
