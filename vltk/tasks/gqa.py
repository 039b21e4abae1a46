"""GQA: as VQA, with one answer that must be matched exactly."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from vltk.tasks.vqa import Vqa


class Gqa(Vqa):
    # The images of `val` are Visual Genome's, on which most models are pretrained.
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        name: {"split": "testdev"} for name in ("gqa", "gqa-all")
    }

    @staticmethod
    def earned(answers: Sequence[str]) -> Mapping[str, float]:
        return {answers[0]: 1.0}


TASK = Gqa
