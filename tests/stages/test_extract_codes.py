"""`--features codes`, from the fitting to the pictures that the codes decode to."""

import io
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from tests.features.pictures import noise
from vltk.errors import UsageError
from vltk.features import autoencoder_training
from vltk.features.codebook import CODEBOOK, Codebook
from vltk.features.grid_extractor import GridExtractor
from vltk.stages import codebooks
from vltk.stages.extract import extract, options_like
from vltk.stages.fetch import fetch
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact

GRID = {"model": "timm/resnet18.a1_in1k", "image_size": 64}
KMEANS = GRID | {"vocabulary": 9}
PIXELS = {"image_size": 32, "patch_size": 8, "vocabulary": 64, "steps": 35}


def blocks(folder, seeds):
    (photos := folder / "photos").mkdir(parents=True)
    for seed in seeds:
        Image.fromarray(noise(6, 6, seed)[:2, :2].repeat(32, 0).repeat(32, 1)).save(photos / f"{seed}.png")
    return fetch(photos, output=folder / "dataset", workers=1)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return blocks(tmp_path_factory.mktemp("blocks"), range(40))


def codes(dataset, **options):
    return Artifact.open(extract(dataset, features="codes", **options))


def arrays(artifact, member="codes"):
    pairs = (pair for shard in artifact.shards for pair in shard.members(f"{member}.npy"))
    return {row["sha256"]: np.load(io.BytesIO(data)) for row, data in pairs}


def book(artifact):
    return artifact.file(CODEBOOK).read_bytes()


def test_a_row_s_code_is_its_nearest_vector(dataset):
    coded = codes(dataset, **KMEANS, levels=1)
    grid = Artifact.open(extract(dataset, features="grid", **GRID))
    vectors, found = Codebook.of(coded).vectors, arrays(coded)

    assert (coded.manifest.details["vocabulary"], coded.manifest.details["grid"]) == (9, [2, 2])
    for image, rows in arrays(grid, "features").items():
        nearest = np.linalg.norm(rows[:, None].astype(np.float64) - vectors, axis=-1).argmin(1)
        np.testing.assert_array_equal(found[image], nearest[:, None].astype(np.int32), strict=True)
    np.testing.assert_equal(arrays(coded, "boxes"), arrays(grid, "boxes"))
    assert verify(coded.path) == []
    with pytest.raises(UsageError, match="have no picture"):
        Codebook.of(coded).decode(np.zeros((1, 2, 2), int))


def test_held_out_images_decode_from_their_codes(dataset):
    coded = codes(dataset, **PIXELS | {"steps": 150})
    source, found = Artifact.open(dataset), arrays(coded)
    held_out = [pair for shard in source.shards for pair in shard.members("jpg") if pair[0]["split"] == "val"]
    originals = np.stack([Image.open(io.BytesIO(data)).resize((32, 32)) for _, data in held_out]).astype(
        float
    )

    decoded = Codebook.of(coded).decode(np.stack([found[row["sha256"]].reshape(4, 4) for row, _ in held_out]))

    assert np.abs(decoded - originals).mean() < 0.5 * np.abs(originals.mean() - originals).mean()


