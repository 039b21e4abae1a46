"""What the extractors of images share: decoding, and batches of one size."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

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

    def extract(self, samples: Sequence[Sample]) -> list[Arrays | BadSample]:
        decoded = [decode(sample) for sample in samples]
        sound = [pair for pair in zip(samples, decoded, strict=True) if isinstance(pair[1], np.ndarray)]
        boxes = [sample.boxes for sample, _ in sound if sample.boxes is not None]
        computed = iter(self([image for image in decoded if isinstance(image, np.ndarray)], boxes))
        return [image if isinstance(image, BadSample) else next(computed) for image in decoded]


def decode(sample: Sample) -> np.ndarray | BadSample:
    try:
        return decode_image(sample.read())
    except BadImage as error:
        return BadSample(str(error))
