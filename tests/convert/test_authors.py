"""Checkpoints with their authors' names, against their networks rebuilt from transformers' BERT."""

import json
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from click.testing import CliRunner

from tests import made_up
from tests.convert import published
from tests.convert.published import PLAIN_TEXTS, WORDS, our_text
from tests.convert.test_whole_models import assert_same_lxmert, saved, strictly
from tests.made_up import padded
from tests.systems.oracles import assert_close
from vltk.cli import main
from vltk.errors import UsageError, VltkError
from vltk.stages.evaluate import evaluate
from vltk.stages.export import export
from vltk.stages.import_model import import_model
from vltk.stages.pretrain import pretrain
from vltk.store import workspace as home
from vltk.store.artifact import Artifact
from vltk.train.saved import load_model

WIDTH = 128  # two heads of the usual size
SIZES = {"hidden_size": WIDTH, "num_attention_heads": 2, "intermediate_size": 40, "vocab_size": len(WORDS)}


def release(path, tensors):
    path.parent.mkdir(exist_ok=True)
    path.with_name("vocab.txt").write_text("\n".join(WORDS) + "\n")
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    return path


def layers(**shapes):
    return {
        f"{name.replace('__', '.')}.{kind}": 0.2 * torch.randn(size) + (len(shape) == 1)
        for name, shape in shapes.items()
        for kind, size in (("weight", shape), ("bias", shape[:1]))
    }


def apply(tensors, name, values):
    weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
    return (
        F.linear(values, weight, bias)
        if weight.ndim == 2
        else F.layer_norm(values, [WIDTH], weight, bias, 1e-12)
    )


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    model = hf.BertForPreTraining(hf.BertConfig(**SIZES, num_hidden_layers=2))
    return published.save(tmp_path_factory.mktemp("bert"), model)


def bert_tensors(bert):
    return {name: one for name, one in bert.state_dict().items() if name != "cls.predictions.decoder.bias"}


def one_pair(width=24):
    visual = made_up.batch(1).visual
    features = visual["features"].with_values(torch.randn(len(visual["boxes"].values), width))
    boxes = visual["boxes"].values
    return visual | {"features": features}, torch.cat([boxes, boxes[:, 2:] - boxes[:, :2]], 1)


def their_states(bert, tokens, segments, regions):
    words = bert.bert.embeddings(tokens[None], segments[None])
    states = bert.bert.encoder(torch.cat([words, regions[None]], 1)).last_hidden_state
    return bert.bert.pooler(states), states[0, : len(tokens)], states[0, len(tokens) :]


@pytest.fixture(scope="module")
def uniter(bert):
    tensors = {name.replace("bert.", "uniter."): one for name, one in bert_tensors(bert).items()}
    tensors = {name.replace("cls.seq_relationship", "itm_output"): one for name, one in tensors.items()}
    norms = dict.fromkeys(["img_layer_norm", "pos_layer_norm", "LayerNorm"], (WIDTH,))
    own = layers(img_linear=(WIDTH, 24), pos_linear=(WIDTH, 7), **norms) | {
        "mask_embedding.weight": torch.randn(2, 24)
    }
    tensors |= {f"uniter.img_embeddings.{name}": one for name, one in own.items()}
    for head in ("feat_regress", "region_classifier"):
        tensors |= layers(**{f"{head}__net__0": (WIDTH, WIDTH), f"{head}__net__2": (WIDTH,)})
    tensors |= {"feat_regress.weight": own["img_linear.weight"], "feat_regress.bias": torch.randn(24)}
    return tensors | layers(region_classifier__net__3=(8, WIDTH))


