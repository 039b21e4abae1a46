"""What the extract stage asks of every kind of features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from vltk.store.members import open_tar, read_range

if TYPE_CHECKING:
    import torch

Arrays = dict[str, np.ndarray]  # one sample's [rows, width] arrays, by member name; all have the same rows
Size = tuple[int, int]  # height, width
Row = dict[str, Any]
Result = TypeVar("Result")


class BadSample(Exception):
    """An image or a video gives no features. It costs that row, whose `error_message` this becomes."""


class Sample(NamedTuple):
    """An image or a video where it lies. A video may be too large to read at once."""

    row: Row  # in the dataset's index
    tar: Path
    offset: int
    size: int
    boxes: np.ndarray | None = None  # those that the dataset gives, with --boxes

    def read(self) -> bytes:
        with open_tar(self.tar) as tar:
            return read_range(tar, self.offset, self.size)


class Extent(NamedTuple):
    """How large a sample is, as the dataset's index says."""

    height: int
    width: int
    duration: float = 0  # seconds

    @classmethod
    def of(cls, row: Row) -> "Extent":
        """Where the index is silent, a usual size: only estimates and the grouping into batches use it."""
        return cls(row.get("height") or 512, row.get("width") or 512, row.get("duration") or 0)


class Cost(NamedTuple):
    """Roughly what one sample gives and takes, for the estimates of disk and time."""

    rows: float
    flops: float


Finish = Callable[[Sample, Arrays | BadSample], Result]


class Extractor(ABC):
    """A loaded model. Several threads may call it at once, and each has one core."""

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """The samples, in the groups that are best given to `extract` together."""
        return ([sample] for sample in samples)

    @abstractmethod
    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        """Each sample's arrays, whatever it came with, or why it has none."""

    def run(self, samples: Sequence[Sample], cores: int, finish: Finish[Result]) -> Iterator[Result]:
        """What `finish` makes of each sample and its arrays, on so many cores, in an order that is fixed."""
        from vltk.features.threads import map_on_cores

        def work(batch: list[Sample]) -> list[Result]:
            return [finish(*pair) for pair in zip(batch, self.extract(batch), strict=True)]

        for results in map_on_cores(work, self.batches(samples), cores):
            yield from results


class Refined(Extractor):
    """Another extractor's arrays, and what can be computed from them."""

    base: Extractor

    @abstractmethod
    def refine(self, arrays: Arrays) -> Arrays | BadSample: ...

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        return list(map(self._unless_bad, self.base.extract(samples)))

    def run(self, samples: Sequence[Sample], cores: int, finish: Finish[Result]) -> Iterator[Result]:
        return self.base.run(samples, cores, lambda sample, found: finish(sample, self._unless_bad(found)))

    def _unless_bad(self, found: Arrays | BadSample) -> Arrays | BadSample:
        return found if isinstance(found, BadSample) else self.refine(found)


class Plan(ABC):
    """An extraction whose options are checked and settled: a frozen dataclass that travels to the workers."""

    @property
    def media(self) -> str:
        """What it reads: a key of MEMBERS."""
        return "image"

    @property
    def usual_precision(self) -> str | None:
        """For a run that names none. None leaves it to the hardware."""
        return None

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The keywords of `extract` that ask for this plan, with the defaults filled in."""

    @property
    @abstractmethod
    def details(self) -> dict[str, Any]:
        """For the manifest: the members' `widths`, `dtypes` for any not float16, and what readers need."""

    @abstractmethod
    def weights_hash(self) -> str | None: ...

    @abstractmethod
    def cost(self, extent: Extent) -> Cost: ...

    @abstractmethod
    def load(self, device: "torch.device", dtype: "torch.dtype") -> Extractor: ...


def member_types(details: dict[str, Any]) -> dict[str, np.dtype]:
    """The type in which each member is stored."""
    return {name: np.dtype(details.get("dtypes", {}).get(name, "float16")) for name in details["widths"]}
