"""The named datasets, on files in their published layouts."""

import codecs
import hashlib
import io
import json
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.servers import answer, picture
from tests.sources import published
from tests.sources.published import BUILDERS, CLIPPED, UNIT, as_bytes, photo, tarred, write, zipped
from vltk.download.cache import obtain
from vltk.errors import VltkError
from vltk.sources import DATASETS, find_source
from vltk.sources.catalogue import open_images
from vltk.sources.source import Request
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

NUMBER_OF = {hashlib.sha256(photo(n)).hexdigest(): n for n in range(12)}


def read(path):
    """Its photos, and its tables with each key replaced by the number of the photo that was really read."""
    dataset = Artifact.open(path)
    stored = dataset.stored(["key", "sha256", "split", "source_id", "origins"]).to_pylist()
    numbers = {row["key"]: NUMBER_OF[row["sha256"]] for row in stored}
    found = {"photos": [{"media": [numbers[row["key"]]], **row} for row in stored]}
    for name in dataset.table_names():
        examples = dataset.table(name).to_pylist()
        found[name] = [row | {"media": [numbers[key] for key in row["media"]]} for row in examples]
    return found


def get(name, folder, publish, **options):
    """Download what can be downloaded."""
    files = BUILDERS[name]()
    own = {file: content for file, content in files.items() if file.startswith("own/")}
    publish({file: content for file, content in files.items() if file not in own})
    if own and not (folder / "own").exists():
        write(folder, own)
    return fetch(name, from_=folder / "own" if own else None, workers=1, **options)


