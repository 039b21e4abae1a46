"""Training on videos: joined features, windows, narration, and images among videos."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import vltk
from tests import made_up
from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.joined import joined, others_of
from vltk.batches.loader import Loader
from vltk.batches.stored_videos import StoredVideos
from vltk.batches.subtitles import lines_in
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.videos import Framing
from vltk.batches.visuals import CPU, StoredFeatures
from vltk.errors import UsageError
from vltk.sources.moving_shapes import encode, make_film
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import own_input
from vltk.stages.training.history import data_of
from vltk.store import samples
from vltk.store.artifact import Artifact
from vltk.train.saved import Config
from vltk.train.stopping import Stopped

LINES = ["a dog", "a cat", "red dog", "blue cat", "the grass", "the water"]  # two seconds each


def pretrain(data, arch, settings=(), **options):
    usual = {"size": "tiny", "steps": 2, "batch_size": 4, "device": "cpu"}
    return vltk.pretrain(
        data, arch=arch, settings=made_up.small_settings(arch) | dict(settings), **usual | options
    )


def report(scores):
    return json.loads((scores / "scores.json").read_text())


@pytest.fixture(scope="module")
def narrated(tmp_path_factory, videos):
    """The frames of videos that have subtitles and no captions."""
    folder = tmp_path_factory.mktemp("narrated")
    (folder / "files").mkdir()
    cues = (
        f"{n + 1}\n00:00:{2 * n:02},000 --> 00:00:{2 * n + 2:02},000\n{line}\n"
        for n, line in enumerate(LINES)
    )
    subtitles = "\n".join(cues)
    for number in range(3):
        (folder / "files" / f"{number}.mp4").write_bytes(encode(make_film(f"narrated {number}")))
        (folder / "files" / f"{number}.srt").write_text(subtitles)
    dataset = vltk.fetch(folder / "files", split="train", output=folder / "dataset", workers=1)
    return vltk.extract(dataset, features="frame", output=folder / "frames", **videos.backbone)


@pytest.fixture(scope="module")
def cells(tmp_path_factory, videos):
    """Other features of the same videos: two rows for every two seconds."""
    options = videos.backbone | {"image_size": 64, "grid": "1x2", "fps": 0.5}
    return vltk.extract(
        videos.dataset, features="frame", output=tmp_path_factory.mktemp("cells") / "a", **options
    )


def test_a_window_reads_only_its_own_rows_of_each_stream(videos, cells, monkeypatch):
    frames, grid, numbers = Artifact.open(videos.features), Artifact.open(cells), np.array([7, 2])
    source, sizes, read = StoredVideos([joined(frames, {"grid": grid})], Framing(4)), [], samples.read_range
    monkeypatch.setattr(samples, "read_range", lambda *place: sizes.append(place[2]) or read(*place))
    found = source.load(numbers, lots=np.array([[0.25], [0.99]]))
    assert max(sizes) == 4 * 512 * 2
    for name, artifact in (("features", frames), ("grid.features", grid)):
        whole = StoredFeatures([artifact]).load(numbers)["features"].values
        assert torch.equal(found[name].values, whole[[2, 3, 4, 5, 20, 21, 22, 23]])
    assert found["features"].layout.marks["span"][:, 0].tolist() == [2, 3, 4, 5, 8, 9, 10, 11]
    spread = source.load(numbers)
    assert spread["times"].values[:, 0].tolist() == 2 * [1, 4, 7, 10]
    assert spread["grid.times"].values[::2, 0].tolist() == 2 * [0, 4, 6, 10]


def test_a_line_of_narration_comes_with_its_clip_and_its_neighbours_but_not_itself(narrated):
    frames, tokenizer = Artifact.open(narrated), Tokenizer.build(2 * LINES, 100)
    source = StoredVideos([frames], Framing(8, clip_seconds=6, subtitles=True, neighbours=2))
    source.spell_with(tokenizer, 8)
    examples = Examples.concat([Examples.read(frames.first_input, frames)])
    assert examples.texts() == 3 * LINES and not examples.captions()
    visual = Loader(examples, source, tokenizer, 8, [], CPU).batch(np.array([8, 0]), Draws(0, 0)).visual

    def said(name):
        lines, owners, _ = lines_in(visual[name], CPU)
        return [
            (owner, tokenizer.backend.decode(one[1:-1]))
            for owner, one in zip(owners, lines.values.view(-1, 4).tolist(), strict=True)
        ]

    marks = visual["features"].layout.marks
    assert marks["span"][:, 0].tolist() == [*range(2, 8), *range(6)]
    assert marks["span"][marks["told"], 0].tolist() == [4, 5, 0, 1]
    assert said("subtitles") == [(0, LINES[1]), (0, LINES[3]), (1, LINES[1]), (1, LINES[2])]
    assert said("narration") == [*((0, LINES[n]) for n in (0, 1, 3, 4)), (1, LINES[1]), (1, LINES[2])]


@pytest.mark.parametrize("arch", ["hero", "univl", "victor"])
def test_videos_with_only_subtitles_train_through_windows_that_resume_exactly(arch, narrated, tmp_path):
    options = {"settings": {"max_frames": 6, "one_objective": False}, "steps": 4}
    whole = pretrain(narrated, arch, output=tmp_path / "whole", **options)
    with pytest.raises(Stopped):
        pretrain(narrated, arch, stop_after="2steps", **options)
    weights = (load_file(one / "model.safetensors") for one in (whole, pretrain(narrated, arch, **options)))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert Artifact.open(whole).manifest.counts["examples"] == 2 * len(LINES)  # one video is held out


def test_joined_features_are_recorded_and_found_or_extracted_again_by_later_stages(
    videos, cells, narrated, capsys
):
    model = pretrain([cells, videos.dataset, videos.features], "hero")
    config = Config.read(model)
    assert (
        config.extractor["options"]["fps"] == 1
        and config.extractor["joined"]["grid"]["options"]["fps"] == 0.5
    )
    assert vltk.load_model(model).frame_embedder.features.in_features == 2 * 512

    tuned = vltk.finetune(model, task="retrieval", steps=1, batch_size=4, device="cpu")
    assert others_of(own_input(Artifact.open(tuned)))["grid"].path == cells
    own, named = (report(vltk.evaluate(model, data=data, device="cpu")) for data in (None, videos.features))
    assert own["scores"] == named["scores"] and own["protocol"]["images_seen_in_training"] == 0
    assert "also reads" not in capsys.readouterr().err
    assert "perplexity" in report(vltk.evaluate(model, data=narrated, split="train", workers=1))["scores"]
    assert "also reads grid features" in capsys.readouterr().err


def test_predict_extracts_every_joined_stream_of_a_file(videos, cells, tmp_path):
    model, file = pretrain([videos.features, cells], "univl"), tmp_path / "first.mp4"
    file.write_bytes(encode(make_film(Artifact.open(videos.dataset).stored(["source_id"])[0][0].as_py())))
    (found,) = vltk.predict(model, file, text="a star grows", device="cpu", precision="fp32", workers=1)
    system = vltk.load_model(model)
    text = system.encode_text(system.tokenizer.encode(["a star grows"], 20))
    visual = visual_source([own_input(Artifact.open(model))], system, 1).load(np.array([0]))
    assert found["prediction"] == pytest.approx(
        float(system.pair_scores(text, system.encode_images(visual)).detach()), abs=0.05
    )


def test_a_vocabulary_of_vx2texts_own_has_the_words_of_its_classes(videos):
    features = vltk.extract(videos.dataset, features="frame", classes=True, **videos.backbone)
    system = vltk.load_model(pretrain(features, "vx2text", steps=1))
    assert system.tokenizer.backend.encode("great white shark, zebra").tokens[::4] == ["great", "zebra"]
    assert len(system.class_embeddings(1).unique(dim=0)) > 990  # ImageNet uses a few names twice


def test_a_swin_keeps_the_form_in_which_it_learned_to_see_frames(narrated):
    dataset = narrated.with_name("dataset")
    model = pretrain(dataset, "violet", steps=1)
    with pytest.raises(UsageError, match="keeps its pixel_changes"):
        vltk.pretrain(dataset, init=model, settings={"pixel_changes": False})


def test_inputs_that_cannot_be_joined_are_refused(videos, cells, tmp_path):
    with pytest.raises(UsageError, match="this system reads one kind"):
        pretrain([videos.features, cells], "lxmert")
    twin = shutil.copytree(videos.features, videos.features.with_name(tmp_path.name))
    with pytest.raises(UsageError, match="are frame features of one dataset"):
        pretrain([videos.features, twin], "hero")
    with pytest.raises(UsageError, match=r"differs in being joined \(grid features\)"):
        vltk.pretrain([videos.features, cells], init=pretrain(videos.features, "hero"), steps=1)


def test_images_and_narration_are_mixed_with_videos_and_get_their_codes(videos, narrated, capsys):
    images = vltk.fetch("shapes", limit=6, workers=1)
    model = Artifact.open(
        pretrain([images, *videos.given("videobert"), narrated], "videobert", batch_size=16, workers=1)
    )
    assert capsys.readouterr().err.count("also reads codes features") == 2
    inputs = data_of(model)
    assert (
        inputs[0].manifest.options["features"] == "grid"
        and "fps" in Config.read(model.path).extractor["options"]
    )
    source = StoredVideos(inputs, Framing(32))
    visual = source.load(np.array([6, 0, 26]))
    assert (
        visual["features"].layout.lengths.tolist()
        == visual["codes.codes"].layout.lengths.tolist()
        == [12, 1, 12]
    )
    assert torch.equal(
        visual["features"].values[12:13], StoredFeatures(inputs[:1]).load(np.array([0]))["features"].values
    )
    assert torch.equal(
        visual["codes.features"].values, source.code_vectors[visual["codes.codes"].values[:, 0].long()]
    )
