"""The shell recipes, run small, and the package as users install it."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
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


def recipe(name, *arguments, cwd, scripts=Path(sys.executable).parent, **settings):
    """Run a recipe, and return the report of each `vltk eval` in it."""
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    printed = run(
        "bash", ROOT / "pipelines" / name, *arguments, cwd=cwd, env=os.environ | settings | {"PATH": path}
    )
    return [json.loads(Path(line, "scores.json").read_text()) for line in printed.splitlines()]


def test_real_photos_go_from_urls_to_a_score(test_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    small = {"IMAGES": "150", "IMAGE_SIZE": "96", "STEPS": "20", "PORT": port}
    (report,) = recipe("01-flickr8k-as-cc3m.sh", test_data / "flickr8k", cwd=tmp_path, **small)
    assert report["protocol"]["captions"] == 5 * report["protocol"]["images"] > 25
    assert report["scores"]["perplexity"] < report["protocol"]["chance"]["perplexity"] / 2


def test_real_captions_teach_retrieval_and_shuffled_ones_do_not(test_data, tmp_path):
    small = {"IMAGES": "1000", "IMAGE_SIZE": "160", "STEPS": "100"}
    own, contrastive, control = recipe(
        "02-flickr8k-retrieval.sh", test_data / "flickr8k", cwd=tmp_path, **small
    )
    assert contrastive["protocol"]["gallery"] == 100
    assert own["scores"]["t2i_r10"] > 20
    assert contrastive["scores"]["t2i_r10"] > 50
    assert control["scores"]["t2i_r10"] < 16


def test_real_captions_teach_a_captioner(test_data, tmp_path):
    small = {"IMAGES": "200", "IMAGE_SIZE": "84", "STEPS": "60"}
    (report,) = recipe("04-flickr8k-captioning.sh", test_data / "flickr8k", cwd=tmp_path, **small)
    assert report["protocol"]["references"] == 5 * report["protocol"]["examples"] > 50
    assert report["scores"]["bleu1"] > 25


def test_two_pretrained_towers_are_joined_for_retrieval(test_data, tmp_path):
    small = {"IMAGES": "300", "IMAGE_SIZE": "84", "STEPS": "25", "BATCH_SIZE": "48"}
    (report,) = recipe("05-flickr8k-dual-encoder.sh", test_data / "flickr8k", cwd=tmp_path, **small)
    assert report["scores"]["t2i_r1"] > 4 * report["protocol"]["chance"]["t2i_r1"]


def test_hero_fits_a_few_real_clips(test_data, tmp_path):
    small = {"BACKBONE": "timm/resnet18.a1_in1k", "IMAGE_SIZE": "64", "STEPS": "60"}
    held_out, fitted = recipe("06-msrvtt-hero.sh", test_data / "videos" / "msrvtt", cwd=tmp_path, **small)
    assert held_out["protocol"]["images_seen_in_training"] == 0
    assert fitted["scores"]["t2i_r1"] > 50 > 4 * fitted["protocol"]["chance"]["t2i_r1"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_demo(origin, tmp_path):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    source = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    run(environment / "bin" / "pip", "install", "--no-deps", source)
    # Gigabytes of dependencies are borrowed from this environment. Its own link to the checkout is not.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(
        environment / "bin" / "python", "-c", "import vltk; print(vltk.__file__)", cwd=tmp_path
    ).startswith(str(packages))

    (report,) = recipe("demo.sh", 80, cwd=tmp_path, scripts=environment / "bin")
    assert report["scores"]["t2i_r10"] > 55