@torch.no_grad()
def test_uniter_computes_what_its_authors_network_does(bert, uniter, tmp_path):
    ours = load_model(import_model(release(tmp_path / "uniter-base.pt", uniter)))
    (visual, boxes), text = one_pair(), our_text(ours, PLAIN_TEXTS[:1])
    assert text.values.tolist() == published.wordpiece()(PLAIN_TEXTS[0]).input_ids
    features, masked = visual["features"].values, np.arange(len(boxes)) == 1
    features[1] = 0

    def embed(layer, values):
        return apply(uniter, f"uniter.img_embeddings.{layer}", values)

    shown = features + uniter["uniter.img_embeddings.mask_embedding.weight"][1] * torch.tensor(
        masked[:, None]
    )
    place = embed("pos_linear", torch.cat([boxes, boxes[:, 4:].prod(1, keepdim=True)], 1))
    regions = embed("img_layer_norm", embed("img_linear", shown)) + embed("pos_layer_norm", place)
    regions = embed("LayerNorm", regions + bert.bert.embeddings.token_type_embeddings.weight[1])
    pooled, words, regions = their_states(bert, text.values, 0 * text.values, regions)

    def hidden(head):
        return apply(uniter, f"{head}.net.2", F.gelu(apply(uniter, f"{head}.net.0", regions)))

    images = ours.encode_images(visual | {"features": visual["features"].with_marks(masked=masked)})
    fused = ours.fuse(ours.encode_text(text), images, np.arange(len(words)), np.arange(len(regions)))
    assert_close(ours.match_head(fused.pooled), apply(uniter, "itm_output", pooled))
    assert_close(ours.word_head(fused.words, ours.text_embedder.words), bert.cls.predictions(words))
    classes = apply(uniter, "region_classifier.net.3", hidden("region_classifier"))
    assert_close(ours.region_heads["region_distribution"](fused.regions), classes[:, 1:])
    regressed = hidden("feat_regress") @ uniter["feat_regress.weight"] + uniter["feat_regress.bias"]
    assert_close(ours.region_heads["region_feature"](fused.regions), regressed)


@pytest.mark.parametrize(("arch", "kinds"), [("oscar", 2), ("vinvl", 3)])
def test_oscar_computes_what_its_authors_network_does_and_trains_on(bert, shapes, tmp_path, arch, kinds):
    details = Artifact.open(shapes.features).manifest.details
    width, names = details["widths"]["features"], details["classes"]
    tensors = bert_tensors(bert) | layers(
        bert__img_embedding=(WIDTH, width + 6), cls__seq_relationship=(kinds, WIDTH)
    )
    tensors |= layers(bert__LayerNorm=(WIDTH,)) if arch == "vinvl" else {}
    folder = release(tmp_path / "checkpoint" / "pytorch_model.bin", tensors).parent
    (folder / "config.json").write_text(json.dumps(SIZES | {"img_feature_dim": width + 6}))
    assert not load_model(import_model(folder)).preset.tags
    ours = load_model(imported := import_model(folder, data=shapes.features))

    (visual, boxes), text = one_pair(width), our_text(ours, ["the dog"])
    classes = torch.arange(len(boxes)) % 2 * (torch.arange(len(boxes)) < 2)
    scores = F.one_hot(classes, len(names)) * (torch.arange(len(boxes)) < 2)[:, None]
    images = ours.encode_images(visual | {"classes": visual["boxes"].with_values(scores)})
    fused = ours.fuse(ours.encode_text(text), images, np.arange(4))
    inputs = published.wordpiece()("the dog", " ".join(names[:2]), return_tensors="pt")
    regions = apply(tensors, "bert.img_embedding", torch.cat([visual["features"].values, boxes], 1))
    regions = apply(tensors, "bert.LayerNorm", regions) if arch == "vinvl" else regions
    pooled, words, _ = their_states(bert, inputs.input_ids[0], inputs.token_type_ids[0], regions)
    assert_close(ours.word_head(fused.words, ours.text_embedder.words), bert.cls.predictions(words[:4]))
    logits = apply(tensors, "cls.seq_relationship", pooled)[0]
    assert_close(ours.match_head.log_odds(fused.pooled)[0], logits[0] - logits[1:].logsumexp(0))

    trained = pretrain(shapes.features, init=imported, steps=1, batch_size=4, workers=1)
    assert json.loads((trained / "config.json").read_text())["arch"] == arch


def test_lxmert_is_the_same_from_its_authors_file_as_in_transformers(tmp_path):
    labels = {"num_qa_labels": 3, "num_object_labels": 7, "num_attr_labels": 5, "visual_feat_dim": 24}
    config = hf.LxmertConfig(**SIZES, **labels, l_layers=2, r_layers=1, x_layers=3)
    theirs = published.save(tmp_path / "theirs", hf.LxmertForPreTraining(config), published.wordpiece())
    tensors = {f"module.{name.replace('lxmert.', 'bert.')}": one for name, one in theirs.state_dict().items()}
    file = release(tmp_path / "authors" / "model_LXRT.pth", tensors)
    assert_same_lxmert(
        load_model(CliRunner().invoke(main, ["import", str(file)]).stdout.strip()), tmp_path / "theirs"
    )


