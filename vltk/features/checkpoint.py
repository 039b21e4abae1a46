"""A pretrained model's files, in a local folder or on the Hugging Face Hub."""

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

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a Hub name, or a folder's absolute path

    @classmethod
    def named(cls, name: str) -> Self:
        path = Path(name).expanduser()
        if path.is_file():
            raise UsageError(f"{name} is a file: give --model the folder with config.json and {WEIGHTS}.")
        return cls(str(path.resolve()) if path.is_dir() else name)

    def settings(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise VltkError(f"{path} is damaged ({error}): save or download the model again.") from error

    def file(self, filename: str) -> Path:
        """A file that was downloaded once is used as it is, so that later runs need no network."""
        if Path(self.name).is_dir():
            if (path := Path(self.name, filename)).is_file():
                return path
            raise self._lacks(filename)
        try:
            if isinstance(cached := try_to_load_from_cache(self.name, filename), str):
                return Path(cached)
            if filename == WEIGHTS:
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
            raise VltkError(
                f"Could not download {self.name} from Hugging Face: check the name, the connection "
                "and the free space, or give --model a local folder."
            ) from error

    def _lacks(self, filename: str) -> UsageError:
        return UsageError(
            f"The model {self.name} has no {filename}: save it and its image processor with "
            "transformers' `save_pretrained`, and give --model that folder."
        )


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
