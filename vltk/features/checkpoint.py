"""A pretrained model's files, in a local folder or on the Hugging Face Hub."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache, utils

from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.store.files import sha256_of

WEIGHTS = "model.safetensors"
PARTS = "model.safetensors.index.json"


class Lacking(UsageError):
    """The model exists, but without this file."""


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a Hub name, or a folder's absolute path

    @classmethod
    def named(cls, name: str) -> Self:
        path = Path(name).expanduser()
        if path.is_file():
            raise UsageError(f"{name} is a file: name the folder with config.json and {WEIGHTS}.")
        return cls(str(path.resolve()) if path.is_dir() else name)

    def settings(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise VltkError(f"{path} is damaged ({error}): save or download the model again.") from error

    def folder(self) -> Path:
        """Where the config and the weights are, downloaded if need be."""
        self.weight_files()
        return self.file("config.json").parent

    def weight_files(self) -> list[Path]:
        """A large model is saved in several parts."""
        parted = not self.has(WEIGHTS) and self.has(PARTS)
        names = sorted(set(self.settings(PARTS)["weight_map"].values())) if parted else [WEIGHTS]
        return [self.file(name) for name in names]

    def weights_hash(self) -> str:
        return joint_hash([sha256_of(path) for path in self.weight_files()])

    def has(self, filename: str) -> bool:
        try:
            self.file(filename)
        except Lacking:
            return False
        return True

    def file(self, filename: str) -> Path:
        """A file that was downloaded once is used as it is, so that later runs need no network."""
        if Path(self.name).is_dir():
            if (path := Path(self.name, filename)).is_file():
                return path
            raise self._lacks(filename)
        try:
            if isinstance(cached := try_to_load_from_cache(self.name, filename), str):
                return Path(cached)
            if cached is not None:  # the cache remembers that the Hub has no such file
                raise self._lacks(filename)
            if filename.endswith(".safetensors"):
                say(f"Downloading {self.name}.")
            with _quiet_hub():
                return Path(hf_hub_download(self.name, filename))
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise UsageError(
                f"The model {self.name!r} is neither a folder nor a Hugging Face model that you may read: "
                "check the name, or set HF_TOKEN if it is private."
            ) from error
        except errors.RemoteEntryNotFoundError as error:
            raise self._lacks(filename) from error
        except (OSError, errors.HTTPError) as error:
            if (
                isinstance(answer := error.__cause__, errors.HfHubHTTPError)
                and answer.response.status_code == 404
            ):
                raise self._lacks(filename) from error  # as a mirror of the Hub says it
            raise VltkError(
                f"Could not download {self.name} from Hugging Face: check the name, the connection "
                "and the free space, or name a local folder."
            ) from error

    def _lacks(self, filename: str) -> Lacking:
        unsafe = " (pickled weights can run code, so vltk never opens them)" if filename == WEIGHTS else ""
        return Lacking(
            f"The model {self.name} has no {filename}{unsafe}: save it and its processor with "
            "`save_pretrained`, and name that folder."
        )


def joint_hash(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


@contextmanager
def _quiet_hub() -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")
    level, had_bars = logger.level, not utils.are_progress_bars_disabled()
    logger.setLevel(logging.ERROR)
    if had_bars:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if had_bars:
            utils.enable_progress_bars()
