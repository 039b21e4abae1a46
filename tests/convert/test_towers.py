"""Pretrained towers, against their own libraries and through training."""

import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

from tests import made_up
from tests.convert import published
from tests.convert.published import PHOTOS, PLAIN_TEXTS, our_images, our_text
from tests.systems.oracles import assert_close
from vltk.convert.towers import Towers, download_weights
from vltk.errors import UsageError, VltkError
from vltk.nn.encoders import set_execution
from vltk.nn.layers import initialise, set_precision
from vltk.stages.evaluate import evaluate
from vltk.stages.pretrain import pretrain
from vltk.store.artifact import Artifact
from vltk.systems import SYSTEMS
from vltk.train.saved import load_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUICK = {"size": "tiny", "steps": 4, "batch_size": 8, "workers": 1, "precision": "fp32"}
SMALL = {
    "bert": published.bert,
    "roberta": lambda folder: published.bert(folder, "Roberta", pad_token_id=0, layer_norm_eps=1e-5),
    "distilbert": lambda folder: published.bert(folder, "DistilBert", hidden_dim=40),
    "electra": lambda folder: published.bert(folder, "Electra", embedding_size=16),
    "vit": published.vit,
    "dinov2": lambda folder: published.vision(
        folder, hf.Dinov2Config(hidden_size=32, num_attention_heads=4, num_hidden_layers=2, patch_size=8)
    ),
    "resnet": published.resnet,
    "swin": lambda folder: published.vision(
        folder, hf.SwinConfig(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)
    ),
    "clip": published.clip,
}


