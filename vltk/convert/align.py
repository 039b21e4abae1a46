"""transformers' AlignModel, whose EfficientNet that library goes on computing."""

from importlib.metadata import version
from typing import NoReturn

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, names
from vltk.convert.importing import imported_settings
from vltk.convert.names import Tensors, affine
from vltk.convert.saving import no_counterpart
from vltk.convert.source import Source
from vltk.features.preprocessing import Preprocessing
from vltk.systems.designs import Design, TextDesign, VisionDesign
from vltk.systems.dual.align import Align
from vltk.systems.system import DataShape
from vltk.train.saved import Config


def describe(source: Source) -> tuple[Config, Tokenizer]:
    text, vision = source.config["text_config"], source.config["vision_config"]
    if vision["pooling_type"] != "mean":
        raise source.refusal("it does not pool its map by the mean")
    text_design = TextDesign(
        **families.layers_of(source, text),
        vocabulary=text["vocab_size"],
        positions=text["max_position_embeddings"],
        segments=text["type_vocab_size"],
    )
    pixels = families.square_pixels(source, Preprocessing.published_with(source.checkpoint), None)
    library = {"name": "transformers", "version": version("transformers"), "config": vision}
    design = Design(text_design, VisionDesign(library=library, preprocessing=pixels))
    sizes = {f"text_{name}": size for name, size in families.sizes_of(text).items()}
    settings = imported_settings(
        source, text_design.positions, **sizes, image_size=pixels.side, patch_size=pixels.side
    )
    config = Config("align", "base", settings, DataShape(), None, design)
    return config, source.tokenizer(text_design.vocabulary, masks=False)


def read(source: Source, model: Align) -> Tensors:
    wanted = (
        names.bert_embedder("text_embedder", "text_model.embeddings")
        | names.bert_layer().stack("text_stack", "text_model.encoder.layer", model.preset.text_layers)
        | affine("contrast_head.text", "text_projection")
    )
    for name, tensor in model.convolutions.network.state_dict().items():
        if tensor.is_floating_point():
            wanted[f"convolutions.network.{name}"] = (f"vision_model.{name}",)
        else:  # a batch norm's count of batches
            source.ignore([f"vision_model.{name}"])
    source.ignore(f"text_model.pooler.dense.{kind}" for kind in ("weight", "bias"))  # which it never uses
    return names.read(source, wanted) | {"contrast_head.log_scale": -source.take("temperature").log()}


def write(model: Align) -> NoReturn:
    raise no_counterpart("AlignModel", "vltk reads that form and does not write it", "use it through vltk")
