"""The settings that every system has, and the one layer of overrides."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from vltk.batches.videos import Framing
from vltk.errors import UsageError, unknown

OWN_TOKENIZER = "own"  # built from the training text
BERT_TOKENIZER = "google-bert/bert-base-uncased"
TOWERS = ("text_tower", "vision_tower")
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
TYPE_PHRASES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}

# The most that a whole number may be, by the end of its name. Each of the counts is the length of a loop.
COUNTS = ("layers", "experts", "beams", "samples", "negatives", "moves", "rewrites", "iterations", "_steps")
LARGEST = {
    COUNTS: 1024,
    ("image_size",): 2048,
    ("width", "lora"): 65_536,
    ("seed",): 2**63 - 1,
    ("",): 2**31 - 1,
}


def _refuse_huge(name: str, value: Any) -> None:
    most = next(most for endings, most in LARGEST.items() if name.endswith(endings))
    if type(value) is int and value > most:
        raise UsageError(f"{name} must be at most {most:,}, not {value:,}.")


def off(value: Any) -> Any:
    """The default of a setting that is listed nowhere until it is given another value."""
    return field(default=value, metadata={"off": True})


def in_force(values: Any) -> dict[str, Any]:
    """The fields of a dataclass of settings, without those that are `off`."""
    idle = {one.name for one in fields(values) if one.metadata and getattr(values, one.name) == one.default}
    return {name: value for name, value in asdict(values).items() if name not in idle}


@dataclass(frozen=True)
class Socket:
    """Where a system takes a pretrained tower."""

    parts: Mapping[str, str]  # the tower's `embedder`, `first_norm`, `stack`, `word_head`: the system's names
    settings: Mapping[str, str]  # its `width`, `heads`, `layers`, `tokenizer`, ...: the settings they decide
    takes_any: bool = False  # a tower that only yields a vector may be of any architecture
    rate: float = 1e-4  # the tower's learning rate, unless `rates` says otherwise


def same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


@dataclass(frozen=True)
class Preset:
    """A loss called `name` is weighted by the setting `name_weight`, and is skipped if that is 0."""

    width: int = 768
    heads: int = 12
    dropout: float = 0.1
    max_tokens: int = 20
    tokenizer: str = BERT_TOKENIZER
    own_vocabulary: int = 8192  # the most tokens, if the tokenizer is built

    batch_size: int = 256
    epochs: int = 20
    muon: bool = False  # for weight matrices; all else always uses AdamW
    learning_rate: float = 1e-4
    warmup: float = 0.05  # the share of the run; the rate then falls linearly to 0
    weight_decay: float = 0.01
    beta2: float = 0.999
    clip_norm: float = 1.0
    muon_momentum: float = off(0.95)
    muon_iterations: int = off(5)  # of the orthogonalisation
    rates: str = off("")  # "part:factor,...": a factor on the learning rate for a part; 0 freezes it
    average_decay: float = off(0.0)  # of a moving average of the weights
    adaptive: bool = off(False)  # the larger a loss is, the more it weighs, as in FashionBERT
    one_objective: bool = off(False)  # a step draws one of the objectives, in place of their sum
    objective_odds: str = off("")  # "objective:odds,...": for that draw; 1 for any that is not named
    starts: str = off("")  # "objective:share,...": the share of the run before an objective joins
    stop_and_go: bool = off(False)  # of several tasks, one that has stopped improving is trained less
    adversarial_steps: int = off(0)  # rounds of VILLA's training on perturbed embeddings
    adversarial_text: float = off(1e-3)  # the length of a round's step
    adversarial_images: float = off(0.0)
    agreement: float = off(1.5)  # the weight of the divergence between clean and perturbed predictions
    dictionary: str = off("")  # a file of words and their translations, which code-switch pretraining's texts
    switch_caption_share: float = off(0.5)
    switch_word_share: float = off(0.5)  # in those captions, of the words that it has
    text_tower: str = off("")  # a pretrained model's Hub name or folder
    vision_tower: str = off("")

    def __post_init__(self) -> None:
        families = [family for family in type(self).__mro__ if issubclass(family, Preset)]
        may_be_zero = {one.name for family in families for one in fields(family) if one.default == 0}
        for name, value in asdict(self).items():
            if type(value) is int and value < (least := int(name not in may_be_zero)):
                raise UsageError(f"{name} must be at least {least}, not {value}.")
            if type(value) is float and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be finite and not negative, which {value} is not.")
            if name.endswith("_share") and value > 1:
                raise UsageError(f"{name} must be at most 1, not {value}.")
            if name.endswith(("dropout", "warmup", "beta2", "average_decay", "momentum")) and value >= 1:
                raise UsageError(f"{name} must be below 1, not {value}.")
        if not any(self.loss_weights.values()):
            raise UsageError("Every loss has weight 0, so there is nothing to learn: raise one with --set.")
        self.require_multiple("width", "heads")
        self.require(3 <= self.max_tokens <= 512, "max_tokens must be from 3 to 512")
        self.require(self.own_vocabulary >= 16, "own_vocabulary must be at least 16")
        self.require(self.batch_size >= 2, "batch_size must be at least 2, to have negatives")
        self.require(all(share < 1 for share in self.objective_starts.values()), "starts must be below 1")
        self.require(all(self.odds.values()), "objective_odds must be above 0")
        self.require(all(rate < 1e4 for rate in self.part_rates.values()), "rates must be below 10,000")

    @property
    def sockets(self) -> dict[str, Socket]:
        """By the setting that names the tower."""
        return {}

    @property
    def framing(self) -> Framing | None:
        """What it takes of a video, if it knows of time."""
        return None

    @property
    def reads_questions(self) -> bool:
        """Whether they are pretrained on as texts, where there are others."""
        return True

    @property
    def needs_captions(self) -> bool:
        """If not, it learns its words from the names of the regions' classes."""
        return True

    @property
    def reads_class_names(self) -> bool:
        """If so, a vocabulary of its own has their words."""
        return not self.needs_captions

    @property
    def loss_weights(self) -> dict[str, float]:
        named = vars(self).items()
        return {name.removesuffix("_weight"): value for name, value in named if name.endswith("_weight")}

    @property
    def towers(self) -> dict[str, str]:
        return {setting: name for setting in TOWERS if (name := getattr(self, setting))}

    @property
    def part_rates(self) -> dict[str, float]:
        return _named_numbers("rates", self.rates)

    @property
    def objective_starts(self) -> dict[str, float]:
        return _named_numbers("starts", self.starts)

    @property
    def odds(self) -> dict[str, float]:
        return _named_numbers("objective_odds", self.objective_odds)

    def enlarged(self) -> Self:
        """By BERT's step from base to large: stacks 768 wide become 1,024, and those 12 deep 24."""
        if self.width != 768:
            raise UsageError(
                f"This system is {self.width:,} wide at its published size, and has no --size large: "
                "use base, and --set its width, heads and layers."
            )
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if name.endswith("layers") and value == 12:
                changes[name] = 24
            elif name.endswith("width") and value == 768:
                changes |= {name: 1024, name.replace("width", "heads"): 16}
        return replace(self, **changes)

    def settings(self) -> dict[str, Any]:
        return in_force(self)

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise UsageError(f"These settings do not fit: {rule}.")

    def require_multiple(self, whole: str, part: str) -> None:
        self.require(getattr(self, whole) % getattr(self, part) == 0, f"{whole} must be a multiple of {part}")

    def override(self, settings: Mapping[str, Any]) -> Self:
        """A copy with `settings`, whose values may be text as typed after --set."""
        return replace(self, **self.parse(settings))

    def parse(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        current = asdict(self)
        parsed: dict[str, Any] = {}
        for name, value in settings.items():
            if name not in current:
                raise unknown("setting", name, current)
            kind = type(current[name])
            try:
                parsed[name] = BOOLEANS[str(value).lower()] if kind is bool else kind(str(value))
            except (ValueError, KeyError):
                raise UsageError(f"{name} must be {TYPE_PHRASES[kind]}, not {value!r}.") from None
            _refuse_huge(name, parsed[name])
        return parsed


def _named_numbers(setting: str, text: str) -> dict[str, float]:
    found = {}
    for entry in filter(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"\s*([\w.]+)\s*[:=]\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*", entry)):
            raise UsageError(f"{setting} takes NAME:NUMBER, or several with commas between, not {entry!r}.")
        found[match[1]] = float(match[2])
    return found


@dataclass(frozen=True)
class PixelPreset(Preset):
    image_size: int = 224
    patch_size: int = 32
    crop_share: float = off(0.0)  # the most of an image's area that a random crop cuts away
    flip_share: float = off(0.0)  # of the images, which are mirrored
    jitter_share: float = off(0.0)  # the most by which brightness, contrast and saturation change

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("image_size", "patch_size")

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


# Small models have too little data to fill a published vocabulary, and can take far larger steps.
LAPTOP: dict[str, Any] = {
    "tokenizer": OWN_TOKENIZER,
    "batch_size": 64,
    "muon": True,
    "beta2": 0.98,
    "dropout": 0.0,
}
TINY: dict[str, Any] = LAPTOP | {"width": 128, "heads": 2, "learning_rate": 4e-3}
SMALL: dict[str, Any] = LAPTOP | {"width": 256, "heads": 4, "learning_rate": 2e-3}
