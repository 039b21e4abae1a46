"""The extractor against transformers and torchvision, with the real weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision.ops import box_convert, box_iou, roi_align
from transformers import AutoImageProcessor, DetrForObjectDetection

from tests.features.pictures import CPU, noise, photos_in
from vltk.errors import UsageError, VltkError
from vltk.features import layers
from vltk.features.checkpoint import Checkpoint
from vltk.features.detectors import DETR_DEFAULTS, plain_detr
from vltk.features.region import DEFAULT_MODEL, plan


@pytest.fixture(scope="module")
def detr():
    return DetrForObjectDetection.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def photos(test_data):
    return photos_in(test_data)


@torch.inference_mode()
def by_transformers(detr, image, boxes=None, **processing):
    """Every query's arrays, or the features of `boxes`."""
    inputs = AutoImageProcessor.from_pretrained(DEFAULT_MODEL)(image, return_tensors="pt", **processing)
    maps = []
    with detr.model.backbone.register_forward_hook(lambda _, __, output: maps.append(output[-1][0])):
        output = detr(**inputs)
    found = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
    boxes = found if boxes is None else torch.tensor(boxes)
    height, width = inputs["pixel_values"].shape[-2:]
    in_pixels = boxes * torch.tensor([width, height, width, height])
    features = roi_align(maps[0], [in_pixels], 7, spatial_scale=1 / 32, aligned=True).mean((2, 3))
    return {"features": features, "boxes": boxes, "classes": output.logits[0].softmax(-1)}


def assert_equals_transformers(detr, region_plan, image, **processing):
    [actual] = region_plan.load(CPU, torch.float32)([image])
    expected = by_transformers(detr, image, **processing)
    outputs = [detr.config.label2id[name] for name in region_plan.details["classes"]]
    expected["classes"] = expected["classes"][:, outputs]
    confidence = expected["classes"].amax(1)
    # Two queries of all but equal confidence may swap places, so regions are paired by their boxes.
    queries = torch.cdist(torch.tensor(actual["boxes"]), expected["boxes"], p=1).argmin(1)

    assert len(queries.unique()) == 36
    np.testing.assert_allclose(confidence[queries], confidence.topk(36).values, atol=1e-4)
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name][queries], atol=1e-4, rtol=1e-4, err_msg=name)


def test_fp32_equals_transformers_at_the_published_size(detr, photos):
    assert_equals_transformers(detr, plan(), photos[0])


def test_the_path_without_onednn_equals_transformers(detr, photos, monkeypatch):
    monkeypatch.setattr(layers, "can_fuse", lambda weight: False)
    size = {"shortest_edge": 320, "longest_edge": 533}
    assert_equals_transformers(detr, plan(image_size=320), photos[1], size=size)


def test_a_folder_saved_by_transformers_gives_the_same(detr, tmp_path):
    detr.save_pretrained(tmp_path)
    AutoImageProcessor.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    [saved], [hub] = (
        plan(model, 96).load(CPU, torch.float32)([noise(90, 120)]) for model in (str(tmp_path), None)
    )
    np.testing.assert_equal(saved, hub)


def test_given_boxes_are_pooled_from_the_same_map(detr):
    image, boxes = noise(150, 100), np.array([[0, 0, 1, 1], [0.1, 0.5, 0.4, 0.9]], np.float32)
    [actual] = plan(image_size=128, boxes=True).load(CPU, torch.float32)([image], [boxes])
    expected = by_transformers(detr, image, boxes, size={"shortest_edge": 128, "longest_edge": 213})
    np.testing.assert_allclose(actual["features"], expected["features"], atol=1e-4)


@pytest.mark.parametrize(("image_size", "fused"), [(512, True), (256, False)])
def test_bf16_stays_close_to_fp32(photos, image_size, fused, monkeypatch):
    exact = plan(image_size=image_size, regions=100).load(CPU, torch.float32)(photos)
    if not fused:
        monkeypatch.setattr(layers, "can_fuse", lambda weight: False)
    halves = plan(image_size=image_size).load(CPU, torch.bfloat16)(photos)
    for half, full in zip(halves, exact, strict=True):
        nearest = np.abs(half["boxes"][:, None] - full["boxes"]).sum(-1).argmin(1)
        cosines = torch.cosine_similarity(
            torch.tensor(half["features"]), torch.tensor(full["features"][nearest])
        )
        assert cosines.mean() > 0.99


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_image_gives_the_same_bits_alone_and_in_any_company(dtype):
    extractor = plan(image_size=160, regions=100).load(CPU, dtype)
    images = [noise(100, 100, seed) for seed in range(4)] + [noise(300, 500), noise(1, 900)]
    np.testing.assert_equal(extractor(images), [extractor([image])[0] for image in images])


