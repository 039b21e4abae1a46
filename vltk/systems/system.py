"""What training and evaluation ask of a system."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.decoding.writers import Writer
from vltk.nn.embedders import Standardiser
from vltk.nn.encoders import UNREAD
from vltk.objectives.losses import Loss
from vltk.systems.designs import OWN, Design
from vltk.systems.presets import Preset


@dataclass(frozen=True)
class DataShape:
    """What the training data decides about a model."""

    widths: dict[str, int] = field(default_factory=dict)  # of the stored visual streams, by name
    answers: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # the names of the stored regions' classes
    phrases: list[list[str]] = field(default_factory=list)  # common nodes of the captions' scene graphs
    codes: int = 0  # in the codebook of a stream of codes
    grid: int = 0  # the codes along a picture's side, if they can be turned back into pixels


@dataclass(frozen=True)
class Fused:
    """What a fusion encoder makes of some pairs."""

    pooled: Tensor  # [pairs, pooled_width]
    words: Tensor  # [word rows, text_width]
    regions: Tensor  # [region rows, region_width]


class System(nn.Module):
    """Calling a system on a batch corrupts it and returns the named losses."""

    ranks_by: str | None = None  # how `similarity` scores a pair, if it can
    describes: bool = False  # whether its pretraining teaches `writer` to caption
    fuses = True  # whether that runs a network on each pair
    has_vectors = False  # whether `text_vectors` and `image_vectors` work
    needs_spare_images = False
    untaught: tuple[str, ...] = ()  # losses in which a teacher's classes would not mean what its own do
    mines_negatives = False  # by its own scores, so that its weights decide which pairs a batch has
    image_width: int  # of the rows of `encode_images`
    pooled_width: int  # these three describe what `fuse` returns
    text_width: int
    region_width: int
    answer_rows: tuple[str, ...] = ()  # the starts of the names of weights that have a row for each answer

    def __init__(self, preset: Preset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN) -> None:
        super().__init__()
        self.preset, self.tokenizer, self.data, self.design = preset, tokenizer, data, design
        self.idle: set[str] = set()  # losses to leave out although they have a weight
        if design.text:
            most = design.text.positions
            preset.require(
                preset.max_tokens <= most, f"max_tokens must be at most the model's {most} positions"
            )

    def forward(self, batch: Batch) -> dict[str, Loss]:
        raise NotImplementedError

    def weight(self, loss: str) -> float:
        return getattr(self.preset, f"{loss}_weight")

    @property
    def objectives(self) -> list[str]:
        """The losses that have a weight, and that the data has targets for."""
        return [name for name, weight in self.preset.loss_weights.items() if weight and name not in self.idle]

    @property
    def part_rates(self) -> dict[str, float]:
        """The preset's, where `text_tower` and `vision_tower` stand for all their parts."""
        rates, sockets = self.preset.part_rates, self.preset.sockets
        shared = {part: rates[tower] for tower in sockets if tower in rates for part in self._parts_of(tower)}
        return shared | {part: rate for part, rate in rates.items() if part not in sockets}

    def pretrained_parameters(self) -> set[nn.Parameter]:
        parts = [part for tower in self.preset.towers for part in self._parts_of(tower)]
        return {parameter for part in parts for parameter in self.get_submodule(part).parameters()}

    def _parts_of(self, tower: str) -> list[str]:
        parts = dict(self.preset.sockets[tower].parts)
        if not (self.design.text and self.design.text.has_word_head):
            parts.pop("word_head", None)
        present = {name.partition(".")[0] for name, _ in self.named_parameters()}
        return [part for part in parts.values() if part in present]

    @property
    def decoded_size(self) -> int:
        """The short side below which `fit_image` would enlarge an image."""
        raise NotImplementedError

    def wants(self, batch: Batch, loss: str) -> bool:
        return loss in (self.objectives if batch.objectives is None else batch.objectives)

    def wanted(self, batch: Batch) -> list[str]:
        return [name for name in self.objectives if self.wants(batch, name)]

    def draw_objectives(self, possible: list[str], lot: float) -> list[str]:
        """Those of a step that has only one. Alignment is learned from matching's pairs, and goes with it."""
        riders = ["alignment"] if {"alignment", "matching"} <= {*possible} else []
        names = [name for name in possible if name not in riders]
        bounds = np.cumsum([self.preset.odds.get(name, 1) for name in names])
        drawn = names[bounds.searchsorted(lot * bounds[-1], "right")]
        return [drawn, *riders] if drawn == "matching" else [drawn]

    def weigh(self, terms: Mapping[str, Tensor], means: Mapping[str, Tensor] | None = None) -> Tensor:
        """Adaptive weights follow the global batch's `means`, where `terms` are only a part of them."""
        weighted = torch.stack([self.weight(name) * term for name, term in terms.items()])
        if not self.preset.adaptive or len(terms) == 1:
            return weighted.sum()
        shares = torch.stack([(means or terms)[name] for name in terms]).detach().softmax(0)
        factors = 1 / (len(shares) - shares.square())
        return weighted @ (factors / factors.sum())

    def total(self, losses: Mapping[str, Loss]) -> Tensor:
        return self.weigh({name: loss.mean for name, loss in losses.items()})

    def fit_features(self, sample: Tensor) -> None:
        """Learn the scale of stored features, before training."""
        for module in self.modules():
            if isinstance(module, Standardiser):
                module.fit(sample)

    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        """The same, where frames or joined streams are read. `code_vectors` are what any codes stand for."""
        self.fit_features(sample["features"].values)

    def fit_codebook(self, vectors: Tensor) -> None:
        """Learn what each stored code stands for, before training."""

    def fit_pixels(self, sample: Callable[[], Visual]) -> None:
        """Learn what it must of the training images, before training."""

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        """The preprocessing of a system that reads pixels."""
        raise NotImplementedError

    def encode_text(self, text: Stream) -> Stream:
        """All that can be computed without seeing an image.

        If the system fuses, each sequence begins with a row for each of its tokens. If not, it is one vector.
        """
        raise NotImplementedError

    def encode_images(self, visual: Visual) -> Stream:
        """All that can be computed without seeing a text.

        If the system fuses, each sequence ends with a row for each of `region_boxes`. If not, it is a vector.
        """
        raise NotImplementedError

    def region_boxes(self, visual: Visual) -> Stream:
        """The box of each region, cell or patch that has a row among the encoded images."""
        if "boxes" in visual:
            return visual["boxes"]
        cells, layout = visual["cells"].values, visual["cells"].layout
        columns = cells.new_zeros(len(layout)).index_add(
            0, on_device_of(cells, layout.owners), (cells[:, 1] == 0).float()
        )
        grid = take(torch.stack([columns, on_device_of(cells, layout.lengths) / columns], 1), layout.owners)
        corner = cells * (grid - 1) / grid
        return Stream(torch.cat([corner, corner + 1 / grid], 1), layout)

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        """Each encoded text meets the encoded image in its place. Only the rows asked for are finished."""
        raise NotImplementedError

    def text_vectors(self, texts: Stream) -> Tensor:
        """[encoded texts, width] in fp32. Their products with image vectors are the contrastive logits."""
        raise NotImplementedError

    def image_vectors(self, images: Stream) -> Tensor:
        """[encoded images, width] in fp32, of unit length."""
        raise NotImplementedError

    def writer(self) -> Writer | None:
        """Its own means of writing a text for each encoded image, if it has any."""
        return None

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        """The score of each encoded text with the encoded image in its place. Higher is a better match."""
        raise NotImplementedError

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        """[texts, images] scores."""
        return every_pair(self.pair_scores, texts, images)


def every_pair(score: Callable[[Stream, Stream], Tensor], texts: Stream, images: Stream) -> Tensor:
    """[texts, images], from the score of each text with the image in its place."""
    numbers = np.indices((len(texts.layout), len(images.layout)))
    return score(texts.select(numbers[0].ravel()), images.select(numbers[1].ravel())).view(numbers.shape[1:])
