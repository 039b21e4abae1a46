import io
import tarfile

import av
import numpy as np
import psutil
import pytest
import timm
import torch
import torchvision
import transformers

from tests.numbered import in_order, run_ffmpeg, with_tone, write_numbered
from vltk.devices import choose_precision
from vltk.errors import UsageError
from vltk.features import audio_extractor, make_plan
from vltk.features.audio import DEFAULT_MODEL as WAV2VEC
from vltk.features.interface import Sample
from vltk.media.sound import read_sound
from vltk.stages.extract import extract
from vltk.store.artifact import Artifact

RESNET = "timm/resnet18.a1_in1k"
TINY = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
CPU = torch.device("cpu")


def arrays_of(plan, *paths, dtype=torch.float32):
    samples = [Sample({}, path, 0, path.stat().st_size) for path in paths]
    return plan.load(CPU, dtype).extract(samples)


def frames_of(path):
    return [frame.to_ndarray(format="rgb24") for frame in in_order(path)]


def cosine(ours, theirs):
    return torch.cosine_similarity(
        *(torch.tensor(np.asarray(each)).float() for each in (ours, theirs))
    ).mean()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """2.4 seconds."""
    return write_numbered(tmp_path_factory.mktemp("clip") / "h264.mp4", range(60))


@torch.inference_mode()
def test_frames_equal_timm_by_default(test_data):
    path, plan = test_data / "videos/msvd/UXs3eq68ZjE_250_255.avi", make_plan("frame")
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    middles = [frame.to_image() for n, frame in enumerate(in_order(path)) if n in (14, 44, 74, 104, 134)]
    expected = model(torch.stack(list(map(transform, middles)))).numpy()
    [exact], [default] = arrays_of(plan, path), arrays_of(plan, path, dtype=torch.bfloat16)
    assert np.abs(exact["features"] - expected).max() < 1e-4
    assert cosine(default["features"], expected) > 0.99
    assert exact["times"] == pytest.approx(np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 5.0053]]), abs=1e-3)


@torch.inference_mode()
def test_class_scores_equal_those_of_the_whole_models(clip, tmp_path):
    plan = make_plan("frame", model=RESNET, image_size=64, classes=True)
    [arrays], model = arrays_of(plan, clip), timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert (
        np.abs(arrays["classes"] - model.fc(torch.tensor(arrays["features"])).softmax(1).numpy()).max() < 1e-6
    )
    assert plan.details["classes"][1] == "goldfish"

    model = torchvision.models.get_model("mc3_18")
    torch.save(model.state_dict(), tmp_path / "mine.pt")
    plan = make_plan("frame", model=tmp_path / "mine.pt", fps=1, window=2, classes=True)
    [arrays] = arrays_of(plan, clip)
    assert (
        np.abs(arrays["classes"] - model.fc(torch.tensor(arrays["features"])).softmax(1).numpy()).max() < 1e-6
    )
    assert plan.details["classes"][0] == "abseiling"


