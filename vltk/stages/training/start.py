"""A model as it is before its first step: random, on pretrained towers, or an earlier model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from vltk.batches.mixture import with_images
from vltk.batches.stored_videos import StoredVideos
from vltk.batches.subtitles import Subtitles
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import StoredFeatures, VisualSource
from vltk.convert.towers import Towers
from vltk.errors import UsageError
from vltk.features.codebook import PIXELS
from vltk.nn.layers import copy_rows, initial_scale, initialise
from vltk.progress import say
from vltk.stages.import_model import require_feature_width
from vltk.stages.model_inputs import extractor_of, leading_input, read_by, stored_source, visual_source
from vltk.stages.training.needs import refuse_too_large
from vltk.stages.training.request import Request
from vltk.store.artifact import Artifact
from vltk.store.names import CHECKPOINT, LAST_WEIGHTS, TOKENIZER
from vltk.systems.fusion_encoder import REGION_TARGETS
from vltk.systems.presets import OWN_TOKENIZER
from vltk.systems.system import DataShape, System
from vltk.tasks import find_task
from vltk.tasks.tuned import HEADS, FineTuned
from vltk.train.saved import Config, load_tensors

VOCABULARY_TEXTS = 200_000  # read to build a tokenizer
SCALE_IMAGES = 512  # read to standardise features


@dataclass(frozen=True)
class Material:
    """What the training examples decide about a model."""

    texts: Callable[[], list[str]]
    samples: np.ndarray
    answers: list[str] = field(default_factory=list)
    tasks: Callable[[], dict[str, dict[str, Any]]] = dict  # as in `Config`
    phrases: Callable[[], list[list[str]]] = list

    @property
    def some_samples(self) -> np.ndarray:
        samples = self.samples if len(self.samples) else np.zeros(1, int)
        spread = np.linspace(0, len(samples) - 1, min(SCALE_IMAGES, len(samples))).astype(np.int64)
        return np.unique(samples[spread])

    def with_subtitles(self, inputs: list[Artifact]) -> "Material":
        def texts() -> list[str]:
            lines = Subtitles(inputs).texts_of(np.unique(self.samples)) if inputs else []
            return self.texts() + lines[:: len(lines) // VOCABULARY_TEXTS + 1]

        return replace(self, texts=texts)


def start_model(
    request: Request, inputs: list[Artifact], material: Material, folder: Path, cores: int
) -> tuple[System, Config, VisualSource | None]:
    """With the source of its images, if `inputs` have any."""
    pictured = with_images(inputs)
    features = (
        stored_source(pictured, request.preset) if pictured and pictured[0].kind == "features" else None
    )
    if (folder / CHECKPOINT).exists():  # which has all the weights, so a resumed run needs no network
        config = Config.read(folder)
        model = config.build(Tokenizer.load(str(folder / TOKENIZER)))
        initialise(model, initial_scale(model.preset.width))
    else:
        model, config = _new_model(request, pictured, features, material, folder)
        if pictured and not features:
            model.fit_pixels(lambda: visual_source(pictured, model, cores).load(material.some_samples))
    if features:
        return model, config, read_by(model, features)
    return model, config, visual_source(pictured, model, cores) if pictured else None


def _new_model(
    request: Request,
    pictured: list[Artifact],
    features: StoredFeatures | StoredVideos | None,
    material: Material,
    folder: Path,
) -> tuple[System, Config]:
    earlier = Config.read(request.init.path) if request.init else None
    towers = Towers({}, request.preset) if earlier else Towers.open(request.preset, request.towers.chosen)
    answers = material.answers or (earlier.data.answers if earlier else [])
    if pictured:
        extractor = extractor_of(leading_input(pictured))
        classes = (extractor or {}).get("classes") or []
        phrases = earlier.data.phrases if earlier else material.phrases()
        shape = DataShape(features.widths if features else {}, answers, classes, phrases)
        if features and features.code_vectors is not None:
            shape = replace(shape, codes=len(features.code_vectors))
        if extractor and (options := extractor["options"]).get("over") == PIXELS:
            shape = replace(shape, grid=options["image_size"] // options["patch_size"])
    elif earlier:
        shape, extractor = earlier.data, earlier.extractor
    else:
        raise UsageError(
            "Text alone does not say what images a new model reads: start from a pretrained one."
        )
    tasks = material.tasks()
    if earlier and request.is_student:
        shape, tasks = replace(shape, answers=earlier.data.answers), _with_labels_of(earlier, tasks)
    design = earlier.design if earlier and not request.is_student else towers.design
    untrained = earlier.untrained if earlier and tasks else ()
    settings = towers.preset.settings()
    config = Config(request.arch, request.size, settings, shape, extractor, design, untrained, tasks)
    if request.preset.framing and request.preset.framing.subtitles:
        material = material.with_subtitles(pictured)
    if request.preset.reads_class_names:  # twice, since a word that is seen once gets no token
        told = material.texts
        material = replace(material, texts=lambda: told() + 2 * shape.classes)
    tokenizer = towers.tokenizer or _tokenizer(
        request, material, folder, can_grow=bool(tasks) and not (design.text or request.is_student)
    )

    torch.manual_seed(request.seed)
    model = config.build(tokenizer)
    refuse_too_large(model)
    initialise(model, initial_scale(model.preset.width))
    towers.load_into(model)
    weights: dict[str, Tensor] = {}
    if request.init and earlier and not request.is_student:
        weights = load_tensors(request.init.file(LAST_WEIGHTS))[0]
        if features and not earlier.extractor:
            require_feature_width(earlier, pictured[0])
            weights = _without_other_labels(weights, earlier.data.widths, features.widths)
        known = Tokenizer.load(str(request.init.file(TOKENIZER))).size
        _inherit(model, weights, earlier, known, request.stage)
    elif isinstance(features, StoredVideos):
        model.fit_videos(features.some(material.some_samples), features.code_vectors)
    elif features:
        model.fit_features(features.some_rows(material.some_samples))
        if features.code_vectors is not None:
            model.fit_codebook(features.code_vectors)
    for name in tasks:
        _start_head(cast(FineTuned, model), name, weights, earlier.tasks.get(name) if earlier else None)
    return model, config


def _with_labels_of(teacher: Config, tasks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A student's heads have its teacher's rows. Only answers may be left without one, as rare ones are."""
    for name, own in tasks.items():
        strange = set(own["labels"]) - set(teacher.tasks[name]["labels"])
        if strange and "answers" not in find_task(name).targets:
            raise UsageError(
                f"The teacher's head for {name} does not know the label {min(strange)!r}: "
                "fine-tune it on this data first."
            )
    return {name: own | {"labels": teacher.tasks[name]["labels"]} for name, own in tasks.items()}


