"""vltk: from a list of URLs to a scored vision-language model.

The stages are functions that take the options of their commands, and return their artifact's folder.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from vltk.batches.torch_dataset import ArtifactDataset as ArtifactDataset
    from vltk.errors import VltkError as VltkError
    from vltk.stages.cache import cache_weights as cache_weights
    from vltk.stages.compare import compare as compare
    from vltk.stages.distil import distil as distil
    from vltk.stages.evaluate import evaluate as evaluate
    from vltk.stages.export import export as export
    from vltk.stages.extract import extract as extract
    from vltk.stages.fetch import fetch as fetch
    from vltk.stages.filter import filter_dataset as filter_dataset
    from vltk.stages.finetune import finetune as finetune
    from vltk.stages.generate import generate as generate
    from vltk.stages.import_features import import_features as import_features
    from vltk.stages.import_model import import_model as import_model
    from vltk.stages.load import load_model as load_model
    from vltk.stages.predict import Predictor as Predictor
    from vltk.stages.predict import predict as predict
    from vltk.stages.pretrain import pretrain as pretrain
    from vltk.stages.report import report as report
    from vltk.stages.score import score as score
    from vltk.stages.search import search as search
    from vltk.stages.verify import verify as verify
    from vltk.store.artifact import Artifact as Artifact

# Each is imported when it is first used, since torch takes seconds and most commands never need it.
_MODULES = {
    "fetch": "stages.fetch",
    "filter_dataset": "stages.filter",
    "extract": "stages.extract",
    "pretrain": "stages.pretrain",
    "finetune": "stages.finetune",
    "distil": "stages.distil",
    "evaluate": "stages.evaluate",
    "score": "stages.score",
    "compare": "stages.compare",
    "predict": "stages.predict",
    "Predictor": "stages.predict",
    "search": "stages.search",
    "generate": "stages.generate",
    "import_features": "stages.import_features",
    "import_model": "stages.import_model",
    "export": "stages.export",
    "report": "stages.report",
    "verify": "stages.verify",
    "cache_weights": "stages.cache",
    "load_model": "stages.load",
    "Artifact": "store.artifact",
    "ArtifactDataset": "batches.torch_dataset",
    "VltkError": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vltk' has no attribute {name!r}")
    return getattr(import_module(f"vltk.{_MODULES[name]}"), name)