def test_a_frames_regions_are_those_of_the_picture_with_its_times(clip):
    options = {"image_size": 64, "regions": 3}
    [arrays] = arrays_of(make_plan("region", fps=1, **options), clip)
    [second] = make_plan("region", **options).load(CPU, torch.float32)([frames_of(clip)[37]])
    assert arrays["times"][:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for name, expected in second.items():
        assert np.abs(arrays[name][3:6] - expected).max() < 1e-3


def test_a_video_is_not_affected_by_its_neighbours_or_its_decoder(clip, tmp_path):
    other, broken = write_numbered(tmp_path / "vp9.webm", [0, 30]), tmp_path / "broken.mp4"
    broken.write_bytes(clip.read_bytes()[:900])
    options = {"model": RESNET, "image_size": 64, "fps": 2, "grid": 2}
    [alone] = arrays_of(make_plan("frame", **options), clip)
    slides, bad, among = arrays_of(make_plan("frame", **options), other, broken, clip)
    [by_decord] = arrays_of(make_plan("frame", decoder="decord", **options), clip)
    assert all(np.array_equal(alone[name], among[name]) for name in alone)
    assert cosine(by_decord["features"], alone["features"]) > 0.9999
    assert "header" in str(bad)
    assert alone["times"][:, 0].tolist() == np.repeat([0, 0.5, 1, 1.5, 2], 4).tolist()
    assert np.array_equal(slides["features"][:4], slides["features"][4:8])  # one frame, on screen for both


def test_any_number_of_cores_gives_the_same_rows_in_the_same_order(clip, tmp_path):
    long, broken = write_numbered(tmp_path / "vp9.webm", range(200)), tmp_path / "broken.mp4"
    broken.write_bytes(b"<html>")
    paths = [long, clip, broken, clip, long]
    samples = [Sample({"key": key}, path, 0, path.stat().st_size) for key, path in enumerate(paths)]
    extractor = make_plan("frame", model=RESNET, image_size=32, fps=5).load(CPU, torch.float32)

    def described(sample, found):
        return sample.row["key"], found["features"].tolist() if isinstance(found, dict) else str(found)

    alone = [described(sample, *extractor.extract([sample])) for sample in samples]
    assert list(extractor.run(samples, 3, described)) == alone
    assert [len(rows) for _, rows in alone[:2]] == [40, 12]

    extractor.images = lambda frames: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(extractor.run(samples, 3, described))


def test_memory_does_not_grow_with_the_frames(tmp_path):
    video = ["-f", "lavfi", "-i", "testsrc2=size=320x240:rate=1:duration=400", "-preset", "ultrafast"]
    path = run_ffmpeg(*video, tmp_path / "long.mp4")
    extractor = make_plan("frame", model=RESNET, image_size=32).load(CPU, torch.float32)
    most, images = [], extractor.images
    extractor.images = lambda frames: most.append(psutil.Process().memory_info().rss) or images(frames)
    [arrays] = extractor.extract([Sample({}, path, 0, path.stat().st_size)])
    assert len(arrays["features"]) == 400
    assert max(most) - most[3] < 400 * 320 * 240 * 3 / 4


@pytest.mark.parametrize(
    "name",
    ["mc3_18", *(pytest.param(name, marks=pytest.mark.slow) for name in ("s3d", "mvit_v2_s", "swin3d_t"))],
)
@torch.inference_mode()
def test_windows_equal_torchvision(clip, tmp_path, name):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=7).eval()
    torch.save(model.state_dict(), tmp_path / "mine.pt")
    plan = make_plan("frame", model=tmp_path / "mine.pt", fps=12.5, window=16)
    [exact] = arrays_of(plan, clip)

    read = []
    *_, head = model.children()
    head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].reshape(plan.width, -1).mean(1)))
    frames = torch.tensor(np.stack(frames_of(clip))).permute(0, 3, 1, 2)
    for numbers in np.minimum(np.arange(1, 64, 2), 59).reshape(2, 16):
        model(torchvision.models.get_model_weights(name).DEFAULT.transforms()(frames[numbers])[None])
    expected = torch.stack(read).numpy()
    assert np.abs(exact["features"] - expected).max() < 1e-4 * min(np.abs(expected).max(), 1)
    if choose_precision(None, CPU) == "bf16":  # elsewhere torch takes minutes for a convolution in time
        [default] = arrays_of(plan, clip, dtype=torch.bfloat16)
        assert cosine(*(each / np.abs(expected).max() for each in (default["features"], expected))) > 0.99
    assert exact["times"] == pytest.approx(np.array([[0, 1.28], [1.28, 2.4]]))


@pytest.mark.parametrize(
    ("family", "processor"),
    [
        ("VideoMAE", "VideoMAEImageProcessor"),
        ("VideoMAE", "VideoMAEVideoProcessor"),
        ("Timesformer", "VideoMAEImageProcessor"),
        ("Vivit", "VivitImageProcessor"),
        ("VJEPA2", "VJEPA2VideoProcessor"),
    ],
)
@torch.inference_mode()
def test_a_video_shorter_than_a_window_equals_transformers(tmp_path, family, processor):
    torch.manual_seed(0)
    if family == "VJEPA2":
        sizes, pixels = (
            {"crop_size": 32, "frames_per_clip": 64, "pred_num_hidden_layers": 1},
            {"crop_size": 32},
        )
    else:
        sizes = {"image_size": 32, "num_frames": 64, "intermediate_size": 64}
        pixels = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    config = getattr(transformers, f"{family}Config")(**TINY, **sizes)
    model, processor = (
        transformers.AutoModel.from_config(config).eval(),
        getattr(transformers, processor)(**pixels),
    )
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    path, plan = write_numbered(tmp_path / "h264.mp4", range(10)), make_plan("frame", model=tmp_path, fps=25)
    [exact], [default] = arrays_of(plan, path), arrays_of(plan, path, dtype=torch.bfloat16)

    frames = frames_of(path)
    tokens = model(**processor(frames + frames[-1:] * 54, return_tensors="pt")).last_hidden_state
    expected = (tokens[:, 0] if family in ("Timesformer", "Vivit") else tokens.mean(1)).numpy()
    assert np.abs(exact["features"] - expected).max() < 1e-4
    assert cosine(default["features"], expected) > 0.99
    assert exact["times"] == pytest.approx(np.array([[0, 0.4]]))
    if family == "VideoMAE":
        with pytest.raises(UsageError, match="cannot take 8 frames"):
            make_plan("frame", model=tmp_path, window=8)


@pytest.fixture
def with_bf16(monkeypatch):
    monkeypatch.setattr("vltk.devices._has_bf16", lambda device: True)


def tar_of(video):
    with tarfile.open(video.with_suffix(".tar"), "w") as tar:
        tar.add(video, f"0{video.suffix}")
    return video.with_suffix(".tar")


