"""The shell recipes in their small setting, and the package as users install it."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import click
import pytest

from tests.servers import serve
from tests.sources import published
from vltk.cli import main
from vltk.store.artifact import Artifact

ROOT = Path(__file__).parent.parent
PIPELINES = ROOT / "pipelines"
pytestmark = pytest.mark.slow


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        **options,
    )
    return result.stdout


def made_by(name, *arguments, cwd, scripts=Path(sys.executable).parent, **settings):
    """The paths that a recipe prints."""
    environment = os.environ | {"SMALL": "1", "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    printed = run("bash", PIPELINES / name, *arguments, cwd=cwd, env=environment | settings)
    return list(map(Path, printed.splitlines()))


def recipe(name, *arguments, result="scores.json", **options):
    return [json.loads((path / result).read_text()) for path in made_by(name, *arguments, **options)]


@pytest.fixture(autouse=True)
def nothing_is_downloaded(monkeypatch):
    """A named dataset's files would be asked of this server, which has none."""
    with serve() as mirror:
        monkeypatch.setenv("VLTK_MIRROR", mirror.url)
        yield
        assert mirror.paths == []


def flickr_captions(test_data, count):
    """Of some photos, by their paths."""
    captions, folder = {}, test_data / "flickr8k"
    for line in (folder / "Flickr8k.token.txt").read_text().splitlines():
        name, caption = line.split("\t")
        captions.setdefault(folder / "Flicker8k_Dataset" / name.partition("#")[0], []).append(caption)
    return dict([(photo, own) for photo, own in captions.items() if photo.exists()][:count])


def test_every_recipe_is_in_the_index_has_a_small_setting_and_is_tested():
    tests = Path(__file__).read_text() + (ROOT / "tests" / "test_slurm.py").read_text()
    for path in PIPELINES.glob("*.sh"):
        assert f"({path.name})" in (PIPELINES / "README.md").read_text()
        assert "${SMALL:-}" in path.read_text() and f'"{path.name}"' in tests


@pytest.mark.parametrize("number", ["07", "08", "09", "10", "11"])
def test_a_full_setting_that_is_too_large_to_run_uses_only_options_that_exist(number, tmp_path):
    (stand_in := tmp_path / "vltk").write_text(
        '#!/usr/bin/env bash\necho "$(printf "%q " "$@")" >>asked\ncat >/dev/null\necho made'
    )
    stand_in.chmod(0o755)
    (path,) = PIPELINES.glob(f"{number}-*.sh")
    made_by(path.name, *["photos", "a dog"] * (number == "09"), cwd=tmp_path, scripts=tmp_path, SMALL="")
    commands = list(map(shlex.split, (tmp_path / "asked").read_text().splitlines()))
    assert len(commands) >= 3
    for name, *words in commands:
        with click.Context(main) as context:
            main.get_command(context, name).make_context(name, words, context)


