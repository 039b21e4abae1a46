"""VisDial-BERT (Murahari et al., 2020): ViLBERT over a dialogue, with a segment for each speaker."""

from dataclasses import dataclass
from typing import ClassVar

from vltk.systems.specialised.conversing import ANSWER, ASKED, CAPTION, OPTION, QUESTION, Conversing
from vltk.systems.specialised.laptop import EVERY_WORD
from vltk.systems.two_streams.vilbert import SIZES, Vilbert, VilbertPreset

ANSWERER, QUESTIONER = (0, 0), (1, 1)


@dataclass(frozen=True)
class VisdialBertPreset(VilbertPreset):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_unset("a dialogue brings no spare images", "region_replace_share")


class VisdialBert(Conversing, Vilbert):
    preset: VisdialBertPreset
    turn_segments: ClassVar = {
        CAPTION: ANSWERER,
        QUESTION: QUESTIONER,
        ANSWER: ANSWERER,
        ASKED: QUESTIONER,
        OPTION: ANSWERER,
    }


PRESETS = {size: VisdialBertPreset(**SIZES[size] | EVERY_WORD) for size in ("tiny", "small")}
PRESETS["base"] = VisdialBertPreset()
SYSTEM = VisdialBert
