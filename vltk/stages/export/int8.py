"""A model, as another with its weights in int8."""

from dataclasses import replace
from pathlib import Path

from vltk.batches.tokenizer import Tokenizer
from vltk.devices import has_onednn
from vltk.errors import UsageError
from vltk.nn.int8 import int8_state
from vltk.progress import say
from vltk.stages.budget import announce
from vltk.stages.evaluate.beside import measure_beside
from vltk.stages.import_model import BYTES_A_SECOND, open_model
from vltk.stages.smaller import BESIDE
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import copy
from vltk.store.manifest import Input, Manifest
from vltk.store.names import CONFIG, LAST_WEIGHTS, TOKENIZER
from vltk.store.output import Output, stem
from vltk.train.saved import WEIGHTS, Config, load_model, save_tensors, which_weights


def export_int8(
    model: PathLike,
    best: bool,
    average: bool,
    data: PathLike | None,
    limit: int | None,
    workers: int | None,
    output: PathLike | None,
    dry_run: bool,
) -> Path:
    """It has the original's options and inputs, and so stands in for it when that is gone."""
    trained = open_model(model)
    which, config = which_weights(trained, best, average), Config.read(trained.path)
    if config.int8:
        raise UsageError(f"{trained.path} is in int8 already.")
    if limit is not None and limit < 2:
        raise UsageError(f"--limit must be at least 2, not {limit}.")
    options = trained.manifest.options | {"int8": {"model": trained.fingerprint, "weights": which}}
    inputs = [_as_recorded(trained, record) for record in trained.manifest.inputs]
    out = Output("model", f"{stem(trained)}-int8", options, inputs, output)
    if out.is_complete:
        say(f"export: {out.path} is already complete.")
    else:
        size = (trained.path / WEIGHTS[which]).stat().st_size
        announce("export: int8", out.path, disk_bytes=size / 4, seconds=size / BYTES_A_SECOND)
    if dry_run:
        return out.path
    if not out.is_complete:
        _write(trained, which, config, out)
    if not has_onednn():
        say("The int8 products need an x86 CPU with AVX2, so here the model is smaller but no faster.")
    smaller = Artifact.open(out.reuse(CONFIG, TOKENIZER, LAST_WEIGHTS))
    measure_beside(smaller, trained, which, data=data, limit=limit, workers=workers, device="cpu")
    return out.path


def _write(trained: Artifact, which: str, config: Config, out: Output) -> None:
    state = int8_state(load_model(trained.path, WEIGHTS[which]))
    others = [name for name in trained.manifest.files if name not in (CONFIG, TOKENIZER, *WEIGHTS.values())]
    with out.writing():
        out.manifest.details = {name: one for name, one in trained.manifest.details.items() if name != BESIDE}
        replace(config, int8=True).write(out.path, Tokenizer.load(str(trained.path / TOKENIZER)))
        save_tensors(out.path / LAST_WEIGHTS, state)
        for name in others:
            copy(trained.file(name), out.path / name)
        out.finish(trained.manifest.counts, files=[CONFIG, TOKENIZER, LAST_WEIGHTS, *others])


def _as_recorded(model: Artifact, record: Input) -> Artifact:
    """Enough of an input to name it again, whether or not it is still there."""
    named = Artifact(model.input_path(record), Manifest(record.kind, {}), record.revision)
    vars(named)["fingerprint"] = record.fingerprint
    return named
