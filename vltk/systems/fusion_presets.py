"""The settings of all systems in which words and pictures meet, so that any can take another's losses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from vltk.batches.parsing import ENGLISH
from vltk.nn.embedders import RegionEmbedder, Standardiser
from vltk.nn.layers import Shape
from vltk.systems.presets import OWN_TOKENIZER, Preset, Socket, off, same_names

CHOICES = {
    "word_unit": ("piece", "word", "span"),
    "negatives": ("random", "hard", "hardest", "similar"),
    "feature_loss": ("smooth", "squared", "kl"),
    "pooler": ("tanh", "twin", "both", "first", "product"),
    "box_code": ("none", "box4", "box5", "box6", "box7"),
}


def bert_socket(stack: str = "stack", layers: str = "layers") -> dict[str, Socket]:
    """A BERT fills the text embedder, the word head and `stack`, whose depth is the setting `layers`."""
    parts = {"embedder": "text_embedder", "stack": stack, "word_head": "word_head"}
    return {"text_tower": Socket(parts, same_names("width", "heads", "tokenizer") | {"layers": layers})}


@dataclass(frozen=True)
class FusionPreset(Preset):
    word_share: float = off(0.15)
    word_unit: str = off("piece")  # what is masked together
    longest_span: int = off(3)  # in words
    node_share: float = off(0.0)  # of the nodes of a caption's scene graph, which are masked too
    parser: str = off(ENGLISH)  # spaCy's pipeline, for a dataset that has no column of scene graphs
    region_share: float = off(0.15)
    region_blank_share: float = off(0.9)  # of the chosen regions; the rest stay, or are replaced
    region_replace_share: float = off(0.0)
    overlap_share: float = off(0.0)  # regions with this IoU to a chosen one are masked with it; 0 is none
    mask_blocks: bool = off(False)  # whether regions are chosen in rectangles
    mask_at_least_one: bool = off(False)
    mask_unpredicted: bool = off(False)  # whether a side is masked even if no objective predicts it
    most_regions: int = off(0)  # a random sample of this many, in pretraining only; 0 is all
    separate_passes: bool = off(False)  # for masked words, for masked regions, and for the rest
    swap_half: bool = off(True)  # if not, each image meets both its own caption and a wrong one
    negatives: str = off("random")  # or drawn by the contrastive logits, the highest of them, or by TF-IDF
    similar_share: float = off(0.2)  # of the negatives, which are the `similar` ones
    predict_mismatched: bool = off(False)  # whether words and regions are predicted in mismatched pairs too
    label_every_region: bool = off(False)  # and not only the masked
    feature_loss: str = off("squared")
    pooler: str = off("tanh")
    pooler_width: int = off(0)  # 0 is the encoder's
    mlm_weight: float = off(0.0)
    matching_weight: float = off(0.0)
    alignment_weight: float = off(0.0)  # of the cost of transporting words to regions
    region_class_weight: float = off(0.0)
    region_distribution_weight: float = off(0.0)
    region_attribute_weight: float = off(0.0)
    region_feature_weight: float = off(0.0)
    qa_weight: float = off(0.0)
    contrastive_weight: float = off(0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in CHOICES.items():
            self.require(getattr(self, name, choices[0]) in choices, f"{name} is one of {', '.join(choices)}")
        self.require(
            self.region_blank_share + self.region_replace_share <= 1,
            "region_blank_share and region_replace_share must add up to at most 1",
        )
        self.require(
            "hard" not in self.negatives or (self.contrastive_weight > 0 and not self.predict_mismatched),
            "hard negatives need a contrastive_weight, and predict_mismatched=false",
        )
        self.require(
            not (self.dictionary and self.node_share),
            "a switched caption no longer fits its scene graph, so a dictionary needs node_share=0",
        )

    def require_unset(self, reason: str, *names: str) -> None:
        """For shared settings that a system's own mechanism overrules."""
        for name in names:
            self.require(
                getattr(self, name) == getattr(FusionPreset, name), f"{reason}, so it takes no {name}"
            )


@dataclass(frozen=True)
class RegionPreset(FusionPreset):
    """Of a system that reads stored features."""

    box_code: str = off("box4")
    global_region: bool = off(False)  # a first region with the mean feature and the whole image as its box
    root_features: bool = off(False)
    feature_dropout: float = off(0.0)
    controlled: bool = off(False)  # as in the VOLTA study (Bugliarello et al., 2021)

    def region_input(
        self, shape: Shape, features: int, merge: Literal["mean", "sum"] = "sum"
    ) -> tuple[Standardiser, RegionEmbedder]:
        embedder = RegionEmbedder(
            shape, features, self.feature_dropout, merge, self.box_code, self.global_region
        )
        return Standardiser(features, self.root_features), embedder

    def parse(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        parsed = super().parse(settings)
        if not parsed.get("controlled"):
            return parsed
        sizes = {name: value for name, value in parsed.items() if name.endswith(("width", "heads"))}
        return replace(self, **sizes).controlled_settings() | parsed

    def controlled_settings(self) -> dict[str, Any]:
        """What VOLTA holds equal. A system keeps only its embedder and its encoder."""
        shared = RegionPreset(mlm_weight=1.0, box_code="none" if self.box_code == "none" else "box5")
        names = {*vars(shared)} - {*vars(Preset), "root_features", "feature_dropout"}
        settings = {name: getattr(shared, name) for name in names}
        settings |= {name: 0.0 for name in vars(self) if name.endswith("_weight")}
        settings |= {"mlm_weight": 1.0, "matching_weight": 1.0, "region_distribution_weight": 1.0}
        settings |= {"global_region": True, "pooler": "twin", "pooler_width": self.width * 4 // 3}
        settings |= {"one_objective": False, "objective_odds": "", "adaptive": False, "adversarial_steps": 0}
        if self.tokenizer == OWN_TOKENIZER:  # a laptop's sizes keep their own schedule
            return settings
        schedule = {"batch_size": 256, "learning_rate": 1e-4, "warmup": 0.1, "clip_norm": 5.0, "epochs": 10}
        return settings | schedule | {"max_tokens": 38, "beta2": 0.999, "weight_decay": 0.01}


# A short run spends its few steps on matching, which the published weights let the other losses drown.
QUICK_MATCHING: dict[str, Any] = {"swap_half": False, "predict_mismatched": False, "matching_weight": 4.0}
