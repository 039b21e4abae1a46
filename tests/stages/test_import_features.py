import base64
import csv
import gzip
import io
import json

import numpy as np
import pytest

from tests.foreign import photo, write_samples
from vltk.errors import UsageError, VltkError
from vltk.sources.image_ids import plain_id
from vltk.stages.adopt import open_data
from vltk.stages.import_features import import_features
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact

WIDTH, HEIGHT = 96, 64


def regions(number):
    rng = np.random.default_rng(number)
    rows = 3 + number % 4
    corners = np.sort(rng.random((rows, 2, 2), np.float32), 1).reshape(rows, 4)
    return {
        "features": rng.random((rows, 16), np.float32),
        "boxes": corners,
        "place": np.hstack([corners, corners[:, 2:] - corners[:, :2]]),
        "pixels": corners * np.float32([WIDTH, HEIGHT] * 2),
        "classes": np.append(rng.integers(0, 1600, rows - 1), 1599),
        "attributes": rng.integers(0, 400, rows),
        "confidences": rng.random(rows, np.float32),
        "soft": rng.dirichlet(np.ones(1601) / 100, rows).astype(np.float32),
    }


def encoded(array):
    return base64.b64encode(array.tobytes()).decode()


def line(form, number, name=None):
    r = regions(number)
    count, both = len(r["boxes"]), [encoded(r["pixels"]), encoded(r["features"])]
    labels = [encoded(r[name]) for name in ("classes", "confidences", "attributes", "confidences")]
    joined = encoded(np.hstack([r["features"], r["place"]]))
    cells = {
        "bottom-up": [number, WIDTH, HEIGHT, count, *both],
        "lxmert": [f"COCO_val2014_{number:012d}", HEIGHT, WIDTH, *labels, count, *both],
        "oscar": [number, json.dumps({"num_boxes": count, "features": joined})],
        "vinvl": [number, count, joined],
    }[form]
    return "\t".join(map(str, [name or cells[0], *cells[1:]])) + "\n"


def write(folder, form, numbers):
    folder.mkdir(exist_ok=True)
    if form != "uniter":
        (folder / "features.tsv").write_text("".join(line(form, n) for n in numbers))
        (folder / "hw.tsv").write_text("1\t480\t640\n")
        (folder / "labels.tsv").write_text('1\t[{"class": "dog"}]\n')
    for n in numbers if form == "uniter" else ():
        r = regions(n)
        arrays = {
            "features": np.asfortranarray(r["features"]),
            "norm_bb": r["place"],
            "soft_labels": r["soft"],
        }
        np.savez_compressed(folder / f"coco_val2014_{n:012d}.npz", **arrays, conf=r["confidences"])
    return folder


def dataset(path, numbers, **fields):
    samples = {
        str(n): {
            "jpg": photo(n),
            "txt": f"photo {n}",
            "json": {name: make(n) for name, make in fields.items()},
        }
        for n in numbers
    }
    return write_samples(path, samples)


def imported(files, data, **options):
    features = Artifact.open(import_features(files, data=data, workers=1, **options))
    assert verify(features.path) == []
    return features


def arrays(features, member):
    members = (pair for shard in features.shards for pair in shard.members(f"{member}.npy"))
    return {row["source_id"]: np.load(io.BytesIO(data)) for row, data in members}


@pytest.mark.parametrize("form", ["bottom-up", "lxmert", "oscar", "vinvl", "uniter"])
def test_each_format_gives_its_regions_to_the_right_images(tmp_path, form):
    dataset(tmp_path / "d/train.tar", [1, 2, 3], origins=lambda n: [f"coco:{n}"])
    dataset(tmp_path / "d/val.tar", [4, 5])
    features = imported(write(tmp_path / "f", form, [5, 9, 3, 1, 4]), tmp_path / "d")
    for member in ("features", "boxes"):
        found = arrays(features, member)
        assert found.keys() == set("1345")
        for name, array in found.items():
            np.testing.assert_allclose(array, regions(int(name))[member], atol=5e-4)
            assert array.dtype == np.float16 and array.flags.c_contiguous
    counts = features.manifest.counts
    assert counts["coverage"] == {"train": [2, 3], "val": [2, 2]}
    assert (counts["failures"], counts["entries"]["unused"], len(features.shards)) == (
        {"not_in_files": 1},
        1,
        2,
    )
    if form == "uniter":
        np.testing.assert_allclose(arrays(features, "classes")["3"], regions(3)["soft"][:, 1:], atol=5e-4)


