"""What a request says about pretrained towers. None of it needs the Hub, so a run resumes without it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vltk.convert.source import fingerprint
from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.systems.presets import TOWERS, PixelPreset, Preset

ADJUSTABLE = ("layers", "image_size")  # of a tower's sizes


@dataclass(frozen=True)
class TowerChoice:
    decided: frozenset[str]  # the settings that the towers decide
    chosen: dict[str, int]  # those of them that were asked to be otherwise
    folders: dict[str, str]  # the fingerprint of each tower that is a folder, by its path

    @classmethod
    def settle(
        cls, preset: Preset, settings: Mapping[str, Any], output: PathLike | None
    ) -> tuple[Self, Preset]:
        """And `preset` with the `settings` that do not wait for the towers."""
        values, folders = preset.parse(settings), {}
        for setting in TOWERS:
            if not (name := values.get(setting)):
                continue
            if setting not in preset.sockets:
                if setting == "text_tower" or isinstance(preset, PixelPreset):
                    raise UsageError(f"This system has no place for a {setting}: leave it out.")
                raise UsageError(
                    f"This system reads features, so it has no {setting}: give `extract` a --model."
                )
            if found := _fingerprint(path := Path(name).expanduser().resolve(), output):
                values[setting], folders[str(path)] = str(path), found
            elif Path(name).is_absolute() or name.startswith((".", "~")):
                raise UsageError(
                    f"{setting} must be a model's folder or its name on the Hub, and {name} is neither."
                )
        named = replace(preset, **{setting: values[setting] for setting in TOWERS if setting in values})
        sizes = {own: size for tower in named.towers for size, own in named.sockets[tower].settings.items()}
        chosen = {name: values.pop(name) for name in sizes if name in values}
        for name, value in chosen.items():
            if sizes[name] not in ADJUSTABLE:
                raise UsageError(f"A tower brings its own {name}: leave out --set {name}.")
            preset.require(value >= 1, f"{name} must be at least 1")
        return cls(frozenset(sizes), chosen, folders), replace(preset, **values)

    def options(self, preset: Preset) -> dict[str, Any]:
        settings = {name: value for name, value in preset.settings().items() if name not in self.decided}
        return {"preset": settings | self.chosen} | ({"towers": self.folders} if self.folders else {})


NO_TOWERS = TowerChoice(frozenset(), {}, {})


def with_tower_rates(preset: Preset) -> Preset:
    """A rate that suits random weights would wreck trained ones, so a tower not in `rates` is slowed."""
    factors = [
        f"{tower}:{min(1, preset.sockets[tower].rate / preset.learning_rate):.3g}"
        for tower in preset.towers
        if tower not in preset.part_rates and preset.learning_rate
    ]
    return replace(preset, rates=",".join(filter(None, [*factors, preset.rates])))


def _fingerprint(folder: Path, output: PathLike | None) -> str | None:
    """Of a folder that is there, or that was when a run began."""
    if folder.is_dir():
        return fingerprint(Checkpoint(str(folder)))
    with suppress(VltkError):  # there is no such run, or it cannot be read
        runs = workspace.artifacts() if output is None else [Artifact.peek(output)]
        known = {path: one for run in runs for path, one in run.manifest.options.get("towers", {}).items()}
        return known.get(str(folder))
    return None