def real(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    """The folder of a small random model of a family. A Hub name stands for itself."""
    root = tmp_path_factory.mktemp("towers")

    def find(name):
        if name in SMALL and not (root / name).exists():
            SMALL[name](root / name)
        return str(root / name) if name in SMALL else name

    return find


def start(arch, chosen=None, **settings):
    system = SYSTEMS[arch].load()
    towers = Towers.open(system.PRESETS["tiny"].override(settings), chosen or {})
    model = system.SYSTEM(towers.preset, towers.tokenizer or made_up.TOKENIZER, made_up.DATA, towers.design)
    initialise(model, 0.05)
    towers.load_into(model)
    return model.eval()


def their_text(name):
    return hf.AutoTokenizer.from_pretrained(name)(PLAIN_TEXTS, padding=True, return_tensors="pt")


def their_pixels(name):
    return hf.AutoImageProcessor.from_pretrained(name)(PHOTOS, return_tensors="pt").pixel_values


@pytest.mark.parametrize(
    "name",
    [
        "bert",
        "roberta",
        "distilbert",
        "electra",
        MINILM,
        *real("google-bert/bert-base-uncased", "FacebookAI/roberta-base"),
    ],
)
@torch.no_grad()
def test_a_text_tower_gives_its_librarys_mean_state(tower, name):
    model, inputs = start("clip", text_tower=tower(name)), their_text(tower(name))
    states, mask = hf.AutoModel.from_pretrained(tower(name))(**inputs)[0], inputs.attention_mask[..., None]
    assert bool(model.text_design.library) == (name == "electra")
    assert_close(model.encode_text(our_text(model)).values, (states * mask).sum(1) / mask.sum(1))


@pytest.mark.parametrize(
    "name",
    [
        *("vit", "dinov2", "resnet", "swin", "facebook/dinov2-small"),
        *real("google/vit-base-patch16-224", "microsoft/resnet-50", "microsoft/swin-tiny-patch4-window7-224"),
    ],
)
@torch.no_grad()
def test_a_vision_tower_gives_its_librarys_vector(tower, name):
    model, is_own = start("clip", vision_tower=tower(name)), "vit" in name or "dinov2" in name
    output = hf.AutoModel.from_pretrained(tower(name))(their_pixels(tower(name)))
    expected = output.last_hidden_state[:, 0] if is_own else output.pooler_output.flatten(1)
    assert bool(model.vision_design.library) != is_own
    assert_close(model.encode_images(our_images(model)).values, expected)


@torch.no_grad()
def test_a_timm_tower_gives_timms_vector():
    model, theirs = (
        start("clip", vision_tower="resnet18.a1_in1k"),
        timm.create_model("resnet18.a1_in1k", True),
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    features = theirs.eval().forward_features(
        torch.stack([transform(Image.fromarray(one)) for one in PHOTOS])
    )
    assert_close(
        model.encode_images(our_images(model)).values, theirs.forward_head(features, pre_logits=True)
    )


@torch.no_grad()
def test_clips_own_towers_can_be_taken(tower):
    name = tower("clip")
    model, theirs = start("clip", text_tower=name, vision_tower=name), hf.CLIPModel.from_pretrained(name)
    assert_close(
        model.encode_text(our_text(model)).values, theirs.text_model(**their_text(name)).pooler_output
    )
    assert_close(
        model.encode_images(our_images(model)).values, theirs.vision_model(their_pixels(name)).pooler_output
    )


@torch.no_grad()
def test_a_tower_may_be_cut_short_and_read_another_size(tower):
    model = start("clip", {"layers": 1, "image_size": 48}, vision_tower=tower("vit"))
    pixels = hf.AutoImageProcessor.from_pretrained(tower("vit"), size=48)(PHOTOS, return_tensors="pt")
    theirs = hf.AutoModel.from_pretrained(tower("vit"), num_hidden_layers=1)
    expected = theirs(**pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    assert_close(model.encode_images(our_images(model)).values, expected)


@pytest.mark.parametrize("arch", ["lxmert", "unified-vlp", "vilt"])
@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
@torch.no_grad()
def test_a_fusion_system_starts_as_the_language_model_that_its_tower_is(tower, arch, name):
    model, inputs = start(arch, text_tower=tower(name)), their_text(tower(name))
    states = (model.text_stack if arch == "lxmert" else model.stack)(model.text_embedder(our_text(model)))
    expected = hf.AutoModelForMaskedLM.from_pretrained(tower(name))(**inputs).logits
    assert_close(model.word_head(states, model.text_embedder.words), expected[inputs.attention_mask.bool()])


@torch.no_grad()
def test_vilt_starts_as_its_vit_with_the_words_of_its_bert(tower):
    model = start("vilt", text_tower=tower("bert"), vision_tower=tower("vit"))
    square = [photo[:32, :32] for photo in PHOTOS]
    pixels = hf.AutoImageProcessor.from_pretrained(tower("vit"))(square, return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(tower("vit"))(**pixels).last_hidden_state
    assert_close(model.stack(model.patch_embedder(our_images(model, square))), expected.flatten(0, 1))
    words = hf.AutoModel.from_pretrained(tower("bert")).embeddings.word_embeddings.weight
    assert torch.equal(model.text_embedder.words.weight, words)


@pytest.mark.parametrize("name", ["dinov2", "resnet", "swin"])
def test_gradients_survive_recomputing_and_bf16(tower, name):
    model, gradients, kept = start("clip", vision_tower=tower(name)).train(), [], []
    for recompute, dtype in ((False, torch.float32), (True, torch.float32), (True, torch.bfloat16)):
        set_execution(model, recompute), set_precision(model, dtype), model.zero_grad(), kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: kept[-1].append(one) or one, lambda one: one
        ):
            vectors = model.encode_images(our_images(model)).values
        vectors.float().sin().sum().backward()
        gradients.append(torch.cat([one.grad.flatten().float() for one in model.patch_stack.parameters()]))
    assert len(kept[1]) < len(kept[0]) / 2
    assert_close(gradients[1], gradients[0])
    assert torch.cosine_similarity(gradients[2], gradients[0], dim=0) > 0.98


def weights(folder):
    return load_file(folder / "model.safetensors")


def losses(folder):
    return pq.read_table(folder / "metrics.parquet", columns=["loss", "gradient_norm"]).to_pydict()


@pytest.mark.parametrize(
    "how",
    [{"micro_batch_size": 3, "recompute": True}, *real({"devices": 2}, {"devices": 2, "fsdp": True})],
    ids=["passes", "ranks", "fsdp"],
)
@pytest.mark.parametrize(("text", "vision"), [("bert", "resnet"), ("electra", "dinov2")])
def test_a_divided_batch_trains_as_a_whole_one(tower, shapes, tmp_path, text, vision, how):
    options = QUICK | {"arch": "clip", "settings": {"text_tower": tower(text), "vision_tower": tower(vision)}}
    whole = losses(pretrain(shapes.dataset, **options))
    divided = losses(pretrain(shapes.dataset, **options | how, output=tmp_path / "divided"))
    for name, values in whole.items():
        np.testing.assert_allclose(divided[name], values, rtol=2e-4)


def test_a_run_resumes_exactly_and_is_scored_once_its_towers_are_gone(tower, shapes, tmp_path):
    settings = {
        setting: shutil.copytree(tower(name), tmp_path / name)
        for setting, name in {"text_tower": "roberta", "vision_tower": "swin"}.items()
    }
    options = QUICK | {"arch": "clip", "precision": "bf16", "settings": settings | {"dropout": 0.1}}
    expected = weights(pretrain(shapes.dataset, **options, output=tmp_path / "whole"))
    with suppress(VltkError):
        pretrain(shapes.dataset, **options, stop_after="2steps", output=tmp_path / "stopped")
    assert not Artifact.peek(tmp_path / "stopped").manifest.complete
    for folder in settings.values():
        shutil.rmtree(folder)
    resumed = pretrain(shapes.dataset, **options, output=tmp_path / "stopped")
    torch.testing.assert_close(weights(resumed), expected, atol=0, rtol=0)
    assert "rsum" in json.loads((evaluate(resumed, workers=1) / "scores.json").read_text())["scores"]
    assert pretrain(shapes.dataset, init=resumed, **QUICK | {"steps": 1}) != resumed


def test_towers_learn_slowly_unless_told_otherwise_and_batch_norm_not_at_all(tower, shapes):
    towers = {"text_tower": tower("bert"), "vision_tower": tower("resnet")}
    before = start("clip", **towers).state_dict()

    def moved(part, **settings):
        after = weights(pretrain(shapes.dataset, arch="clip", **QUICK, settings=towers | settings))
        return max((after[name] - before[name]).abs().max() for name in before if part in name)

    assert 0 < moved("text_stack") < 4e-4
    assert 0 < moved("patch_stack") < 1e-4
    assert moved("running_") == moved("patch_stack", rates="vision_tower:0") == 0
    assert 0 < moved("text_embedder", rates="vision_tower:0") < 4e-4


@pytest.mark.parametrize("arch", ["lxmert", "unified-vlp", "vilt"])
def test_a_fusion_system_trains_from_a_tower_and_reloads(tower, shapes, arch):
    trained = pretrain(shapes.features, arch=arch, **QUICK, settings={"text_tower": tower("roberta")})
    assert load_model(trained).preset.width == 32
    assert "width" not in Artifact.open(trained).manifest.options["preset"]


def test_a_changed_folder_is_another_run(shapes, tmp_path):
    options = QUICK | {"arch": "clip", "steps": 1, "settings": {"text_tower": tmp_path / "bert"}}
    published.bert(tmp_path / "bert")
    first = pretrain(shapes.dataset, **options)
    published.bert(tmp_path / "bert", num_hidden_layers=1)
    assert pretrain(shapes.dataset, **options) != first


@pytest.mark.parametrize(
    ("arch", "settings", "message"),
    [
        ("lxmert", {"vision_tower": "vit"}, "has no vision_tower"),
        ("lxmert", {"text_tower": "electra"}, "must therefore be a BERT"),
        ("vilt", {"vision_tower": "resnet"}, "must therefore be a ViT"),
        ("vilt", {"vision_tower": "vit", "text_tower": MINILM}, r"differ in width \(384 and 32\)"),
        ("cookie", {"text_tower": "clip"}, "no mask token"),
        ("vlmo", {"vision_tower": "vit"}, "no place for a vision_tower"),
        ("clip", {"text_tower": "vit"}, "not a text encoder"),
        ("clip", {"vision_tower": "bert"}, "not an image encoder"),
        ("clip", {"text_tower": "./nowhere"}, "is neither"),
        ("clip", {"text_tower": "bert", "text_width": "64"}, "brings its own text_width"),
        ("clip", {"text_tower": "bert", "tokenizer": "own"}, "brings its own tokenizer"),
        ("clip", {"text_tower": "bert", "text_layers": "3"}, "at most the 2"),
        ("clip", {"vision_tower": "resnet", "layers": "1"}, "used whole"),
        ("clip", {"vision_tower": "vit", "image_size": "36"}, "8-pixel patches"),
    ],
)
def test_what_does_not_fit_is_refused(tower, shapes, arch, settings, message):
    with pytest.raises(UsageError, match=message):
        pretrain(
            shapes.features, arch=arch, **QUICK, settings={key: tower(one) for key, one in settings.items()}
        )


@pytest.mark.slow
def test_a_run_starts_offline_once_its_downloads_are_cached(vltk, shapes):
    towers = {"text_tower": "FacebookAI/roberta-base", "vision_tower": "facebook/dinov2-small"}
    download_weights(SYSTEMS["clip"].load().PRESETS["tiny"].override(towers))
    settings = [f"--set={key}={value}" for key, value in (towers | {"text_layers": 1, "layers": 1}).items()]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    vltk("pretrain", shapes.dataset, "--arch=clip", "--size=tiny", *settings, "--dry-run", env=offline)


def test_the_downloads_of_a_preset_are_named():
    presets = SYSTEMS["clip"].load().PRESETS
    assert download_weights(presets["tiny"]) == []
    assert download_weights(presets["base"]) == ["google-bert/bert-base-uncased"]
    assert download_weights(presets["base"].override({"text_tower": MINILM})) == [MINILM]