def test_files_as_people_save_them(tmp_path):
    data = dataset(tmp_path / "d.tar", range(1, 5))
    for form in ("bottom-up", "oscar"):
        rows = [line(form, n).rstrip().split("\t") for n in range(1, 5)]
        expected = imported(write(tmp_path / form, form, range(1, 5)), data).shards[0].checksums()
        text = io.StringIO()
        if form == "bottom-up":
            rows = [[*row[:4], *(f"b'{cell}'" for cell in row[4:])] for row in rows]
            rows.insert(0, ["image_id", "image_w", "image_h", "num_boxes", "boxes", "features"])
        csv.writer(text, delimiter="\t").writerows([*rows[:2], [], *rows[2:]])
        (tmp_path / "saved.txt").write_text("\ufeff" + text.getvalue().rstrip(), newline="")
        assert imported(tmp_path / "saved.txt", data).shards[0].checksums() == expected


def test_a_bad_entry_costs_its_row(tmp_path):
    lines = [line("bottom-up", n).split("\t") for n in range(12)]
    lines[0][5] = encoded(np.full((3, 16), 1e6, np.float32)) + "\n"
    lines[2][4] = encoded(regions(2)["pixels"] * 9)
    lines[3][5] = encoded(np.ones((6, 8), np.float32)) + "\n"
    lines[4][1] = "500"
    (tmp_path / "f.tsv").write_text("".join(["\t".join(cells) for cells in [lines[5], *lines]])[:-41])
    features = imported(tmp_path / "f.tsv", dataset(tmp_path / "d.tar", range(12)))
    failed = {row["source_id"]: row["failure"] for row in features.index().to_pylist() if row["failure"]}
    assert failed == dict.fromkeys(["0", "2", "3", "11"], "bad_row") | {"4": "other_shape"}
    assert features.manifest.counts["entries"]["repeated"] == 1


def test_equal_numbers_of_other_collections_are_not_joined(tmp_path):
    genome = dataset(tmp_path / "vg.tar", [1, 2], origins=lambda n: [f"vg:{n}", f"coco:{n + 1}"])
    by_coco_name = arrays(imported(write(tmp_path / "a", "lxmert", [1, 2]), genome), "features")
    assert by_coco_name.keys() == {"1"}
    np.testing.assert_allclose(by_coco_name["1"], regions(2)["features"], atol=5e-4)

    url = "http://a.test/COCO_val2014_000000000002.jpg"
    for fields in ({"url": url}, {"url": url, "id": 1}):
        numbered = write_samples(tmp_path / f"{len(fields)}.tar", {"1": {"jpg": photo(0), "json": fields}})
        [found] = arrays(imported(write(tmp_path / "o", "oscar", [1, 2]), numbered), "features").values()
        np.testing.assert_allclose(found, regions(2)["features"], atol=5e-4)

    portraits = write_samples(tmp_path / "p.tar", {"1": {"jpg": photo(1, (64, 96))}, "2": {"jpg": photo(2)}})
    with pytest.raises(UsageError, match="name other pictures"):
        imported(write(tmp_path / "b", "bottom-up", [1, 2]), portraits)
    twins = write_samples(
        tmp_path / "t.tar", {name: {"jpg": photo(n)} for n, name in enumerate(["a/1", "b/1", "2"])}
    )
    assert imported(tmp_path / "b", twins).manifest.counts["failures"] == {"ambiguous_id": 2}