OFFICIAL = (
    {"train": [4, 3, 2, 1], "val": [6, 5]},
    [
        ("photos", [5], [{"source_id": "5", "origins": ["coco:5", "flickr:50"]}]),
        ("captions", [5], [{"caption": "A 5", "split": "val"}, {"caption": "B 5"}]),
        ("boxes", [3], [{"boxes": [CLIPPED, UNIT], "labels": ["cat", "dog"]}]),
    ],
)
VQA = (
    published.IDS,
    [
        ("qa", [3], [{"id": "31", "question": "Q1 3?", "answers": ["31", "no"]}, {"answer_type": "other"}]),
        ("qa", [8], [{"id": "80", "answers": [], "subset": "test-dev"}, {"id": "81", "subset": None}]),
        ("photos", [8], [{"origins": ["coco:8"]}]),
    ],
)
UNC = {"train": [4], "val": [3], "testA": [2], "testB": [1]}
CANDIDATES = {"boxes": [CLIPPED, UNIT], "labels": ["cat", "dog"], "target": 1}
GQA = {"id": "03", "answers": ["bus"], "answer_type": "query", "group": "thing", "entailed": ["07"]}
GQA_SPLITS = {"train": [4, 3, 2, 1], "val": [5], "testdev": [6], "test": [7]}
BAND = {"sentence": "A girl and her band in a park .", "start": 11, "end": 19, "types": ["people", "other"]}
VCR = {"question": "Why are [0] and [1] here ?", "choices": ["[1] broke", "No"], "boxes": [UNIT, CLIPPED]}
NIGHT = {"questions": ["night"], "answers": ["yes"], "options": [["no", "yes"]], "true_options": [1]}
# For each dataset: the photos of each split in order, and (table, photos, their examples).
EXPECTED = {
    "coco": OFFICIAL,
    "coco-2014": OFFICIAL,
    "coco-karpathy": (
        {"train": [4, 6, 3], "val": [5], "test": [2]},
        [("captions", [6], [{"caption": "A 6"}]), ("photos", [2], [{"origins": ["coco:2"]}])],
    ),
    "coco-lxmert": ({"train": [4, 3, 2, 1, 6], "minival": [5]}, [("captions", [5], [{"caption": "A 5"}])]),
    "vqa-v1": VQA,
    "vqa-v2": VQA,
    "refcoco": (UNC, [("referring", [2], [{"id": "2", "text": "refcoco 2", **CANDIDATES}])]),
    "refcoco+": (UNC, [("referring", [2], [{"text": "refcoco+ 2", "split": "testA"}])]),
    "refcocog": ({"train": [4, 1], "val": [3], "test": [2]}, [("referring", [1], [CANDIDATES])]),
    "guesswhat": (
        {"train": [4, 6, 3], "valid": [2], "test": [5]},
        [("dialogues", [6], [{"id": "56", "questions": ["A dog?"], "answers": ["Yes"], **CANDIDATES}])],
    ),
    "visdial": (
        {"train": [4, 3, 2, 1], "val": [6], "test": [8]},
        [
            ("dialogues", [4], [{"caption": "A 4", **NIGHT, "relevance": None}]),
            ("dialogues", [6], [{"id": "4", **NIGHT, "relevance_round": 1, "relevance": [0.5, 1]}]),
            ("dialogues", [8], [{"answers": ["yes", None], "options": [[], ["yes", "no"]]}]),
            ("photos", [6], [{"origins": None}]),
        ],
    ),
    "visual-genome": (
        None,  # it has no splits, so some are held out
        [
            ("photos", [3], [{"origins": ["vg:3", "coco:103"]}]),
            ("captions", [2], [{"caption": "A 2"}]),
            ("phrases", [2], [{"id": "20", "sentence": "A 2", "end": 3, "boxes": [UNIT]}]),
            ("qa", [2], []),
            ("qa", [8], [{"id": "8", "answers": ["This."]}]),
            ("boxes", [1], [{"boxes": [CLIPPED] * 2, "labels": ["cat"] * 2, "attributes": ["red", ""]}]),
        ],
    ),
    "gqa": (
        GQA_SPLITS,
        [
            ("qa", [3], [GQA]),
            ("qa", [7], [{"answers": []}]),
            ("photos", [5], [{"origins": ["vg:5", "coco:105"]}]),
        ],
    ),
    "gqa-all": (
        GQA_SPLITS | {"challenge": [8]},
        [("qa", [1], [{"id": "01", "subset": "balanced"}, {"id": "91", "subset": None}])],
    ),
    "visual7w": (published.IDS, [("qa", [7], [{"id": "7", "answers": ["Ann."], "question_type": "who"}])]),
    "visual7w-pointing": (published.IDS, [("referring", [7], [{"id": "7", "text": "Who?"}])]),
    "textcaps": (published.IDS, [("captions", [5], [{"caption": "A 5"}]), ("captions", [7], [])]),
    "textvqa": (
        published.IDS,
        [("qa", [5], [{"id": "5", "answers": ["stop"]}]), ("qa", [7], [{"answers": []}])],
    ),
    "flickr30k": (
        published.IDS,
        [("captions", [7], [{"caption": "A 7"}]), ("photos", [7], [{"origins": ["flickr:7"]}])],
    ),
    "flickr30k-entities": (
        published.IDS,
        [("phrases", [7], [{"boxes": [UNIT]}, BAND | {"boxes": [UNIT, CLIPPED]}, {"boxes": []}])],
    ),
    "snli-ve": (
        {"train": [4, 3, 2, 1], "dev": [6, 5], "test": [8, 7]},
        [("statements", [5], [{"id": "5n", "sentence": "A 5", "label": "neutral"}])],
    ),
    "nlvr2": (
        {"train": [4, 5, 2, 3], "dev": [6, 7], "test1": [8, 9], "test2": [10, 11]},
        [("statements", [6, 7], [{"id": "dev-3-0-0", "label": "True"}, {"group": "dev-3-1"}])],
    ),
    "vcr": (
        published.IDS,
        [
            ("choices", [5], [{"id": "val-5", **VCR, "answer": 0, "rationales": ["So", "See [0]"]}]),
            ("choices", [7], [{"answer": None, "rationale": None}]),
        ],
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_dataset_is_read_as_published(name, tmp_path, publish):
    found, (splits, checks) = read(get(name, tmp_path, publish)), EXPECTED[name]
    if splits:
        assert set(splits) == set(DATASETS[name].splits.split())
        in_split = {s: [row["media"][0] for row in found["photos"] if row["split"] == s] for s in splits}
        assert in_split == splits
    for table, media, expected in checks:
        rows = [row for row in found[table] if row["media"] == media]
        assert [{c: row[c] for c in wanted} for row, wanted in zip(rows, expected, strict=True)] == expected


@pytest.mark.parametrize("name", BUILDERS)
def test_a_raised_limit_and_an_unpacked_copy_give_the_same_dataset(name, tmp_path, publish, server):
    assert len(read(get(name, tmp_path, publish, limit=2))["photos"]) == 2
    grown = read(get(name, tmp_path, publish, limit=99))

    copy = write(tmp_path / "copy", BUILDERS[name]())
    for archive in [*copy.rglob("*.zip"), *copy.rglob("*.tar")]:
        shutil.unpack_archive(archive, archive.parent / "deep" / "down")
        archive.unlink()
    for path in copy.rglob("*.json"):  # as Windows saves them
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    server.requests.clear()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    unpacked = read(fetch(name, from_=copy, workers=1))
    if name == "visual-genome":  # the first run had to hold out one of its two photos
        grown, unpacked = ({t: [r | {"split": 0} for r in d[t]] for t in d} for d in (grown, unpacked))
    assert unpacked == grown
    assert not server.paths


def test_visual7w_puts_its_answer_among_the_choices_at_no_fixed_place(tmp_path, publish):
    telling = read(get("visual7w", tmp_path, publish))["choices"]
    pointing = read(get("visual7w-pointing", tmp_path, publish))["referring"]
    assert {row["choices"][row["answer"]] for row in telling} == {"Ann."}
    assert all(row["boxes"][row["target"]] == UNIT for row in pointing)
    assert len({row["answer"] for row in telling}) > 2


def test_minival_and_other_spellings_are_known_by_name(publish):
    publish(published.coco_lxmert())
    assert [row["media"] for row in read(fetch("MS-COCO", split="minival"))["photos"]] == [[5]]


def test_the_table_of_datasets_agrees_with_their_readers_and_loads_none_of_them():
    for name, entry in DATASETS.items():
        if declared := getattr(pkgutil.resolve_name(f"vltk.sources.{entry.source}"), "__self__", None):
            assert declared.name == name
            assert list(getattr(declared, "splits", ["train"])) == entry.splits.split()
    code = "import sys, vltk.sources; print([m for m in sys.modules if 'catalogue' in m or 'pyarrow' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def whole_downloads(server):
    return [path for path, headers, _ in server.requests if "Range" not in headers]


def test_a_limit_takes_only_its_photos_from_the_zips_and_each_only_once(tmp_path, publish, server):
    get("coco", tmp_path, publish, limit=2, dry_run=True)
    assert not server.requests
    get("coco", tmp_path, publish, limit=2)
    assert whole_downloads(server) == []
    kept = [path.read_bytes() for path in (tmp_path / "cache").glob("coco/*2014.zip.members/*")]
    assert [n for n in range(9) if photo(n) in kept] == [4, 6]
    server.requests.clear()
    get("coco-lxmert", tmp_path, publish, limit=1, split="train", image_size=8)
    assert server.paths == ["/lxmert/mscoco_train.json"]


def test_archives_are_downloaded_once_for_all_datasets_and_only_for_the_splits_wanted(
    tmp_path, publish, server
):
    get("coco", tmp_path, publish)
    get("vqa-v2", tmp_path, publish, split="train+val", image_size=8)
    assert sorted(path for path in whole_downloads(server) if "vqa" not in path) == [
        "/coco/annotations_trainval2017.zip",
        "/coco/train2014.zip",
        "/coco/val2014.zip",
    ]
    assert not any("test" in path.lower() for path in server.paths)


def test_a_server_without_ranges_sends_whole_archives(publish):
    publish(published.coco(), route=lambda data: data)
    assert [row["media"] for row in read(fetch("coco", limit=2))["photos"]] == [[4], [6]]


def test_workers_read_downloaded_members(publish, tmp_path):
    photos = {f"train2014/COCO_train2014_{n:012d}.jpg": photo(n % 8) for n in range(1, 121)}
    listed = [{"img_id": name[10:-4], "sentf": {"mscoco": ["A"]}} for name in photos]
    publish({"coco/train2014.zip": zipped(photos), "lxmert/mscoco_train.json": listed})
    found = read(fetch("coco-lxmert", split="train", limit=110, workers=2))
    assert [row["media"] for row in found["photos"]] == [[n % 8] for n in range(1, 111)]


def test_an_archive_without_its_published_checksum_is_refused(server, tmp_path):
    server.routes |= {f"/{name}": as_bytes(data) for name, data in published.coco_karpathy().items()}
    with pytest.raises(VltkError, match=r"caption_datasets\.zip.*published checksum"):
        fetch("coco-karpathy")
    assert not list((tmp_path / "cache").rglob("*.zip"))


@pytest.mark.parametrize(
    ("name", "words"),
    [("flickr30k", "forms.illinois.edu"), ("nlvr2", "form"), ("vcr", "terms"), ("fashion-gen", "withdrawn")],
)
def test_a_gated_dataset_says_how_to_obtain_it(name, words, server):
    with pytest.raises(VltkError, match=f"{words}.*--from"):
        fetch(name)
    assert not server.requests


def test_sibling_datasets_in_one_folder_are_told_apart(tmp_path):
    files = published.refcoco("refcoco", "unc") | published.refcoco("refcoco+", "unc")
    folder = write(tmp_path / "data", files | published.refcoco("refclef", "unc"))
    for name in ("refcoco", "refcoco+"):
        assert read(fetch(name, from_=folder))["referring"][0]["text"] == f"{name} 4"


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write(tmp_path / "data", published.coco_photos() | {"refs(unc).p": pickle.dumps([Trap()])})
    with pytest.raises(VltkError, match=r"refs\(unc\)\.p.*would run"):
        fetch("refcoco", from_=folder)
    assert not (tmp_path / "ran").exists()


def test_archives_write_nothing_outside_and_members_that_point_outside_are_ignored(tmp_path, publish):
    good = {f"{n}.jpg": photo(n) for n in (1, 2)}
    bad = {"../3.jpg": photo(3), f"{tmp_path}/4.jpg": photo(4)}
    publish(published.karpathy())
    for name, data in [("a.tar.gz", tarred(good | bad, "w:gz")), ("a.zip", zipped(good | bad))]:
        archive = write(tmp_path / "own", {name: data}) / name
        found = read(fetch("flickr30k", from_=archive))
        assert [row["media"] for row in found["photos"]] == [[2], [1]]
    assert not list(tmp_path.rglob("*.jpg"))


def test_two_different_files_of_one_name_are_never_guessed_between(tmp_path):
    files = {
        "dataset_flickr30k.json": zipfile.ZipFile(io.BytesIO(*published.karpathy().values())).read(
            "dataset_flickr30k.json"
        )
    }
    files |= {"a/1.jpg": photo(1), "b/1.jpg": photo(1), "a/2.jpg": photo(2), "b/2.jpg": picture(2)}
    files |= {"VG_100K/3.jpg": picture(9), "flickr30k-images/3.jpg": photo(3)}
    path = fetch("flickr30k", from_=write(tmp_path / "data", files))
    assert [row["media"] for row in read(path)["photos"]] == [[3], [1]]
    assert "it could be b/2.jpg or a/2.jpg" in Artifact.open(path).index()["error_message"].to_pylist()
    with pytest.raises(VltkError, match=r"old/dataset_flickr30k\.json differ"):
        fetch("flickr30k", from_=write(tmp_path / "data", {"old/dataset_flickr30k.json": "{}"}))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"images": [{"split": "train"', "EOF"),
        ({"images": [{"split": "val"}]}, "no 'sentences'"),
        ([], "no rows"),
    ],
)
def test_a_file_in_another_layout_is_named(tmp_path, content, words):
    folder = write(tmp_path / "data", published.coco_photos() | {"dataset_coco.json": content})
    with pytest.raises(VltkError, match=rf"dataset_coco\.json is damaged.*{words}"):
        fetch("coco-karpathy", from_=folder, split="val")


def test_a_log_beside_the_files_does_not_make_another_dataset(tmp_path):
    folder = write(tmp_path / "data", published.coco_karpathy())
    path = fetch("coco", from_=folder)
    assert {row["split"] for row in read(path)["photos"]} == {"train", "val", "test"}
    assert fetch("coco", from_=write(folder, {"log.txt": "x"})) == path


def test_large_json_is_read_in_little_memory(tmp_path):
    region = {"region_id": 1, "phrase": "a" * 1000, "x": 0, "y": 0, "width": 9, "height": 9}
    regions = json.dumps([{"id": n, "regions": [region] * 20} for n in range(1000, 0, -1)])
    folder = write(tmp_path / "data", published.genome_photos() | {"region_descriptions.json": regions})
    source = find_source(["visual-genome"], Request(from_=folder))
    tracemalloc.start()
    listing = source.open(None, obtain)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(row.captions) for row in listing.rows("train") if not row.problem] == [20] * 8
    assert peak < len(regions) / 5


def test_nocaps_keeps_its_own_ids_and_domains_from_the_web_or_a_folder(server, publish, tmp_path):
    def about(*numbers):
        return [
            {"id": n - 1, "open_images_id": f"{n:016x}", "domain": "near-domain"}
            | {"coco_url": f"{server.url}/val/{n:016x}.jpg"}
            for n in numbers
        ]

    photos = {f"val/{n:016x}.jpg": photo(n) for n in (1, 2, 3)}
    captions = [{"image_id": 1, "caption": "Two"}, {"image_id": 0, "caption": "One"}]
    publish(photos | {"nocaps/nocaps_test_image_info.json": {"images": about(3)}})
    publish({"nocaps/nocaps_val_4500_captions.json": {"images": about(1, 2), "annotations": captions}})
    path = fetch("nocaps", allow_private=True)
    found = read(path)
    assert {row["media"][0]: row["source_id"] for row in found["photos"]} == {1: "0", 2: "1", 3: "2"}
    assert [(row["media"], row["caption"]) for row in found["captions"]] == [([1], "One"), ([2], "Two")]
    assert set(Artifact.open(path).index()["domain"].to_pylist()) == {"near-domain"}
    server.requests.clear()
    assert read(fetch("nocaps", from_=write(tmp_path / "own", photos))) == found
    assert not server.paths


def test_open_images_reads_only_the_start_of_its_boxes(server, publish, monkeypatch, tmp_path):
    monkeypatch.setattr(open_images, "PHOTOS", server.url)
    boxes = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n" + "".join(
        f"{n:016x},x,/m/1,1,0.25,0.5,0,1,{is_group}\n" for n in range(1, 9000) for is_group in (0, 1)
    )
    publish({f"validation/{n:016x}.jpg": photo(n) for n in (1, 2)})
    publish(
        {
            "open-images/validation-annotations-bbox.csv": boxes + "never reached",
            "open-images/class-descriptions-boxable.csv": '/m/1,"Cat, small"\n',
            "open-images/open_images_validation_captions.jsonl": {"image_id": f"{2:016x}", "caption": "Two"},
        }
    )
    found = read(fetch("open-images", split="val", limit=2, allow_private=True))
    assert [(row["boxes"], row["labels"]) for row in found["boxes"]] == [
        ([[0.25, 0, 0.5, 1]], ["Cat, small"])
    ] * 2
    assert [(row["media"], row["caption"]) for row in found["captions"]] == [([2], "Two")]
    assert not list((tmp_path / "cache").rglob("*bbox*"))


