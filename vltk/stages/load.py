"""A trained model as a torch module, for people with code of their own."""

from vltk.stages.import_model import open_model
from vltk.store.artifact import PathLike
from vltk.systems.system import System
from vltk.train import saved


def load_model(model: PathLike, *, best: bool = False, average: bool = False) -> System:
    """On the CPU in fp32, ready to evaluate. The arguments are those of `evaluate`."""
    trained = open_model(model)
    return saved.load_model(trained.path, saved.WEIGHTS[saved.which_weights(trained, best, average)])
