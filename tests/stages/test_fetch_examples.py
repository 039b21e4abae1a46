"""`fetch` on sources that bring task tables, share their pictures, or hold only text."""

import shutil
import sys
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pytest

from tests.servers import picture
from tests.stages.test_fetch import index, shard_files, table
from vltk.errors import VltkError
from vltk.sources.gather import gather
from vltk.sources.source import Row, Source, Unreadable
from vltk.stages.fetch import fetch
from vltk.stages.inspect import inspect
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.store.samples import Samples


@dataclass
class Catalogue:
    """Named datasets over one collection of pictures, each of which is located by its number."""

    rows: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # in place of the usual picture; None cannot be read
    reads: list = field(default_factory=list)
    announced: list = field(default_factory=list)

    def read(self, location):
        self.reads.append(location)
        if (data := self.files.get(location, picture(int(location)))) is None:
            raise Unreadable("not now")
        return data

    def source(self, names, request):
        def open_(limit, obtain):
            listing = gather(self.rows[names[0]], None)
            if names[0] == "corpus":
                listing.media = "text"
            else:
                listing.read, listing.before_reading = self.read, self.announced.extend
            return listing

        self.reads.clear()
        self.announced.clear()
        return Source(
            names[0], {"source": names[0], "list": repr(self.rows[names[0]])}, open_, collection="coco"
        )


@pytest.fixture
def catalogue(monkeypatch):
    catalogue = Catalogue()
    monkeypatch.setattr(sys.modules[fetch.__module__], "find_source", catalogue.source)
    monkeypatch.setattr("vltk.jobs.runner.worker_count", lambda asked: 1)
    catalogue.rows["photos"] = [shared(n, captions=[f"photo {n}"]) for n in range(40)]
    catalogue.rows["questions"] = [shared(n, questions=[(f"{n}?", ["yes"])]) for n in range(20, 60)]
    return catalogue


def shared(number, **said):
    return Row(str(number), origins=[f"coco:{number}"], **said)


def pictures_of(path):
    dataset = Artifact.open(path)
    samples = Samples(dataset, ["jpg"], ["url"])
    files = [bytes(sample["jpg"]) for sample in samples.read(np.arange(len(samples)))]
    assert files == [data for shard in dataset.shards for _, data in shard.members("jpg")]
    return dict(zip(samples.columns["url"].to_pylist(), files, strict=True))


def test_examples_keep_their_ids_and_splits_and_an_images_rows_are_merged(catalogue):
    first = {"id": "q7", "question": "lone \ud800?", "answers": ["a"], "split": "test"}
    catalogue.rows["task"] = [
        Row("0", split="train", origins=["vg:1"], examples=[("qa", first)]),
        Row("1", split="val"),
        Row("0", split="train", origins=["vg:1", "coco:9"], examples=[("qa", {"question": "b?"})]),
    ]
    path = fetch("task")
    assert [(row["id"], row["split"], row["question"], row["media"]) for row in table(path, "qa")] == [
        ("q7", "test", "lone ??", ["000000000"]),
        ("000000000-1", "train", "b?", ["000000000"]),
    ]
    assert [row["origins"] for row in index(path)] == [["vg:1", "coco:9"], None]
    assert inspect(path)["tables"] == {"qa": {"test": 1, "train": 1}} and verify(path) == []


def test_an_example_is_held_out_with_its_image(catalogue):
    said = [("statements", {"sentence": "so", "split": "train"})]
    catalogue.rows["task"] = [Row(str(n), split="train", examples=said) for n in range(30)]
    path = fetch("task")
    splits = [row["split"] for row in index(path)]
    assert "val" in splits and [row["split"] for row in table(path, "statements")] == splits


def test_an_example_is_read_only_while_all_its_images_are_stored(catalogue):
    pairs = {1: [1, 0], 2: [2, 3], 4: [4, 5], 15: [15, 16], 19: [19, 20], 21: [21, 99]}
    said = {n: [("statements", {"id": str(n), "media": list(map(str, pair))})] for n, pair in pairs.items()}
    catalogue.rows["pairs"] = [Row(str(n), split="val", examples=said.get(n, [])) for n in range(24)]

    def found(dataset):
        return {
            int(row["id"]): list(map(int, row["media"])) for row in dataset.table("statements").to_pylist()
        }

    catalogue.files = {"2": None, "5": None}
    dataset = Artifact.open(fetch("pairs", limit=20))
    assert found(dataset) == {1: [1, 0], 15: [15, 16]} and len(dataset.shards) == 2
    assert dataset.manifest.counts["tables"] == {"statements": 2}
    catalogue.files = {}
    dataset = Artifact.open(fetch("pairs"))
    assert found(dataset) == {n: pair for n, pair in pairs.items() if n != 21}
    assert found(dataset.at(1)).keys() == {1, 15}


