"""Every system pretrains, resumes and fine-tunes through the command line."""

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from tests import made_up
from vltk.cli import main
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.systems import SYSTEMS, painting
from vltk.train.stopping import Stopped


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every-system")
    dataset = fetch("shapes", limit=30, output=folder / "shapes")
    options = {"boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 64}
    return extract(dataset, features="region", **options, output=folder / "regions")


def vltk(*words, status=0):
    result = CliRunner().invoke(main, [*map(str, words), "--device=cpu"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("arch", SYSTEMS)
def test_it_resumes_to_the_same_bits_and_fine_tunes_on_a_task_of_its_paper(arch, regions, tmp_path, request):
    if arch in ("ernie-vil", "mvptr"):
        request.getfixturevalue("caption_parser")
    small = made_up.small_settings(arch) | {"dropout": 0.1}
    if "image_size" in small:
        small |= {"image_size": 32, "patch_size": 8}
    data = request.getfixturevalue("videos").given(arch) if SYSTEMS[arch].video else [regions]
    if arch in painting.SYSTEMS:
        data = [request.getfixturevalue("pixel_codes")]
    if SYSTEMS[arch].task == "navigation":
        data = [request.getfixturevalue("world")]
    command = ["pretrain", *data, f"--arch={arch}", "--size=tiny", "--steps=4", "--batch-size=8"]
    command += [f"--set={name}={value}" for name, value in small.items()]
    vltk(*command, "-o", tmp_path / "whole")
    vltk(*command, "-o", tmp_path / "parts", "--stop-after=2steps", status=Stopped.exit_status)
    assert "continuing after step 2" in vltk(*command, "-o", tmp_path / "parts").stderr
    whole, parts = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)

    task, tuned = SYSTEMS[arch].task, tmp_path / "tuned"
    vltk("finetune", tmp_path / "whole", f"--task={task}", "--steps=2", "--batch-size=4", "-o", tuned)
    after = load_file(tuned / "model.safetensors")
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert any(name not in whole or not torch.equal(tensor, whole[name]) for name, tensor in after.items())
