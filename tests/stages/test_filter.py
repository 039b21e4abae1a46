import hashlib
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import webdataset
from PIL import Image, ImageDraw

from tests.foreign import captions_by, photo, write_photos, write_samples
from vltk.errors import UsageError, VltkError
from vltk.media.perceptual import look_of
from vltk.stages.adopt import open_data
from vltk.stages.fetch import fetch
from vltk.stages.filter import filter_dataset
from vltk.stages.filter import run as stage
from vltk.stages.filter.likeness import Likeness
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.store.samples import Samples
from vltk.store.shards import EXAMPLE_FIELDS


def filtered(dataset, **rules):
    result = Artifact.open(filter_dataset(dataset, workers=1, **rules))
    assert verify(result.path) == []
    return result


def reasons(dataset):
    return {row["source_key"]: row["failure"] for row in dataset.index().to_pylist()}


def as_others_read(dataset):
    tars = [str(shard.tar_path) for shard in dataset.shards]
    return {
        sample["__key__"]: sample
        for sample in webdataset.WebDataset(tars, shardshuffle=False, empty_check=False)
    }


def write(path, pictures):
    return write_samples(path, {name: {"jpg": data, "txt": name} for name, data in pictures.items()})


def test_every_table_and_tar_holds_what_is_kept_under_its_key_and_split(tmp_path):
    source = Artifact.open(fetch("shapes", limit=40, workers=1))
    result = filtered(source.path, where=["key < '000000030'", "key != '000000004'"])
    wanted = {f"{n:09d}" for n in range(30) if n != 4}

    columns = ["key", "split", "sha256", "caption", "width"]
    assert result.stored(columns).to_pylist() == [
        r for r in source.stored(columns).to_pylist() if r["key"] in wanted
    ]
    assert len(source.table_names()) > 1
    for name in source.table_names():
        assert result.table(name).to_pylist() == [
            r for r in source.table(name).to_pylist() if set(r["media"]) <= set(wanted)
        ]
    before, after = as_others_read(source), as_others_read(result)
    assert after.keys() == wanted
    samples = Samples(result, ["jpg", "txt", "json"])
    for key, members in zip(sorted(wanted), samples.read(np.arange(29)), strict=True):
        assert all(bytes(data) == before[key][name] == after[key][name] for name, data in members.items())
    assert (result.manifest.counts["failures"], len(result.index())) == ({"where": 11}, 40)


def test_sizes_and_captions(tmp_path):
    samples = {
        "fine": {"png": photo(0, format="PNG"), "txt": "two words", "cls": "3", "depth.png": b"depth"},
        "small": {"jpg": photo(1, (96, 31)), "txt": "two words"},
        "long": {"jpg": photo(2, (32, 129)), "txt": "two words"},
        "edge": {
            "jpg": photo(3, (32, 128)),
            "json": {"captions": ["one", "  é  è ", "a b c d", "so veeeery long"]},
        },
        "terse": {"jpg": photo(4), "txt": "one"},
        "bare": {"jpg": photo(5)},
        "broken": {"jpg": b"no picture"},
    }
    rules = {
        "min_image_size": 32,
        "max_aspect_ratio": 4,
        "min_words": 2,
        "max_words": 3,
        "max_caption_length": 9,
    }
    result = filtered(write_samples(tmp_path / "a.tar", samples), **rules)
    assert reasons(result) == {
        **{"fine": None, "edge": None, "small": "image_size", "long": "aspect_ratio"},
        **{"terse": "caption_length", "bare": "caption_length", "broken": "not_image"},
    }
    assert captions_by("source_id", result) == {"fine": ["two words"], "edge": ["é  è"]}

    (tmp_path / "a.tar").unlink()
    edge, fine = as_others_read(filtered(result.path, where="width > 0")).values()
    assert (edge["txt"].decode(), json.loads(edge["json"])["captions"]) == ("é  è", ["é  è"])
    assert (fine["png"], fine["cls"], fine["depth.png"]) == (samples["fine"]["png"], b"3", b"depth")
    assert bytes(Samples(result, ["jpg"]).read(np.array([1]))[0]["jpg"]) == samples["fine"]["png"]


def test_loose_files_are_packed_and_their_fields_are_columns(tmp_path):
    (tmp_path / "theirs/00000").mkdir(parents=True)
    (tmp_path / "theirs/00000.parquet").touch()
    for n in range(3):
        (tmp_path / f"theirs/00000/{n}.jpg").write_bytes(photo(n))
        (tmp_path / f"theirs/00000/{n}.json").write_text(json.dumps({"similarity": n / 2, "caption": "c"}))
    [sample] = as_others_read(filtered(tmp_path / "theirs", where="similarity > 0.6")).values()
    assert (sample["jpg"], json.loads(sample["json"])["similarity"], sample["txt"]) == (photo(2), 1, b"c")


