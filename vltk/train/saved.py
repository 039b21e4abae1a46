"""Saving and loading models."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vltk.batches.tokenizer import Tokenizer
from vltk.errors import VltkError
from vltk.store.files import atomic, write_text
from vltk.store.names import CONFIG, LAST_WEIGHTS, TOKENIZER
from vltk.systems import find_system
from vltk.systems.presets import Preset
from vltk.systems.system import DataShape, System


@dataclass(frozen=True)
class Config:
    """With the tokenizer, all that is needed to rebuild a model and to prepare its input."""

    arch: str
    size: str
    preset: dict[str, Any]
    data: DataShape
    extractor: dict[str, Any] | None  # `options` and `weights` of its features; None if it reads pixels

    @classmethod
    def read(cls, folder: Path) -> "Config":
        fields = json.loads((folder / CONFIG).read_bytes())
        return cls(**fields | {"data": DataShape(**fields["data"])})

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        write_text(folder / TOKENIZER, tokenizer.to_json())
        write_text(folder / CONFIG, json.dumps(asdict(self), indent=2) + "\n")

    def settled_preset(self) -> Preset:
        """Settings that are not listed were off, whatever the size's own preset now says."""
        return type(find_system(self.arch).load().PRESETS[self.size])(**self.preset)

    def build(self, tokenizer: Tokenizer) -> System:
        """The model, with weights that are yet to be initialised or loaded."""
        return find_system(self.arch).load().SYSTEM(self.settled_preset(), tokenizer, self.data)


def load_model(folder: Path, weights: str = LAST_WEIGHTS) -> System:
    """A saved model, on the CPU in fp32, ready to evaluate."""
    model = Config.read(folder).build(Tokenizer.load(str(folder / TOKENIZER)))
    model.load_state_dict(load_tensors(folder / weights)[0])
    return model.eval()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
    with atomic(path) as partial:
        try:
            partial.touch()
            usual_mode = partial.stat().st_mode  # the library makes files that only their owner can read
            save_file(dict(tensors), partial, {"notes": json.dumps(notes)})
            partial.chmod(usual_mode)
        except SafetensorError as error:
            raise VltkError(
                f"{path} could not be written ({error}): free some space and run again."
            ) from error


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["notes"])
    except SafetensorError as error:
        raise VltkError(f"{path} is damaged ({error}): delete it and run `vltk pretrain` again.") from error