class Intruder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_pickled_code_is_never_run(uniter, tmp_path):
    file = release(tmp_path / "uniter.pt", uniter | {"extra": Intruder(tmp_path / "ran")})
    with pytest.raises(UsageError, match="could run code"):
        import_model(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop("uniter.pooler.dense.bias"), "has no pooler.dense.bias"),
        (lambda tensors: tensors.update({"vqa_output.0.bias": torch.ones(3)}), "no place"),
        (lambda tensors: tensors.update({"itm_output.bias": torch.ones(3)}), r"shape \[3\], not \[2\]"),
        (lambda tensors: tensors.update({"feat_regress.weight": torch.ones(WIDTH, 24)}), "transposed"),
        (
            lambda tensors: tensors.update({"uniter.embeddings.word_embeddings.weight": torch.ones(5)}),
            "not the model",
        ),
        (lambda tensors: tensors.update(step=3), "more than weights"),
        (lambda tensors: tensors.clear(), "only those of UNITER"),
    ],
)
def test_import_is_strict(uniter, tmp_path, spoil, message):
    spoil(tensors := dict(uniter))
    with pytest.raises(VltkError, match=message):
        import_model(release(tmp_path / "uniter.pt", tensors))
    assert home.artifacts() == []


def test_a_damaged_or_lonely_file_is_refused_with_the_cure(uniter, tmp_path):
    whole = (file := release(tmp_path / "uniter.pt", uniter)).read_bytes()
    file.with_name("vocab.txt").unlink()
    with pytest.raises(UsageError, match=r"vocab\.txt beside it"):
        import_model(file)
    for content in (
        b"",
        b"<html>Not found</html>",
        *(whole[:size] for size in (20, 200, 5000, len(whole) // 2)),
    ):
        file.write_bytes(content)
        with pytest.raises(VltkError, match="damaged"):
            import_model(file)
    with pytest.raises(UsageError, match="no file"):
        import_model(tmp_path / "absent.pt")


def test_vltks_own_model_needs_no_import():
    result = CliRunner().invoke(main, ["import", str(saved(made_up.model("uniter"), "uniter"))])
    assert result.exit_code == 2 and "own model" in " ".join(result.stderr.split())


@torch.no_grad()
def assert_same_visualbert(ours, folder):
    theirs, visual = strictly("VisualBertForPreTraining", folder), made_up.batch(2).visual
    features, mask = padded(visual["features"])
    inputs = hf.AutoTokenizer.from_pretrained(folder)(PLAIN_TEXTS, padding=True, return_tensors="pt")
    alignment = torch.full((*mask.shape, 2), -1)
    alignment[0, 1], alignment[1, 0, 0] = torch.tensor([2, 4]), 1
    expected = theirs(
        **inputs, visual_embeds=features, visual_attention_mask=mask, image_text_alignment=alignment
    )

    text = our_text(ours)
    mentions = np.full(len(text.values), -1)
    mentions[[2, 4, text.layout.firsts[1] + 1]] = 1, 1, 0
    texts = ours.eval().encode_text(text.with_marks(mentions=mentions))
    fused = ours.fuse(texts, ours.encode_images(visual), np.arange(len(mentions)))
    logits = expected.prediction_logits[:, : inputs["input_ids"].shape[1]][inputs["attention_mask"].bool()]
    assert_close(ours.word_head(fused.words, ours.text_embedder.words), logits)
    assert_close(ours.match_head(fused.pooled), expected.seq_relationship_logits.flip(1))


def visualbert(folder, width=24):
    config = hf.VisualBertConfig(**published.LAYERS, vocab_size=len(WORDS), visual_embedding_dim=width)
    published.save(folder, hf.VisualBertForPreTraining(config), published.wordpiece())
    return folder


def test_visualbert_keeps_its_outputs_there_and_back(tmp_path):
    imported = import_model(visualbert(tmp_path / "theirs"))
    assert_same_visualbert(load_model(imported), tmp_path / "theirs")
    assert_same_visualbert(load_model(imported), export(imported))


def test_our_visualbert_has_its_standardiser_folded_in():
    ours = made_up.model("visualbert")
    ours.fit_features(1 + 3 * torch.rand(50, 24))
    assert_same_visualbert(ours, export(saved(ours, "visualbert")))
    with pytest.raises(UsageError, match="box_code=none"):
        export(saved(made_up.model("visualbert", box_code="box4"), "visualbert"))


def test_an_imported_visualbert_is_scored_on_the_features_that_are_named(shapes, tmp_path):
    folder = visualbert(
        tmp_path / "theirs", Artifact.open(shapes.features).manifest.details["widths"]["features"]
    )
    scores = evaluate(import_model(folder, data=shapes.features), data=shapes.features, limit=8, workers=1)
    assert "rsum" in json.loads((scores / "scores.json").read_text())["scores"]
