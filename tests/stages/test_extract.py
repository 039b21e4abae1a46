import hashlib
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
import webdataset
from PIL import Image

from tests.conftest import VLTK
from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint
from vltk.features.region import DEFAULT_MODEL, plan
from vltk.media.images import decode_image, encode_jpeg
from vltk.stages import extract as stage
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact
from vltk.store.files import sha256_of
from vltk.store.output import Output

SIZE = 64
INDEX = pa.schema(
    [(name, pa.string()) for name in ("key", "status", "sha256")]
    + [(name, pa.int32()) for name in ("height", "width")]
)


def extract(dataset, **options):
    return Artifact.open(stage.extract(dataset, **{"image_size": SIZE} | options))


def picture(number):
    """Blocks of colour, in one of two shapes."""
    blocks = np.random.default_rng(number).integers(0, 256, (4, 4 + number % 2, 3), np.uint8)
    return blocks.repeat(20, 0).repeat(20, 1)


def add_shards(folder, *shards, replaced=None, boxes=None):
    """Add a revision. A shard is a range of pictures; `replaced` gives other bytes, or None for a failure."""
    out = Output("dataset", "blocks", {}, folder=folder)
    first = max(out.manifest.revisions, default=0)
    with out.writing():
        for position, numbers in enumerate(shards, first):
            with out.shard(position).writer(INDEX, ["jpg"]) as writer:
                for number in numbers:
                    pixels, key = picture(number), f"{number:09d}"
                    jpeg = (replaced or {}).get(number, encode_jpeg(pixels))
                    if jpeg is None:
                        writer.add({"key": key, "status": "failed_to_download"})
                        continue
                    row = {"key": key, "status": "success", "sha256": hashlib.sha256(jpeg).hexdigest()}
                    writer.add(row | {"height": pixels.shape[0], "width": pixels.shape[1]}, {"jpg": jpeg})
                if boxes and position == first:
                    rows = [{"media": [f"{number:09d}"]} | columns for number, columns in boxes]
                    writer.tables["boxes"] = pa.Table.from_pylist(rows)
        return out.finish({}, shards=first + len(shards))


def arrays(features, member):
    return {
        int(row["key"]): np.load(io.BytesIO(data))
        for shard in features.shards
        for row, data in shard.members(f"{member}.npy")
    }


def contents(features):
    return [sha256_of(path) for shard in features.shards for path in (shard.tar_path, shard.index_path)]


@pytest.fixture
def dataset(tmp_path):
    return add_shards(tmp_path / "blocks", range(3), range(3, 5))


def test_every_key_gets_its_own_image_s_regions(tmp_path):
    source = Artifact.open(
        add_shards(tmp_path / "blocks", range(4), range(4, 6), replaced={1: None, 4: b"?"})
    )
    features = extract(source.path, precision="fp32", regions=5)

    details = features.manifest.details
    assert details["widths"] == {"features": 2048, "boxes": 4, "classes": 80}
    assert details["weights"] == sha256_of(Checkpoint(DEFAULT_MODEL).file("model.safetensors"))
    assert features.manifest.counts == {"rows": 5, "success": 4, "failed": 1}
    index = features.index().to_pydict()
    assert (list(map(int, index["key"])), index["rows"]) == ([0, 2, 3, 4, 5], [5, 5, 5, 0, 5])
    assert index["sha256"] == source.index()["sha256"].drop_null().to_pylist()
    assert "not a known image format" in index["error_message"][3]

    extractor = plan(image_size=SIZE, regions=5).load(torch.device("cpu"), torch.float32)
    tars = [str(shard.tar_path) for shard in features.shards]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert sorted(int(sample["__key__"]) for sample in samples) == [0, 2, 3, 5]
    for sample in samples:
        [expected] = extractor([decode_image(encode_jpeg(picture(int(sample["__key__"]))))])
        for member, width in details["widths"].items():
            stored = sample[f"{member}.npy"]
            assert (stored.shape, stored.dtype) == ((5, width), np.float16)
            np.testing.assert_allclose(stored, expected[member], atol=1e-4, rtol=1e-3)
        tags = index["tags"][index["key"].index(sample["__key__"])]
        assert tags == [details["classes"][best] for best in expected["classes"].argmax(1)]


def test_workers_and_processes_change_no_byte(dataset, tmp_path, monkeypatch):
    threads = torch.get_num_threads()
    one, threaded = (extract(dataset, workers=count, output=tmp_path / f"{count}") for count in (1, 3))
    monkeypatch.setattr("vltk.stages.placement.CORES_PER_PROCESS", 1)
    spawned = extract(dataset, workers=2, output=tmp_path / "spawned")
    assert contents(one) == contents(threaded) == contents(spawned)
    assert torch.get_num_threads() == threads


