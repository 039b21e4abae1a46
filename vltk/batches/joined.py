"""Several kinds of features of one dataset, read as one input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vltk.store.artifact import Artifact

JOINED = "joined"  # in a model's details and in its extractor


@dataclass(frozen=True)
class Joined(Artifact):
    """It is the main artifact, whose samples are the ones that are numbered."""

    others: Mapping[str, Artifact] = field(default_factory=dict)  # by `stream_name`


def joined(main: Artifact, others: Mapping[str, Artifact]) -> Artifact:
    fields = main.path, main.manifest, main.revision
    return Joined(*fields, dict(sorted(others.items()))) if others else Artifact(*fields)


def others_of(artifact: Artifact) -> Mapping[str, Artifact]:
    return artifact.others if isinstance(artifact, Joined) else {}


def stream_name(options: Mapping[str, Any]) -> str:
    """What features with these options of `extract` are called beside others."""
    if (kind := options.get("features", "")) not in ("frame", "grid"):
        return kind
    is_one_cell = str(options.get("grid", "1" if kind == "frame" else "")) in ("1", "1x1")
    return "window" if "window" in options else "frame" if is_one_cell else "grid"


def apart(inputs: Sequence[Artifact]) -> tuple[list[Artifact], list[dict[str, int]]]:
    """The main artifacts and then all the others; and for each input, where its others are among these."""
    flat, places = [joined(one, {}) for one in inputs], []
    for one in inputs:
        places.append({name: len(flat) + at for at, name in enumerate(others_of(one))})
        flat += others_of(one).values()
    return flat, places


def input_of(model: Artifact, number: int) -> Artifact:
    """One of the inputs that a model was trained on, with all that was joined to it."""
    records, places = model.manifest.inputs, model.manifest.details.get(JOINED)
    others = {name: model.input(records[at]) for name, at in (places[number] if places else {}).items()}
    return joined(model.input(records[number]), others)
