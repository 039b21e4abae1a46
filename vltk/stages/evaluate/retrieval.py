"""What `eval` needs for retrieval alone: enough images, and the model that chooses a shortlist."""

from typing import Any

from vltk.batches.examples import Examples
from vltk.devices import PRECISIONS
from vltk.errors import UsageError
from vltk.metrics.recalls import DIRECTIONS
from vltk.nn.layers import set_precision
from vltk.stages.budget import flop_rate
from vltk.stages.evaluate.source import source_for
from vltk.stages.hardware import Hardware
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import stored_input
from vltk.stages.untrained import refuse_untrained
from vltk.store.artifact import Artifact
from vltk.systems.system import System
from vltk.tasks.ranker import Ranker
from vltk.train.saved import Config, load_model, which_weights

USUAL_SHORTLIST = 50
SECONDS_A_SCORE = 4e-9  # to find its place in a ranking, on one core of the host


def obstacle_in(captions: Examples) -> str | None:
    return "the split has fewer than two images with captions" if len(captions.images()) < 2 else None


def ranking_seconds(system: System, captions: Examples, gallery: int | None, hardware: Hardware) -> float:
    """Beside the model's layers: each query meets all of its gallery, which soon outweighs the encoding."""
    images = len(captions.images())
    scores = len(DIRECTIONS) * len(captions) * min(gallery or images, images)
    products = 2 * system.preset.width / flop_rate(hardware.device.type, "fp32", hardware.cores)
    return scores * (SECONDS_A_SCORE + products)


def shortlister(
    trained: Artifact, dataset: Artifact, hardware: Hardware, dry_run: bool, **options: Any
) -> Ranker | None:
    """None if a dry run stopped short of extracting what it reads."""
    which_weights(trained, best=False, average=False)
    system = load_model(trained.path).to(hardware.device)
    if not system.has_vectors:
        raise UsageError(f"{trained.path} has no contrastive vectors: give --shortlist-model a dual encoder.")
    refuse_untrained(trained, system, "retrieval")
    set_precision(system, PRECISIONS[hardware.precision])
    source = stored_input(trained, dataset) or source_for(
        trained, Config.read(trained.path), dataset.path, dry_run, **options
    )
    return Ranker.of(system, visual_source([source], system, hardware.cores)) if source else None