def test_the_classes_are_the_80_that_coco_annotates(test_data):
    annotations = json.loads((test_data / "coco-mini/annotations/instances_val2017.json").read_bytes())
    assert plan().detector.classes == tuple(
        sorted((each["id"], each["name"]) for each in annotations["categories"])
    )


def test_the_regions_cover_most_of_the_large_annotated_objects(test_data):
    coco = json.loads((test_data / "coco-mini/annotations/instances_val2017.json").read_bytes())
    images, region_plan, found = (
        sorted(coco["images"], key=lambda each: each["file_name"])[:4],
        plan(image_size=320),
        [],
    )
    outputs = torch.tensor([output for output, _ in region_plan.detector.classes])
    for image, regions in zip(
        images, region_plan.load(CPU, torch.bfloat16)(photos_in(test_data, 4)), strict=True
    ):
        boxes = torch.tensor(regions["boxes"]) * torch.tensor([image["width"], image["height"]] * 2)
        for each in coco["annotations"]:
            if each["image_id"] == image["id"] and each["area"] > 64**2 and not each["iscrowd"]:
                overlaps = box_iou(box_convert(torch.tensor([each["bbox"]]), "xywh", "xyxy"), boxes)[0]
                found.append(each["category_id"] in outputs[regions["classes"].argmax(1)][overlaps > 0.5])
    assert len(found) >= 5 and np.mean(found) >= 0.8


def edited_model(folder, filename="config.json", **changes):
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(Checkpoint(DEFAULT_MODEL).file(name), folder / name)
    (folder / filename).write_text(json.dumps(json.loads((folder / filename).read_text()) | changes))
    return str(folder)


def test_a_detector_with_classes_of_its_own_keeps_them_all(tmp_path):
    model = edited_model(tmp_path, id2label={"1": "row", "0": "table"})
    assert plan(model).details["classes"] == ["table", "row"]


def test_an_older_image_processor_is_read(tmp_path):
    model = edited_model(tmp_path, "preprocessor_config.json", size=600, max_size=1000)
    assert plan(model).detector.preprocessing.resized((100, 400)) == (250, 1000)


@pytest.mark.parametrize(
    "changes",
    [
        {"backbone": "resnet18"},
        {"backbone_config": {"model_type": "resnet"}},
        {"dilation": True},
        {"position_embedding_type": "learned"},
        {"filename": "preprocessor_config.json", "do_normalize": False},
        {"filename": "preprocessor_config.json", "image_mean": [None, 0, 0]},
    ],
)
def test_a_detr_that_would_be_computed_wrongly_is_left_to_transformers(tmp_path, changes):
    checkpoint = Checkpoint(edited_model(tmp_path, **changes))
    assert plain_detr(checkpoint, DETR_DEFAULTS | checkpoint.settings("config.json"), None) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BertModel"], "model_type": "bert"}, "not an object detector .*bert"),
        ({"num_queries": 10}, "proposes 10 regions"),
    ],
)
def test_a_model_that_cannot_give_the_regions_is_refused(tmp_path, changes, cause):
    with pytest.raises(UsageError, match=cause):
        plan(edited_model(tmp_path, **changes), regions=36)


def test_a_threshold_keeps_the_confident_regions_within_the_limits(photos):
    def confidences(**options):
        [found] = plan(image_size=160, **options).load(CPU, torch.float32)(photos[:1])
        return found["classes"].max(1).tolist()

    every = confidences(regions=100)
    assert confidences(threshold=every[6]) == every[:7]
    assert confidences(threshold=every[6], regions=4) == every[:4]
    assert confidences(threshold=1, min_regions=10) == every[:10]


def test_missing_damaged_and_foreign_weights_are_named(tmp_path):
    region_plan, weights = plan(edited_model(tmp_path)), tmp_path / "model.safetensors"
    with pytest.raises(UsageError, match=r"has no model\.safetensors"):
        region_plan.load(CPU, torch.float32)
    weights.write_text("a pointer to the weights")
    with pytest.raises(VltkError, match="is damaged"):
        region_plan.load(CPU, torch.float32)
    save_file({"pooler.weight": torch.ones(1)}, weights)
    with pytest.raises(VltkError, match="not the model that its config names"):
        region_plan.load(CPU, torch.float32)
