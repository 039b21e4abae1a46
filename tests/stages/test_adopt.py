import gzip
import hashlib
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.foreign import captions_by, photo, write_members, write_photos, write_samples
from tests.servers import serve
from vltk.errors import UsageError, VltkError
from vltk.stages import adopt as adopt_module
from vltk.stages.adopt import adopt, is_foreign, open_data
from vltk.stages.fetch import fetch
from vltk.stages.fetch.records import VIDEO_INDEX
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples


def pictures(dataset):
    samples = Samples(dataset, ["jpg"], ["source_key"])
    data = [bytes(members["jpg"]) for members in samples.read(np.arange(len(samples)))]
    return dict(zip(samples.columns["source_key"].to_pylist(), data, strict=True))


def column(dataset, name, by="source_key"):
    return {row[by]: row[name] for row in dataset.index([by, name]).to_pylist()}


def listing(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


def test_tars_are_read_where_they_lie(tmp_path):
    members = {
        "a": {"jpg": photo(1), "txt": "a dog", "cls": 3},
        "deep/er/b": {"png": photo(2, (40, 50), "PNG"), "json": {"caption": "a cat", "similarity": 1}},
        "c": {"webp": photo(3, format="WEBP"), "txt": "one\r\ntwo\n", "json": {"similarity": 0.25, "id": 7}},
        "d": {"jpg": photo(4), "txt": "a line\nbreak", "json": {"caption": "a line\nbreak"}},
        "e": {"jpeg": photo(5), "json": {"captions": ["x", "y"], "similarity": "n/a"}},
        "long" * 40: {"jpg": photo(6), "txt": "\ufeffé"},
    }
    write_samples(tmp_path / "tars/0.tar", members)
    before = listing(tmp_path / "tars")
    dataset = open_data(tmp_path / "tars", "dataset")

    assert pictures(dataset) == {key: next(iter(sample.values())) for key, sample in members.items()}
    assert captions_by("source_key", dataset) == {
        "a": ["a dog"],
        "deep/er/b": ["a cat"],
        "c": ["one", "two"],
        "d": ["a line\nbreak"],
        "e": ["x", "y"],
        "long" * 40: ["é"],
    }
    assert (column(dataset, "width")["deep/er/b"], column(dataset, "height")["deep/er/b"]) == (40, 50)
    assert column(dataset, "sha256")["a"] == hashlib.sha256(photo(1)).hexdigest()
    assert (column(dataset, "source_id")["c"], column(dataset, "source_id")["a"]) == ("7", "a")
    assert listing(tmp_path / "tars") == before
    assert dataset.shards[0].tar_path.stat().st_size == 1024
    assert verify(dataset.path) == []


def test_members_find_their_samples_whatever_their_names_and_order(tmp_path):
    images = [
        "v2.0 cat.jpg",
        "v2.1 dog.JPG",
        "./p.jpg",
        "p.depth.png",
        "q.input.jpg",
        "r.jpg",
        "s.1.jpg",
        "s.2.jpg",
    ]
    texts = {
        "v2.1 dog.txt": "dog",
        "v2.0 cat.txt": "cat",
        "p.txt": "p",
        "q.output.txt": "q",
        "r.jpg.txt": "r",
    }
    members = [(name, photo(n)) for n, name in enumerate(images)] + list(texts.items())
    members += [("._r.jpg", b"resource fork"), ("v2.2 lost.txt", "no picture")]
    dataset = open_data(write_members(tmp_path / "a.tar", members))
    assert captions_by("source_key", dataset) == {
        **{"v2.0 cat": ["cat"], "v2.1 dog": ["dog"], "p": ["p"], "q.input": ["q"], "r": ["r"]},
        **{"s.1": [], "s.2": []},
    }
    assert pictures(dataset)["p"] == photo(2)
    assert dataset.manifest.counts["failures"] == {"missing_file": 1}


def test_equal_keys_stay_apart(tmp_path):
    write_members(
        tmp_path / "0.tar", [("k.jpg", photo(0)), ("k.txt", "0"), ("k.jpg", photo(1)), ("k.txt", "1")]
    )
    write_members(tmp_path / "1.tar", [("k.jpg", photo(2)), ("k.txt", "2")])
    expected = {hashlib.sha256(photo(n)).hexdigest(): [str(n)] for n in range(3)}
    assert captions_by("sha256", open_data(tmp_path / "{0,1}.tar")) == expected


def test_a_bad_sample_costs_its_row(tmp_path):
    members = [("ok.jpg", photo(0)), ("ok.txt", "fine"), ("page.jpg", "<html>"), ("half.jpg", photo(1)[:900])]
    members += [
        ("json.jpg", photo(2)),
        ("json.json", "{"),
        ("latin.jpg", photo(3)),
        ("latin.txt", b"caf\xe9"),
    ]
    dataset = open_data(write_members(tmp_path / "a.tar", members))
    expected = {
        "ok": None,
        "page": "not_image",
        "half": "corrupt_image",
        "json": "bad_row",
        "latin": "bad_row",
    }
    assert column(dataset, "failure") == expected


def test_a_cut_anywhere_is_reported_and_keeps_what_came_before(tmp_path):
    whole = write_photos(tmp_path / "whole.tar", range(5)).read_bytes()
    third = whole.index(b"0002.jpg")
    for cut in range(third, whole.index(b"0003.jpg") + 512, 384):
        (tmp_path / f"{cut}.tar").write_bytes(whole[:cut])
        dataset = open_data(tmp_path / f"{cut}.tar")
        assert dataset.manifest.counts["failures"] == {"truncated": 1}
        found = captions_by("source_key", dataset)
        assert "0000" in found
        assert all(texts == [f"photo number {int(key)}"] for key, texts in found.items())


def test_what_cannot_be_read_is_refused_with_its_cure(tmp_path):
    tar = write_photos(tmp_path / "a.tar", range(2))
    for name in ("b.tar.gz", "c.tar"):
        (tmp_path / name).write_bytes(gzip.compress(tar.read_bytes()))
        with pytest.raises(UsageError, match="gunzip"):
            open_data(tmp_path / name)
    with pytest.raises(VltkError, match=r"no image or video.*npy, cls"):
        open_data(write_members(tmp_path / "d.tar", [("a.npy", b"1"), ("a.cls", b"1")]))
    with pytest.raises(VltkError, match=r"z\.tar does not exist \(1 of the 2"):
        open_data(tmp_path / "{a,z}.tar")
    with pytest.raises(UsageError, match="needs a model"):
        open_data(tar, "model")
    with pytest.raises(VltkError, match=r"No sample.*not_image"):
        open_data(write_members(tmp_path / "e.tar", [("a.jpg", b"1")]))


def test_folders_of_photos_and_artifacts_are_not_foreign(tmp_path):
    write_photos(tmp_path / "coco/val.tar", range(2))
    assert is_foreign(tmp_path / "coco")
    (tmp_path / "coco/val").mkdir()
    (tmp_path / "coco/val/a.jpg").write_bytes(photo(0))
    assert not is_foreign(tmp_path / "coco")
    assert not is_foreign(adopt(tmp_path / "coco/val.tar"))


def test_a_pattern_equals_its_expansion_and_is_indexed_once(tmp_path, monkeypatch):
    tars = [write_photos(tmp_path / f"t/{n:03d}.tar", range(3 * n, 3 * n + 3)) for n in range(3)]
    dataset = open_data(tmp_path / "t/{000..002}.tar")
    monkeypatch.setattr(adopt_module, "write_draft", None)
    assert open_data(tars).path == open_data(tmp_path / "t/*.tar").path == dataset.path
    assert dataset.manifest.counts["success"] == 9


def test_the_held_out_images_are_those_that_fetch_holds_out(tmp_path):
    (tmp_path / "photos").mkdir()
    for n in range(120):
        (tmp_path / f"photos/{n}.jpg").write_bytes(photo(n))
    for start in (0, 60):
        write_photos(tmp_path / f"tars/{start}.tar", range(start, start + 60))
    splits = column(open_data(tmp_path / "tars"), "split", "sha256")
    assert splits == column(Artifact.open(fetch(tmp_path / "photos", workers=1)), "split", "sha256")
    assert set(splits.values()) == {"train", "val"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cc3m-train-0.tar", "cc3m-validation-0.tar"], {"train": 30, "validation": 30}),
        (["train/0.tar", "val2017/0.tar", "test/0.tar"], {"train": 30, "val": 30, "test": 30}),
        (["interval-0.tar", "dev_0.tar"], {"train": 30, "dev": 30}),
        (["training/0.tar", "minival/0.tar", "testing/0.tar"], {"train": 30, "minival": 30, "test": 30}),
        (["trainval-0.tar", "val-0.tar", "ref-testA-0.tar"], {"train": 30, "val": 30, "testa": 30}),
    ],
)
def test_names_give_the_splits(tmp_path, names, expected):
    for n, name in enumerate(names):
        write_photos(tmp_path / "tars" / name, range(30 * n, 30 * n + 30))
    assert open_data(tmp_path / "tars").manifest.counts["splits"] == expected