def test_sbu_pairs_its_parallel_lists(server, publish):
    lists = {"image_urls": [f"{server.url}/9/{n}7_ab.jpg" for n in (1, 2)], "captions": ["One", "Two"]}
    publish({f"9/{n}7_ab.jpg": photo(n) for n in (1, 2)})
    publish({"sbu/sbu-captions-all.tar.gz": tarred({"sbu-captions-all.json": lists}, "w:gz")})
    found = read(fetch("sbu", allow_private=True))
    assert [(row["media"], row["caption"]) for row in found["captions"]] == [([1], "One"), ([2], "Two")]
    assert found["photos"][1]["origins"] == ["flickr:27"]


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_coyo_downloads_only_the_parts_that_its_limit_needs(server, publish):
    publish({f"{n}.jpg": photo(n) for n in range(6)})
    for part in range(3):
        numbers = [2 * part, 2 * part + 1]
        rows = parquet(id=numbers, url=[f"{server.url}/{n}.jpg" for n in numbers], text=["A", "B"])
        publish({f"coyo/part-{part:05d}-17da4908-939c-46e5-91d0-15f256041956-c000.snappy.parquet": rows})
    found = read(fetch("coyo", limit=4, allow_private=True))
    assert [(row["media"], row["source_id"]) for row in found["photos"]] == [([n], str(n)) for n in range(4)]
    assert sum("parquet" in path for path in server.paths) == 2


