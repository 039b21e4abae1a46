"""`fetch` on local sources, and the rules that hold for every source."""

import errno
import hashlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter, namedtuple

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import ExifTags, Image

from tests.conftest import VLTK
from tests.servers import picture, serve
from vltk.cli import main
from vltk.errors import UsageError, VltkError
from vltk.media.images import decode_image, encode_jpeg
from vltk.sources import flickr8k
from vltk.stages.fetch import fetch, holdout, pictures
from vltk.stages.inspect import inspect
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact


def index(path):
    return Artifact.open(path).index().to_pylist()


def table(path, name):
    return Artifact.open(path).table(name).to_pylist()


def captions_by_url(path):
    urls = {row["key"]: row["url"] for row in index(path)}
    found = {}
    for row in table(path, "captions"):
        found.setdefault(urls[row["media"][0]], []).append(row["caption"])
    return found


def shard_files(path):
    files = [file for file in path.rglob("*") if file.is_file() and file.name not in ("vltk.json", ".lock")]
    return {file.relative_to(path): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def make_folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture
def photos(tmp_path):
    """`photos(n)` is a folder of n different pictures."""
    return lambda count, first=0: make_folder(
        tmp_path / f"photos{first}", {f"{n:03d}.jpg": picture(first + n) for n in range(count)}
    )


def test_the_command_prints_only_the_path_and_stock_libraries_read_the_result(vltk):
    result = vltk("fetch", "--limit", 20)
    (path,) = result.stdout.splitlines()
    assert result.stderr.index("of disk") < result.stderr.index("Stored 20 of 20 images (train 18, val 2)")
    dataset = Artifact.open(path)
    tars = [str(shard.tar_path) for shard in dataset.shards]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode("pil"))
    rows = index(path)
    assert [sample["__key__"] for sample in samples] == [row["key"] for row in rows]
    for sample, row in zip(samples, rows, strict=True):
        assert sample["jpg"].size == (row["width"], row["height"]) == (128, 128)
        assert sample["txt"] == row["caption"] == sample["json"]["captions"][0]
        assert sample["json"]["split"] == row["split"]
    assert len({row["id"] for row in table(path, "captions")}) == 100
    assert all(
        len(row["boxes"]) == len(row["labels"]) == len(row["attributes"]) for row in table(path, "boxes")
    )


def test_fetching_never_imports_torch(tmp_path):
    with serve({"/a.jpg": picture()}) as server:
        (tmp_path / "urls.txt").write_text(f"{server.url}/a.jpg\n")
        command = [sys.executable, "-X", "importtime", "-m", "vltk", "fetch", "urls.txt", "--allow-private"]
        imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "aiohttp" in imports and "torch" not in imports


def test_the_seed_decides_the_scenes():
    first, other = ({row["sha256"] for row in index(fetch(limit=10, seed=seed))} for seed in (0, 1))
    assert len(first | other) == 20
    assert fetch(limit=10) == fetch(limit=10, seed=0)


def test_a_raised_limit_adds_shards_and_changes_none(photos, tmp_path):
    folder = photos(90)
    path = fetch(folder, limit=40)
    before, fingerprint = shard_files(path), Artifact.open(path).fingerprint
    assert fetch(folder, workers=1) == path
    assert shard_files(path).items() > before.items()
    assert Artifact.open(path).revision == 2 and Artifact.open(path).at(1).fingerprint == fingerprint
    direct = fetch(folder, output=tmp_path / "direct")
    columns = ["key", "url", "split", "sha256"]
    assert Artifact.open(path).index(columns) == Artifact.open(direct).index(columns)
    assert fetch(folder, limit=500) == path and Artifact.open(path).revision == 2


def test_a_lower_limit_never_gives_more_rows():
    large = fetch(limit=30)
    small = fetch(limit=10)
    assert (len(index(large)), len(index(small))) == (30, 10)
    assert fetch(limit=10) == small
    with pytest.raises(UsageError, match="already has 30 rows"):
        fetch(limit=10, output=large)


