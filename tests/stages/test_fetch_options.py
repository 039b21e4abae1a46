"""The options that `fetch` shares with img2dataset."""

import hashlib
import io
import json
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.servers import picture, serve
from tests.stages.test_fetch import index, make_folder, table
from vltk.cli.img2dataset_flags import translate
from vltk.errors import UsageError, VltkError
from vltk.media.images import decode_image
from vltk.sources.cells import BadCell, as_boxes
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

# All 38, at their defaults or with a usual value.
ACCEPTED = """--url_list a.csv --input_format csv --url_col url --caption_col text --bbox_col None
    --save_additional_columns '["a", "b"]' --output_folder out --output_format webdataset --oom_shard_count 5
    --image_size=256 --resize_mode border --resize_only_if_bigger --upscale_interpolation lanczos
    --downscale_interpolation area --encode_format jpg --encode_quality 90 --skip_reencode=False
    --disable_all_reencoding False --min_image_size 0 --max_image_area inf --max_aspect_ratio 3
    --extract_exif False --compute_hash md5 --verify_hash '["sum","md5"]' --processes_count 1 --timeout 10
    --retries 0 --ignore_ssl_certificate False --incremental_mode incremental --distributor multiprocessing
    --enable_wandb False"""
REFUSED = [
    *("--number_sample_per_shard 10000", "--thread_count 256", "--max_shard_retry 1", "--subjob_size 1000"),
    *("--user_agent_token me", "--disallowed_header_directives []", "--wandb_project x"),
    *("--output_format files", "--enable_wandb", "--incremental_mode overwrite"),
]


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "folder", {f"{n}.jpg": picture(n) for n in range(20)})


def test_a_whole_img2dataset_command_runs(vltk, tmp_path):
    photos = [picture(0, (900, 600)), picture(1), picture(2, (400, 100))]
    with serve({f"/{n}.jpg": data for n, data in enumerate(photos)}) as server:
        sums = [hashlib.md5(data).hexdigest() for data in photos]
        lines = [f"{server.url}/{n}.jpg,photo {n},0{n},x,{sums[n]}\n" for n in range(3)]
        (tmp_path / "a.csv").write_text("url,text,a,b,sum\n" + "".join(lines))
        result = vltk("fetch", *shlex.split(ACCEPTED), "--allow-private", cwd=tmp_path)
    assert "defaults are not" not in result.stderr
    columns = ["width", "height", "failure", "caption", "a", "md5"]
    assert [list(row.values()) for row in Artifact.open(tmp_path / "out").index(columns).to_pylist()] == [
        [256, 256, None, "photo 0", "00", sums[0]],
        [48, 32, None, "photo 1", "01", sums[1]],
        [None, None, "filtered", "photo 2", "02", sums[2]],
    ]


@pytest.mark.parametrize("flag", REFUSED)
def test_a_flag_that_does_not_apply_is_refused_by_name(flag):
    with pytest.raises(UsageError, match=f"^{flag.split()[0]} .* does not apply"):
        translate(["list.txt", *flag.split()])


def test_the_command_says_that_its_defaults_differ_and_refuses_with_status_2(vltk, tmp_path):
    result = vltk("fetch", "--url_list", "shapes", status=1, cwd=tmp_path)
    assert "defaults are not img2dataset's" in result.stderr and "shapes does not exist" in result.stderr
    assert "--thread_count 8 does not apply" in vltk("fetch", "--thread_count=8", status=2).stderr


def test_a_switch_does_not_swallow_the_source():
    assert translate(["--skip-reencode", "photos", "--", "--url_list"]) == [
        *("--skip-reencode", "photos", "--", "--url_list")
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"resize_mode": "crop"},
        {"encode_quality": 0},
        {"max_aspect_ratio": 0.5},
        {"compute_hash": "crc"},
        {"keep_mismatches": True},
        {"save_additional_columns": "width"},
        {"blur_column": "faces"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options)).replace("_", "-")):
        fetch(**options)


def test_each_choice_makes_a_dataset_of_its_own_and_a_default_does_not(folder):
    choices = [{}, {"resize_mode": "border"}, {"encode_quality": 50}, {"compute_hash": "md5"}]
    plain, border, rough, _ = paths = [fetch(folder, image_size=64, **options) for options in choices]
    assert len(set(paths)) == 4
    assert fetch(folder, image_size=64, encode_quality=95, enlarge=False, min_image_size=0) == plain
    assert {(row["width"], row["height"]) for row in index(border)} == {(64, 64)}
    assert index(rough)[0]["jpg_size"] < index(plain)[0]["jpg_size"]


def test_a_strict_filter_is_no_reason_to_stop_early(tmp_path):
    files = {f"{n:03d}.jpg": picture() for n in range(250)} | {"last.jpg": picture(size=(80, 80))}
    folder = make_folder(tmp_path / "folder", files)
    counts = Artifact.open(fetch(folder, min_image_size=64, workers=1)).manifest.counts
    assert (counts["success"], counts["failures"]) == (1, {"filtered": 250})
    with pytest.raises(VltkError, match="loosen that filter"):
        fetch(folder, min_image_size=100, workers=1)


