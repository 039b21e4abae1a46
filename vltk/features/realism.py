"""The Fréchet distance and the classifier score of a set of pictures, through torch-fidelity."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint
from vltk.features.pixels import PixelBatches
from vltk.features.preprocessing import Preprocessing
from vltk.features.pretrained import load_timm
from vltk.store.files import sha256_of

SPLITS = 10  # of the classifier score
PICTURES_AT_ONCE = 32
INCEPTION_SHA256_START = "6726825d"  # as its file is named


class Network:
    """Always in fp32. Only the standard network's scores may be called FID and Inception Score."""

    names = ("frechet_distance", "classifier_score")

    def __init__(self, device: torch.device) -> None:
        if not find_spec("torch_fidelity"):
            raise UsageError("Judging pictures needs vltk's extra `fid`, or `pip install torch-fidelity`.")
        self.device = device

    def run(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @torch.no_grad()
    def describe(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        """Bytes, [pictures, height, width, 3], to their pooled features and their classes' logits."""
        parts = [
            self.run(pictures[at : at + PICTURES_AT_ONCE]) for at in range(0, len(pictures), PICTURES_AT_ONCE)
        ]
        return torch.cat([one.cpu() for one, _ in parts]), torch.cat([one.cpu() for _, one in parts])

    def scores(self, real: Tensor, painted: Tensor, painted_logits: Tensor) -> dict[str, float]:
        from torch_fidelity import KEY_METRIC_FID, KEY_METRIC_ISC_MEAN, KEY_METRIC_ISC_STD
        from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
        from torch_fidelity.metric_isc import isc_features_to_metric

        statistics = (fid_features_to_statistics(one.double()) for one in (real, painted))
        distance = fid_statistics_to_metric(*statistics, verbose=False)[KEY_METRIC_FID]
        score = isc_features_to_metric(painted_logits, SPLITS)
        return {
            self.names[0]: distance,
            self.names[1]: score[KEY_METRIC_ISC_MEAN],
            f"{self.names[1]}_std": score[KEY_METRIC_ISC_STD],
        }


class Inception(Network):
    """The 2015 TensorFlow network, with its own way of resizing."""

    names = ("fid", "inception_score")

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

        file = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
        try:
            if not file.is_file():
                file.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(URL_INCEPTION_V3, str(file), INCEPTION_SHA256_START)
        except (OSError, RuntimeError) as error:
            raise VltkError(
                f"Could not download Inception's weights ({error}): save {URL_INCEPTION_V3} as {file}, "
                "or name another network, as in --set network=timm/resnet50.a1_in1k."
            ) from error
        if not sha256_of(file).startswith(INCEPTION_SHA256_START):
            raise VltkError(
                f"{file} does not hold the standard Inception's weights: delete it and run again."
            )
        torch.load(file, weights_only=True)  # refuses a pickle with code in it, which the library would run
        self.model = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], str(file)).to(
            device
        )

    def run(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.model(torch.from_numpy(pictures).permute(0, 3, 1, 2).to(self.device))


class TimmClassifier(Network):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(device)
        checkpoint = Checkpoint.named(name)
        if (
            not {"architecture", "num_classes"} <= checkpoint.settings("config.json").keys()
            or not (checkpoint.settings("config.json")["num_classes"])
        ):
            raise UsageError(f"{name} is not a timm classifier: name one, such as timm/resnet50.a1_in1k.")
        preprocessing = Preprocessing.of_timm(checkpoint, None)
        assert preprocessing.fixed_size
        self.model: Any = load_timm(checkpoint, preprocessing.fixed_size, device)
        self.pixels = PixelBatches(preprocessing, device, torch.float32)

    def run(self, pictures: np.ndarray) -> tuple[Tensor, Tensor]:
        maps = self.model.forward_features(self.pixels.prepare(list(pictures)).permute(0, 3, 1, 2))
        return self.model.forward_head(maps, pre_logits=True), self.model.forward_head(maps)