def test_a_held_out_split_in_the_json_is_never_trained_on(tmp_path):
    names = ["Train", "restval", "nominival", "3", "val2014", "testdev", "test_2016_flickr", "holdout"]
    samples = {str(n): {"jpg": photo(n), "json": {"split": name}} for n, name in enumerate(names)}
    splits = column(open_data(write_samples(tmp_path / "0.tar", samples)), "split")
    assert list(splits.values()) == [*4 * ["train"], "val", "testdev", "test_2016_flickr", "holdout"]


def test_a_folder_that_grows_gains_a_revision(tmp_path):
    write_photos(tmp_path / "tars/1.tar", range(20))
    first = open_data(tmp_path / "tars")
    fingerprint = first.fingerprint
    write_photos(tmp_path / "tars/0.tar", range(20, 30))
    second = open_data(tmp_path / "tars")
    assert (second.path, second.revision, second.at(1).fingerprint) == (first.path, 2, fingerprint)
    assert len(pictures(second)) == 30


def test_a_changed_tar_is_noticed_and_a_copied_one_is_not(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VLTK_HOME", str(tmp_path / "here/out"))
    write_photos(tmp_path / "here/tars/0.tar", range(4))
    name = open_data(tmp_path / "here/tars").path.name
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "here")
    monkeypatch.setenv("VLTK_HOME", str(tmp_path / "there/out"))
    old = open_data(tmp_path / "there/tars")
    assert (old.path.name, len(pictures(old))) == (name, 4)
    adopt(tmp_path / "there/tars", output=tmp_path / "named")

    write_photos(tmp_path / "there/tars/0.tar", range(4, 8))
    with pytest.raises(VltkError, match="has changed"):
        pictures(old)
    with pytest.raises(UsageError, match="has changed"):
        adopt(tmp_path / "there/tars", output=tmp_path / "named")
    assert pictures(open_data(tmp_path / "there/tars")) == {f"{n:04d}": photo(n) for n in range(4, 8)}
    assert "get a new index" in capsys.readouterr().err


