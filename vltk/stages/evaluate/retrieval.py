"""What `eval` needs for retrieval alone: enough images, and the model that chooses a shortlist."""

from typing import Any

from vltk.batches.examples import Examples
from vltk.devices import PRECISIONS
from vltk.errors import UsageError
from vltk.nn.layers import set_precision
from vltk.stages.evaluate.source import source_for
from vltk.stages.hardware import Hardware
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import stored_input
from vltk.store.artifact import Artifact
from vltk.tasks.ranker import Ranker
from vltk.train.saved import Config, load_model, which_weights

USUAL_SHORTLIST = 50


def obstacle_in(captions: Examples) -> str | None:
    return "the split has fewer than two images with captions" if len(captions.images()) < 2 else None


def shortlister(
    trained: Artifact, dataset: Artifact, hardware: Hardware, dry_run: bool, **options: Any
) -> Ranker | None:
    """None if a dry run stopped short of extracting what it reads."""
    which_weights(trained, best=False, average=False)
    system = load_model(trained.path).to(hardware.device)
    if not system.has_vectors:
        raise UsageError(f"{trained.path} has no contrastive vectors: give --shortlist-model a dual encoder.")
    set_precision(system, PRECISIONS[hardware.precision])
    source = stored_input(trained, dataset) or source_for(
        trained, Config.read(trained.path), dataset.path, dry_run, **options
    )
    return Ranker.of(system, visual_source([source], system, hardware.cores)) if source else None
