"""Downloading the weights and tokenizers that later runs need, so that those need no network."""

from collections.abc import Mapping
from typing import Any

import torch
from huggingface_hub import constants

from vltk.convert.towers import download_weights
from vltk.errors import UsageError
from vltk.features import make_plan
from vltk.features.codes import CodesPlan, FeatureCodes
from vltk.progress import say
from vltk.stages.training.request import settle_system
from vltk.store.artifact import PathLike
from vltk.systems import find_system


def cache_weights(
    *,
    features: str | None = None,
    arch: str | None = None,
    size: str | None = None,
    init: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **extract_settings: Any,
) -> None:
    """The keywords are those of `extract` and `pretrain` that choose a model.

    A system that reads features gets its usual extractor, unless one is described.
    """
    given = {
        name: value for name, value in extract_settings.items() if value is not None and value is not False
    }
    trains = bool(arch or init)
    if not (trains or features or given):
        raise UsageError("Say what will run: extract's --features, pretrain's --arch, or both.")
    if trains or size or settings:
        start, arch, _, _, preset = settle_system(arch, size, init, settings or {}, None)
        for name in [] if start else download_weights(preset):
            say(f"cache: {name} is ready.")
    if features or given or (arch and find_system(arch).reads != "pixels"):
        _cache_extractor(features or "region", given)
    say(f"cache: all is in {constants.HF_HUB_CACHE} and {torch.hub.get_dir()}, which the nodes must see.")


def _cache_extractor(features: str, given: dict[str, Any]) -> None:
    """It is loaded, and not merely listed, so nothing that it reads on the way is missed."""
    plan = make_plan(features, **given)
    plan.details  # noqa: B018 - it may read a file of labels
    if isinstance(plan, FeatureCodes):
        plan = plan.base
    if not isinstance(plan, CodesPlan):  # an autoencoder is trained, and has nothing to download
        plan.weights_hash()
        plan.load(torch.device("cpu"), torch.float32)
    say(f"cache: {plan.options.get('model') or 'all'} for {features} features is ready.")
