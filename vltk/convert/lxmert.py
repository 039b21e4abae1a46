"""transformers' LxmertModel, LxmertForPreTraining and LxmertForQuestionAnswering."""

from collections.abc import Collection
from dataclasses import replace

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, heads, names
from vltk.convert.importing import has_own_decoder, imported_settings, notes_of, require_gelu
from vltk.convert.names import Names, Tensors, affine
from vltk.convert.saving import Exported, encoder_config, no_counterpart, reading_raw_features
from vltk.convert.source import Source
from vltk.systems.designs import Design, TextDesign
from vltk.systems.fusion import PUBLISHED_REGION_SHARE
from vltk.systems.fusion_encoder import REGION_TARGETS
from vltk.systems.system import DataShape
from vltk.systems.two_streams.lxmert import Lxmert
from vltk.train.saved import Config

EPS = 1e-12  # which no config changes
REGION_HEADS = {"region_class": "obj", "region_attribute": "attr", "region_feature": "feat"}
LABEL_COUNTS = {"classes": "num_object_labels", "attributes": "num_attr_labels"}
HEADS = {
    "mlm": "cls.predictions",
    "matching": "cls.seq_relationship",
    "qa": "answer_head.logit_fc",
    **{loss: f"obj_predict_head.decoder_dict.{key}" for loss, key in REGION_HEADS.items()},
}
DECODER, WORDS = "cls.predictions.decoder.weight", "embeddings.word_embeddings.weight"
REGION_EMBEDDER = {
    "features": "visn_fc",
    "features_norm": "visn_layer_norm",
    "boxes": "box_fc",
    "boxes_norm": "box_layer_norm",
}


def _body(model: Lxmert) -> Names:
    preset = model.preset
    found = (
        names.bert_embedder("text_embedder", "embeddings")
        | names.bert_layer().stack("text_stack", "encoder.layer", preset.text_layers)
        | names.bert_layer().stack("region_stack", "encoder.r_layers", preset.region_layers)
        | affine("match_head.pooler", "pooler.dense")
    )
    for ours, theirs in REGION_EMBEDDER.items():
        found |= affine(f"region_embedder.{ours}", f"encoder.visn_fc.{theirs}")
    for number in range(preset.cross_layers):
        ours, theirs = f"fusion.layers.{number}", f"encoder.x_layers.{number}"
        found |= affine(f"{ours}.cross.qkv", *names.qkv(f"{theirs}.visual_attention.att"))
        found |= affine(f"{ours}.cross.out", f"{theirs}.visual_attention.output.dense")
        found |= affine(f"{ours}.around_cross.norm", f"{theirs}.visual_attention.output.LayerNorm")
        for place, side in enumerate(("lang", "visn")):
            layer = names.bert_layer(f"{side}_self_att", f"{side}_inter", f"{side}_output")
            found |= layer.layer(f"{ours}.own.{place}", theirs)
    return found


def _heads(model: Lxmert, losses: Collection[str]) -> Names:
    found: Names = {}
    if "mlm" in losses:
        found |= names.transform("word_head.transform", "cls.predictions.transform")
        found["word_head.bias"] = ("cls.predictions.bias",)
        found |= {} if model.text_design.tied else {"word_head.decoder.weight": (DECODER,)}
    if "matching" in losses:
        found |= affine("match_head.classifier", HEADS["matching"])
    if "qa" in losses:
        for ours, number in (("0.dense", 0), ("0.norm", 2), ("1", 3)):
            found |= affine(f"answer_head.{ours}", f"{HEADS['qa']}.{number}")
    for loss in REGION_HEADS.keys() & losses:
        found |= names.transform("region_transform", "obj_predict_head.transform")
        found |= affine(f"region_heads.{loss}", HEADS[loss])
    return found


