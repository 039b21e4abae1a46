"""A model, as a folder that transformers reads."""

import json
from contextlib import suppress
from pathlib import Path

from vltk.convert import COUNTERPARTS, counterpart
from vltk.errors import UsageError
from vltk.progress import say
from vltk.stages.budget import announce
from vltk.stages.import_model import BYTES_A_SECOND, open_model
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import atomic_folder, is_vacant
from vltk.store.output import stem
from vltk.store.paths import locate
from vltk.train.saved import WEIGHTS, Config, load_model, which_weights


def export_model(model: PathLike, best: bool, average: bool, output: PathLike | None, dry_run: bool) -> Path:
    trained = open_model(model)
    which = which_weights(trained, best, average)
    name = f"{stem(trained)}-transformers-{which}-{trained.fingerprint[:8]}"
    folder = workspace.home() / name if output is None else locate(output)
    _to_transformers(trained, which, folder, dry_run)
    return folder


def _to_transformers(trained: Artifact, which: str, folder: Path, dry_run: bool) -> None:
    config = Config.read(trained.path)
    if config.int8:
        raise UsageError(f"transformers cannot read the int8 weights of {trained.path}: export its original.")
    if config.arch not in COUNTERPARTS:
        raise UsageError(f"transformers has no {config.arch}: vltk exports {', '.join(COUNTERPARTS)}.")
    origin = {"model": trained.fingerprint, "weights": which}
    if not is_vacant(folder):
        with suppress(OSError, ValueError, KeyError):
            if origin.items() <= json.loads((folder / "config.json").read_bytes())["vltk"].items():
                return say(f"export: {folder} is already complete.")
        raise UsageError(f"{folder} holds something other than this export: choose a new folder for -o.")

    model = load_model(trained.path, WEIGHTS[which])
    exported = counterpart(config.arch).write(model)
    size = sum(tensor.nbytes for tensor in exported.tensors.values())
    classes = " and ".join(exported.config["architectures"])
    announce(f"export: {classes}", folder, disk_bytes=size, seconds=size / BYTES_A_SECOND)
    if exported.left_out:
        say(f"export: transformers has no place for {exported.left_out}.")
    if config.tasks:
        say(f"export: the head that was fine-tuned for {' and '.join(config.tasks)} is left out.")
    if dry_run:
        return None
    notes = {"max_tokens": model.preset.max_tokens, "extractor": config.extractor}
    with atomic_folder(folder) as partial:
        exported.save(partial, model, origin | notes)
    return None
