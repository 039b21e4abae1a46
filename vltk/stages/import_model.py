"""Importing a published model, and opening a model wherever it is: here, in a folder or on the Hub."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vltk.convert import COUNTERPARTS, counterpart
from vltk.errors import UsageError
from vltk.progress import say
from vltk.stages.budget import announce
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.store.locks import Lock
from vltk.store.manifest import MANIFEST, Manifest
from vltk.store.names import CONFIG, LAST_WEIGHTS, TOKENIZER
from vltk.store.output import Output, current_command
from vltk.store.paths import locate
from vltk.systems import find_system

if TYPE_CHECKING:  # `is_model` is asked before torch is needed
    from vltk.batches.tokenizer import Tokenizer
    from vltk.convert.source import Source
    from vltk.train.saved import Config

FILES = (CONFIG, TOKENIZER, LAST_WEIGHTS)
CONFIGS = ("config.json", "open_clip_config.json")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FEATURE_SUFFIXES = (".tsv", ".npz", ".gz", ".zip")
PICKLE_SUFFIXES, PICKLED_WEIGHTS = (".pt", ".pth", ".bin"), "pytorch_model.bin"
BYTES_A_SECOND = 100e6
LOCK = ".importing"


def is_model(name: PathLike) -> bool:
    """Whether this is a transformers folder or a checkpoint, or can only be a name on the Hub."""
    text, path = os.fspath(name), Path(name).expanduser()
    if "://" in text:
        return False
    if text.lower().endswith(PICKLE_SUFFIXES) and not path.is_dir():
        return True
    if path.exists():
        return any((path / one).is_file() for one in CONFIGS) and not (path / MANIFEST).exists()
    # A slip in the path of an artifact is not sent to the Hub.
    is_slip = (path.parent / MANIFEST).exists() or any(path.parent.glob(f"*/{MANIFEST}"))
    return bool(HUB_NAME.fullmatch(text)) and not text.endswith(FEATURE_SUFFIXES) and not is_slip


def is_imported(model: Artifact) -> bool:
    return "imported" in model.manifest.options


def open_model(name: PathLike) -> Artifact:
    """A model's artifact. A transformers folder or a Hub name is imported into the workspace, once."""
    if not is_model(name):
        return Artifact.open(name, "model")
    with Lock(workspace.home() / LOCK).held(wait=True):  # every rank of a run asks
        last, command = workspace.last_artifact(), current_command.set(None)
        try:
            path = _import(name, None, None, dry_run=False, quiet=True)
        finally:
            current_command.reset(command)
            if last:  # the stage that asks may be about to look there for its data
                workspace.remember(last.path)
    return Artifact.open(path, "model")


def import_model(
    name: PathLike, *, data: PathLike | None = None, output: PathLike | None = None, dry_run: bool = False
) -> Path:
    """Convert a transformers model or its authors' checkpoint, and return the model's folder.

    `data` are features like those that the model was trained on, which its own files do not say.
    """
    refuse_artifact(name)
    return _import(name, data, output, dry_run, quiet=False)


def refuse_artifact(name: PathLike) -> None:
    if (folder := locate(name)).is_dir() and (folder / MANIFEST).is_file():
        raise UsageError(
            f"{name} is vltk's own {Manifest.read(folder).kind}, so there is nothing to import: "
            "give it to the next command as it is."
        )


def check_features(config: "Config", given: Artifact) -> None:
    """Refuse input that an imported model would score wrongly, where nothing says what it was trained on."""
    if config.extractor or not config.data.widths:
        return
    if given.manifest.options.get("features") != "imported":
        raise UsageError(
            "Nothing says which features this imported model was trained on, and others would give wrong "
            "scores: give it the published ones, through `vltk import FILES`, or say that it reads some of "
            "vltk's with `vltk import MODEL --data FEATURES`."
        )
    require_feature_width(config, given)


def require_feature_width(config: "Config", features: Artifact) -> None:
    own, given = config.data.widths["features"], features.manifest.details["widths"].get("features")
    if given not in (own, None):
        raise UsageError(
            f"The model reads features of width {own}, but those of {features.path} have {given}."
        )


def _import(
    name: PathLike, data: PathLike | None, folder: PathLike | None, dry_run: bool, quiet: bool
) -> Path:
    from vltk.stages.model_inputs import extractor_of

    source = _source(name)
    features = None if data is None else Artifact.open(data, "features")
    if features and find_system(source.family).reads == "pixels":
        raise UsageError(f"A {source.family} model reads pixels, not features: leave out --data.")
    options = {"arch": source.family, "imported": source.fingerprint}
    extractor = features and extractor_of(features)
    out = Output(
        "model", Path(source.name).name, options | ({"extractor": extractor} if extractor else {}), (), folder
    )
    if out.is_complete:
        if not quiet:
            say(f"import: {out.path} is already complete.")
        return out.path if dry_run or quiet else out.reuse(*FILES)

    source.classes = (extractor or {}).get("classes") or ()
    config, tokenizer = counterpart(source.family).describe(source)
    if features:
        require_feature_width(config, features)
        config = replace(config, extractor=extractor)
    return _convert(source, config, tokenizer, out, dry_run)


def _source(name: PathLike) -> "Source":
    from vltk.convert.authors import AuthorsSource
    from vltk.convert.open_clip import OpenClipSource, is_open_clip
    from vltk.convert.source import Source
    from vltk.features.checkpoint import WEIGHTS, Checkpoint

    path = Path(name).expanduser().resolve()
    if path.suffix.lower() in PICKLE_SUFFIXES and not path.is_dir():
        if not path.is_file():
            raise UsageError(f"There is no file {name}: check the path.")
        return AuthorsSource(path, path.name == PICKLED_WEIGHTS and (path.parent / "config.json").is_file())
    if is_open_clip(checkpoint := Checkpoint.named(os.fspath(name))):
        return OpenClipSource(checkpoint)
    source = Source(checkpoint)
    if source.family in COUNTERPARTS:
        return source
    if (path / PICKLED_WEIGHTS).is_file() and not (path / WEIGHTS).is_file():
        return AuthorsSource(path / PICKLED_WEIGHTS, is_described=True)
    raise UsageError(
        f"{source.name} is a {source.family or 'timm'} model, and vltk imports {', '.join(COUNTERPARTS)}. An "
        "encoder of text or images can be a tower: pretrain with --set text_tower=NAME or "
        "--set vision_tower=NAME."
    )


def _convert(source: "Source", config: "Config", tokenizer: "Tokenizer", out: Output, dry_run: bool) -> Path:
    from vltk.convert.importing import imported_model
    from vltk.train.saved import save_tensors

    model = imported_model(source, config, tokenizer)
    count = sum(parameter.numel() for parameter in model.parameters())
    work = f"import: {source.name}, a {source.family} model of {count / 1e6:.1f}M parameters"
    announce(work, out.path, disk_bytes=4 * count, seconds=4 * count / BYTES_A_SECOND)
    if config.untrained:
        say(f"import: it has no head for {', '.join(config.untrained)}.")
    if dry_run:
        return out.path
    with out.writing():
        out.manifest.details = {"source": source.name, "preset": config.preset}
        config.write(out.path, tokenizer)
        save_tensors(out.path / LAST_WEIGHTS, model.state_dict())
        return out.finish({"parameters": count}, files=FILES)