def test_duplicates_never_leave_a_held_out_image_in_training(tmp_path):
    def near(seed):
        return photo(seed, (120, 80), quality=60)

    write(tmp_path / "t/0-train.tar", {"a": photo(0), "b": photo(1), "c": near(2), "d": photo(3, (30, 20))})
    write(
        tmp_path / "t/1-train.tar",
        {"a2": photo(0), "a3": near(0), "d2": photo(3), "e": photo(4), "f": photo(5)},
    )
    write(
        tmp_path / "t/2-val.tar", {"b2": photo(1), "b3": photo(1), "c2": photo(2), "e2": photo(4, (30, 20))}
    )
    write(tmp_path / "t/3-test.tar", {"b4": photo(1)})
    exact = {
        "a2": "duplicate",
        "b": "held_out_copy",
        "b3": "duplicate",
        "d": "image_size",
        "e2": "image_size",
    }
    near_too = exact | {"a3": "near_duplicate", "c": "held_out_copy", "e": "held_out_copy"}
    for kind, expected in (("exact", exact), ("near", near_too)):
        result = filtered(tmp_path / "t", duplicates=kind, min_image_size=32)
        assert {name: reason for name, reason in reasons(result).items() if reason} == expected


def test_one_shape_in_two_colours_is_two_pictures(tmp_path):
    def drawn(colour, side=128):
        image, file = Image.new("RGB", (128, 128), "white"), io.BytesIO()
        ImageDraw.Draw(image).polygon([(9, 20), (100, 45), (60, 120)], colour)
        image.resize((side, side)).save(file, "JPEG")
        return file.getvalue()

    pictures = {"a": drawn((200, 0, 0)), "b": drawn((0, 60, 215)), "c": drawn((0, 60, 215), 96)}
    assert (look_of(pictures["a"]).phash ^ look_of(pictures["b"]).phash).bit_count() <= 4
    result = filtered(write(tmp_path / "val.tar", pictures), duplicates="near")
    assert reasons(result) == {"a": None, "b": None, "c": "near_duplicate"}


def test_likeness_is_not_passed_along_a_chain():
    hashes = pa.chunked_array([[0b0, 0b11, 0b1111, None, None, 0b1111]], pa.uint64())
    repeats = Likeness.of_looks(hashes, pa.chunked_array([[None] * 6], pa.binary(48)), 2).repeats(
        np.ones(6, bool), np.zeros(6, int)
    )
    assert repeats.tolist() == [-1, 0, -1, -1, -1, 2]


def test_a_grown_input_adds_shards_and_still_keeps_the_splits_apart(tmp_path):
    write(tmp_path / "t/0-train.tar", {"a": photo(0), "b": photo(1)})
    write(tmp_path / "t/1-val.tar", {"c": photo(2)})
    first = filtered(tmp_path / "t", duplicates="near")
    written = first.shards[0].tar_path.stat().st_mtime_ns
    write(tmp_path / "t/2-train.tar", {"a2": photo(0), "c2": photo(2, quality=50), "d": photo(3)})
    write(tmp_path / "t/3-val.tar", {"b2": photo(1, quality=50), "e": photo(4)})
    second = filtered(tmp_path / "t", duplicates="near")
    assert (second.path, second.revision) == (first.path, 2)
    assert second.shards[0].tar_path.stat().st_mtime_ns == written
    dropped = {"a2": "duplicate", "c2": "held_out_copy", "b2": "near_duplicate"}
    assert reasons(second) == dict.fromkeys("abcde") | dropped


def test_it_follows_an_update_that_replaces_and_removes(tmp_path):
    (tmp_path / "photos").mkdir()
    for n in range(4):
        (tmp_path / f"photos/{n}.jpg").write_bytes(photo(n))
        (tmp_path / f"photos/{n}.txt").write_text("short" if n == 3 else "long enough")
    first = filtered(fetch(tmp_path / "photos", workers=1), min_words=2)
    (tmp_path / "photos/0.txt").write_text("short")
    (tmp_path / "photos/3.txt").write_text("longer now")
    (tmp_path / "photos/1.jpg").unlink()
    source = fetch(tmp_path / "photos", update=True, workers=1)
    followed, anew = filtered(source, min_words=2), filtered(source, min_words=2, output=tmp_path / "anew")
    assert followed.path == first.path
    for result in (followed, anew):
        assert captions_by("source_id", result) == {"2.jpg": ["long enough"], "3.jpg": ["longer now"]}
    assert len(as_others_read(anew)) == 2


@pytest.mark.parametrize("step", ["hash_shard", "write_shard"])
def test_an_interrupted_run_resumes_to_the_same(tmp_path, monkeypatch, step):
    for n in range(3):
        write_photos(tmp_path / f"t/{n}.tar", range(3 * n, 3 * n + 5))
    real, calls = getattr(stage, step), []

    def stop_once(job):
        calls.append(job.source.number)
        if len(calls) == 2:
            raise KeyboardInterrupt
        real(job)

    monkeypatch.setattr(stage, step, stop_once)
    with pytest.raises(KeyboardInterrupt):
        filtered(tmp_path / "t", duplicates="near", output=tmp_path / "a")
    a = filtered(tmp_path / "t", duplicates="near", output=tmp_path / "a")
    assert calls == [0, 1, 1, 2]
    fingerprint = filtered(tmp_path / "t", duplicates="near", output=tmp_path / "b").fingerprint
    assert (a.fingerprint, a.manifest.counts["success"]) == (fingerprint, 11)
    a.shards[2].index_path.unlink()
    assert filtered(tmp_path / "t", duplicates="near", output=tmp_path / "a").fingerprint == fingerprint


