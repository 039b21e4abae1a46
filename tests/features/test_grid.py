"""Grids, token states and raw patches, against timm and transformers."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from timm.models._hub import save_for_hf
from torch.nn import functional

from tests.features.pictures import CPU, assert_close, mean_cosine, noise, photos_in
from vltk.errors import UsageError
from vltk.features import layers, make_plan
from vltk.features.checkpoint import Checkpoint
from vltk.features.vit import VisionTransformer
from vltk.features.weights import Weights

RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
VIT, DINO = "google/vit-base-patch16-224", "facebook/dinov2-small"


@pytest.fixture(scope="module")
def photos(test_data):
    return photos_in(test_data)


def extracted(features, images, dtype=torch.float32, **options):
    return make_plan(features, **options).load(CPU, dtype)(images)


@torch.inference_mode()
def by_timm(name, image, side=None, **building):
    model = timm.create_model(name, pretrained=True, **building).eval()
    settings = timm.data.resolve_data_config({"input_size": side and (3, side, side)}, model=model)
    return model.forward_features(timm.data.create_transform(**settings)(Image.fromarray(image))[None])[0]


@torch.inference_mode()
def by_transformers(name, image, forward=None, **processing):
    model = hf.AutoModel.from_pretrained(name)
    inputs = hf.AutoImageProcessor.from_pretrained(name)(
        Image.fromarray(image), return_tensors="pt", **processing
    )
    return getattr(model, "vision_model", model)(**inputs, **forward or {}).last_hidden_state[0]


def as_rows(states):
    return states.flatten(1).T if states.ndim == 3 else states


@pytest.mark.parametrize(("name", "fused"), [(RESNET50, True), (RESNET18, True), (RESNET18, False)])
def test_a_resnet_equals_timm(photos, name, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(layers, "can_fuse", lambda weight: False)
    expected = as_rows(by_timm(f"hf-hub:{name}", photos[0]))
    assert_close(extracted("grid", photos[:1], model=name)[0]["features"], expected)
    assert (
        mean_cosine(extracted("grid", photos[:1], torch.bfloat16, model=name)[0]["features"], expected) > 0.99
    )


@pytest.mark.parametrize(("kind", "name"), [("patch", VIT), ("patch", DINO), ("grid", "microsoft/resnet-50")])
def test_published_models_equal_transformers(photos, kind, name):
    plan, expected = make_plan(kind, model=name), as_rows(by_transformers(name, photos[1]))
    assert_close(plan.load(CPU, torch.float32)(photos[1:])[0]["features"], expected)
    assert mean_cosine(plan.load(CPU, torch.bfloat16)(photos[1:])[0]["features"], expected) > 0.99


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
PATCHES = SMALL | {"image_size": 64, "patch_size": 16}
SQUARE, SHORT = {"height": 64, "width": 64}, {"shortest_edge": 64}
FAMILIES = {  # the config, the processor, and the tokens before the cells
    "vit": lambda: (hf.ViTConfig(**PATCHES), hf.ViTImageProcessor(size=SQUARE), 1),
    "deit": lambda: (
        hf.DeiTConfig(**PATCHES),
        hf.DeiTImageProcessor(size={"height": 73, "width": 73}, crop_size=SQUARE),
        2,
    ),
    "clip": lambda: (
        hf.CLIPConfig(text_config=SMALL, vision_config=PATCHES),
        hf.CLIPImageProcessor(size=SHORT, crop_size=SQUARE),
        1,
    ),
    "siglip": lambda: (hf.SiglipVisionConfig(**PATCHES), hf.SiglipImageProcessor(size=SQUARE), 0),
    "swin": lambda: (
        hf.SwinConfig(image_size=64, embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2),
        hf.ViTImageProcessor(size=SQUARE),
        0,
    ),
    "convnext": lambda: (
        hf.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4),
        hf.ConvNextImageProcessor(size=SHORT),
        0,
    ),
    "mobilevit, which reads BGR": lambda: (
        hf.MobileViTConfig(
            image_size=64, hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, initializer_range=0.3
        ),
        hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=SQUARE),
        0,
    ),
}


def saved(folder, config, processor):
    torch.manual_seed(0)
    hf.AutoModel.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_equal_transformers(tmp_path, family):
    config, processor, leading = FAMILIES[family]()
    model, image = saved(tmp_path, config, processor), noise(90, 131)
    plan, expected = make_plan("grid", model=model), as_rows(by_transformers(model, image))[leading:]
    [actual] = plan.load(CPU, torch.float32)([image])
    scale = float(expected.abs().max())
    assert_close(actual["features"] / scale, expected / scale)
    assert actual["features"].shape == (np.prod(plan.details["grid"]), plan.details["widths"]["features"])
    assert (
        mean_cosine(plan.load(CPU, torch.bfloat16)([image])[0]["features"] / scale, expected / scale) > 0.99
    )


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_another_size_stretches_the_positions(tmp_path, family):
    model, image = saved(tmp_path, *FAMILIES[family]()[:2]), noise(90, 131)
    expected = by_transformers(
        model, image, {"interpolate_pos_encoding": True}, size={"height": 96, "width": 96}
    )
    assert_close(extracted("patch", [image], model=model, image_size=96)[0]["features"], expected)


@pytest.mark.parametrize("family", [hf.ViTConfig, hf.Dinov2Config])
@torch.no_grad()
def test_the_transformer_that_runs_in_bf16_is_exact_in_fp32(tmp_path, family):
    torch.manual_seed(0)
    model, pixels = hf.AutoModel.from_config(family(**PATCHES)).eval(), torch.randn(2, 48, 80, 3)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    checkpoint = Checkpoint(str(tmp_path))
    own = VisionTransformer(
        Weights.load(checkpoint, CPU, torch.float32), checkpoint.settings("config.json"), (3, 5)
    )
    assert_close(
        own(pixels), model(pixels.permute(0, 3, 1, 2), interpolate_pos_encoding=True).last_hidden_state
    )


def test_a_processor_saved_with_its_tokenizer_s_is_read(tmp_path):
    model = saved(tmp_path, *FAMILIES["clip"]()[:2])
    alone, file = make_plan("grid", model=model), model / "preprocessor_config.json"
    (model / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(file.read_text())})
    )
    file.unlink()
    assert make_plan("grid", model=model) == alone


def test_a_masked_autoencoder_shows_every_patch_in_its_place(tmp_path):
    model = saved(tmp_path, hf.ViTMAEConfig(**PATCHES), hf.ViTImageProcessor(size=SQUARE))
    image = np.zeros((64, 64, 3), np.uint8)
    changed = image.copy()
    changed[16:32, 48:] = 255
    before, after = extracted("grid", [image, changed], model=model)
    moved = np.abs(before["features"] - after["features"]).sum(1).argmax()
    assert after["boxes"][moved].tolist() == [0.75, 0.25, 1, 0.5]


@pytest.mark.parametrize(
    ("architecture", "side", "rows_of"),
    [
        ("test_efficientnet", None, as_rows),
        ("test_vit", 96, lambda tokens: tokens[1:]),
        ("test_mambaout", None, lambda channels_last: channels_last.flatten(0, 1)),
    ],
)
def test_other_families_equal_timm(tmp_path, architecture, side, rows_of):
    torch.manual_seed(0)
    save_for_hf(timm.create_model(architecture), tmp_path, safe_serialization=True)
    image, building = noise(131, 90), {"img_size": side} if side else {}
    expected = rows_of(by_timm(f"local-dir:{tmp_path}", image, side, **building))
    [actual] = extracted("grid", [image], model=tmp_path, image_size=side)
    scale = float(expected.abs().max())
    assert_close(actual["features"] / scale, expected / scale)


def test_timm_s_own_name_is_understood():
    assert make_plan("grid", model="resnet18.a1_in1k") == make_plan("grid", model=RESNET18)


@pytest.mark.parametrize(("grid", "cells"), [(1, (1, 1)), ("2x3", (2, 3))])
def test_a_chosen_grid_is_the_map_pooled(grid, cells):
    image = noise(200, 300)
    expected = functional.adaptive_avg_pool2d(by_timm(f"hf-hub:{RESNET18}", image, 160), cells)
    [actual] = extracted("grid", [image], model=RESNET18, image_size=160, grid=grid)
    assert_close(actual["features"], as_rows(expected))
    # Resized to 168 x 252, of which the central 160 x 160 is kept.
    corners = [*actual["boxes"][0, :2], *actual["boxes"][-1, 2:]]
    assert_close(corners, [46 / 252, 4 / 168, 206 / 252, 164 / 168])


def test_each_crop_is_an_image_of_its_own():
    image = noise(100, 150)
    [actual] = extracted("grid", [image], model=RESNET18, image_size=64, grid="2x3", crops=True)
    assert_close(actual["boxes"][5], [2 / 3, 0.5, 1, 1])
    assert_close(actual["features"][5], by_timm(f"hf-hub:{RESNET18}", image[50:, 100:], 64).mean((1, 2)))


@pytest.mark.parametrize("size", [(375, 500), (640, 200), (33, 47)])
def test_raw_patches_are_vilt_s_pixels(size):
    image = noise(*size)
    pixels = hf.ViltImageProcessor()(Image.fromarray(image), return_tensors="pt")["pixel_values"][0]
    expected = pixels.unfold(1, 32, 32).unfold(2, 32, 32).permute(1, 2, 3, 4, 0)
    [actual] = extracted("patch", [image])
    assert_close(actual["features"] / 127.5 - 1, expected.flatten(0, 1).flatten(1))
    rows, columns = expected.shape[:2]
    assert_close(actual["boxes"][columns], [0, 1 / rows, 1 / columns, 2 / rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "name", "side"), [("grid", RESNET18, 96), ("patch", DINO, 70)])
def test_an_image_gives_the_same_bits_alone_and_in_any_company(kind, name, side, dtype):
    extractor = make_plan(kind, model=name, image_size=side).load(CPU, dtype)
    images = [noise(100, 100), noise(300, 500, 1), noise(1, 9000, 2), noise(7, 5, 3)]
    together = extractor(images)
    np.testing.assert_equal(together, [extractor([image])[0] for image in images])
    assert all(0 <= arrays["boxes"].min() <= arrays["boxes"].max() <= 1 for arrays in together)


def test_pooled_token_states_keep_the_class_token():
    whole, pooled = (
        extracted("patch", [noise(90, 90)], model=DINO, image_size=56, grid=grid)[0] for grid in (None, 1)
    )
    assert_close(pooled["features"], np.stack([whole["features"][0], whole["features"][1:].mean(0)]))


def test_code_and_pickles_in_a_model_s_folder_never_run(tmp_path):
    model = saved(tmp_path / "model", *FAMILIES["siglip"]()[:2])
    config = json.loads((model / "config.json").read_text())
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (model / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(UsageError, match="needs code of its own"):
        make_plan("grid", model=model)
    assert not (tmp_path / "ran").exists()

    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(UsageError, match="pickled weights can run code"):
        make_plan("grid", model=model)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("grid", {"grid": "8"}, "has only 7 x 7 cells"),
        ("grid", {"grid": "2 by 2"}, "--grid must be N or ROWSxCOLUMNS"),
        ("grid", {"grid": 0}, "--grid must be"),
        ("grid", {"regions": 5}, "--regions does not apply to grid features"),
        ("grid", {"model": "google-bert/bert-base-uncased"}, "has no preprocessor_config.json"),
        ("patch", {"model": RESNET18}, "has no tokens"),
        ("patch", {"model": DINO, "patch_size": 8}, "--patch-size does not apply"),
        ("patch", {"patch_size": 0}, "--patch-size must be from 1"),
    ],
)
def test_a_wrong_option_is_named(kind, options, message):
    with pytest.raises(UsageError, match=message):
        make_plan(kind, **options)