def test_a_new_revision_costs_only_its_own_shards(dataset):
    before = extract(dataset)
    written = [shard.tar_path.stat().st_mtime_ns for shard in before.shards]
    add_shards(dataset, range(5, 7))

    after = Artifact.open(stage.extract(dataset, **before.manifest.options))

    assert (after.path, after.manifest.revisions) == (before.path, [2, 3])
    assert [shard.tar_path.stat().st_mtime_ns for shard in after.shards[:2]] == written
    assert sorted(arrays(after, "features")) == list(range(7))


def test_a_deleted_shard_is_made_again(dataset):
    features = extract(dataset)
    whole = contents(features)
    features.shards[1].index_path.unlink()
    assert contents(extract(dataset)) == whole


def test_a_complete_run_returns_without_torch(dataset):
    path = extract(dataset).path
    script = (
        "import sys; from vltk.stages.extract import extract;"
        f"print(extract(sys.argv[1], image_size={SIZE}), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, dataset], text=True) == f"{path} False\n"


def test_a_killed_run_finishes_with_nothing_lost_or_doubled(tmp_path, vltk):
    dataset = add_shards(tmp_path / "blocks", range(2), range(2, 40), range(40, 42))
    killed = tmp_path / "killed"
    arguments = ["extract", "--features", "region", "--image-size", str(SIZE), "--workers", "1", "-o", killed]
    with subprocess.Popen([*VLTK, *arguments, dataset], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(killed.glob(".00001.tar.*")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not Artifact.peek(killed).manifest.complete
    first_written = (killed / "00000.tar").stat().st_mtime_ns

    result = vltk(*arguments, piped=f"{dataset}\n")

    assert result.stdout == f"{killed}\n"
    assert "of 40 images" in result.stderr
    assert all(line.startswith("extract: ") for line in result.stderr.splitlines())
    assert (killed / "00000.tar").stat().st_mtime_ns == first_written
    assert not list(killed.glob(".*.partial"))
    assert contents(Artifact.open(killed)) == contents(extract(dataset))


WHOLE, CORNER = [0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 0.25, 0.5]


def test_given_boxes_bring_their_labels_and_attributes(tmp_path):
    boxes = [
        (0, {"boxes": [WHOLE, CORNER], "labels": ["star", "disc"], "attributes": [["red", "big"], []]}),
        (0, {"boxes": [CORNER], "labels": ["disc"], "attributes": None}),
        (1, {"boxes": [], "labels": [], "attributes": []}),
        (3, {"boxes": [[10.0, 10.0, 50.0, 60.0]], "labels": ["disc"], "attributes": [[]]}),
        (4, {"boxes": [WHOLE], "labels": ["disc", "star"], "attributes": [[]]}),
        (5, {"boxes": [CORNER], "labels": ["star"], "attributes": [["red"]]}),
    ]
    dataset = add_shards(tmp_path / "blocks", range(5), range(5, 6), boxes=boxes)
    features = extract(dataset, boxes=True)

    details = features.manifest.details
    assert details["widths"] == {"features": 2048, "boxes": 4, "classes": 2, "attributes": 2}
    assert (details["classes"], details["attributes"]) == (["disc", "star"], ["big", "red"])
    np.testing.assert_equal(arrays(features, "boxes"), {0: [WHOLE, CORNER, CORNER], 5: [CORNER]})
    np.testing.assert_equal(arrays(features, "classes"), {0: [[0, 1], [1, 0], [1, 0]], 5: [[0, 1]]})
    np.testing.assert_equal(arrays(features, "attributes"), {0: [[1, 1], [0, 0], [0, 0]], 5: [[0, 1]]})
    whole, corner, corner_again = arrays(features, "features")[0]
    assert np.array_equal(corner, corner_again) and not np.array_equal(corner, whole)
    assert features.index()["error_message"].to_pylist()[1:5] == [
        "the boxes table has no box for this image",
        "the boxes table has no box for this image",
        "the box [10.0, 10.0, 50.0, 60.0] is not x0 y0 x1 y1 in 0..1",
        "1 boxes have 2 labels",
    ]
    assert extract(dataset, boxes=True, regions=2).index()["rows"].to_pylist() == [2, 0, 0, 0, 0, 1]


def test_given_boxes_need_no_detector_beside_a_backbone(tmp_path):
    dataset = add_shards(
        tmp_path / "blocks", [0], boxes=[(0, {"boxes": [WHOLE, CORNER], "labels": ["a", "b"]})]
    )
    features = extract(dataset, boxes=True, backbone="timm/resnet18.a1_in1k")
    assert features.manifest.details["widths"] == {"features": 512, "boxes": 4, "classes": 2}
    assert features.index()["tags"].to_pylist() == [["a", "b"]]
    assert stage.extract(dataset, **stage.options_like(features)) == features.path


def test_the_options_and_details_of_format_1_are_kept(dataset):
    manifest = extract(dataset).manifest
    assert manifest.options == {
        "features": "region",
        "model": DEFAULT_MODEL,
        "image_size": 64,
        "regions": 36,
        "boxes": False,
        "precision": None,
    }
    assert set(manifest.details) == {
        "widths",
        "classes",
        "attributes",
        "preprocessing",
        "weights",
        "precision",
    }
    assert manifest.details["preprocessing"] == {
        "short_side": 64,
        "long_side_limit": 107,
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }


def test_new_labels_are_not_mixed_with_the_old_columns(tmp_path):
    dataset = add_shards(tmp_path / "blocks", [0], boxes=[(0, {"boxes": [WHOLE], "labels": ["star"]})])
    extract(dataset, boxes=True)
    add_shards(dataset, [1], boxes=[(1, {"boxes": [WHOLE], "labels": ["disc"]})])
    with pytest.raises(UsageError, match="made with other classes"):
        extract(dataset, boxes=True)


def test_weights_that_changed_in_place_are_noticed(dataset, tmp_path):
    model = shutil.copytree(Checkpoint(DEFAULT_MODEL).file("model.safetensors").parent, tmp_path / "model")
    extract(dataset, model=model)
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(np.float32(0.5).tobytes())
    with pytest.raises(UsageError, match="made with other weights"):
        extract(dataset, model=model)


def test_a_dry_run_writes_nothing_and_knows_the_size(dataset, capsys):
    path = stage.extract(dataset, image_size=SIZE, dry_run=True)
    assert not path.exists()
    estimate = float(capsys.readouterr().err.split("about ")[1].split(" kB")[0]) * 1e3
    actual = sum(shard.tar_path.stat().st_size for shard in extract(dataset).shards)
    assert estimate == pytest.approx(actual, rel=0.02)


def test_what_cannot_fit_is_refused_with_a_limit_that_would(dataset, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500_000))
    with pytest.raises(VltkError, match="fetch with --limit 2,"):
        extract(dataset)


def test_no_usable_image_is_an_error(tmp_path):
    dataset = add_shards(tmp_path / "blocks", range(2), replaced={0: None, 1: b""})
    with pytest.raises(VltkError, match=r"No image gave features \(an empty file\)"):
        extract(dataset)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "regions"}, "did you mean 'region'"),
        ({"image_size": 0}, "--image-size must be from 32 to 2048"),
        ({"regions": 0}, "--regions must be at least 1"),
        ({"regions": 101}, "proposes 100 regions"),
        ({"grid": 2}, "--grid does not apply to region features"),
        ({"threshold": 20}, "--threshold must be from 0 to 1"),
        ({"min_regions": 3}, "applies only with --threshold"),
        ({"model": "fasterrcnn_resnet50"}, "did you mean 'fasterrcnn_resnet50_fpn'"),
        ({"features": "frame"}, "made from videos, but .* holds images"),
        ({"boxes": True}, "has no boxes table"),
        ({"model": "./no/such/folder"}, "neither a folder nor a Hugging Face model"),
        ({"model": __file__}, "is a file"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"precision": "int4"}, "Unknown precision"),
    ],
)
def test_a_wrong_option_is_one_sentence(dataset, options, message):
    with pytest.raises(VltkError, match=message):
        extract(dataset, **options)