def test_exclude(tmp_path):
    def sample(seed, **fields):
        return {"jpg": photo(seed), "json": {"caption": "c", **fields}}

    write_samples(tmp_path / "b/train.tar", {"t": sample(0, origins=["coco:1"])})
    write_samples(
        tmp_path / "b/val.tar", {"u": sample(1, origins=["coco:2"]), "v": sample(2), "7": sample(3)}
    )
    write_samples(tmp_path / "b/test.tar", {"w": sample(4, url="http://a.test/w"), "x": sample(5)})
    mine = {
        "trained": sample(0, origins=["coco:1"]),
        "origin": sample(10, origins=["vg:5", "coco:2"]),
        "7": sample(11, origins=["vg:2"]),
        "url": sample(12, url="http://a.test/w"),
        "bytes": sample(2),
        "look": {"png": photo(5, (60, 40), "PNG")},
    }
    write_samples(tmp_path / "mine.tar", mine)
    expected = {
        "origin": "excluded_id",
        "url": "excluded_id",
        "bytes": "excluded_content",
        "look": "excluded_look",
    }
    assert reasons(filtered(tmp_path / "mine.tar", exclude=tmp_path / "b")) == dict.fromkeys(mine) | expected
    only_test = filtered(tmp_path / "mine.tar", exclude=[tmp_path / "b"], exclude_split="test")
    assert only_test.manifest.counts["failures"] == {"excluded_id": 1, "excluded_look": 1}
    assert filtered(tmp_path / "b", exclude=tmp_path / "b").manifest.counts["success"] == 6


def test_an_example_goes_with_any_of_its_images_even_in_another_shard(tmp_path):
    pairs = [{"0": ["a", "b"], "1": ["b", "c"]}, {"2": ["b", "d"], "3": ["a", "d"], "4": ["d", "c"]}]
    out = Output("dataset", "pairs", {})
    schema = pa.schema(
        dict.fromkeys(["key", "status", "split", "failure", "error_message"], "string")
        | {"width": "int32", "height": "int32"}
    )
    with out.writing():
        for number, keys in enumerate(["ab", "cd"]):
            with out.shard(number).writer(schema, ["jpg"]) as writer:
                for key in keys:
                    row = {"key": key, "status": "success", "split": "train", "width": 9, "height": 9}
                    writer.add(row, {"jpg": photo(ord(key))})
                examples = [{"id": n, "media": media, "split": "train"} for n, media in pairs[number].items()]
                writer.tables["statements"] = pa.Table.from_pylist(examples, pa.schema(EXAMPLE_FIELDS))
        out.finish({}, shards=2)
    result = filtered(out.path, where="key not in ['a', 'c']")
    assert [shard.table_names() for shard in result.shards] == [[], ["statements"]]
    assert result.shards[1].table("statements")["id"].to_pylist() == ["2"]
    assert result.manifest.counts["failures"] == {"where": 2}


def test_videos_keep_their_bytes(test_data):
    [real] = (test_data / "annotations/video2dataset-output").glob("*.tar")
    [sample] = as_others_read(filtered(real, where="duration > 25", duplicates="exact")).values()
    with tarfile.open(real) as tar:
        assert (
            hashlib.md5(sample["mp4"]).digest()
            == hashlib.md5(tar.extractfile("0000008_00001.mp4").read()).digest()
        )
    with pytest.raises(UsageError, match="exact"):
        filtered(real, duplicates="near")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({}, "No rule"),
        ({"where": "widht > 3"}, "did you mean 'width'"),
        ({"where": "caption > 3"}, "do not fit"),
        ({"keep_share": 0.5}, "--model goes with"),
        ({"duplicates": "near", "distance": 30}, "from 0 to 10"),
        ({"max_aspect_ratio": float("nan")}, "must be from"),
        ({"min_image_size": 999}, "No sample passes.*image_size"),
    ],
)
def test_mistakes_are_named(tmp_path, rules, cause):
    with pytest.raises(VltkError, match=cause):
        filtered(write_photos(tmp_path / "a.tar", range(3)), **rules)


def test_the_command_pipes_and_counts(tmp_path, vltk):
    source = open_data(
        write(tmp_path / "train.tar", {"a": photo(0), "b": photo(0), "c": photo(1), "d": photo(2)})
    )
    result = vltk("filter", "--duplicates", "exact", "--where", "caption != 'c'", piped=f"{source.path}\n")
    assert Artifact.open(result.stdout.strip()).manifest.counts["failures"] == {"duplicate": 1, "where": 1}
    assert "Kept 2 of 4" in result.stderr
    again = vltk("filter", "--duplicates", "exact", "--where", "caption != 'c'")
    assert (again.stdout, "already complete" in again.stderr) == (result.stdout, True)
