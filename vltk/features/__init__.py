"""Extractors: from an image or a video to the arrays that a model reads.

A kind of features is one line here and one module whose `plan(...)` returns a `vltk.features.interface.Plan`.
The keywords of `plan` are the options that the kind takes. That module leaves torch to `Plan.load`.
"""

from collections.abc import Mapping
from importlib import import_module
from inspect import signature
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from vltk.errors import UsageError, unknown

if TYPE_CHECKING:
    from vltk.features.interface import Plan


class Kind(NamedTuple):
    module: str
    summary: str


EMBEDDING = "embedding"  # it runs a trained system, and so its module is among the stages
EXTRACTORS = {
    "region": Kind(
        "vltk.features.region", "A detector's most confident boxes, with RoI features and class scores"
    ),
    "grid": Kind("vltk.features.grid", "A backbone's last map, as it is, pooled, or from crops"),
    "patch": Kind("vltk.features.patch", "Raw patches of pixels, or a vision transformer's token states"),
    "frame": Kind("vltk.features.frame", "A video's frames or windows, with their start and end seconds"),
    "audio": Kind("vltk.features.audio", "A speech model's states for a video's sound"),
    "codes": Kind("vltk.features.codes", "Discrete tokens from a codebook fitted to the training split"),
    EMBEDDING: Kind("vltk.stages.embedding", "One vector from a trained model, for `vltk search`"),
}
MEDIA_OF = dict.fromkeys(["region", "grid", "patch"], "image") | dict.fromkeys(["frame", "audio"], "video")
# Options that may be paths. The weights' hash stands for them.
MODEL_NAMES = ("model", "backbone", "codebook")
IMAGE_SIZES = range(32, 2049)  # from one cell of a backbone's map; memory grows with the square


def make_plan(features: str, **options: Any) -> "Plan":
    """The plan for a kind of features. An option that is None or False counts as not given."""
    if features not in EXTRACTORS:
        raise unknown("kind of features", features, EXTRACTORS)
    plan = import_module(EXTRACTORS[features].module).plan
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    parameters = signature(plan).parameters.values()
    taken = [each.name for each in parameters]
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if not passes_on and (foreign := [name for name in given if name not in taken]):
        raise UsageError(
            f"{flag(foreign[0])} does not apply to {features} features, "
            f"which take {', '.join(map(flag, taken))}."
        )
    if given.get("image_size", IMAGE_SIZES[0]) not in IMAGE_SIZES:
        raise UsageError(
            f"--image-size must be from {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]}, not {given['image_size']}."
        )
    return plan(
        **{name: str(value) if isinstance(value, PathLike) else value for name, value in given.items()}
    )


def options_for(media: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options of `extract` that give an image or a video features like these, if any can."""
    key = "over" if options.get("features") == "codes" and "over" in options else "features"
    kind = options.get(key, "")
    if ("video" if "fps" in options else MEDIA_OF.get(kind, media)) == media:
        return dict(options)
    still = {name: value for name, value in options.items() if name not in ("fps", "decoder")}
    if (kind, media) == ("region", "image"):
        return still
    if kind == "frame" and "window" not in options and not options.get("classes"):
        return {"grid": "1x1"} | still | {key: "grid"}
    if (kind, key) == ("grid", "features") and "grid" in options and not options.get("crops"):
        return {**options, key: "frame"}
    return None


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"
