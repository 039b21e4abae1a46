"""transformers' VisualBertModel and VisualBertForPreTraining."""

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import names, region_berts
from vltk.convert.names import Tensors, affine
from vltk.convert.region_berts import KINDS, MATCH_HEAD
from vltk.convert.saving import Exported, encoder_config, no_counterpart, reading_raw_features
from vltk.convert.source import Source
from vltk.systems.one_stream.visualbert import VisualBert
from vltk.train.saved import Config

PROJECTION = affine("region_embedder.features", "embeddings.visual_projection")
SEGMENTS, POSITIONS = (f"embeddings.visual_{kind}_embeddings.weight" for kind in ("token_type", "position"))
# Settings at which alone their class computes the same.
USUAL = {
    "root_features": False,
    "box_code": "none",
    "global_region": False,
    "pooler": "tanh",
    "pooler_width": 0,
}


def describe(source: Source) -> tuple[Config, Tokenizer]:
    if source.config["bypass_transformer"]:
        raise source.refusal("its regions bypass the stack")
    if source.config["type_vocab_size"] < 2:
        raise source.refusal("it has no segment for its regions")
    return region_berts.describe(source, {"features": source.config["visual_embedding_dim"]})


def read(source: Source, model: VisualBert) -> Tensors:
    found = (
        region_berts.read(source, model)
        | region_berts.read_match_head(source)
        | names.read(source, PROJECTION)
    )
    shared = source.take(SEGMENTS)[1] + source.take(POSITIONS)[0]  # by all regions
    return found | {"region_embedder.features.bias": found["region_embedder.features.bias"] + shared}


def write(model: VisualBert) -> Exported:
    preset, text = model.preset, model.text_design
    for name, usual in USUAL.items():
        if getattr(preset, name) != usual:
            cure = f"train it with --set {name}={str(usual).lower()}"
            raise no_counterpart("VisualBERT", f"that has no {name}", cure)
    if text.activation != "gelu":
        raise no_counterpart("VisualBERT", f"its text tower uses {text.activation}", "use it through vltk")
    state = reading_raw_features(model.state_dict(), model.standardise)
    body = names.write(state, region_berts.body(model) | PROJECTION)
    body |= {
        SEGMENTS: torch.zeros(text.segments, preset.width),
        POSITIONS: torch.zeros(text.positions, preset.width),
    }
    tensors = {f"visual_bert.{name}": tensor for name, tensor in body.items()}
    if "mlm" in model.objectives:
        tensors |= names.write(state, region_berts.word_head(model))
    if "matching" in model.objectives:
        tensors |= {f"{MATCH_HEAD}.{kind}": state[f"match_head.classifier.{kind}"].flip(0) for kind in KINDS}
    others = [loss for loss in model.objectives if loss not in (*region_berts.HEADS, "alignment")]
    pretrains = region_berts.HEADS.keys() & model.objectives
    config = encoder_config(text.shape(preset.width, preset.heads, 0)) | {
        "model_type": "visual_bert",
        "architectures": ["VisualBertForPreTraining" if pretrains else "VisualBertModel"],
        "num_hidden_layers": preset.layers,
        "vocab_size": text.vocabulary,
        "max_position_embeddings": text.positions,
        "type_vocab_size": text.segments,
        "tie_word_embeddings": text.tied,
        "visual_embedding_dim": model.data.widths["features"],
        "hidden_dropout_prob": preset.dropout,
        "attention_probs_dropout_prob": preset.dropout,
        "pad_token_id": None,  # their default would stop a word's row from learning
    }
    return Exported(config, tensors, left_out=f"its heads for {', '.join(others)}" if others else None)