def test_kills_at_any_moment_lose_and_double_nothing(tmp_path):
    expected = shard_files(fetch(limit=600, workers=1))
    out, rng, kills = tmp_path / "out", random.Random(0), 0
    while kills < 4:
        written = len(list(out.glob("*.parquet")))
        command = [*VLTK, "fetch", "--limit", "600", "--workers", str(1 + kills % 2), "-o", out]
        process = subprocess.Popen(command, stderr=subprocess.PIPE)
        while process.poll() is None and len(list(out.glob("*.parquet"))) == written:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.01))
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=10)  # returns once the workers have gone too
        if process.returncode == 0:
            break
        kills += 1
    assert kills
    assert shard_files(fetch(limit=600, output=out, workers=2)) == expected


def test_a_deleted_shard_is_made_again():
    path = fetch(limit=40)
    before = shard_files(path)
    (path / "00001.tar").unlink()
    assert shard_files(fetch(limit=40)) == before


def test_a_bug_is_raised_and_finishes_no_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "prepare_image", lambda data, *how: data.missing)
    with pytest.raises(AttributeError):
        fetch(limit=10, output=tmp_path / "out")
    assert not list(tmp_path.glob("out/*.parquet"))


def test_what_cannot_fit_is_refused_with_a_limit_that_does(workspace, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(400_000))
    with pytest.raises(VltkError, match=r"--limit \d+") as caught:
        fetch()
    assert not workspace.exists()
    path = fetch(limit=int(str(caught.value).split("--limit ")[1].split(",")[0]))
    assert 150_000 < sum(file.stat().st_size for file in path.glob("*.tar")) < 400_000


def test_a_full_disk_is_one_sentence_and_leaves_a_folder_that_resumes(tmp_path, monkeypatch, capfd):
    expected, out, write = shard_files(fetch(limit=64)), tmp_path / "out", pq.write_table

    def write_until_full(table, path, **options):
        if "00002" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(table, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(pq, "write_table", write_until_full)
        with pytest.raises(SystemExit, match="1"):
            main(["fetch", "--limit", "64", "--workers", "1", "-o", str(out)])
        assert "free some space" in capfd.readouterr().err.splitlines()[-1]
        assert "incomplete" in verify(out)[0]
        patch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(100_000))
        with pytest.raises(VltkError, match="is free at") as caught:
            fetch(limit=64, output=out)
        assert "--limit" not in str(caught.value)  # a lower one would be refused
    assert shard_files(fetch(limit=64, output=out)) == expected


def test_a_disk_that_really_fills_up(tmp_path):
    """A small tmpfs where the system lets a user mount one, and elsewhere a limit on the size of files."""
    noise = np.random.default_rng(0).integers(0, 256, (40, 160, 160, 3), np.uint8)
    small = {f"{n:02d}.jpg": picture(n) for n in range(16)}  # which mislead the estimate
    folder = make_folder(
        tmp_path / "in", small | {f"x{n}.jpg": encode_jpeg(pixels) for n, pixels in enumerate(noise)}
    )
    (tmp_path / "disk").mkdir()
    shell, fill = ["unshare", "-Urm", "sh", "-c"], "mount -t tmpfs -o size=700k none disk"
    can_mount = shutil.which("unshare") and not subprocess.run([*shell, fill], cwd=tmp_path).returncode
    if not can_mount:
        shell, fill = ["sh", "-c"], "ulimit -f 250"
    script = f'{fill}; "$@"; echo $?; cp -R disk/out out'
    command = [
        *shell,
        script,
        "sh",
        *VLTK,
        "fetch",
        "in",
        "--split",
        "val",
        "--workers",
        "1",
        "-o",
        "disk/out",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "1\n" and "Traceback" not in result.stderr
    assert ("free some space" if can_mount else "File too large") in result.stderr.splitlines()[-1]
    out = tmp_path / "out"
    assert (out / "00000.parquet").exists() and "incomplete" in verify(out)[0]
    resumed, whole = (fetch(folder, split="val", output=path, workers=1) for path in (out, None))
    assert shard_files(resumed) == shard_files(whole)


def test_a_killed_runs_scratch_file_is_cleared_by_the_next(tmp_path, monkeypatch):
    code = "import os; from vltk.stages.fetch import fetch, shards\n"
    code += "shards.Draft.write = lambda *given: os._exit(9); fetch(limit=3)"
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9 and list(
        tmp_path.glob("vltk-hosts-*")
    )
    fetch(limit=3)
    assert not list(tmp_path.glob("vltk-hosts-*"))


def test_tars_are_indexed_in_place_and_take_no_other_options(tmp_path):
    tar = shutil.copy(fetch(limit=12) / "00000.tar", tmp_path / "theirs.tar")
    assert len(index(path := fetch(tar))) == 12 and inspect(tar)["path"] == str(path) and verify(tar) == []
    with pytest.raises(UsageError, match="indexed as they are"):
        fetch(tar, image_size=64)
    tar.unlink()
    assert "theirs.tar, which is gone" in verify(path)[0]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.tsv"], 1, "missing.tsv does not exist"),
        (["flikr8k"], 2, "did you mean 'flickr8k'"),
        (["cc3m", "--from", "missing.tsv"], 1, "missing.tsv does not exist"),
        (["flickr8k", "--from", "broken"], 1, "has no Flickr8k.token.txt"),
        (["flickr8k", "--from", "broken/a.jpg"], 2, "neither a folder nor a zip file"),
        (["broken/a.jpg", "--encoding", "hex"], 2, "Unknown --encoding 'hex'"),
        (["broken"], 1, "no usable image"),
        (["shapes", "--captions", "broken/a.jpg"], 2, "--captions does not apply"),
        (["shapes", "--split", "test"], 2, "Unknown split 'test'"),
    ],
)
def test_bad_input_gets_one_sentence(vltk, tmp_path, arguments, status, message):
    make_folder(tmp_path / "broken", {"a.jpg": "not a picture"})
    result = vltk("fetch", *arguments, status=status, cwd=tmp_path)
    assert result.stdout == "" and message in result.stderr.splitlines()[-1]


