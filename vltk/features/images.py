"""What the extractors of images share: decoding, and batches of one size."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from vltk.features.interface import Arrays, BadSample, Extent, Extractor, Sample, Size
from vltk.media.images import BadImage, decode_image


class ImageExtractor(Extractor):
    @abstractmethod
    def input_size(self, size: Size) -> Size:
        """The size at which the model sees an image of this size."""

    @abstractmethod
    def batch_size(self, size: Size) -> int:
        """How many images with this `input_size` are best given together."""

    @abstractmethod
    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        """Each upright RGB image's arrays, whatever it came with. `boxes` are those a dataset gives."""

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        waiting: dict[Size, list[Sample]] = defaultdict(list)
        for sample in samples:
            size = self.input_size(Extent.of(sample.row)[:2])
            waiting[size].append(sample)
            if len(waiting[size]) == self.batch_size(size):
                yield waiting.pop(size)
        yield from waiting.values()

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        try:
            images = [decode_image(sample.read()) for sample in samples]
            return self(images, [sample.boxes for sample in samples if sample.boxes is not None])
        except (BadImage, BadSample) as error:
            if len(samples) == 1:
                return [BadSample(str(error))]
        return [result for sample in samples for result in self.extract([sample])]


class OneByOne(ImageExtractor):
    """For a model that would pad the images of a batch."""

    @abstractmethod
    def one(self, image: np.ndarray, given: np.ndarray | None) -> Arrays: ...

    def input_size(self, size: Size) -> Size:
        return size

    def batch_size(self, size: Size) -> int:
        return 1

    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        return [self.one(image, given) for image, given in zip_longest(images, boxes)]
