"""`--features codes`: a token for each row of another kind of features, or for each patch of pixels."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vltk.errors import UsageError, unknown
from vltk.features import EMBEDDING, EXTRACTORS, MODEL_NAMES, flag, make_plan, options_for
from vltk.features.checkpoint import joint_hash
from vltk.features.codebook import PIXELS, Codebook
from vltk.features.interface import Cost, Extent, Extractor, Plan
from vltk.features.preprocessing import Preprocessing
from vltk.store.files import sha256_of

if TYPE_CHECKING:
    import torch

OVER = (PIXELS, *(kind for kind in EXTRACTORS if kind not in ("codes", EMBEDDING)))
PLACES = ("boxes", "times")  # the members that codes keep
VOCABULARIES = range(2, 65537)
PATCH_SIZES = (4, 8, 16, 32)


@dataclass(frozen=True, kw_only=True)
class CodesPlan(Plan):
    vocabulary: int
    seed: int
    codebook: Codebook | None = None  # where it is, or will be once it is fitted
    is_given: bool = False  # by --codebook

    @property
    @abstractmethod
    def fitting_options(self) -> dict[str, Any]:
        """The keywords of `extract` that would fit such a codebook."""

    def model_hash(self) -> str | None:
        return None

    @property
    def options(self) -> dict[str, Any]:
        return self.fitting_options | ({"codebook": str(self.book.file.parent)} if self.is_given else {})

    @property
    def book(self) -> Codebook:
        assert self.codebook, "the stage says where the codebook is kept"
        return self.codebook

    def weights_hash(self) -> str | None:
        if not self.book.file.is_file():
            return None
        model_hash = self.model_hash()
        if model_hash != self.book.origin()["weights"]:
            raise UsageError(
                f"{self.book.file} was fitted to the features of other weights than this run has: "
                "give the same --model, or fit another codebook."
            )
        return joint_hash([*filter(None, [model_hash]), sha256_of(self.book.file)])

    def coded(self, details: dict[str, Any]) -> dict[str, Any]:
        """The details of the rows that are quantised, with codes in place of what described them."""
        kept = {
            entry: {member: value for member, value in details.get(entry, {}).items() if member in PLACES}
            for entry in ("widths", "dtypes")
        }
        return details | {
            "widths": {"codes": 1} | kept["widths"],
            "dtypes": {"codes": "int32"} | kept["dtypes"],
            "classes": [],
            "attributes": [],
            "vocabulary": self.vocabulary,
        }


@dataclass(frozen=True, kw_only=True)
class FeatureCodes(CodesPlan):
    over: str
    base: Plan
    levels: int

    @property
    def media(self) -> str:
        return self.base.media

    @property
    def usual_precision(self) -> str | None:
        return self.base.usual_precision

    @property
    def branches(self) -> int:
        return round(self.vocabulary ** (1 / self.levels))

    @property
    def fitting_options(self) -> dict[str, Any]:
        own = {"over": self.over, "vocabulary": self.vocabulary, "levels": self.levels, "seed": self.seed}
        return self.base.options | own

    @property
    def details(self) -> dict[str, Any]:
        return self.coded(self.base.details)

    def model_hash(self) -> str | None:
        return self.base.weights_hash()

    def cost(self, extent: Extent) -> Cost:
        return self.base.cost(extent)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> Extractor:
        from vltk.features.kmeans import Quantised, Tree

        return Quantised(self.base.load(device, dtype), Tree.restored(self.book.tensors()))


@dataclass(frozen=True, kw_only=True)
class PixelCodes(CodesPlan):
    image_size: int
    patch_size: int
    steps: int
    dvae: bool = False

    @property
    def preprocessing(self) -> Preprocessing:
        return square_crop(self.image_size)

    @property
    def cells(self) -> tuple[int, int]:
        return self.image_size // self.patch_size, self.image_size // self.patch_size

    @property
    def fitting_options(self) -> dict[str, Any]:
        names = ("image_size", "patch_size", "vocabulary", "steps", "seed", *["dvae"] * self.dvae)
        return {"over": PIXELS} | {name: getattr(self, name) for name in names}

    @property
    def details(self) -> dict[str, Any]:
        preprocessing = self.preprocessing.described()
        return self.coded({"widths": {"boxes": 4}, "grid": self.cells, "preprocessing": preprocessing})

    def cost(self, extent: Extent) -> Cost:
        return Cost(self.cells[0] * self.cells[1], 25e3 * self.image_size**2)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> Extractor:
        from vltk.features.autoencoder import PixelEncoder

        return PixelEncoder(self, device)


def square_crop(side: int) -> Preprocessing:
    """What the autoencoder sees of an image."""
    return Preprocessing(side, None, (0.5,) * 3, (0.5,) * 3, crop=(side, side), filter="bicubic")


def plan(codebook: str | None = None, **options: Any) -> CodesPlan:
    if codebook is None:
        return unfitted(**options)
    book = Codebook.of(codebook)
    own = book.origin()["options"]
    if (own["over"], options.get("over")) == ("frame", "grid"):  # an image is a video of one frame
        own = options_for("image", {"features": "codes", **own}) or own
        own.pop("features", None)
    found = unfitted(**own | options)
    for name, value in found.fitting_options.items():
        if name not in MODEL_NAMES and value != own.get(name):
            how = f"with {flag(name)} {own[name]}" if name in own else f"without {flag(name)}"
            raise UsageError(f"The codebook was fitted {how}: leave that option out.")
    return replace(found, codebook=book, is_given=True)


def unfitted(over: str | None = None, vocabulary: int = 1024, seed: int = 0, **options: Any) -> CodesPlan:
    over = over or ("grid" if "model" in options else PIXELS)
    if over not in OVER:
        raise unknown("--over", over, OVER)
    if vocabulary not in VOCABULARIES:
        raise UsageError(
            f"--vocabulary must be from {VOCABULARIES[0]} to {VOCABULARIES[-1]}, not {vocabulary}."
        )
    if not 0 <= seed < 2**32:
        raise UsageError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    if over == PIXELS:
        return over_pixels(vocabulary, seed, **options)
    return over_features(over, vocabulary, seed, **options)


def over_pixels(
    vocabulary: int,
    seed: int,
    image_size: int = 64,
    patch_size: int = 8,
    steps: int = 2000,
    dvae: bool = False,
    **foreign: Any,
) -> PixelCodes:
    if foreign:
        raise UsageError(
            f"{flag(next(iter(foreign)))} does not apply to codes over pixels: "
            "name a kind of features with --over."
        )
    if patch_size not in PATCH_SIZES or image_size % patch_size:
        raise UsageError(
            f"--patch-size must be one of {', '.join(map(str, PATCH_SIZES))}, "
            f"and divide the --image-size, {image_size}."
        )
    if steps < 1:
        raise UsageError(f"--steps must be at least 1, not {steps}.")
    return PixelCodes(
        vocabulary=vocabulary, seed=seed, image_size=image_size, patch_size=patch_size, steps=steps, dvae=dvae
    )


def over_features(over: str, vocabulary: int, seed: int, levels: int = 2, **options: Any) -> FeatureCodes:
    if refused := [name for name in ("steps", "boxes") if options.get(name)]:
        raise UsageError(f"{flag(refused[0])} does not apply to codes over {over} features.")
    if not 1 <= levels <= 16:
        raise UsageError(f"--levels must be from 1 to 16, not {levels}.")
    branches = max(round(vocabulary ** (1 / levels)), 2)
    if branches**levels != vocabulary:
        raise UsageError(
            f"A tree of {levels} equal levels cannot have {vocabulary} leaves: "
            f"use --vocabulary {branches**levels}, or other --levels."
        )
    return FeatureCodes(
        vocabulary=vocabulary, seed=seed, over=over, base=make_plan(over, **options), levels=levels
    )