@pytest.mark.parametrize("step", ["write_draft", "write_shard"])
def test_an_interrupted_index_resumes_to_the_same(tmp_path, monkeypatch, step):
    for n in range(3):
        write_photos(tmp_path / f"tars/{n}.tar", range(2 * n, 2 * n + 2))
    real = getattr(adopt_module, step)

    def stop_at_the_last(draft, *others):
        if draft.shard.number == 2:
            raise KeyboardInterrupt
        real(draft, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(adopt_module, step, stop_at_the_last)
        adopt(tmp_path / "tars", output=tmp_path / "a")
    a, b = (Artifact.open(adopt(tmp_path / "tars", output=tmp_path / name)) for name in "ab")
    assert a.fingerprint == b.fingerprint


def test_ranks_that_come_at_once_share_one_index(tmp_path, monkeypatch):
    tar, real = write_photos(tmp_path / "a.tar", range(3)), adopt_module.write_draft
    calls = []
    monkeypatch.setattr(
        adopt_module, "write_draft", lambda draft: (calls.append(1), time.sleep(1.2), real(draft))
    )
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(open_data, [tar, tar])
    assert (first.fingerprint, calls) == (second.fingerprint, [1])


@pytest.mark.slow
@pytest.mark.parametrize(("form", "encoding"), [("webdataset", "webp"), ("files", "jpg")])
def test_the_output_of_img2dataset(tmp_path, form, encoding):
    if not (program := os.environ.get("VLTK_IMG2DATASET") or shutil.which("img2dataset")):
        pytest.skip("install img2dataset, or name its program in VLTK_IMG2DATASET")
    routes = {f"/{n}.jpg": photo(n) for n in range(28)} | {"/28.jpg": b"<html>"}
    with serve(routes) as server:
        rows = [f"{server.url}/{n}.jpg\tphoto number {n}\t{n / 100}" for n in range(30)]
        (tmp_path / "list.tsv").write_text("\n".join(["url\tcaption\tsimilarity", *rows]))
        options = {
            **{"url_list": tmp_path / "list.tsv", "input_format": "tsv", "caption_col": "caption"},
            **{"output_folder": tmp_path / "theirs", "output_format": form, "encode_format": encoding},
            **{"number_sample_per_shard": 16, "thread_count": 4, "save_additional_columns": "[similarity]"},
        }
        command = [program, *(f"--{name}={value}" for name, value in options.items())]
        subprocess.run(
            command, check=True, capture_output=True, env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
        )
        ours = Artifact.open(fetch(tmp_path / "list.tsv", allow_private=True, workers=1))

    before = listing(tmp_path / "theirs")
    dataset = open_data(tmp_path / "theirs")
    assert captions_by("url", dataset) == captions_by("url", ours)
    shared = ["url", "sha256", "split", "original_width", "original_height"]
    assert dataset.stored(shared).to_pylist() == ours.stored(shared).to_pylist()
    assert dataset.manifest.counts["failures"] == {"failed_to_resize": 1, "failed_to_download": 1}
    assert sorted(column(dataset, "similarity").values()) == [n / 100 for n in range(30)]
    assert len(pictures(dataset)) == 28
    assert listing(tmp_path / "theirs") == before


def test_the_output_of_video2dataset(test_data, tmp_path):
    [real] = (test_data / "annotations/video2dataset-output").glob("*.tar")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/00000.tar").symlink_to(real)
    failed = {"url": "http://a.test/1", "status": "failed_to_download", "error_message": "HTTP 404"}
    clip = subprocess.check_output(["tar", "xOf", real, "0000030_00005.mp4"])
    samples = {"0": {"json": failed, "txt": "lost"}} | {
        f"{n // 3}_{n % 3}": {
            "mp4": clip + bytes(n),
            "txt": "a clip",
            "json": {"url": f"http://a.test/v{n // 3}"},
        }
        for n in range(3, 9)
    }
    write_samples(tmp_path / "theirs/00001.tar", samples)

    dataset = open_data(tmp_path / "theirs")
    assert dataset.manifest.details["media"] == "video"
    assert dataset.manifest.counts["failures"] == {"not_video": 3, "failed_to_download": 1}
    assert column(dataset, "duration")["0000008_00001"] == pytest.approx(29.82, abs=0.05)  # as ffprobe says
    assert len(dataset.table("captions")) == 9
    assert {*dict(VIDEO_INDEX)} <= {*dataset.shards[0].index().column_names}
    assert column(dataset, "span")["0000038_00003"] == [3564.04, 3571.96]
    assert dataset.table("subtitles", ["text", "start", "end"]).to_pylist()[-2:] == [
        {"text": "haha", "start": 0.52, "end": 3.67},
        {"text": "[Music]", "start": 3.68, "end": 7.92},
    ]
    assert bytes(Samples(dataset, ["mp4"]).read(np.array([1]))[0]["mp4"]) == clip
    videos = dataset.stored(["url", "split"]).group_by("url").aggregate([("split", "count_distinct")])
    assert videos["split_count_distinct"].to_pylist() == [1] * 5
    assert "val" in dataset.manifest.counts["splits"]


def test_a_model_trains_on_tars_and_is_scored_on_others(tmp_path):
    from vltk.stages.evaluate import evaluate
    from vltk.stages.pretrain import pretrain

    samples = {str(n): {"webp": photo(n, format="WEBP"), "txt": f"photo number {n}"} for n in range(12)}
    tar = write_samples(tmp_path / "train.tar", samples)
    model = pretrain(tar, arch="clip", size="tiny", steps=2, batch_size=4, workers=1)
    scores = evaluate(model, data=write_photos(tmp_path / "val.tar", range(20, 25)), workers=1)
    assert json.loads((scores / "scores.json").read_text())["protocol"]["images"] == 5