@pytest.mark.parametrize("is_own", [False, True])
def test_datacomp_blurs_faces(server, publish, tmp_path, is_own):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    faces = [[[0.0, 0.0, 0.5, 1.0]]]
    part = {"datacomp/0a.parquet": parquet(uid=["u"], url=[f"{server.url}/a"], text=["A"], face_bboxes=faces)}
    about = {"siblings": [{"rfilename": name} for name in ("0a.npz", "0a.parquet")]}
    publish(part | {"a": file.getvalue(), "datacomp/about.json": about})
    path = fetch("datacomp", from_=write(tmp_path / "own", part) if is_own else None, allow_private=True)
    [shard] = Artifact.open(path).shards
    [(offset, size)] = zip(*shard.index(["jpg_offset", "jpg_size"]).to_pydict().values(), strict=True)
    pixels = np.asarray(Image.open(io.BytesIO(shard.tar_path.read_bytes()[offset : offset + size])))
    assert pixels[:, :24].std() < 20 < 50 < pixels[:, 48:].std()


def test_cc12m_comes_from_the_first_tars_of_its_mirror_or_from_googles_list(server, publish, tmp_path):
    for part in range(3):
        members = {
            f"00{n}.{end}": body
            for n in (2 * part, 2 * part + 1)
            for end, body in [("jpg", photo(n)), ("txt", f"A {n}")]
        }
        publish({f"cc12m-wds/cc12m-train-{part:04d}.tar": tarred(members)})
    expected = [([n], f"A {n}") for n in range(3)]
    assert [(row["media"], row["caption"]) for row in read(fetch("cc12m", limit=3))["captions"]] == expected
    assert len(server.paths) == 2
    server.routes |= {f"/{n}.jpg": answer(body=photo(n)) for n in range(3)}
    own = write(tmp_path / "own", {"cc12m.tsv": "".join(f"{server.url}/{n}.jpg\tA {n}\n" for n in range(3))})
    found = read(fetch("cc12m", from_=own, allow_private=True))
    assert [(row["media"], row["caption"]) for row in found["captions"]] == expected


def test_fashion_gen_keeps_a_products_poses_together(tmp_path):
    with h5py.File(tmp_path / "fashiongen_256_256_train.h5", "w") as file:
        file["input_image"] = np.arange(0, 240, 40, dtype=np.uint8).repeat(8 * 8 * 3).reshape(6, 8, 8, 3)
        file["input_productID"] = [[7], [7], [8], [8], [9], [9]]
        for name, text in [("description", b"Cr\xeape"), ("category", b"TOPS"), ("subcategory", b"T")]:
            file[f"input_{name}"] = np.array([[text]] * 6, dtype="S40")
    dataset = Artifact.open(fetch("fashion-gen", from_=tmp_path))
    index = dataset.index().to_pylist()
    assert {(row["caption"], row["category"]) for row in index} == {("Crêpe", "TOPS")}
    assert (
        len({(row["group"], row["split"]) for row in index}) == 3 > len({row["split"] for row in index}) > 1
    )
    tar = dataset.shards[0].tar_path.read_bytes()
    stored = [Image.open(io.BytesIO(tar[row["jpg_offset"] :])).getpixel((0, 0))[0] for row in index]
    assert stored == pytest.approx(list(range(0, 240, 40)), abs=1)