@pytest.mark.parametrize(
    ("mode", "labels", "boxes"),
    [
        ("center_crop", ["b"], [[0.25, 0, 1, 0.5]]),
        ("border", ["a", "b"], [[0, 0.25, 0.2, 0.5], [0.375, 0.25, 0.875, 0.5]]),
    ],
)
def test_boxes_follow_a_crop_or_a_border(tmp_path, mode, labels, boxes):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 80, "height": 40}],
        "categories": [{"id": name, "name": name} for name in "ab"],
        "annotations": [
            {"image_id": 1, "category_id": "a", "bbox": [0, 0, 16, 20]},
            {"image_id": 1, "category_id": "b", "bbox": [30, 0, 40, 20]},
        ],
    }
    folder = make_folder(tmp_path / "in", {"a.jpg": picture(size=(80, 40)), "b.json": json.dumps(document)})
    (row,) = table(fetch(folder, boxes=folder / "b.json", image_size=20, resize_mode=mode), "boxes")
    assert row["labels"] == labels and np.allclose(row["boxes"], boxes)


def test_an_image_whose_bytes_have_changed_is_dropped_or_kept_by_choice(folder, tmp_path):
    hashes = [hashlib.sha256(picture(0)).hexdigest().upper(), hashlib.md5(picture(1)).hexdigest(), "n/a"]
    (tmp_path / "list.csv").write_text("file,sum\n" + "".join(f"{n}.jpg,{hashes[n]}\n" for n in range(3)))
    (folder / "1.jpg").write_bytes(picture(1, comment="the same picture"))
    options = {"captions": tmp_path / "list.csv", "verify_hash": "sum"}
    assert [row["failure"] for row in index(fetch(folder, **options))] == [None, "hash_mismatch", "bad_row"]
    kept = Artifact.open(fetch(folder, keep_mismatches=True, **options)).stored(["hash_matches"])
    assert kept["hash_matches"].to_pylist() == [True, False]


def test_extra_columns_keep_their_types_in_every_shard_and_revision(folder, tmp_path):
    columns = {
        "score": [None] * 17 + [float("nan"), 0.5, 1.0],
        "NSFW": [True, False] * 10,
        "stars": list(range(20)),
        "phash": pa.array([1] * 19 + [2**64 - 1], pa.uint64()),
        "tags": [["é", "b"]] * 20,
    }
    pq.write_table(pa.table({"file": [f"{n}.jpg" for n in range(20)], **columns}), tmp_path / "list.parquet")
    options = {"captions": tmp_path / "list.parquet", "save_additional_columns": list(columns)}
    fetch(folder, limit=3, **options)
    dataset = Artifact.open(fetch(folder, **options))
    last = {"score": 1.0, "NSFW": False, "stars": 19, "phash": str(2**64 - 1), "tags": '["é", "b"]'}
    rows = dataset.index(list(columns))
    assert list(map(str, rows.schema.types)) == ["double", "bool", "int64", "string", "string"]
    assert rows.to_pylist()[-1] == last and rows["score"].null_count == 18
    assert json.loads(list(dataset.shards[-1].members("json"))[-1][1]).items() > last.items()


def test_every_rows_boxes_are_blurred_and_an_image_with_unreadable_boxes_is_not_stored(folder, tmp_path):
    text = (
        'file,faces\n0.jpg,"[[0, 0, 0.4, 1]]"\n0.jpg,"[[0.6, 0, 1, 1]]"\n1.jpg,[]\n2.jpg,"[[4, 4, 20, 20]]"\n'
    )
    (tmp_path / "list.csv").write_text(text)
    path = fetch(folder, captions=tmp_path / "list.csv", blur_column="faces")
    assert [row["failure"] for row in index(path)] == [None, None, "bad_row"]
    (_, blurred), (_, untouched) = Artifact.open(path).shards[0].members("jpg")
    change = np.abs(decode_image(blurred).astype(int) - decode_image(picture(0)))
    assert min(change[:, :16].mean(), change[:, -16:].mean()) > 5 and untouched == picture(1)


@pytest.mark.parametrize("cell", [[[0, 0.00001, 0.5, 1]], "[[0. 1.e-05 0.5 1.]]", "(0, .00001, 0.5, 1)"])
def test_boxes_as_programs_print_them(cell):
    assert as_boxes(cell) == [[0, 0.00001, 0.5, 1]]


@pytest.mark.parametrize("cell", ["[0, 0, 1]", "[[0.5, 0, 0.2, 1]]", [[0, 0, float("nan"), 1]], "yes"])
def test_what_is_not_boxes_is_refused(cell):
    with pytest.raises(BadCell):
        as_boxes(cell)


@pytest.mark.parametrize("extension", ["png", "webp"])
def test_images_are_stored_in_the_format_asked_for(vltk, folder, extension):
    path = Path(vltk("fetch", folder, "--encode_format", extension).stdout.strip())
    with tarfile.open(path / "00000.tar") as tar:
        stored = tar.extractfile(f"000000000.{extension}").read()
    assert Image.open(io.BytesIO(stored)).format == extension.upper()
    assert next(Artifact.open(path).shards[0].members("jpg"))[1] == stored
    error = np.abs(decode_image(stored).astype(int) - decode_image(picture(0))).mean()
    assert error == 0 if extension == "png" else error < 4


@pytest.mark.parametrize(
    "options", [{"encode_format": "gif"}, {"encode_format": "png", "encode_quality": 80}]
)
def test_a_format_or_quality_that_cannot_be_had_is_refused(folder, options):
    with pytest.raises(UsageError, match="--encode-"):
        fetch(folder, **options)
