"""How a stage's work is cut down, once the command line has parsed and checked it as it is written.

Each function takes the stage's arguments, and returns the keywords that replace some of them.
"""

from torchvision.models import list_models, video

import vltk
from vltk.features import make_plan
from vltk.stages.adopt import is_foreign

SIDE = 32
RESNET = "timm/resnet18.a1_in1k"
GENERATED = {"shapes": 20, "shapes-video": 10, "shapes-world": 80}
VIDEO_NETWORKS = list_models(video)  # their weights are not on the Hub, and a window takes a second
STAGE_OPTIONS = ("output", "workers", "part", "runner", "device", "precision", "dry_run")
ONE_STEP = {"steps": 1, "epochs": None, "minutes": None, "batch_size": 4}


def fetch(source="shapes", **options):
    name = source if isinstance(source, str) else source[0]
    if name in GENERATED:
        return {"limit": limit if (limit := options.get("limit") or 100) < 100 else GENERATED[name]}
    return {} if name != "cc3m" and is_foreign(name) else {"allow_private": True}  # our lists name loopback


def extract(dataset, features="region", **options):
    given = {name: value for name, value in options.items() if value and name not in STAGE_OPTIONS}
    if features in ("audio", "embedding") or "codebook" in given:
        return {}
    changes = {"model": RESNET} if given.get("model") in VIDEO_NETWORKS else {}
    make_plan(features, **given | changes)
    is_pooled = "grid" in given and "crops" not in given
    changes["image_size"] = 3 * SIDE if is_pooled else SIDE  # a map of 3 x 3 cells, or of one
    if (
        "frame" in (features, given.get("over"))
        or "fps" in given
        or (features == "codes" and "model" in given)
    ):
        changes["fps"] = 0.25
    if features == "region":
        changes["regions"] = 3
    if features == "codes":
        is_over_pixels = given.get("over", "pixels") == "pixels" and "model" not in given
        changes |= {"vocabulary": 16, "image_size": 64, "steps": 1} if is_over_pixels else {"vocabulary": 16}
    return changes


def _settings(options):
    settings = dict(options.get("settings") or {})
    return settings | {name: SIDE for name in settings if name.endswith("image_size")}


def pretrain(*inputs, **options):
    return ONE_STEP | {"settings": _settings(options)} | ({"size": "tiny"} if options.get("arch") else {})


def finetune(*model, **options):
    return pretrain(**options) | {"steps": len(options["task"].split("+"))}


def distil(model, **options):
    return ONE_STEP


def evaluate(model, **options):
    if options.get("task") == "generation":  # Inception's weights are not on the Hub
        return {"settings": {"network": RESNET} | options["settings"], "split": "train", "limit": 10}
    return {}


def compare(inputs, **options):
    vary = dict(options["vary"])
    if not (options["arch"] or vary or options["variants"]):
        return {}
    changes = pretrain(**options) | {"seeds": 1, "vary": vary}
    if "steps" in vary:
        vary["steps"] = list(range(1, len(vary["steps"]) + 1))
    if "steps" in vary or options["steps"] == 0:
        changes |= {"steps": options["steps"], "batch_size": None}
    if options["task"] and not options["zero_shot"]:
        changes["finetune_steps"] = 1
        changes["settings"]["finetune.batch_size"] = 4
    return changes


def generate(model, **options):
    return {"count": 1, "candidates": 2}


def export(model, **options):
    """No stand-in has the official size of its split."""
    return {"partial": vltk.Artifact.open(model).kind == "scores"}


SMALLER = [fetch, extract, pretrain, finetune, distil, evaluate, compare, generate, export]
