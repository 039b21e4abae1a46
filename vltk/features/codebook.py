"""The codebook that a features artifact of codes keeps: what made it, its vectors, and its decoder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from vltk.errors import UsageError, VltkError
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import atomic, on_disk
from vltk.store.paths import locate

if TYPE_CHECKING:
    from vltk.features.autoencoder import Autoencoder

CODEBOOK = "codebook.safetensors"
PIXELS = "pixels"


@dataclass(frozen=True)
class Codebook:
    file: Path

    @classmethod
    def of(cls, codes: Artifact | PathLike) -> Self:
        """That of an artifact, of any folder that holds a copy, or in the file itself."""
        path = codes.path if isinstance(codes, Artifact) else locate(codes)
        file = path if path.is_file() else path / CODEBOOK
        if not file.is_file():
            raise UsageError(
                f"{path} has no {CODEBOOK}: name a folder that `vltk extract --features codes` made."
            )
        return cls(file)

    def write(self, tensors: dict[str, np.ndarray], options: dict[str, Any], weights: str | None) -> None:
        """`weights` is the hash of the model whose features were quantised."""
        with atomic(self.file) as partial:
            save_file(tensors, partial, {"vltk": json.dumps({"options": options, "weights": weights})})

    def origin(self) -> dict[str, Any]:
        """The `options` and `weights` that it was written with."""
        try:
            with on_disk(self.file) as local, safe_open(local, "numpy") as file:
                return json.loads(file.metadata()["vltk"])
        except (SafetensorError, TypeError, KeyError, ValueError) as error:
            raise VltkError(f"{self.file} is damaged, or is not a codebook: restore it.") from error

    def tensors(self) -> dict[str, np.ndarray]:
        self.origin()
        with on_disk(self.file) as local:
            return load_file(local)

    @property
    def vectors(self) -> np.ndarray:
        """[vocabulary, width]: what each code stands for."""
        return self.tensors()["vectors"]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """[images, rows, columns] codes to uint8 [images, height, width, 3]."""
        return self.autoencoder.pictures(codes)

    @cached_property
    def autoencoder(self) -> "Autoencoder":
        options = self.origin()["options"]
        if options["over"] != PIXELS:
            raise UsageError(
                f"These codes stand for {options['over']} features, and so have no picture: "
                f"extract with --over {PIXELS}."
            )
        from vltk.features.autoencoder import Autoencoder

        return Autoencoder.restored(self.tensors(), options["patch_size"])