def test_features_are_not_a_dataset(dataset, vltk):
    result = vltk("extract", extract(dataset).path, status=2)
    assert result.stderr.endswith("holds features, but this needs a dataset.\n")


def test_a_model_that_the_hub_lacks_is_one_sentence(dataset, vltk, tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        result = vltk("extract", dataset, "--model", "nobody/nothing", status=2, env=os.environ | settings)
        hub.shutdown()
    [line] = result.stderr.splitlines()
    assert "'nobody/nothing' is neither a folder nor a Hugging Face model" in line


def test_rows_that_an_update_replaced_are_computed_only_for_a_revision_that_has_them(tmp_path):
    def draw(name, shade):
        Image.new("RGB", (40, 40), (shade, 0, 0)).save(tmp_path / "photos" / f"{name}.png")

    def cut(dataset, name):
        return Artifact.open(
            stage.extract(dataset, features="patch", image_size=32, output=tmp_path / name, workers=1)
        )

    def computed(features):
        return sum(len(shard.index()) for shard in features.shards)

    (tmp_path / "photos").mkdir()
    for number in range(3):
        draw(number, 10 * number)
    before = cut(fetch(tmp_path / "photos", workers=1), "early").fingerprint
    draw(1, 200)
    dataset = fetch(tmp_path / "photos", update=True, workers=1)
    late = cut(dataset, "late")
    assert computed(late) == 3 and late.stored(["key", "sha256"]) == Artifact.open(dataset).stored(
        ["key", "sha256"]
    )
    (tmp_path / "early" / "00000.parquet").unlink()
    early = cut(dataset, "early")
    assert computed(early) == 4 and early.at(1).fingerprint == before
