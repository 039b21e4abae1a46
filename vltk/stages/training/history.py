"""What a model, and those that it started from, were trained on."""

from vltk.batches.joined import JOINED, input_of
from vltk.batches.mixture import Ingredient, Stage, read_mixture
from vltk.errors import VltkError
from vltk.progress import say
from vltk.store.artifact import Artifact

INHERITS = "inherits_held_out"  # in the details of a run that left out what earlier stages held out
TABLES = "tables"  # in those of a fine-tuned model: each task's inputs, by number, with the table of each


def data_of(model: Artifact) -> list[Artifact]:
    mains = model.manifest.details.get(JOINED) or [
        one for one in model.manifest.inputs if one.kind != "model"
    ]
    return [input_of(model, number) for number in range(len(mains))]


def earlier_stages(start: Artifact) -> list[Stage]:
    """Those that led to the model that a run starts from, as far back as their data is still there."""
    stages = []
    try:
        for model in start.models_behind():
            if data := data_of(model):
                stages.append(Stage(data, *_splits(model)))
    except VltkError as error:
        say(f"The images that an earlier stage held out may now be trained on. {error}")
    return stages


def mixture_of(model: Artifact) -> list[Ingredient]:
    """As the run that made the model read it."""
    if not (data := data_of(model)):
        return []
    details = model.manifest.details
    tables = [(at, table) for uses in details.get(TABLES, {}).values() for at, table in uses]
    earlier = earlier_stages(model.input(model.manifest.inputs[-1])) if details.get(INHERITS) else []
    return read_mixture(data, *_splits(model), tables, earlier)


def _splits(model: Artifact) -> tuple[str, str | None]:
    return model.manifest.options["train_split"], model.manifest.options["val_split"]
