"""Painting for users' texts, and judging the pictures."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.linalg
import torch
from click.testing import CliRunner
from PIL import Image

from vltk import Artifact, evaluate, extract, finetune, generate, load_model, predict, pretrain, verify
from vltk.batches.draws import Draws
from vltk.cli import main
from vltk.errors import UsageError, VltkError
from vltk.features import realism
from vltk.features.codebook import Codebook
from vltk.nn.decoding.search import Strategy
from vltk.stages import hardware
from vltk.store.files import sha256_of

QUICK = {"size": "tiny", "steps": 4, "batch_size": 8, "precision": "fp32", "settings": {"width": 32}}
JUDGE = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def models(pixel_codes, tmp_path_factory):
    """Whose features are gone."""
    folder = tmp_path_factory.mktemp("painters")
    codes = extract(
        pixel_codes.with_name("dataset"), features="codes", codebook=pixel_codes, output=folder / "c"
    )
    found = {arch: pretrain(codes, arch=arch, output=folder / arch, **QUICK) for arch in ("dall-e", "cm3")}
    shutil.rmtree(codes)
    return found


def listing(folder):
    return json.loads((folder / "pictures.json").read_text())["pictures"]


def codes_in(folder):
    return [row["codes"] for row in listing(folder)]


def test_the_command_paints_from_the_model_alone_and_is_done_the_second_time(models, pixel_codes):
    command = ["generate", str(models["dall-e"]), "--text=a red star", "--text=a cross", "--count=2"]
    first, second = (CliRunner().invoke(main, command, catch_exceptions=False) for _ in range(2))
    assert first.stdout == second.stdout and "already complete" in second.stderr
    folder = Path(first.stdout.strip())
    names = ["001-a-red-star-1.png", "001-a-red-star-2.png", "002-a-cross-1.png", "002-a-cross-2.png"]
    assert [row["file"] for row in listing(folder)] == names
    pictures = np.stack([Image.open(folder / name) for name in names])
    assert (pictures == Codebook.of(pixel_codes).decode(np.array(codes_in(folder)))).all()
    assert (np.array(Image.open(folder / "sheet.png"))[-100:-4:3, -100:-4:3] == pictures[-1]).all()


def test_an_empty_folder_is_filled_where_it_is_and_a_lost_picture_is_painted_again(
    models, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    generate(models["dall-e"], text="a star", count=1, output=".")
    picture = Path("001-a-star-1.png")
    whole, painted = {*Path().iterdir()}, picture.read_bytes()
    assert len(whole) == 4
    picture.unlink()
    Path("sheet.html").write_text("edited")
    generate(models["dall-e"], text="a star", count=1, output=".")
    assert ({*Path().iterdir()}, picture.read_bytes()) == (whole, painted)
    assert Path("sheet.html").read_text() == "edited"


def test_a_picture_depends_on_its_text_and_the_seed_but_not_on_the_other_texts(models):
    def paint(*texts, seed=0):
        return codes_in(generate(models["dall-e"], text=texts, count=2, seed=seed, precision="fp32"))

    alone = paint("a cross")
    assert paint("a red star", "a cross")[2:] == alone != paint("a cross", seed=1)
    assert alone[0] != alone[1]


def test_the_model_s_own_guidance_is_the_default_and_another_gives_other_pictures(models):
    own = load_model(models["dall-e"]).preset.guidance
    usual, same, plain = (generate(models["dall-e"], text="a star", guidance=one) for one in (None, own, 1))
    assert usual == same and codes_in(plain) != codes_in(usual)


def test_texts_stay_text_in_names_and_on_the_page(models, tmp_path):
    texts = ["../../up/<b>a & b</b>", "红色的星 " * 80, "?!", "two\nlines {0} %s"]
    folder = generate(models["dall-e"], text=texts, count=1, output=tmp_path / "deep" / "out")
    assert {path.parent for path in tmp_path.rglob("*.png")} == {folder}
    assert [row["text"] for row in listing(folder)] == texts
    shown, sources, parser = [], [], HTMLParser()
    parser.handle_data = shown.append
    parser.handle_starttag = lambda tag, pairs: sources.extend(value for key, value in pairs if key == "src")
    parser.feed((folder / "sheet.html").read_text(encoding="utf-8"))
    assert set(texts) <= set(shown)
    assert [(folder / unquote(source)).is_file() for source in sources] == [True] * 4


@pytest.mark.parametrize("by_clip", [False, True])
def test_the_candidates_that_score_highest_are_kept(by_clip, models, pixel_codes):
    options = {"text": ["a red star", "a blue circle"], "candidates": 6, "precision": "fp32"}
    if by_clip:
        small = QUICK | {"settings": {"width": 32, "image_size": 32, "patch_size": 8}}
        options["rerank"] = pretrain(pixel_codes, arch="clip", **small)
    every, best = (generate(models["cm3"], count=count, **options) for count in (6, 2))
    scores = np.array([row["score"] for row in listing(every)]).reshape(2, 6)
    assert (np.diff(scores) <= 0).all() and np.ptp(scores, axis=1).all()
    assert codes_in(best) == codes_in(every)[:2] + codes_in(every)[6:8]
    if by_clip:
        (row,) = predict(
            options["rerank"], best / listing(best)[2]["file"], text="a blue circle", precision="fp32"
        )
        assert row["prediction"] == pytest.approx(scores[1, 0], abs=1e-3)


def test_a_band_of_a_photo_is_redrawn_and_the_rest_is_kept(models, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)).save(
        tmp_path / "a.png"
    )
    folder = generate(
        models["cm3"], text="a star", count=6, temperature=5, image=tmp_path / "a.png", redraw=(0.25, 0.75)
    )
    assert np.ptp(codes_in(folder), axis=0).any(1).tolist() == [False, True, True, False]
    with pytest.raises(UsageError, match="cannot see what lies below"):
        generate(models["dall-e"], text="a star", image=tmp_path / "a.png", redraw=(0, 0.5), dry_run=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " "}, "text is empty"),
        ({"text": []}, "nothing to paint"),
        ({"count": 0}, "--count must be"),
        ({"candidates": 2}, "--candidates must be"),
        ({"candidates": 8}, "--rerank"),
        ({"temperature": -1}, "temperature"),
        ({"guidance": float("nan")}, "guidance must be"),
        ({"guidance": 0}, "1 is none"),
        ({"guidance": 1e39}, "at most 100"),
        ({"redraw": (0, 1)}, "--image"),
    ],
)
def test_bad_requests_are_refused(options, message, models):
    with pytest.raises(UsageError, match=message):
        generate(models["dall-e"], **{"text": "a star"} | options)


def test_a_judge_that_has_no_score_is_named(models):
    with pytest.raises(UsageError, match=r"--rerank .*dall-e: .* no score"):
        generate(models["cm3"], text="a star", rerank=models["dall-e"])


def test_a_folder_with_other_files_is_left_alone(models, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    with pytest.raises(UsageError, match="choose a new folder"):
        generate(models["dall-e"], text="a star", output=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.png"]


def test_a_model_too_large_for_the_memory_is_refused_before_it_is_drawn(pixel_codes, monkeypatch):
    monkeypatch.setattr(hardware.Hardware, "memory_bytes", lambda self: 1000)
    with pytest.raises(VltkError, match="weights take"):
        pretrain(pixel_codes, arch="dall-e", **QUICK)


def test_fine_tuning_on_a_dataset_hands_the_codebook_on(models, pixel_codes):
    tuned = finetune(models["dall-e"], task="generation", data=pixel_codes.with_name("dataset"), steps=2)
    assert verify(tuned) == []
    assert "guidance" not in Artifact.open(tuned).manifest.options["tasks"]["generation"]
    assert sha256_of(Codebook.of(tuned).file) == sha256_of(Codebook.of(pixel_codes).file)


def test_a_guidance_that_was_set_in_fine_tuning_is_the_models_own(models, pixel_codes):
    tuned = finetune(models["dall-e"], task="generation", data=pixel_codes, steps=1, settings={"guidance": 2})
    usual, same = (generate(tuned, text="a star", guidance=one, dry_run=True) for one in (None, 2))
    assert usual == same


@pytest.mark.parametrize("task", ["captioning", "retrieval"])
def test_a_model_that_never_learned_to_paint_is_refused(task, pixel_codes):
    reader = finetune(arch="cm3", task=task, data=pixel_codes, **QUICK | {"steps": 1})
    with pytest.raises(UsageError, match="learned nothing"):
        generate(reader, text="a star")


def test_a_caption_is_a_prompt_and_needs_no_fine_tuning(models, pixel_codes, tmp_path):
    dataset = pixel_codes.with_name("dataset")
    options = QUICK | {"steps": 60, "batch_size": 16, "settings": {"width": 32, "picture_first_share": 1}}
    model = pretrain(pixel_codes, arch="cm3", **options)
    scored = evaluate(model, task="captioning", precision="fp32")
    assert json.loads((scored / "scores.json").read_text())["scores"]["bleu1"] > 20
    first = pq.read_table(scored / "predictions.parquet").to_pylist()[0]
    shard, place = next(
        (shard, row)
        for shard in Artifact.open(dataset).shards
        for row in shard.index().to_pylist()
        if row["key"] == first["id"]
    )
    (photo := tmp_path / "photo.jpg").write_bytes(
        shard.tar_path.read_bytes()[place["jpg_offset"] :][: place["jpg_size"]]
    )
    assert predict(model, photo, precision="fp32")[0]["prediction"] == first["prediction"]
    with pytest.raises(UsageError, match="no head for captioning"):
        evaluate(models["dall-e"], task="captioning", data=dataset)
    ranker = finetune(arch="cm3", task="retrieval", data=pixel_codes, **QUICK | {"steps": 1})
    with pytest.raises(UsageError, match="learned nothing"):
        predict(ranker, photo)


def test_the_relaxed_autoencoder_is_an_option_that_other_codes_do_not_record(pixel_codes):
    dataset = pixel_codes.with_name("dataset")
    relaxed = extract(dataset, features="codes", dvae=True, image_size=32, vocabulary=8, steps=2, workers=1)
    assert Codebook.of(relaxed).decode(np.zeros((1, 4, 4), int)).shape == (1, 32, 32, 3)
    assert "log_sharpness" in Codebook.of(relaxed).tensors()
    assert "dvae" not in Codebook.of(pixel_codes).origin()["options"]
    with pytest.raises(UsageError, match="without --dvae"):
        extract(dataset, features="codes", dvae=True, codebook=pixel_codes)


def test_scores_by_another_network_carry_other_names(models, pixel_codes):
    options = {"data": pixel_codes.with_name("dataset"), "split": "train", "limit": 10, "precision": "fp32"}
    folder = evaluate(models["cm3"], task="generation", settings={"network": JUDGE, "guidance": 2}, **options)
    report = json.loads((folder / "scores.json").read_text())
    assert list(report["scores"]) == [
        "frechet_distance",
        "classifier_score",
        "classifier_score_std",
        "bits_per_code",
    ]
    assert report["scores"]["frechet_distance"] > 1 and 0 < report["scores"]["bits_per_code"] < 6
    assert (report["protocol"]["other_network"], report["protocol"]["real_pictures"]) == (JUDGE, 10)
    rows, model = pq.read_table(folder / "predictions.parquet"), load_model(models["cm3"])
    captions = Artifact.open(options["data"]).table("captions").to_pydict()
    by_id = dict(zip(captions["id"], captions["caption"], strict=True))
    text = model.tokenizer.encode([by_id[one] for one in rows["id"].to_pylist()], model.preset.max_tokens)
    painted = model.paint(text, Strategy(temperature=1), Draws(0, 0), np.arange(50), guidance=2)
    assert np.mean(rows["prediction"].to_pylist() == painted.reshape(50, 16)) > 0.98


def test_the_scores_follow_their_definitions():
    rng, network = np.random.default_rng(0), realism.Network(torch.device("cpu"))
    real, painted = rng.normal(size=(300, 5)), 1 + rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5))
    one, other = np.cov(real.T), np.cov(painted.T)
    distance = np.sum((real.mean(0) - painted.mean(0)) ** 2) + np.trace(
        one + other - 2 * scipy.linalg.sqrtm(one @ other)
    )
    certain = 50 * torch.eye(4).repeat(500, 1)
    scores = network.scores(torch.from_numpy(real), torch.from_numpy(painted), certain)
    assert scores["frechet_distance"] == pytest.approx(distance.real)
    assert scores["classifier_score"] == pytest.approx(4, abs=0.1)


def test_only_the_standard_weights_are_taken_for_inception(tmp_path, monkeypatch):
    """Its file is put where the download would be, so nothing is fetched."""
    from torch_fidelity import feature_extractor_inceptionv3 as library

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file = tmp_path / "hub" / "checkpoints" / library.URL_INCEPTION_V3.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save({}, file)
    assert realism.INCEPTION_SHA256_START in file.name
    with pytest.raises(VltkError, match="does not hold the standard Inception's weights"):
        realism.Inception(torch.device("cpu"))

    monkeypatch.setattr(realism, "INCEPTION_SHA256_START", sha256_of(file)[:8])
    monkeypatch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda self, state: None)
    network = realism.Inception(torch.device("cpu"))
    assert [one.shape for one in network.describe(np.zeros((1, 32, 32, 3), np.uint8))] == [
        (1, 2048),
        (1, 1008),
    ]
    assert network.names == ("fid", "inception_score")