@pytest.mark.parametrize("options", [KMEANS, PIXELS | {"steps": 3}])
def test_only_training_images_and_the_seed_decide_the_codebook(dataset, tmp_path, options):
    index = Artifact.open(dataset).stored(["url", "split"]).to_pylist()
    training = [
        int(row["url"].rpartition("/")[2].removesuffix(".png")) for row in index if row["split"] == "train"
    ]
    held_out, *unseen = sorted(set(range(40)) - set(training))
    assert unseen
    fitted = book(codes(dataset, **options, workers=1))
    assert book(codes(blocks(tmp_path, [*training, held_out]), **options)) == fitted
    assert book(codes(dataset, **options, workers=3, output=tmp_path / "threads")) == fitted
    assert Codebook.of(codes(dataset, **options, seed=1)).vectors.tobytes() not in fitted


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    ("options", "owner", "method", "stop_at"),
    [(KMEANS, GridExtractor, "extract", 3), (PIXELS, autoencoder_training.Training, "update", 30)],
)
def test_an_interrupted_fitting_resumes_to_the_same_bits(
    dataset, tmp_path, monkeypatch, options, owner, method, stop_at
):
    monkeypatch.setattr(autoencoder_training, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(codebooks, "SAMPLES_PER_FILE", 8)
    real, calls, limit = getattr(owner, method), [], None

    def counted(*arguments):
        calls.append(1)
        if len(calls) == limit:
            raise Stop
        return real(*arguments)

    monkeypatch.setattr(owner, method, counted)
    whole = codes(dataset, **options, workers=1)
    uninterrupted, calls[:], limit = len(calls), [], stop_at
    with pytest.raises(Stop):
        codes(dataset, **options, workers=1, output=tmp_path / "stopped")
    calls[:], limit = [], None
    resumed = codes(dataset, **options, workers=2, output=tmp_path / "stopped")

    assert len(calls) < uninterrupted
    assert resumed.fingerprint == whole.fingerprint
    np.testing.assert_equal(arrays(resumed), arrays(whole))
    assert not (resumed.path / codebooks.UNFINISHED).exists()


@pytest.mark.parametrize("options", [KMEANS, PIXELS | {"steps": 3}])
def test_other_data_is_coded_alike(dataset, tmp_path, options):
    first, other = codes(dataset, **options), blocks(tmp_path, range(35, 45))

    alike = Artifact.open(extract(other, **options_like(first)))

    assert (book(alike), alike.manifest.details) == (book(first), first.manifest.details)
    common = arrays(first).keys() & arrays(alike).keys()
    assert len(common) == 5
    np.testing.assert_equal(*([arrays(each)[image] for image in common] for each in (first, alike)))
    assert codes(other, codebook=first.path).path == alike.path
    assert codes(other, **options).manifest.details["weights"] != first.manifest.details["weights"]
    with pytest.raises(UsageError, match="fitted with --vocabulary"):
        codes(other, codebook=first.path, vocabulary=16)


@pytest.mark.slow
def test_worker_processes_use_the_codebook_that_the_stage_fitted(dataset, tmp_path, monkeypatch):
    alone = codes(dataset, **KMEANS, workers=1)
    monkeypatch.setattr("vltk.stages.placement.CORES_PER_PROCESS", 1)
    np.testing.assert_equal(arrays(codes(dataset, **KMEANS, output=tmp_path / "spawned")), arrays(alone))


def test_a_video_s_frames_become_codes_with_their_times(tmp_path):
    (folder := tmp_path / "videos").mkdir()
    for number in range(2):
        with av.open(folder / f"{number}.mp4", "w") as video:
            stream = video.add_stream("mpeg4", rate=2, width=64, height=64)
            for frame in range(8):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(noise(64, 64, 4 * number + frame // 2))))
            video.mux(stream.encode())
    videos = shutil.make_archive(tmp_path / "00000", "tar", folder)
    coded, frames = codes(videos, **KMEANS), Artifact.open(extract(videos, features="frame", **GRID))
    assert coded.manifest.options["over"] == "frame"
    np.testing.assert_equal(arrays(coded, "times"), arrays(frames, "times"))
    [training] = (row["sha256"] for row in coded.inputs()[0].index().to_pylist() if row["split"] == "train")
    decoded = Codebook.of(coded).vectors[arrays(coded)[training][:, 0]]  # there are more codes than frames
    np.testing.assert_array_equal(decoded, arrays(frames, "features")[training])


def test_a_codebook_is_refused_with_other_weights(dataset, tmp_path):
    first = codes(dataset, **KMEANS)
    shutil.copy(first.file(CODEBOOK), tmp_path)
    with pytest.raises(UsageError, match="features of other weights"):
        codes(dataset, codebook=tmp_path, model="timm/resnet50.a1_in1k")


def test_a_dataset_that_grows_keeps_its_codebook(tmp_path):
    dataset = fetch("shapes", limit=10, output=tmp_path / "shapes", workers=1)
    before = book(codes(dataset, **KMEANS))
    fetch("shapes", limit=20, output=dataset, workers=1)
    after = codes(dataset, **KMEANS)
    assert (book(after), after.manifest.counts["success"]) == (before, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 2}, "--levels does not apply to codes over pixels"),
        ({"over": "grid", "steps": 5}, "--steps does not apply"),
        ({"over": "grid", "regions": 5}, "--regions does not apply to grid"),
        ({"over": "grid", "vocabulary": 1000}, "use --vocabulary 1024"),
        ({"over": "pixel"}, "did you mean 'pixels'"),
        ({"image_size": 60}, "divide the --image-size"),
        ({"codebook": "."}, "has no codebook.safetensors"),
    ],
)
def test_a_wrong_option_is_named(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        codes(dataset, **options)