def describe(source: Source) -> tuple[Config, Tokenizer]:
    config = source.config
    require_gelu(source)
    if config["visual_pos_dim"] != 4:
        raise source.refusal(f"it describes a box with {config['visual_pos_dim']} numbers, and vltk with 4")
    text = TextDesign(
        **families.layers_of(source, config | {"layer_norm_eps": EPS}),
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        segments=config["type_vocab_size"],
        tied=not has_own_decoder(source, DECODER, WORDS),
    )
    is_off = {"mlm": not config["task_mask_lm"], "matching": not config["task_matched"]}
    untrained = [loss for loss, head in HEADS.items() if is_off.get(loss) or not source.has(head)]
    widths = {"features": config["visual_feat_dim"], "boxes": 4}
    for loss, stream in REGION_TARGETS.items():
        if stream in LABEL_COUNTS and loss in HEADS and loss not in untrained:
            widths[stream] = config[LABEL_COUNTS[stream]]
    count = 0 if "qa" in untrained else config["num_qa_labels"]
    labels = heads.named_labels(source, count)
    answers = labels or [f"LABEL_{number}" for number in range(count)]
    is_tuned = labels and not source.has("cls")
    settings = imported_settings(
        source,
        text.positions,
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        text_layers=config["l_layers"],
        region_layers=config["r_layers"],
        cross_layers=config["x_layers"],
    )
    extractor = notes_of(source).get("extractor")
    found = Config("lxmert", "base", settings, DataShape(widths, answers), extractor, Design(text), untrained)
    if is_tuned:
        found = replace(found, tasks=heads.described(heads.answering_task(source), labels, norm_first=False))
    return found, source.tokenizer(text.vocabulary, masks=True)


def read(source: Source, model: Lxmert) -> Tensors:
    task_head = heads.head_names(model, *(f"{HEADS['qa']}.{number}" for number in (0, 2, 3)))
    return names.read(
        source, _body(model) | task_head | _heads(model, [loss for loss in HEADS if source.has(HEADS[loss])])
    )


def write(model: Lxmert) -> Exported:
    preset, text, losses = model.preset, model.text_design, model.objectives
    if preset.root_features:
        reason = "it takes the square roots of its features, which no weights can do"
        raise no_counterpart("LXMERT", reason, "train it with --set root_features=false")
    if (text.eps, text.activation) != (EPS, "gelu"):
        reason = f"its text tower's norms or activation are not BERT's (eps {text.eps}, {text.activation})"
        raise no_counterpart("LXMERT", reason, "use it through vltk")
    state = _on_raw_features(model)
    tensors = {f"lxmert.{name}": tensor for name, tensor in names.write(state, _body(model)).items()}
    pretrains = not set(losses) <= {"qa", "contrastive"}
    # Their class for pretraining has the first two heads whether or not they were trained.
    tensors |= names.write(state, _heads(model, [*losses, *["mlm", "matching"] * pretrains]))
    kind = "ForPreTraining" if pretrains else "ForQuestionAnswering" if "qa" in losses else "Model"
    answers, widths = model.data.answers if "qa" in losses else [], model.data.widths
    config = encoder_config(text.shape(preset.width, preset.heads, 0)) | {
        "model_type": "lxmert",
        "architectures": [f"Lxmert{kind}"],
        "vocab_size": text.vocabulary,
        "max_position_embeddings": text.positions,
        "type_vocab_size": text.segments,
        "tie_word_embeddings": text.tied,
        "l_layers": preset.text_layers,
        "r_layers": preset.region_layers,
        "x_layers": preset.cross_layers,
        "hidden_dropout_prob": preset.dropout,
        "attention_probs_dropout_prob": preset.dropout,
        "visual_feat_dim": widths["features"],
        "visual_loss_normalizer": 1 / PUBLISHED_REGION_SHARE,
        "num_qa_labels": len(answers),
        "task_mask_lm": "mlm" in losses,
        "task_matched": "matching" in losses,
        "task_qa": "qa" in losses,
        "task_obj_predict": bool(REGION_HEADS.keys() & losses),
        **{f"visual_{key}_loss": loss in losses for loss, key in REGION_HEADS.items()},
        **{count: widths[stream] for stream, count in LABEL_COUNTS.items() if stream in widths},
        **({"id2label": dict(enumerate(answers))} if answers else {}),
    }
    left_out = "its contrastive head, so pairs are ranked by matching alone"
    return Exported(config, tensors, left_out=left_out if model.contrast_head else None)


def _on_raw_features(model: Lxmert) -> Tensors:
    """The weights, with the standardiser folded into the layers that read and that predict features."""
    state = reading_raw_features(model.state_dict(), model.standardise)
    predicts, scale, shift = "region_heads.region_feature", model.standardise.scale, model.standardise.shift
    if f"{predicts}.weight" in state:
        state[f"{predicts}.weight"] = state[f"{predicts}.weight"] / scale[:, None]
        state[f"{predicts}.bias"] = (state[f"{predicts}.bias"] - shift) / scale
    return state