def test_boxes_that_others_point_at_follow_a_crop_and_keep_their_places(catalogue):
    boxes = {"boxes": [[0, 0, 0.1, 1], [0.5, 0, 2 / 3, 0.5]], "labels": ["lost", "kept"]}
    catalogue.rows["task"] = [Row("0", examples=[("referring", boxes | {"target": 1}), ("boxes", boxes)])]
    path = fetch("task", image_size=32, resize_mode="center_crop")  # of 48 x 32
    [referring], [plain] = table(path, "referring"), table(path, "boxes")
    assert referring["boxes"] == [[0, 0, 0, 1], [0.5, 0, 0.75, 0.5]]
    assert (plain["boxes"], plain["labels"]) == ([[0.5, 0, 0.75, 0.5]], ["kept"])


def test_a_corpus_has_only_tables_holds_out_by_content_and_can_be_updated(catalogue):
    def lines(texts):
        return [Row(f"a.txt:{at}", examples=[("text", {"text": text})]) for at, text in enumerate(texts)]

    catalogue.rows["corpus"] = lines(f"line {n % 60}" for n in range(120))
    path = fetch("corpus")
    before = {(row["text"], row["split"]) for row in table(path, "text")}
    assert len(before) == 60 and {split for _, split in before} == {"train", "val"}
    assert all(row["media"] == [] for row in table(path, "text"))
    assert inspect(path)["details"]["media"] == "text" and verify(path) == []
    catalogue.rows["corpus"] = lines(f"line {n}" for n in range(5, 60))
    after = [(row["text"], row["split"]) for row in table(fetch("corpus", update=True), "text")]
    assert len(after) == len(set(after)) == 55 and set(after) < before


def test_a_shared_picture_is_read_and_stored_once(catalogue, capfd, tmp_path):
    alone = fetch("questions", output=tmp_path / "elsewhere" / "questions")
    lender, path = fetch("photos"), fetch("questions")
    assert catalogue.reads == catalogue.announced == [str(n) for n in range(40, 60)]
    assert f"Borrowed 20 from ../{lender.name}" in capfd.readouterr().err
    assert pictures_of(path) == pictures_of(alone) and table(path, "qa") == table(alone, "qa")
    assert (path / "00000.tar").stat().st_size == 1024
    assert inspect(path)["borrows_from"] == [str(lender)] and verify(path) == []

    copy = fetch("questions", self_contained=True)
    assert catalogue.reads == [] and shard_files(copy) == shard_files(alone)
    fetch("questions", image_size=16)
    assert len(catalogue.reads) == 40


def test_a_second_fetch_of_one_source_copies_and_so_outlives_the_first(catalogue):
    whole, part = fetch("photos"), fetch("photos", limit=5)
    shutil.rmtree(whole)
    assert catalogue.reads == [] and len(pictures_of(part)) == 5


def test_the_users_own_files_are_borrowed_only_if_their_bytes_are_equal(catalogue, tmp_path):
    fetch("photos")
    catalogue.files = {"21": picture(500)}
    path = fetch("questions", from_=tmp_path)
    assert [row["url"] for row in index(path) if row["tar"]] == [str(n) for n in range(20, 40) if n != 21]


def test_a_loan_outlives_growth_and_a_move_of_the_workspace(catalogue, workspace, tmp_path):
    fetch("photos", limit=30)
    path = fetch("questions")
    expected = pictures_of(path)
    fetch("photos")
    assert catalogue.reads == []  # the rest is now lent the other way
    moved = shutil.move(workspace, tmp_path / "moved") / path.name
    assert pictures_of(moved) == expected and verify(moved) == []


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (shutil.rmtree, "is gone"),
        (lambda lender: (lender / "00001.tar").write_bytes(bytes(99)), "has changed"),
    ],
)
def test_a_broken_loan_is_named_and_healed_and_features_stay_valid(catalogue, damage, fault):
    lender, path = fetch("photos"), fetch("questions")
    expected, dataset = pictures_of(path), Artifact.open(path)
    out = Output("features", "made", {}, [dataset])
    with out.writing():
        for shard in dataset.shards:
            with out.shard(shard.number).writer(
                pa.schema({"key": pa.string(), "status": pa.string()}), [], shard
            ):
                pass
        features = out.finish({}, shards=len(dataset.shards))
    damage(lender)
    with pytest.raises(VltkError, match=f"borrows from .*{lender.name}.*{fault}"):
        pictures_of(path)
    assert fault in verify(path)[0] and fault in inspect(path)["problems"][0]
    assert pictures_of(fetch("questions")) == expected and verify(path) == verify(features) == []
    assert "59" not in catalogue.reads


def test_verify_reads_all_of_a_borrowed_tar(catalogue):
    lender, path = fetch("photos"), fetch("questions")
    data = bytearray((lender / "00001.tar").read_bytes())
    data[len(data) // 2] ^= 1
    (lender / "00001.tar").write_bytes(data)
    assert "00001.tar, which is damaged" in verify(path)[0]