def test_a_folder_with_text_beside_its_images(tmp_path, capfd):
    files = {"v2.0 cat.JPG": picture(1), "v2.0 cat.txt": "\ufeffa cat\r\n\r\nun café\r\n", ".DS_Store": "x"}
    files |= {
        "in/b.png": picture(2, (900, 600), "PNG"),
        "in/b.png.txt": "b",
        "c.webp": picture(3, format="WEBP"),
    }
    files |= {"cut.jpg": picture(4, (400, 300))[:2000], "cut.txt": "lost", "._c.webp": "x"}
    path = fetch(make_folder(tmp_path / "folder", files), image_size=100)
    assert captions_by_url(path) == {"v2.0 cat.JPG": ["a cat", "un café"], "in/b.png": ["b"]}
    rows = {row["url"]: row for row in index(path)}
    assert [name for name in rows if rows[name]["failure"]] == ["cut.jpg"] and len(rows) == 4
    sizes = [rows["in/b.png"][name] for name in ("width", "height", "original_width", "original_height")]
    assert sizes == [150, 100, 900, 600]
    assert rows["in/b.png"]["sha256"] == hashlib.sha256(files["in/b.png"]).hexdigest()
    told = capfd.readouterr().err
    assert "such as c.webp" in told and "corrupt_image" in told


def test_rows_find_their_files_and_the_rest_is_reported(tmp_path, capfd):
    names = ["a.jpg", "sub/B.jpg", "000042.jpg", "x/twin.jpg", "y/twin.jpg", "extra.jpg"]
    folder = make_folder(tmp_path / "folder", {name: picture(n) for n, name in enumerate(names)})
    rows = ["gone.jpg", "../outside.jpg", "./a.jpg", "b.JPG", "42", "C:\\me\\a.jpg", "twin.jpg", "x/twin.jpg"]
    text = "file,caption\n" + "".join(f"{name},row {n}\n" for n, name in enumerate(rows))
    make_folder(tmp_path, {"captions.csv": text, "outside.jpg": picture()})
    assert all(
        row["status"] == "success"
        for row in index(fetch(folder, captions=tmp_path / "captions.csv", limit=2))
    )
    path = fetch(folder, captions=tmp_path / "captions.csv")
    expected = {
        "a.jpg": ["row 2", "row 5"],
        "sub/B.jpg": ["row 3"],
        "000042.jpg": ["row 4"],
        "x/twin.jpg": ["row 7"],
    }
    assert captions_by_url(path) == expected
    failures = {row["url"]: row["failure"] for row in index(path) if row["failure"]}
    assert failures == {"gone.jpg": "missing_file", "../outside.jpg": "missing_file", "twin.jpg": "bad_row"}
    assert "2 images, such as extra.jpg" in capfd.readouterr().err