def test_sound_equals_wav2vec2_by_default(test_data, tmp_path, with_bf16):
    path = run_ffmpeg(
        "-i", test_data / "videos/msrvtt/video176.mp4", "-t", 3, "-c", "copy", tmp_path / "a.mp4"
    )
    inputs = transformers.AutoFeatureExtractor.from_pretrained(WAV2VEC)(
        read_sound(path, 16000), sampling_rate=16000, return_tensors="pt"
    )
    with torch.inference_mode():
        expected = transformers.AutoModel.from_pretrained(WAV2VEC)(**inputs).last_hidden_state[0].numpy()
    [shard] = Artifact.open(extract(tar_of(path), features="audio", device="cpu", workers=1)).shards
    features, times = (
        np.load(io.BytesIO(next(shard.members(name))[1])) for name in ("features.npy", "times.npy")
    )
    assert features == pytest.approx(expected, rel=2e-3, abs=1e-3)  # they are stored in half precision
    assert times[[0, 100]] == pytest.approx(np.array([[0, 0.02], [2, 2.02]]))


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({"features": "codes", "over": "audio", "vocabulary": 4}, "fp32"),
        ({"features": "audio", "precision": "bf16"}, "bf16"),
    ],
)
def test_sound_is_in_bf16_only_if_asked(clip, tiny_wav2vec, tmp_path, with_bf16, options, used):
    source = tar_of(with_tone(clip, tmp_path / "tone.mp4", 2))
    made = Artifact.open(extract(source, **options, model=tiny_wav2vec, workers=1))
    assert made.manifest.details["precision"] == used


@pytest.mark.parametrize("length", [1, 48_000, 48_050, 48_080, 100_000])
def test_long_sound_keeps_every_state_in_its_place(tiny_wav2vec, monkeypatch, length):
    monkeypatch.setattr(audio_extractor, "WINDOW_SECONDS", 3)
    extractor = make_plan("audio", model=tiny_wav2vec).load(CPU, torch.float32)
    samples = np.arange(length, dtype=np.float32)
    whole = extractor.last_states(np.pad(samples, (0, max(400 - length, 0))))
    assert sum(map(len, extractor.states([samples]))) == len(whole)
    extractor.last_states = lambda window: window[: len(window) - 399 : 320]  # each state's first sample
    assert np.concatenate(list(extractor.states([samples]))).tolist() == list(range(0, 320 * len(whole), 320))


def test_states_are_averaged_and_silence_is_one_row(clip, tiny_wav2vec, tmp_path, monkeypatch):
    monkeypatch.setattr(audio_extractor, "WINDOW_SECONDS", 1)
    path = with_tone(clip, tmp_path / "tone.mkv", 2.44, codec="pcm_s16le")
    every, silent = arrays_of(make_plan("audio", model=tiny_wav2vec), path, clip)
    [averaged] = arrays_of(make_plan("audio", model=tiny_wav2vec, fps=1.25), path)
    expected = [part.mean(0) for part in np.split(every["features"].astype(float), [40, 80])]
    assert averaged["features"] == pytest.approx(np.array(expected), abs=2e-3)
    assert averaged["times"] == pytest.approx(np.array([[0, 0.8], [0.8, 1.6], [1.6, 2.42]]))
    assert silent["features"].shape == (1, 48) and not silent["features"].any()
    assert silent["times"] == pytest.approx(np.array([[0, 2.4]]))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("frame", {"fps": 0}, "--fps must be"),
        ("frame", {"window": 8}, "needs a video model"),
        ("frame", {"decoder": "opencv"}, "Unknown decoder"),
        ("frame", {"model": "r3d_18", "grid": 2}, "leave out"),
        ("frame", {"model": "facebook/dinov2-small", "classes": True}, "no classifier"),
        ("region", {"fps": 1, "boxes": True}, "does not apply with --fps"),
        ("audio", {"model": RESNET}, "does not read a waveform"),
        ("audio", {"fps": 60}, "50 states a second"),
    ],
)
def test_wrong_options(kind, options, message):
    with pytest.raises(UsageError, match=message):
        make_plan(kind, **options)


def test_the_command_on_a_tar_with_a_video_that_breaks_midway(vltk, clip, tiny_wav2vec, tmp_path):
    with av.open(str(clip)) as container:
        packet = list(container.demux())[5]
    damaged = bytearray(clip.read_bytes())
    damaged[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    (tmp_path / "damaged.mp4").write_bytes(damaged)
    with tarfile.open(tmp_path / "clips.tar", "w") as tar:
        for key, path in enumerate([clip, tmp_path / "damaged.mp4", with_tone(clip, tmp_path / "a.mp4", 2)]):
            tar.add(path, f"{key}.mp4")

    options = ["--features", "frame", "--model", RESNET, "--image-size", 64, "--fps", 2, "--decoder", "pyav"]
    [frames] = Artifact.open(vltk("extract", tmp_path / "clips.tar", *options).stdout.strip()).shards
    [sounds] = Artifact.open(
        extract(tmp_path / "clips.tar", features="audio", model=tiny_wav2vec, fps=2)
    ).shards
    assert frames.index()["rows"].to_pylist() == [5, 0, 5]
    assert "damaged data" in frames.index()["error_message"][1].as_py()
    assert sounds.index()["rows"].to_pylist() == [1, 1, 4]
    times = np.load(io.BytesIO(next(frames.members("times.npy"))[1]))
    assert times.dtype == np.float32 and times[-1] == pytest.approx([2, 2.4])
