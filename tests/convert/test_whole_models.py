"""Import and export, from raw text and pixels to outputs, against transformers itself."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests import made_up
from tests.convert import published
from tests.convert.published import PHOTOS, PLAIN_TEXTS, TEXTS, our_images, our_text
from tests.made_up import padded
from tests.systems.oracles import assert_close
from vltk.errors import UsageError, VltkError
from vltk.stages.evaluate import evaluate
from vltk.stages.export import export
from vltk.stages.import_model import import_model, is_model, open_model
from vltk.stages.pretrain import pretrain
from vltk.stages.verify import verify
from vltk.store import workspace as home
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.train.saved import Config, load_model, save_tensors

QUICK = {"steps": 2, "batch_size": 8, "workers": 1, "precision": "fp32"}


def saved(model, arch):
    """A made-up model as an artifact."""
    out = Output("model", arch, model.preset.settings())
    with out.writing():
        Config(arch, "tiny", model.preset.settings(), model.data, None).write(out.path, model.tokenizer)
        save_tensors(out.path / "model.safetensors", model.state_dict())
        return out.finish({}, files=["config.json", "tokenizer.json", "model.safetensors"])


def strictly(kind, folder, unexpected=()):
    model, report = getattr(hf, kind).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert [name for name in report["unexpected_keys"] if not name.startswith(unexpected)] == []
    return model.eval()


def scores(model, texts):
    return model.similarity(model.encode_text(our_text(model, texts)), model.encode_images(our_images(model)))


@torch.no_grad()
def assert_same_clip(ours, folder, texts=PLAIN_TEXTS):
    inputs = hf.AutoProcessor.from_pretrained(folder)(
        text=texts, images=PHOTOS, padding=True, return_tensors="pt"
    )
    assert_close(scores(ours.eval(), texts), strictly("CLIPModel", folder)(**inputs).logits_per_text)


@torch.no_grad()
def assert_same_vilt(ours, folder, kind, texts=PLAIN_TEXTS):
    theirs = strictly(f"Vilt{kind}", folder, unexpected=("mlm_score", "rank_output"))
    processor = hf.AutoProcessor.from_pretrained(folder)
    inputs = processor(PHOTOS, texts[-2:], padding=True, return_tensors="pt")
    text = ours.eval().encode_text(our_text(ours, texts[-2:]))
    images, expected = ours.encode_images(our_images(ours)), theirs(**inputs).logits
    if kind == "ForMaskedLM":
        states = ours.fuse(text, images, np.arange(len(text.values))).words
        assert_close(ours.word_head(states, ours.text_embedder.words), expected[inputs.attention_mask.bool()])
    else:
        assert_close(ours.pair_scores(text, images), expected[:, 0])


@torch.no_grad()
def assert_same_lxmert(ours, folder):
    theirs, visual = strictly("LxmertForPreTraining", folder), made_up.batch(2).visual
    (features, mask), boxes = padded(visual["features"]), padded(visual["boxes"])[0]
    inputs = hf.AutoTokenizer.from_pretrained(folder)(PLAIN_TEXTS, padding=True, return_tensors="pt")
    inputs = {**inputs, "visual_feats": features, "visual_pos": boxes, "visual_attention_mask": mask}
    expected, labels = theirs(**inputs), theirs.obj_predict_head(theirs.lxmert(**inputs).vision_output[mask])

    text = ours.eval().encode_text(our_text(ours))
    words, regions = ours.fusion(text, ours.encode_images(visual), None, None)
    pooled, regions = ours.match_head.pool(words[text.layout.firsts]), ours.region_transform(regions)
    logits = expected.prediction_logits[inputs["attention_mask"].bool()]
    assert_close(ours.word_head(words, ours.text_embedder.words), logits)
    assert_close(ours.match_head(pooled), expected.cross_relationship_score)
    assert_close(ours.answer_head(pooled), expected.question_answering_score)
    assert_close(ours.region_heads["region_class"](regions), labels["obj"])
    assert_close(ours.region_heads["region_attribute"](regions), labels["attr"])
    assert_close(
        ours.region_heads["region_feature"](regions), ours.standardise(labels["feat"], torch.float32)
    )


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_clip_keeps_its_outputs_and_its_activation_there_and_back(tmp_path, activation):
    published.clip(tmp_path / "theirs", activation)
    imported = import_model(tmp_path / "theirs")
    assert_same_clip(load_model(imported), tmp_path / "theirs")
    assert_same_clip(load_model(imported), export(imported), TEXTS)


def test_our_clip_is_the_same_in_transformers_and_back():
    ours = made_up.model("clip")
    ours.contrast_head.log_scale.data.fill_(4.7)  # past the limit, which transformers does not have
    folder = export(saved(ours, "clip"))
    assert_same_clip(ours, folder, TEXTS)
    assert_same_clip(load_model(import_model(folder)), folder, TEXTS)


def untie(model):
    model.mlm_score.decoder.weight = torch.nn.Parameter(torch.zeros_like(model.mlm_score.decoder.weight))


@pytest.mark.parametrize(
    ("kind", "change"),
    [("ForImageAndTextRetrieval", id), ("ForMaskedLM", id), ("ForMaskedLM", untie)],
    ids=["retrieval", "words", "untied words"],
)
def test_vilt_keeps_its_outputs_there_and_back(tmp_path, kind, change):
    published.vilt(tmp_path / "theirs", kind, change)
    imported = import_model(tmp_path / "theirs")
    ours = load_model(imported)
    assert bool(ours.ranks_by) == (kind != "ForMaskedLM")
    assert ours.text_design.tied == (change is id)
    assert_same_vilt(ours, tmp_path / "theirs", kind)
    assert_same_vilt(ours, export(imported), kind)


def test_our_vilt_is_the_same_in_transformers_and_back():
    ours = made_up.model("vilt")
    folder = export(saved(ours, "vilt"))
    for kind in ("ForImageAndTextRetrieval", "ForMaskedLM"):
        assert_same_vilt(ours, folder, kind, TEXTS)
        assert_same_vilt(load_model(import_model(folder)), folder, kind, TEXTS)


def test_lxmert_keeps_its_outputs_there_and_back(tmp_path):
    published.lxmert(tmp_path / "theirs")
    imported = import_model(tmp_path / "theirs")
    assert_same_lxmert(load_model(imported), tmp_path / "theirs")
    assert_same_lxmert(load_model(imported), export(imported))


def test_our_lxmert_has_its_standardiser_folded_in_and_keeps_its_answers():
    ours = made_up.model("lxmert", root_features=False)
    ours.fit_features(1 + 3 * torch.rand(50, 24))
    folder = export(saved(ours, "lxmert"))
    assert_same_lxmert(ours, folder)
    assert load_model(import_model(folder)).data.answers == ours.data.answers


@pytest.mark.parametrize(
    ("arch", "message"), [("lxmert", "root_features=false"), ("unified-vlp", "has no unified")]
)
def test_what_transformers_cannot_compute_is_refused(tmp_path, arch, message):
    with pytest.raises(UsageError, match=message):
        export(saved(made_up.model(arch), arch), output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_repeats_safely_and_overwrites_nothing(tmp_path):
    model = saved(made_up.model("clip"), "clip")
    export(model, output=tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()
    assert export(model, output=tmp_path / "out") == export(model, output=tmp_path / "out")
    with pytest.raises(UsageError, match="something other than this export"):
        export(saved(made_up.model("vilt"), "vilt"), output=tmp_path / "out")


@pytest.fixture(scope="module")
def clip_folder(tmp_path_factory):
    published.clip(folder := tmp_path_factory.mktemp("clip"))
    return folder


def edit_weights(change):
    def edit(folder):
        change(
            tensors := {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
        )
        save_file(tensors, folder / "model.safetensors")

    return edit


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | changes)
        )

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edit_weights(lambda tensors: tensors.pop("logit_scale")), "has no logit_scale"),
        (edit_weights(lambda tensors: tensors.update(extra=torch.ones(1))), r"no place \(extra\)"),
        (edit_weights(lambda tensors: tensors["logit_scale"].fill_(torch.nan)), "not finite"),
        (edit_config(projection_dim=21), r"shape \[20, 32\], not \[21, 32\]"),
        (edit_config(projection_dim="wide"), "cannot read its config"),
        (edit_config(model_type="bert"), "can be a tower"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickled"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
    ],
)
def test_import_is_strict(clip_folder, tmp_path, spoil, message):
    spoil(shutil.copytree(clip_folder, tmp_path / "spoilt"))
    with pytest.raises(VltkError, match=message):
        import_model(tmp_path / "spoilt")
    assert home.artifacts() == []


def test_a_folder_is_imported_once_and_leaves_the_last_artifact_alone(clip_folder, shapes):
    home.remember(shapes.dataset)
    first = open_model(clip_folder)
    written = (first.path / "model.safetensors").stat().st_mtime_ns
    assert open_model(clip_folder).path == open_model(first.path).path == first.path
    assert (first.path / "model.safetensors").stat().st_mtime_ns == written
    assert home.last_artifact().path == shapes.dataset
    verify(first.path)


def test_a_slip_in_a_path_is_not_taken_for_a_hub_name(clip_folder, workspace, monkeypatch):
    open_model(clip_folder)
    monkeypatch.chdir(workspace.parent)
    assert is_model("openai/clip-vit-base-patch32")
    assert not any(map(is_model, ["workspace/clip-slip", "clip", "./a/b", "features/train.tsv"]))


def test_an_imported_model_is_scored_on_the_data_that_is_named(clip_folder, shapes):
    with pytest.raises(UsageError, match="--data"):
        evaluate(clip_folder)
    with pytest.raises(UsageError, match="leave out --best"):
        evaluate(clip_folder, data=shapes.dataset, best=True)
    report = json.loads((evaluate(clip_folder, data=shapes.dataset, workers=1) / "scores.json").read_text())
    assert "rsum" in report["scores"]
    assert report["protocol"]["images_seen_in_training"] is None


def test_half_precision_weights_train_in_full(clip_folder, shapes, tmp_path):
    halve = edit_weights(lambda tensors: tensors.update({name: one.half() for name, one in tensors.items()}))
    halve(shutil.copytree(clip_folder, tmp_path / "half"))
    trained = pretrain(shapes.dataset, init=tmp_path / "half", **QUICK | {"precision": "bf16"})
    before, after = (
        load_file(one / "model.safetensors") for one in (open_model(tmp_path / "half").path, trained)
    )
    assert {tensor.dtype for tensor in after.values()} == {torch.float32}
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-4
    assert_same_clip(load_model(trained), export(trained))


def test_an_imported_lxmert_is_scored_only_on_features_known_to_be_its_own(shapes, tmp_path):
    width = Artifact.open(shapes.features).manifest.details["widths"]["features"]
    published.lxmert(folder := tmp_path / "theirs", features=width)
    for data in (shapes.dataset, shapes.features):
        with pytest.raises(UsageError, match="Nothing says which features"):
            evaluate(folder, data=data)
    assert evaluate(import_model(folder, data=shapes.features), data=shapes.features, workers=1).is_dir()

    trained = pretrain(shapes.features, init=folder, **QUICK)
    assert evaluate(export(trained), data=shapes.features, workers=1).is_dir()

    published.lxmert(tmp_path / "narrow")
    with pytest.raises(UsageError, match=f"features of width 24, but those of .* have {width}"):
        pretrain(shapes.features, init=tmp_path / "narrow", **QUICK)


def test_a_model_without_heads_gives_no_scores_but_can_be_trained(shapes, tmp_path):
    published.vilt(tmp_path / "theirs", "Model")
    with pytest.raises(UsageError, match="no head that gives a score"):
        evaluate(tmp_path / "theirs", data=shapes.dataset, workers=1)
    assert load_model(pretrain(shapes.dataset, init=tmp_path / "theirs", **QUICK)).ranks_by


@pytest.mark.slow
def test_the_commands_chain(vltk, clip_folder):
    folder = vltk("export", piped=vltk("import", clip_folder).stdout).stdout.strip()
    assert_same_clip(load_model(open_model(clip_folder).path), folder)
