"""What pretraining and evaluation share: finding the artifacts that a system reads, and sizing its work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from vltk.allocator import reuse_freed_memory
from vltk.batches.examples import Examples
from vltk.batches.visuals import Patches, StoredFeatures, VisualSource
from vltk.devices import choose_device, choose_precision
from vltk.jobs.local import worker_count
from vltk.nn.layers import Linear
from vltk.progress import say
from vltk.stages.budget import flop_rate
from vltk.stages.extract import extract
from vltk.store.artifact import Artifact
from vltk.systems import Entry
from vltk.systems.presets import PixelPreset
from vltk.systems.system import System

HALF_SPEED_WIDTH = 150  # at about this width, all the rest takes as long as the matrix products


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    cores: int

    @classmethod
    def claim(cls, device: str | None, precision: str | None, workers: int | None) -> "Hardware":
        chosen = choose_device(device)
        hardware = cls(chosen, choose_precision(precision, chosen), worker_count(workers))
        torch.set_num_threads(hardware.cores if workers else min(hardware.cores, torch.get_num_threads()))
        reuse_freed_memory()
        return hardware

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}"

    def seconds(self, model: System, work: Callable[[], object]) -> float:
        """A rough time for `work`, from the products it asks of the model's linear layers."""
        flops = 0

        def count(layer: Any, inputs: Any, output: torch.Tensor) -> None:
            nonlocal flops
            flops += 2 * output.numel() * layer.in_features

        hooks = [layer.register_forward_hook(count) for layer in model.modules() if isinstance(layer, Linear)]
        with torch.no_grad():
            work()
        for hook in hooks:
            hook.remove()
        slowdown = 1 + HALF_SPEED_WIDTH / model.preset.width
        return flops * slowdown / flop_rate(self.device.type, self.precision, self.cores)


def artifact_for(system: Entry, given: Artifact, dry_run: bool, **extract_options: Any) -> Artifact | None:
    """The dataset or features that `system` reads. None if a dry run stopped short of extracting them."""
    if system.reads == "pixels":
        return dataset_of(given)
    if given.kind == "features":
        return given
    Examples.read(given, given)  # a dataset without text is refused before hours go into its features
    say(f"This model reads features and was given a dataset, so they are extracted from {given.path}.")
    path = extract(given.path, dry_run=dry_run, **extract_options)
    return None if dry_run else Artifact.open(path, "features")


def dataset_of(artifact: Artifact) -> Artifact:
    return artifact.inputs()[0] if artifact.kind == "features" else artifact


def extractor_of(artifact: Artifact) -> dict[str, Any] | None:
    """What decides the meaning of stored features. The precision does not."""
    if artifact.kind != "features":
        return None
    options = {name: value for name, value in artifact.manifest.options.items() if name != "precision"}
    details = artifact.manifest.details
    return {"options": options} | {name: details.get(name) for name in ("weights", "classes", "attributes")}


def visual_source(artifact: Artifact, model: System, cores: int) -> VisualSource:
    if artifact.kind == "features":
        return StoredFeatures(artifact)
    preset = cast(PixelPreset, model.preset)
    return Patches(artifact, model.fit_image, preset.image_size, preset.patch_size, cores)