def test_real_photos_go_from_urls_to_a_score(test_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    (report,) = recipe("01-flickr8k-as-cc3m.sh", test_data / "flickr8k", cwd=tmp_path, PORT=port)
    assert report["protocol"]["captions"] == 5 * report["protocol"]["images"] > 10
    assert report["scores"]["perplexity"] < report["protocol"]["chance"]["perplexity"] / 2


def test_real_captions_teach_retrieval_and_shuffled_ones_do_not(test_data, tmp_path):
    reports = recipe("02-flickr8k-retrieval.sh", test_data / "flickr8k", cwd=tmp_path)
    _, contrastive, control = (one["scores"]["rsum"] / one["protocol"]["chance"]["rsum"] for one in reports)
    assert contrastive > 1.7 > control


def test_real_captions_teach_a_captioner(test_data, tmp_path):
    (report,) = recipe("04-flickr8k-captioning.sh", test_data / "flickr8k", cwd=tmp_path)
    assert report["protocol"]["references"] == 5 * report["protocol"]["examples"] > 50
    assert report["scores"]["bleu1"] > 20


def test_two_pretrained_towers_are_joined_for_retrieval(test_data, tmp_path):
    (report,) = recipe("05-flickr8k-dual-encoder.sh", test_data / "flickr8k", cwd=tmp_path)
    assert report["scores"]["t2i_r1"] > 3 * report["protocol"]["chance"]["t2i_r1"]


def test_hero_fits_a_few_real_clips(test_data, tmp_path):
    held_out, fitted = recipe("06-msrvtt-hero.sh", test_data / "videos" / "msrvtt", cwd=tmp_path)
    assert held_out["protocol"]["images_seen_in_training"] == 0
    assert fitted["scores"]["t2i_r1"] > 50 > 4 * fitted["protocol"]["chance"]["t2i_r1"]


def test_lxmert_goes_from_a_list_like_cc3ms_to_files_like_vqas(test_data, tmp_path):
    for name, content in published.vqa("v2_").items():
        (file := tmp_path / "vqa" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    captions = flickr_captions(test_data, 40)
    with serve({f"/{photo.name}": photo.read_bytes() for photo in captions}) as host:
        rows = (f"{own[0]}\t{host.url}/{photo.name}\n" for photo, own in captions.items())
        (tmp_path / "list.tsv").write_text("".join(rows))
        sources = {"CAPTIONS": "cc3m --from list.tsv --allow-private"}
        sources["QUESTIONS"] = "vqa-v2 --from vqa --split train+val"
        (scores,) = made_by("07-lxmert-cc3m-vqa.sh", cwd=tmp_path, STEPS="3", TASK_STEPS="3", **sources)
    lineage = [one.manifest.options for one in Artifact.open(scores).lineage()]
    assert {one["source"] for one in lineage if "source" in one} == {"cc3m", "vqa-v2"}
    report = json.loads((scores / "scores.json").read_text())
    assert (report["task"], report["protocol"]["split"], report["protocol"]["examples"]) == ("vqa", "val", 4)


def test_vilt_ranks_the_test_split_of_real_coco_photos(test_data, tmp_path):
    coco = shutil.copytree(test_data / "coco-mini" / "val2017", tmp_path / "coco" / "val2017").parent
    given = json.loads((test_data / "coco-mini" / "annotations" / "captions_val2017.json").read_text())
    images = [
        {
            "filename": f"COCO_val2014_{image['id']:012}.jpg",
            "split": "test" if at < 12 else "val" if at < 18 else "restval",
            "sentences": [
                {"raw": one["caption"]} for one in given["annotations"] if one["image_id"] == image["id"]
            ],
        }
        for at, image in enumerate(given["images"])
    ]
    (coco / "dataset_coco.json").write_text(json.dumps({"images": images}))
    (report,) = recipe(
        "08-vilt-coco.sh", cwd=tmp_path, CAPTIONS="coco-karpathy --from coco", STEPS="4", TASK_STEPS="2"
    )
    found = [report["protocol"][key] for key in ("split", "gallery", "zero_shot", "images_seen_in_training")]
    assert found == ["test", 12, False, 0]


@pytest.mark.parametrize(
    ("name", "task"), [("07-lxmert-cc3m-vqa.sh", "vqa"), ("08-vilt-coco.sh", "retrieval")]
)
def test_with_no_data_named_a_small_setting_makes_its_own(name, task, tmp_path):
    (report,) = recipe(name, cwd=tmp_path)
    assert (report["task"], report["protocol"]["images_seen_in_training"]) == (task, 0)


def test_a_clip_learns_and_searches_a_folder_of_ones_own(test_data, tmp_path, capfd):
    (folder := tmp_path / "my photos").mkdir()
    for photo, captions in flickr_captions(test_data, 100).items():
        shutil.copyfile(photo, folder / photo.name)
        (folder / photo.name).with_suffix(".txt").write_text("\n".join(captions))
    (report,) = recipe("09-clip-own-folder.sh", folder, "a dog runs on the grass", cwd=tmp_path)
    assert report["protocol"]["captions"] == 5 * report["protocol"]["gallery"] > 10
    said = capfd.readouterr().err
    assert sum(photo.name in said for photo in folder.glob("*.jpg")) == 10


def test_uniter_is_tested_without_each_of_its_objectives(tmp_path):
    (path,) = made_by("10-uniter-ablation.sh", cwd=tmp_path)
    found = json.loads((path / "comparison.json").read_text())
    assert [one["second"] for one in found["differences"]] == ["all"] * 6
    rows = {row["name"]: row for row in found["variants"]}
    assert (rows["all"]["steps"], rows.pop("no-pretraining")["steps"]) == (10, 4)
    presets = {
        name: Artifact.open(path / row["runs"][0]["model"]).manifest.options["preset"]
        for name, row in rows.items()
    }
    whole = presets.pop("all")
    for name, preset in presets.items():
        weight = f"{name.removeprefix('no-')}_weight"
        assert whole[weight] and not preset.get(weight)


def test_five_systems_are_compared_under_one_recipe(tmp_path):
    (path,) = made_by("11-controlled-comparison.sh", cwd=tmp_path)
    found = json.loads((path / "comparison.json").read_text())
    assert len(found["differences"]) == 10 and found["protocol"]["task"] == "vqa"
    assert len({row["examples_seen"] for row in found["variants"]}) == 1
    models = [Artifact.open(path / row["runs"][0]["model"]) for row in found["variants"]]
    assert all(model.manifest.options["preset"]["controlled"] for model in models)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs(origin, tmp_path):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    source = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        environment / "bin" / "python",
        "install",
        "--no-deps",
        source,
    )
    # Gigabytes of dependencies are borrowed from this environment. Its own link to the checkout is not.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(
        environment / "bin" / "python", "-c", "import vltk; print(vltk.__file__)", cwd=tmp_path
    ).startswith(str(packages))

    if origin == "git":  # which builds the same wheel, from only what was committed
        made = run(environment / "bin" / "vltk", "fetch", "shapes", "--limit", 20, cwd=tmp_path)
        assert len(Artifact.open(made.strip()).stored(["key"])) == 20
    else:
        (report,) = recipe("demo.sh", cwd=tmp_path, scripts=environment / "bin")
        assert report["scores"]["t2i_r1"] > 2 * report["protocol"]["chance"]["t2i_r1"]
