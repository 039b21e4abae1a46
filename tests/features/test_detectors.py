"""Detectors other than the default, saved with random weights, against their own libraries."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn, fasterrcnn_resnet50_fpn
from torchvision.ops import roi_align

from tests.features.pictures import CPU, assert_close, mean_cosine, noise
from vltk.errors import UsageError
from vltk.features import make_plan

LABELS = {"id2label": dict(enumerate(["disc", "star", "bar"])), "num_queries": 12}
LAYERS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
SIZE = {"shortest_edge": 96, "longest_edge": 160}


def resnet(config=hf.ResNetConfig, stages=(4,)):
    return config(embedding_size=8, hidden_sizes=[8, 16, 16, 24], depths=[1] * 4, out_indices=list(stages))


FAMILIES = {
    "detr": lambda: (
        hf.DetrConfig(backbone_config=resnet(), **LAYERS, **LABELS),
        hf.DetrImageProcessor(size=SIZE),
    ),
    "deformable": lambda: (
        hf.DeformableDetrConfig(backbone_config=resnet(stages=(2, 3, 4)), **LAYERS, **LABELS),
        hf.DeformableDetrImageProcessor(size=SIZE),
    ),
    "rt_detr": lambda: (
        hf.RTDetrConfig(
            backbone_config=resnet(hf.RTDetrResNetConfig, (2, 3, 4)),
            encoder_in_channels=[16, 16, 24],
            encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3,
            **LAYERS,
            **LABELS,
        ),
        hf.RTDetrImageProcessor(size={"height": 96, "width": 96}),
    ),
    "yolos": lambda: (
        hf.YolosConfig(
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            image_size=[64, 96],
            num_detection_tokens=12,
            id2label=LABELS["id2label"],
        ),
        hf.YolosImageProcessor(size=SIZE),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_transformers_detector_gives_what_its_processor_finds(tmp_path, family):
    config, processor = FAMILIES[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForObjectDetection.from_config(config).eval()
    for weight in model.parameters():  # as initialised, every query gives much the same
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = noise(100, 140)
    inputs = processor(Image.fromarray(image), return_tensors="pt")
    output = model(**inputs)
    [found] = processor.post_process_object_detection(
        output, threshold=0, **{"top_k": 36} if family == "deformable" else {}
    )

    plan = make_plan("region", model=tmp_path, regions=3)
    [actual] = plan.load(CPU, torch.float32)([image])

    assert plan.details["classes"] == ["disc", "star", "bar"]
    confidence = actual["classes"].max(1)
    assert_close(confidence[0], found["scores"].max())
    for box, score, label in zip(actual["boxes"], confidence, actual["classes"].argmax(1), strict=True):
        same = (found["labels"] == label) & ((found["scores"] - score).abs() < 1e-4)
        assert (found["boxes"][same].clamp(0, 1) - torch.tensor(box)).abs().amax(1).min() < 1e-4
    height, width = inputs["pixel_values"].shape[2:]
    if family == "yolos":
        last_map = output.last_hidden_state[:, 1:-12].mT.unflatten(2, (height // 16, width // 16))
    else:
        last_map = model.model.backbone(inputs["pixel_values"], torch.ones(1, height, width))[-1][0]
    boxes = [torch.tensor(actual["boxes"]) * torch.tensor([width, height] * 2)]
    expected = roi_align(last_map, boxes, 7, 1 / (16 if family == "yolos" else 32), aligned=True).mean((2, 3))
    assert_close(actual["features"], expected)
    [given] = make_plan("region", model=tmp_path, boxes=True).load(CPU, torch.bfloat16)(
        [image], [actual["boxes"]]
    )
    assert mean_cosine(given["features"], expected) > 0.99


@pytest.fixture(scope="module")
@torch.no_grad()
def rcnn(tmp_path_factory):
    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=4)
    for norm in model.modules():  # statistics that fit, without which the maps would be all but zero
        norm.momentum = None
    model.backbone(model.transform([torch.tensor(noise(200, 300)).permute(2, 0, 1) / 255])[0].tensors)
    model.roi_heads.box_predictor.cls_score.weight *= 12
    file = tmp_path_factory.mktemp("rcnn") / "fasterrcnn_mobilenet_v3_large_320_fpn-tuned.pth"
    torch.save(model.state_dict(), file)
    file.with_name("classes.txt").write_text("disc\r\nstar\r\nbar\r\n")
    return model.eval(), file


@torch.no_grad()
def test_faster_rcnn_finds_what_torchvision_does(rcnn):
    (model, file), image = rcnn, noise(200, 300)
    seen = {}
    with model.roi_heads.box_head.register_forward_hook(lambda _, __, output: seen.update(features=output)):
        [found] = model([torch.tensor(image).permute(2, 0, 1) / 255])
    sure = found["scores"] >= 0.5

    plan = make_plan("region", model=file, threshold=0.5)
    [actual] = plan.load(CPU, torch.float32)([image])

    assert plan.details["classes"] == ["disc", "star", "bar"]
    assert 3 < sure.sum() < 100
    assert_close(actual["classes"].max(1), found["scores"][sure])
    assert_close(actual["classes"].argmax(1) + 1, found["labels"][sure])
    assert_close(actual["boxes"], found["boxes"][sure] / torch.tensor([300, 200, 300, 200]))
    assert torch.cdist(torch.tensor(actual["features"]), seen["features"], p=torch.inf).amin(1).max() < 1e-4
    [fixed] = make_plan("region", model=file).load(CPU, torch.bfloat16)([image])
    assert fixed["features"].shape == (36, 1024)


@pytest.mark.slow
def test_a_name_finds_the_weights_in_torch_s_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    tensors = fasterrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    frozen = {name: tensor for name, tensor in tensors.items() if "num_batches" not in name}
    torch.save(frozen, tmp_path / "hub/checkpoints/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth")
    plan = make_plan("region", model="fasterrcnn_resnet50_fpn", image_size=64, regions=5)
    [actual] = plan.load(CPU, torch.float32)([noise(64, 64)])
    assert (plan.details["classes"][:2], actual["classes"].shape) == (["person", "bicycle"], (5, 80))


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weights": Touches()}, tmp_path / "model.pth")
    with pytest.raises(UsageError, match="never runs pickled code"):
        make_plan("region", model=tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_another_backbone_describes_the_detector_s_boxes():
    import timm

    image, name = noise(96, 128), "timm/resnet18.a1_in1k"
    [own], [pooled], [cropped] = (
        make_plan("region", image_size=96, regions=3, **options).load(CPU, torch.float32)([image])
        for options in ({}, {"backbone": name}, {"backbone": name, "crops": True})
    )
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    last_map = model.forward_features(((torch.tensor(image) / 255 - mean) / std).permute(2, 0, 1)[None])
    boxes = torch.tensor(own["boxes"]) * torch.tensor([128, 96, 128, 96])
    crop = Image.fromarray(image).crop(boxes[0].tolist())
    crop = timm.data.create_transform(**timm.data.resolve_data_config(model=model))(crop)

    np.testing.assert_equal([pooled["boxes"], pooled["classes"]], [own["boxes"], own["classes"]])
    assert_close(pooled["features"], roi_align(last_map, [boxes], 7, 1 / 32, aligned=True).mean((2, 3)))
    assert_close(cropped["features"][0], model.forward_features(crop[None])[0].mean((1, 2)))