@pytest.mark.parametrize(
    ("spelt", "plain"),
    [
        ("val2014/COCO_val2014_000000000007.jpg", "coco:7"),
        ("flickr30k_000000001234.npz", "flickr:1234"),
        ("nlvr2_dev-850-2-img0.npz", "dev-850-2-img0"),
        ("000000000070.jpg", "70"),
        ("n55", "n55"),
    ],
)
def test_spellings_of_ids(spelt, plain):
    assert plain_id(spelt) == plain


def test_what_cannot_be_imported_is_refused_with_its_cure(tmp_path):
    data = dataset(tmp_path / "d.tar", [1, 2])
    (tmp_path / "f.gz").write_bytes(gzip.compress(line("oscar", 1).encode()))
    a, b = write(tmp_path / "a", "oscar", [7]), write(tmp_path / "b", "lxmert", [1])
    causes = {
        "gunzip": tmp_path / "f.gz",
        "none of the formats": a / "hw.tsv",
        "mix": [a, b],
        "No id.*'7'.*'1'": a,
    }
    for cause, files in causes.items():
        with pytest.raises(VltkError, match=cause):
            imported(files, data)


def test_it_follows_a_dataset_that_grows(tmp_path, vltk):
    files = write(tmp_path / "f", "oscar", range(8))
    dataset(tmp_path / "d/0.tar", range(4))
    first = imported(files, tmp_path / "d")
    written = first.shards[0].tar_path.stat().st_mtime_ns
    dataset(tmp_path / "d/1.tar", range(4, 8))
    second = Artifact.open(vltk("import", files, piped=str(open_data(tmp_path / "d").path)).stdout.strip())
    assert (second.path, len(arrays(second, "boxes"))) == (first.path, 8)
    assert second.shards[0].tar_path.stat().st_mtime_ns == written


def test_labels_are_stored_compactly_and_a_model_trains_on_them(tmp_path):
    from vltk.stages.evaluate import evaluate
    from vltk.stages.pretrain import pretrain
    from vltk.store.parquet import read_parquet

    dataset(tmp_path / "d/train.tar", range(12))
    dataset(tmp_path / "d/val.tar", range(12, 17))
    features = imported(write(tmp_path / "f", "lxmert", range(1, 16)), tmp_path / "d")
    labels = arrays(features, "classes")["3"]
    assert labels[:, 0].tolist() == regions(3)["classes"].tolist()
    np.testing.assert_allclose(labels[:, 1], regions(3)["confidences"], atol=5e-4)

    model = pretrain(features.path, arch="lxmert", size="tiny", steps=3, batch_size=8, workers=1)
    assert {"region_class", "region_attribute"} <= set(read_parquet(model / "metrics.parquet").column_names)
    scores = json.loads((evaluate(model, workers=1) / "scores.json").read_text())
    assert scores["protocol"]["images"] == 4


def test_files_of_one_format_and_another_width_are_neither_mixed_nor_scored(tmp_path):
    from vltk.stages.evaluate import evaluate
    from vltk.stages.pretrain import pretrain

    dataset(tmp_path / "d/train.tar", range(8))
    dataset(tmp_path / "e/val.tar", [9])
    wide = imported(write(tmp_path / "f", "bottom-up", range(8)), tmp_path / "d").path
    halved = encoded(regions(9)["features"][:, :8])
    (tmp_path / "narrow.tsv").write_text(line("bottom-up", 9).rpartition("\t")[0] + f"\t{halved}\n")
    narrow = imported(tmp_path / "narrow.tsv", tmp_path / "e").path
    options = {"arch": "lxmert", "size": "tiny", "steps": 1, "batch_size": 4, "workers": 1}
    with pytest.raises(UsageError, match=r"widths.*same detector"):
        pretrain([wide, narrow], **options)
    with pytest.raises(UsageError, match=r"widths.*same detector"):
        evaluate(pretrain(wide, **options), data=narrow, workers=1)