def test_rows_for_another_folder_do_not_lend_their_captions(tmp_path):
    text = "file,caption\ndogs/1.jpg,a dog\ncats/1.jpg,a cat\n"
    make_folder(tmp_path, {"cats/1.jpg": picture(1), "dogs/1.jpg": picture(2), "all.csv": text})
    with pytest.raises(VltkError, match=r"dogs/1.jpg and cats/1.jpg could both mean 1.jpg"):
        fetch(tmp_path / "cats", captions=tmp_path / "all.csv")


@pytest.mark.parametrize("above", ["", "images/"])
def test_folders_named_for_splits_keep_their_images_apart(tmp_path, above):
    names = [above + name for name in ("train2017/a.jpg", "Val/cats/b.jpg", "test/c.jpg", "contest/d.jpg")]
    path = fetch(make_folder(tmp_path / "folder", {name: picture(n) for n, name in enumerate(names)}))
    assert {row["url"]: row["split"] for row in index(path)} == dict(
        zip(names, ["train", "val", "test", "train"], strict=True)
    )


@pytest.mark.parametrize(
    ("folders", "is_named"),
    [("train test_tubes", True), ("train Test", False), ("a test", False)],
)
def test_a_folder_that_only_looks_like_a_split_is_named(tmp_path, capsys, folders, is_named):
    files = {f"{name}/a.jpg": picture(n) for n, name in enumerate(folders.split())}
    fetch(make_folder(tmp_path / "folder", files), workers=1)
    assert (f"{folders.split()[1]}/ is no split" in capsys.readouterr().err) == is_named


@pytest.mark.parametrize(
    "folders",
    ["training validation testing", "train validation_set test_images", "images_train Validation TestSet"],
)
def test_splits_are_kept_apart_as_people_name_their_folders(tmp_path, folders):
    files = {f"{name}/a.jpg": picture(n) for n, name in enumerate(folders.split())}
    path = fetch(make_folder(tmp_path / "folder", files), workers=1)
    found = {row["url"]: row["split"] for row in index(path)}
    assert found == dict(zip(files, ["train", "validation", "test"], strict=True))
    assert Artifact.open(path).manifest.options["splits"] == ["test", "train", "validation"]


def test_questions_get_a_table(photos, tmp_path):
    records = [{"image": "000.jpg", "question": "Who?", "answers": ["me", 2]}] * 2
    (tmp_path / "qa.json").write_text(json.dumps(records))
    path = fetch(photos(1), captions=tmp_path / "qa.json")
    assert [(row["question"], row["answers"]) for row in table(path, "qa")] == [("Who?", ["me", "2"])] * 2
    assert Artifact.open(path).table_names() == ["qa"]


def test_a_changed_folder_is_noticed_and_a_moved_one_is_not(photos, tmp_path):
    folder = photos(3)
    path = fetch(folder, output=folder / "out")
    moved = folder.rename(tmp_path / "moved")
    assert fetch(moved, output=moved / path.name) == moved / path.name
    (moved / "000.jpg").write_bytes(picture(99))
    with pytest.raises(UsageError, match=r"source has changed.*--update"):
        fetch(moved, output=moved / path.name)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS refuses such names")
def test_a_file_name_that_is_not_utf8(tmp_path):
    folder = make_folder(tmp_path / "folder", {os.fsdecode(b"caf\xe9.jpg"): picture()})
    assert [row["status"] for row in index(fetch(folder))] == ["success"]


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_a_few_images_still_hold_one_out(photos, first):
    assert set(Artifact.open(fetch(photos(4, first))).manifest.counts["splits"]) == {"train", "val"}


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_one_is_held_out_of_a_few_that_come_late_or_with_a_long_captions_file(photos, tmp_path, first):
    folder = photos(3, first)
    fetch(folder, limit=1)
    assert "val" in Artifact.open(fetch(folder)).manifest.counts["splits"]
    (tmp_path / "all.tsv").write_text("".join(f"{n:03d}.jpg\ta photo\n" for n in range(150)))
    assert "val" in Artifact.open(fetch(folder, captions=tmp_path / "all.tsv")).manifest.counts["splits"]


