import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests import ray_cluster

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's idle threads would spin on the other workers' cores
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Ray reads these once, and any test may be the first to import it.
os.environ |= {name: value for name, value in ray_cluster.ENVIRONMENT.items() if name.startswith("RAY_")}

VLTK = [sys.executable, "-m", "vltk"]


@pytest.fixture(scope="session", autouse=True)
def _session_workspace(tmp_path_factory):
    """Keeps fixtures of wider scope out of the user's own workspace."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLTK_HOME", str(tmp_path_factory.mktemp("workspace")))
        patch.setenv("no_proxy", f"{os.environ.get('no_proxy', '')},127.0.0.1,.test")  # our own servers
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, and would pass that on to the commands under test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("VLTK_HOME", str(tmp_path / "workspace"))
    return tmp_path / "workspace"


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("VLTK_TEST_DATA"):
        pytest.skip("set VLTK_TEST_DATA to the folder of public test files")
    return Path(os.environ["VLTK_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def caption_parser():
    pytest.importorskip("en_core_web_sm", reason="run `python -m spacy download en_core_web_sm`")


@pytest.fixture(scope="session")
def vltk():
    """Run the real command. `piped` is text for its stdin; `status` is the exit status it must give."""

    def run(*arguments, piped=None, status=0, **options):
        stdin = {"stdin": subprocess.DEVNULL} if piped is None else {"input": piped}
        command = [*VLTK, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, **stdin, **options)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small dataset and its features from the real detector, for tests that only read them."""
    from vltk.stages.extract import extract
    from vltk.stages.fetch import fetch

    folder = tmp_path_factory.mktemp("shapes")
    dataset = fetch("shapes", limit=120, output=folder / "dataset", workers=1)
    return SimpleNamespace(
        dataset=dataset, features=extract(dataset, image_size=64, regions=6, output=folder / "features")
    )


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A few of `shapes-video`, with frame features and codes. `given(arch)` are those that a system needs."""
    from vltk.stages.extract import extract
    from vltk.stages.fetch import fetch
    from vltk.systems import SYSTEMS

    folder = tmp_path_factory.mktemp("videos")
    dataset = fetch("shapes-video", limit=20, output=folder / "dataset", workers=1)
    backbone = {"model": "timm/resnet18.a1_in1k", "image_size": 32, "workers": 1}
    features = extract(dataset, features="frame", output=folder / "frames", **backbone)
    codes = extract(dataset, features="codes", vocabulary=16, output=folder / "codes", **backbone)

    def given(arch):
        if "region" in SYSTEMS[arch].joins:
            return [
                features,
                extract(dataset, fps=0.1, regions=2, image_size=32, workers=1, output=folder / "regions"),
            ]
        return [features, codes] if "codes" in SYSTEMS[arch].joins else [features]

    return SimpleNamespace(dataset=dataset, features=features, codes=codes, backbone=backbone, given=given)


@pytest.fixture(scope="session")
def pixel_codes(tmp_path_factory):
    """Of a few shapes, in grids of 4 x 4, from an autoencoder that has hardly been trained."""
    from vltk.stages.extract import extract
    from vltk.stages.fetch import fetch

    folder = tmp_path_factory.mktemp("pixel-codes")
    dataset = fetch("shapes", limit=100, output=folder / "dataset", workers=1)
    options = {"image_size": 32, "vocabulary": 32, "steps": 10, "workers": 1}
    return extract(dataset, features="codes", **options, output=folder / "codes")


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """The views of ten buildings of `shapes-world`, of which one is held out."""
    from vltk.stages.extract import extract
    from vltk.stages.fetch import fetch

    folder = tmp_path_factory.mktemp("world")
    dataset = fetch("shapes-world", limit=80, output=folder / "dataset", workers=1)
    options = {"grid": "1x4", "crops": True, "model": "timm/resnet18.a1_in1k", "image_size": 32, "workers": 1}
    return extract(dataset, features="grid", **options, output=folder / "views")


@pytest.fixture(scope="session")
def tiny_wav2vec(tmp_path_factory):
    import torch
    import transformers

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("wav2vec")
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, conv_dim=[16] * 7)).save_pretrained(
        folder
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where everything is meant to be installed, a skip would hide a missing part."""
    report = yield
    if report.skipped and not item.get_closest_marker("gpu") and os.environ.get("VLTK_TEST_NO_SKIPS"):
        report.outcome = "failed"
    return report
