"""transformers' ViltModel, and ViLT with its heads for masked words, retrieval, VQA and NLVR2."""

from dataclasses import replace
from typing import Any

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, heads, names
from vltk.convert.importing import has_own_decoder, imported_settings, require_gelu
from vltk.convert.names import Names, Tensors, affine, table
from vltk.convert.saving import Exported, encoder_config, no_counterpart, pixel_config
from vltk.convert.source import Source
from vltk.features.preprocessing import Preprocessing
from vltk.features.processors import load_processor
from vltk.systems.designs import Design, TextDesign, VisionDesign
from vltk.systems.grids.vilt import Vilt
from vltk.systems.system import DataShape
from vltk.tasks.tuned import tuned_for
from vltk.train.saved import Config

HEADS = {"mlm": "mlm_score", "matching": "rank_output"}
CLASSES = {"matching": "ViltForImageAndTextRetrieval", "mlm": "ViltForMaskedLM"}
DECODER, WORDS = "mlm_score.decoder.weight", "embeddings.text_embeddings.word_embeddings.weight"
POOLER = affine("match_head.pooler", "pooler.dense")


def _body(model: Vilt) -> Names:
    return (
        names.bert_embedder("text_embedder", "embeddings.text_embeddings")
        | table("modalities", "embeddings.token_type_embeddings")
        | names.VIT_LAYER.stack("stack", "encoder.layer", model.preset.layers)
        | affine("stack.final_norm", "layernorm")
    )


def _word_head(model: Vilt, bias: str = "mlm_score.decoder.bias") -> Names:
    own: Names = {} if model.text_design.tied else {"word_head.decoder.weight": (DECODER,)}
    return names.transform("word_head.transform", "mlm_score.transform") | own | {"word_head.bias": (bias,)}


def describe(source: Source) -> tuple[Config, Tokenizer]:
    config = source.config
    require_gelu(source)
    if not (isinstance(config["image_size"], int) and isinstance(config["patch_size"], int)):
        raise source.refusal("its patches do not form a square")
    if config["max_image_length"] > 0:
        raise source.refusal("it reads a random sample of the patches (max_image_length)")
    layers = families.layers_of(source, config)
    pixels, step = _pixels(source)
    text = TextDesign(
        **layers,
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        segments=config["type_vocab_size"],
        tied=not has_own_decoder(source, DECODER, WORDS),
    )
    grid = config["image_size"] // config["patch_size"]
    vision = VisionDesign(**layers, norm="pre", preprocessing=pixels, grid=grid, size_step=step)
    sizes = families.sizes_of(config) | {"image_size": pixels.short_side, "patch_size": config["patch_size"]}
    untrained = [loss for loss, head in HEADS.items() if not source.has(head)]
    settings = imported_settings(source, text.positions, **sizes)
    found = Config(
        "vilt", "base", settings, DataShape(), None, Design(text, vision), untrained, _tasks(source)
    )
    return found, source.tokenizer(text.vocabulary, masks=True)


def _tasks(source: Source) -> dict[str, dict[str, Any]]:
    if not (count := source.size("classifier.3", 0)):
        return {}
    images = source.size("classifier.0", 1) // source.config["hidden_size"]
    if images > 2:
        raise source.refusal(f"its head reads {images} images, and vltk's at most two")
    labels = heads.named_labels(source, count) or ["False", "True"] * (images == count == 2)
    if not labels:
        raise source.refusal("its config.json does not name its head's labels in id2label")
    return heads.described("nlvr2" if images == 2 else heads.answering_task(source), labels, norm_first=True)


def _pixels(source: Source) -> tuple[Preprocessing, int]:
    """And the number of pixels to which the sides are rounded."""
    stated, patch = load_processor(source.checkpoint).to_dict(), source.config["patch_size"]
    side, step = dict(stated["size"]).get("shortest_edge"), stated.get("size_divisor")
    if side and step and not side % patch and not step % patch:
        colours = tuple(stated["image_mean"]), tuple(stated["image_std"])
        pixels = Preprocessing(side, None, *colours, filter="bicubic")
        usual = pixel_config(pixels).items()
        if all(
            stated[name] == value for name, value in usual if not name.startswith(("image", "do_convert"))
        ):
            return pixels, step
    raise source.refusal("its image processor is not ViLT's usual one, with sizes in whole patches")


def read(source: Source, model: Vilt) -> Tensors:
    wanted = _body(model) | (POOLER if source.has("pooler") or source.has("rank_output") else {})
    wanted |= heads.head_names(model, "classifier.0", "classifier.1", "classifier.3")
    if source.has("mlm_score"):
        biases = ["mlm_score.decoder.bias", "mlm_score.bias"]  # one tensor, saved under either name or both
        wanted |= _word_head(model, next(filter(source.has, biases), biases[0]))
        source.ignore(biases)
    found = names.read(source, wanted) | names.VIT_PATCHES.read(
        source, "patch_embedder", model.patch_embedder.grid
    )
    if "nlvr2" in tuned_for(model):  # their second image has a type of its own
        types = found["modalities.weight"]
        found |= {"modalities.weight": types[:2], "tasks.nlvr2.second_image": types[-1] - types[1]}
    if source.has("rank_output"):  # their one score is our log odds
        for kind in ("weight", "bias"):
            score = source.take(f"rank_output.{kind}")
            found[f"match_head.classifier.{kind}"] = torch.cat([torch.zeros_like(score), score])
    return found


def write(model: Vilt) -> Exported:
    preset, text, state = model.preset, model.text_design, model.state_dict()
    shape = model.stack_design.shape(preset.width, preset.heads, preset.dropout)
    if (shape.norm, shape.scaled, shape.activation, shape.eps) != ("pre", False, "gelu", text.eps):
        raise no_counterpart("ViLT", "its towers' layers are not those of a ViT", "use it through vltk")
    body = names.write(state, _body(model) | POOLER) | names.VIT_PATCHES.write(state, "patch_embedder")
    tensors = {f"vilt.{name}": tensor for name, tensor in body.items()}
    if "mlm" in model.objectives:
        tensors |= names.write(state, _word_head(model))
    if "matching" in model.objectives:
        for kind in ("weight", "bias"):
            tensors[f"rank_output.{kind}"] = state[f"match_head.classifier.{kind}"].diff(dim=0)
    config = encoder_config(shape) | {
        "model_type": "vilt",
        "architectures": [name for loss, name in CLASSES.items() if loss in model.objectives]
        or ["ViltModel"],
        "num_hidden_layers": preset.layers,
        "vocab_size": text.vocabulary,
        "max_position_embeddings": text.positions,
        "type_vocab_size": text.segments,
        "tie_word_embeddings": text.tied,
        "image_size": model.patch_embedder.grid * preset.patch_size,
        "patch_size": preset.patch_size,
        "hidden_dropout_prob": preset.dropout,
        "attention_probs_dropout_prob": preset.dropout,
    }
    processor = pixel_config(replace(model.vision_design.preprocessing, filter="bicubic")) | {
        "image_processor_type": "ViltImageProcessor",
        "processor_class": "ViltProcessor",
        "size": {"shortest_edge": preset.image_size},
        "size_divisor": model.vision_design.size_step or preset.patch_size,
    }
    return Exported(config, tensors, processor)