def test_rows_without_files_need_no_disk_and_do_not_thin_what_is_held_out(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_IMAGES", 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(2_000_000))
    (tmp_path / "all.tsv").write_text("".join(f"{n:03d}.jpg\ta photo\n" for n in range(2000)))
    path = fetch(photos(200), captions=tmp_path / "all.tsv", workers=1)
    assert 10 <= Artifact.open(path).manifest.counts["splits"]["val"] <= 30


def test_mending_a_shard_keeps_the_one_image_that_was_held_out(photos):
    folder = photos(3)
    path = fetch(folder)
    before = shard_files(path)
    assert all(holdout.draw(row["sha256"]) > holdout.SHARE for row in index(path))
    (path / "00000.parquet").unlink()
    assert shard_files(fetch(folder)) == before


def test_a_copy_shares_its_split_even_as_the_share_held_out_falls(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_IMAGES", 15)
    folder = make_folder(tmp_path / "folder", {f"{n:03d}.jpg": picture(n % 150) for n in range(450)})
    assert 8 <= Artifact.open(fetch(folder, limit=150, workers=1)).manifest.counts["splits"]["val"] <= 24
    path = fetch(folder, workers=1)
    assert len({(row["sha256"], row["split"]) for row in index(path)}) == 150
    assert len({row["key"] for row in index(path)}) == 450


def test_groups_stay_together(photos, tmp_path):
    (tmp_path / "list.csv").write_text(
        "file,text,clip\n" + "".join(f"{n:03d}.jpg,a b,{n % 3}\n" for n in range(120))
    )
    path = fetch(photos(120), captions=tmp_path / "list.csv", group_by="clip", workers=1)
    assert sorted(split for _, split in {(row["group"], row["split"]) for row in index(path)}) == [
        "train",
        "train",
        "val",
    ]
    assert Counter(row["split"] for row in table(path, "captions")) == {"train": 80, "val": 40}


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_boxes_drawn_on_a_sideways_file_turn_with_it(tmp_path, orientation):
    image, file, exif = Image.new("RGB", (80, 40), "white"), io.BytesIO(), Image.Exif()
    image.paste("black", (8, 4, 32, 16))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file, "PNG", exif=exif)
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 80, "height": 40}],
        "categories": [{"id": 9, "name": "spot"}],
        "annotations": [{"image_id": 1.0, "category_id": 9, "bbox": [8, 4, 24, "12"], "iscrowd": "0"}],
    }
    folder = make_folder(tmp_path / "folder", {"a.png": file.getvalue(), "boxes.json": json.dumps(document)})
    path = fetch(folder, boxes=folder / "boxes.json")
    ((row, jpeg),) = Artifact.open(path).shards[0].members("jpg")
    ys, xs = np.nonzero(decode_image(jpeg)[..., 0] < 128)
    seen = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) / ([row["width"], row["height"]] * 2)
    assert table(path, "boxes")[0]["boxes"] == [pytest.approx(seen.tolist())]


def test_real_coco_captions_and_boxes(test_data):
    files = [test_data / f"coco-mini/annotations/{kind}_val2017.json" for kind in ("captions", "instances")]
    path = fetch(test_data / "coco-mini/val2017", captions=files[0], boxes=files[1], workers=1)
    captions, instances = (json.loads(file.read_text()) for file in files)
    ids = {row["key"]: int(row["source_id"]) for row in index(path)}
    assert Counter((ids[row["media"][0]], row["caption"]) for row in table(path, "captions")) == Counter(
        (entry["image_id"], entry["caption"].strip()) for entry in captions["annotations"]
    )
    boxes = {ids[row["media"][0]]: row for row in table(path, "boxes")}
    assert sum(len(row["boxes"]) for row in boxes.values()) == sum(
        not a["iscrowd"] for a in instances["annotations"]
    )
    first = instances["annotations"][0]
    image = next(image for image in instances["images"] if image["id"] == first["image_id"])
    x, y, width, height = first["bbox"]
    pixels = np.array(boxes[image["id"]]["boxes"][0]) * ([image["width"], image["height"]] * 2)
    assert pixels == pytest.approx([x, y, x + width, y + height], abs=0.01)