def _tokenizer(request: Request, material: Material, folder: Path, can_grow: bool) -> Tokenizer:
    is_own, most = request.preset.tokenizer == OWN_TOKENIZER, request.preset.own_vocabulary
    if (folder / TOKENIZER).exists():
        return Tokenizer.load(str(folder / TOKENIZER))
    if request.init:
        earlier = Tokenizer.load(str(request.init.file(TOKENIZER)))
        # A vocabulary built from captions may lack even the letters of a task's questions.
        return earlier.extended(material.texts(), most) if is_own and can_grow else earlier
    return Tokenizer.build(material.texts(), most) if is_own else Tokenizer.load(request.preset.tokenizer)


def _without_other_labels(
    weights: dict[str, Tensor], theirs: dict[str, int], ours: dict[str, int]
) -> dict[str, Tensor]:
    """An imported model's heads for regions are of no use with a detector that knows other classes."""
    other = [loss for loss, stream in REGION_TARGETS.items() if theirs.get(stream) != ours.get(stream)]
    heads = tuple(f"region_heads.{loss}." for loss in other)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(heads)}


@torch.no_grad()
def _inherit(
    model: System, weights: dict[str, Tensor], earlier: Config, known_tokens: int, stage: str
) -> None:
    """Copy what the two systems have in common. An answer's row goes to wherever that answer now is."""
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(f"{HEADS}.")}
    for name in (name for name in state if name in weights):
        ours, theirs = state[name], weights[name]
        if name.startswith(model.answer_rows):
            copy_rows(ours, model.data.answers, theirs, earlier.data.answers)
        elif ours.shape == theirs.shape:
            ours.copy_(theirs)
        elif (ours.shape, len(theirs)) == ((model.tokenizer.size, *theirs.shape[1:]), known_tokens):
            ours[:known_tokens] = theirs
        else:
            raise UsageError(
                f"The settings make {name} {list(ours.shape)}, but in the earlier model it is "
                f"{list(theirs.shape)}: leave out those that change a size."
            )
    dropped = weights.keys() - model.state_dict().keys()
    for fate, names in (("start afresh", state.keys() - weights), ("are dropped", dropped)):
        if names:
            parts = sorted({name.removeprefix(f"{HEADS}.").partition(".")[0] for name in names})
            say(f"{stage}: weights of {', '.join(parts)} {fate}.")


@torch.no_grad()
def _start_head(
    model: FineTuned, name: str, weights: dict[str, Tensor], earlier: dict[str, Any] | None
) -> None:
    """From what the system has learned, and then from an earlier head for the same task."""
    task = model.task(name)
    task.start()
    if not earlier or (earlier["labels"] != task.labels and not task.label_rows):
        return
    for part, ours in task.state_dict().items():
        theirs = weights.get(f"{HEADS}.{name}.{part}")
        if theirs is not None and part.startswith(task.label_rows):
            copy_rows(ours, task.labels, theirs, earlier["labels"])
        elif theirs is not None and theirs.shape == ours.shape:
            ours.copy_(theirs)
