"""Saving and loading models."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vltk.batches.tokenizer import Tokenizer
from vltk.errors import UsageError, VltkError
from vltk.nn.int8 import SCALES, load_int8_state
from vltk.store.artifact import Artifact
from vltk.store.files import atomic, on_disk, write_text
from vltk.store.names import AVERAGE_WEIGHTS, BEST_WEIGHTS, CONFIG, LAST_WEIGHTS, TOKENIZER
from vltk.store.paths import PathLike, locate
from vltk.systems import find_system
from vltk.systems.designs import OWN, Design
from vltk.systems.presets import Preset
from vltk.systems.system import DataShape, System
from vltk.tasks.tuned import FineTuned, with_heads

WEIGHTS = {"last": LAST_WEIGHTS, "best": BEST_WEIGHTS, "average": AVERAGE_WEIGHTS}


@dataclass(frozen=True)
class Config:
    """With the tokenizer, all that is needed to rebuild a model and to prepare its input."""

    arch: str
    size: str
    preset: dict[str, Any]
    data: DataShape
    extractor: dict[str, Any] | None  # `options` and `weights` of its features, if it reads known ones
    design: Design = OWN
    untrained: Sequence[str] = ()  # the losses whose heads an imported model lacked, and which are random
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)  # each head's `settings` and `labels`
    int8: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Config":
        fields = json.loads((folder / CONFIG).read_bytes())
        design = Design.from_json(fields["design"]) if "design" in fields else Design(crops_first=True)
        return cls(**fields | {"data": DataShape(**fields["data"]), "design": design})

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        write_text(folder / TOKENIZER, tokenizer.to_json())
        fields = {
            name: value for name, value in asdict(self).items() if value or name not in ("tasks", "int8")
        }
        write_text(folder / CONFIG, json.dumps(fields, indent=2) + "\n")

    def settled_preset(self) -> Preset:
        """Settings that are not listed were off, whatever the size's own preset now says."""
        return type(find_system(self.arch).preset(self.size))(**self.preset)

    def build(self, tokenizer: Tokenizer) -> System:
        """The model, with weights that are yet to be initialised or loaded."""
        system = find_system(self.arch).load().SYSTEM
        model = (with_heads(system) if self.tasks else system)(
            self.settled_preset(), tokenizer, self.data, self.design
        )
        model.idle |= set(self.untrained)
        if "matching" in self.untrained:
            model.ranks_by = None
        if isinstance(model, FineTuned):
            model.attach(self.tasks)
        return model


def load_model(folder: PathLike, weights: str = LAST_WEIGHTS) -> System:
    """A saved model, on the CPU in fp32 (but for any int8 layers), ready to evaluate."""
    folder = locate(folder)
    model = (config := Config.read(folder)).build(Tokenizer.load(str(folder / TOKENIZER)))
    tensors = load_tensors(folder / weights)[0]
    if odd := sorted({name.removesuffix(SCALES) for name in tensors} ^ model.state_dict().keys()):
        # Libraries rename their modules from time to time.
        towers = [one.library for one in (model.design.text, model.design.vision) if one and one.library]
        versions = " and ".join(f"{tower['name']} {tower['version']}" for tower in towers)
        cure = f"install {versions}, with which it was made" if towers else "restore its files"
        raise VltkError(f"The weights in {folder} and the model as it is built differ in {odd[0]}: {cure}.")
    if config.int8:
        load_int8_state(model, tensors)
    else:
        model.load_state_dict(tensors)
    return model.eval()


def which_weights(model: Artifact, best: bool, average: bool) -> str:
    """A key of WEIGHTS, once the files that they need are known to be as they were written."""
    if best and average:
        raise UsageError("--best and --average each choose the weights: give only one.")
    if (best or average) and "int8" in model.manifest.options:
        raise UsageError(f"{model.path} has one set of weights: give --best or --average to `vltk export`.")
    if best and BEST_WEIGHTS not in model.manifest.files:
        raise UsageError(f"{model.path} was imported, and has one set of weights: leave out --best.")
    if average and AVERAGE_WEIGHTS not in model.manifest.files:
        raise UsageError(f"{model.path} has no average: train with --set average_decay=0.999.")
    which = "best" if best else "average" if average else "last"
    for name in (CONFIG, TOKENIZER, WEIGHTS[which]):
        model.file(name)
    return which


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
    write_tensors(path, tensors, {"notes": json.dumps(notes)})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic(path) as partial:
        try:
            partial.touch()
            usual_mode = partial.stat().st_mode  # the library makes files that only their owner can read
            save_file(dict(tensors), partial, metadata)
            partial.chmod(usual_mode)
        except SafetensorError as error:
            raise VltkError(
                f"{path} could not be written ({error}): free some space and run again."
            ) from error


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with on_disk(path) as local, safe_open(local, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["notes"])
    except SafetensorError as error:
        raise VltkError(f"{path} is damaged ({error}): delete it and run `vltk pretrain` again.") from error