def test_real_flickr8k_under_a_limit_keeps_its_splits_and_captions(test_data):
    folder = test_data / "flickr8k"
    path = fetch("flickr8k", from_=folder, limit=20)
    dev = (folder / "Flickr_8k.devImages.txt").read_text().split()
    assert [row["split"] == "dev" for row in index(path)] == [
        f"{row['source_id']}.jpg" in dev for row in index(path)
    ]
    assert Artifact.open(path).manifest.counts["splits"] == {"train": 18, "dev": 2}
    lines = [line.split("\t") for line in (folder / "Flickr8k.token.txt").read_text().splitlines()]
    for url, captions in captions_by_url(path).items():
        assert captions == [caption.strip() for name, caption in lines if url.endswith(name[:-2])]


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_flickr8k_from_its_zips_near_and_far(tmp_path, monkeypatch):
    texts = {
        "Flickr8k.token.txt": "".join(f"{n}.jpg#{k}\tphoto {n} text {k}\n" for n in range(5) for k in (0, 1))
    }
    texts |= {
        f"Flickr_8k.{split}Images.txt": f"{n}.jpg\n" for n, split in enumerate(["train", "dev", "test"])
    }
    images = {f"Flicker8k_Dataset/{n}.jpg": picture(n) for n in range(4)} | {"__MACOSX/._0.jpg": "x"}
    zips = {"Flickr8k_text.zip": zipped(texts), "Flickr8k_Dataset.zip": zipped(images)}
    monkeypatch.setenv("VLTK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(flickr8k, "ZIP_BYTES", 1000)
    monkeypatch.setattr(
        flickr8k, "ZIPS", {name: hashlib.md5(data).hexdigest() for name, data in zips.items()}
    )
    with serve({f"/{name}": data for name, data in zips.items()}) as mirror:
        monkeypatch.setattr(flickr8k, "MIRROR", mirror.url)
        fetch("flickr8k", limit=10, dry_run=True)
        assert mirror.paths == []
        far = fetch("flickr8k", limit=10)
        assert [row["url"] for row in index(fetch("flickr8k", split="val", limit=10))] == [
            "Flicker8k_Dataset/1.jpg"
        ]
        assert len(mirror.paths) == 2
    assert [(row["source_id"], row["split"]) for row in index(far)] == [
        ("0", "train"),
        ("1", "dev"),
        ("2", "test"),
    ]
    other = zipped({f"{n}.jpg": picture(n + 50) for n in range(9)})
    folder = make_folder(tmp_path / "zips", zips | {"flickr30k.zip": other})
    for origin in (folder, folder / "Flickr8k_text.zip"):
        assert shard_files(fetch("flickr8k", from_=origin)) == shard_files(far)


def test_flickr8k_names_match_in_any_case_and_an_emptied_split_is_refused(tmp_path):
    files = {"a.jpg": picture(), "Flickr8k.token.txt": "A.JPG#0\tone\na.jpg#1\ttwo\n"}
    folder = make_folder(tmp_path / "copy", files | {"Flickr_8k.trainImages.txt": "a.jpg\n"})
    assert captions_by_url(fetch("flickr8k", from_=folder)) == {"a.jpg": ["one", "two"]}
    with pytest.raises(VltkError, match=r"devImages\.txt .* names no photo"):
        fetch("flickr8k", from_=make_folder(folder, {"Flickr_8k.devImages.txt": ""}))


def test_a_box_that_is_not_numbers_is_refused(photos, tmp_path):
    (tmp_path / "boxes.json").write_text(
        '{"images": [], "categories": [], "annotations": [{"image_id": 1, "bbox": [NaN, 0, 1, 1]}]}'
    )
    with pytest.raises(VltkError, match=r"a bbox is \[nan"):
        fetch(photos(1), boxes=tmp_path / "boxes.json")


def test_text_survives_an_ascii_locale(vltk, tmp_path):
    make_folder(tmp_path / "cafés", {"é.jpg": picture(), "é.txt": "un café", "ñ.jpg": "not a picture"})
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    path = vltk("fetch", tmp_path / "cafés", env=ascii_locale).stdout.strip()
    assert list(captions_by_url(path).values()) == [["un café"]]
