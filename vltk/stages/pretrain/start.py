"""A model as it is before its first step: drawn at random, or taken from the model that --init names."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vltk.batches.examples import NO_SAMPLE, Examples
from vltk.batches.mixture import with_images
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import StoredFeatures, VisualSource
from vltk.errors import UsageError
from vltk.nn.layers import initial_scale, initialise
from vltk.progress import say
from vltk.stages.model_inputs import extractor_of, visual_source
from vltk.stages.pretrain.request import Request
from vltk.store.artifact import Artifact
from vltk.store.names import LAST_WEIGHTS, TOKENIZER
from vltk.systems.presets import OWN_TOKENIZER
from vltk.systems.system import DataShape, System
from vltk.train.saved import Config, load_tensors

MOST_ANSWERS = 9500
VOCABULARY_TEXTS = 200_000  # read to build a tokenizer
SCALE_IMAGES = 512  # read to standardise features


def start_model(
    request: Request, inputs: list[Artifact], training: Examples, folder: Path, cores: int
) -> tuple[System, Config, VisualSource]:
    pictured = with_images(inputs)
    features = StoredFeatures(pictured) if pictured[0].kind == "features" else None
    earlier = Config.read(request.init.path) if request.init else None
    answers = training.commonest_answers(MOST_ANSWERS) or (earlier.data.answers if earlier else [])
    shape = DataShape(features.widths if features else {}, answers)
    config = Config(request.arch, request.size, request.preset.settings(), shape, extractor_of(pictured[0]))
    tokenizer = _tokenizer(request, training, folder)

    torch.manual_seed(request.seed)
    model = config.build(tokenizer)
    initialise(model, initial_scale(request.preset.width))
    if request.init and earlier:
        _inherit(model, load_tensors(request.init.file(LAST_WEIGHTS))[0], earlier.data.answers)
    elif features:
        samples = np.unique(training.where(training["sample"] != NO_SAMPLE).spread(SCALE_IMAGES)["sample"])
        model.fit_features(features.load(samples)["features"].values)
    return model, config, features or visual_source(inputs, model, cores)


def _tokenizer(request: Request, training: Examples, folder: Path) -> Tokenizer:
    if (folder / TOKENIZER).exists():  # a resumed run needs no network
        return Tokenizer.load(str(folder / TOKENIZER))
    if request.init:
        if request.preset.tokenizer != Config.read(request.init.path).preset["tokenizer"]:
            raise UsageError("A model keeps its tokenizer: leave out --set tokenizer, or --init.")
        return Tokenizer.load(str(request.init.file(TOKENIZER)))
    if request.preset.tokenizer == OWN_TOKENIZER:
        return Tokenizer.build(training.spread(VOCABULARY_TEXTS).texts(), request.preset.own_vocabulary)
    return Tokenizer.load(request.preset.tokenizer)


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
