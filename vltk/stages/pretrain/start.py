"""A model as it is before its first step: random, on pretrained towers, or the one that --init names."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vltk.batches.examples import NO_SAMPLE, Examples
from vltk.batches.mixture import with_images
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import StoredFeatures, VisualSource
from vltk.convert.towers import Towers
from vltk.errors import UsageError
from vltk.nn.layers import initial_scale, initialise
from vltk.progress import say
from vltk.stages.import_model import require_feature_width
from vltk.stages.model_inputs import extractor_of, visual_source
from vltk.stages.pretrain.request import Request
from vltk.store.artifact import Artifact
from vltk.store.names import CHECKPOINT, LAST_WEIGHTS, TOKENIZER
from vltk.systems.presets import OWN_TOKENIZER
from vltk.systems.system import DataShape, System
from vltk.systems.two_streams.lxmert import REGION_TARGETS
from vltk.train.saved import Config, load_tensors

MOST_ANSWERS = 9500
VOCABULARY_TEXTS = 200_000  # read to build a tokenizer
SCALE_IMAGES = 512  # read to standardise features


def start_model(
    request: Request, inputs: list[Artifact], training: Examples, folder: Path, cores: int
) -> tuple[System, Config, VisualSource]:
    pictured = with_images(inputs)
    features = StoredFeatures(pictured) if pictured[0].kind == "features" else None
    if (folder / CHECKPOINT).exists():  # which has all the weights, so a resumed run needs no network
        config = Config.read(folder)
        model = config.build(Tokenizer.load(str(folder / TOKENIZER)))
        initialise(model, initial_scale(model.preset.width))
        return model, config, features or visual_source(inputs, model, cores)

    earlier = Config.read(request.init.path) if request.init else None
    towers = Towers({}, request.preset) if earlier else Towers.open(request.preset, request.towers.chosen)
    answers = training.commonest_answers(MOST_ANSWERS) or (earlier.data.answers if earlier else [])
    shape = DataShape(features.widths if features else {}, answers)
    design = earlier.design if earlier else towers.design
    config = Config(
        request.arch, request.size, towers.preset.settings(), shape, extractor_of(pictured[0]), design
    )
    tokenizer = towers.tokenizer or _tokenizer(request, training, folder)

    torch.manual_seed(request.seed)
    model = config.build(tokenizer)
    initialise(model, initial_scale(model.preset.width))
    towers.load_into(model)
    if request.init and earlier:
        weights = load_tensors(request.init.file(LAST_WEIGHTS))[0]
        if features and not earlier.extractor:
            require_feature_width(earlier, pictured[0])
            weights = _without_other_labels(weights, earlier.data.widths, features.widths)
        _inherit(model, weights, earlier.data.answers)
    elif features:
        samples = np.unique(training.where(training["sample"] != NO_SAMPLE).spread(SCALE_IMAGES)["sample"])
        model.fit_features(features.some_rows(samples))
    return model, config, features or visual_source(inputs, model, cores)


def _tokenizer(request: Request, training: Examples, folder: Path) -> Tokenizer:
    if (folder / TOKENIZER).exists():
        return Tokenizer.load(str(folder / TOKENIZER))
    if request.init:
        return Tokenizer.load(str(request.init.file(TOKENIZER)))
    if request.preset.tokenizer == OWN_TOKENIZER:
        return Tokenizer.build(training.spread(VOCABULARY_TEXTS).texts(), request.preset.own_vocabulary)
    return Tokenizer.load(request.preset.tokenizer)


def _without_other_labels(
    weights: dict[str, Tensor], theirs: dict[str, int], ours: dict[str, int]
) -> dict[str, Tensor]:
    """An imported model's heads for regions are of no use with a detector that knows other classes."""
    other = [loss for loss, stream in REGION_TARGETS.items() if theirs.get(stream) != ours.get(stream)]
    heads = tuple(f"region_heads.{loss}." for loss in other)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(heads)}


@torch.no_grad()
def _inherit(model: System, weights: dict[str, Tensor], their_answers: list[str]) -> None:
    """Copy what the two have in common. An answer's row goes to wherever that answer now is."""
    numbers = {answer: number for number, answer in enumerate(their_answers)}
    rows = [(at, numbers[answer]) for at, answer in enumerate(model.data.answers) if answer in numbers]
    ours, theirs = torch.tensor(rows, dtype=torch.long).view(-1, 2).T
    state = model.state_dict()
    for name, tensor in state.items():
        if name in weights and name.startswith(model.answer_rows):
            tensor[ours] = weights[name][theirs]
        elif name in weights and tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])
        elif name in weights:
            raise UsageError(
                f"The settings make {name} {list(tensor.shape)}, but in the --init model it is "
                f"{list(weights[name].shape)}: leave out those that change a size."
            )
    for fate, names in (("start afresh", state.keys() - weights), ("are dropped", weights.keys() - state)):
        if names:
            parts = sorted({name.partition(".")[0] for name in names})
            say(f"pretrain: weights of {', '.join(parts)} {fate}.")
