import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import VLTK
from vltk.stages.pretrain import pretrain

STAGES = [
    ["fetch", "shapes", "--limit", "30"],
    ["extract", "--features", "region", "--image-size", "64"],
    ["pretrain", "--arch", "lxmert", "--size", "tiny", "--steps", "2"],
    ["eval"],
]


@pytest.fixture(scope="module")
def model(shapes, tmp_path_factory):
    return pretrain(
        shapes.dataset, arch="clip", size="tiny", steps=1, output=tmp_path_factory.mktemp("model")
    )


def test_the_stages_work_one_by_one_and_again_and_piped(vltk, workspace):
    printed = [vltk(*stage).stdout for stage in STAGES]
    paths = [Path(line.removesuffix("\n")) for line in printed]
    assert [json.loads((path / "vltk.json").read_text())["kind"] for path in paths] == [
        "dataset",
        "features",
        "model",
        "scores",
    ]
    assert all(path.parent == workspace.resolve() for path in paths)

    again = vltk(*STAGES[1])  # the last artifact is the scores, and the dataset its ancestor
    assert (again.stdout, f"Using {paths[0]}" in again.stderr) == (printed[1], True)
    assert vltk(*STAGES[2], piped=printed[1]).stdout == printed[2]
    report = json.loads(vltk("eval", "--json").stdout)
    assert list(report) == ["task", "scores", "protocol"]
    assert (
        report["scores"].keys()
        == report["protocol"]["chance"].keys()
        >= {"perplexity", "t2i_r10", "i2t_r1", "rsum"}
    )

    assert json.loads(vltk("inspect", paths[0], "--json").stdout)["tables"]["captions"] == {
        "train": 135,
        "val": 15,
    }
    assert "last_step.loss" in vltk("inspect", paths[2]).stdout
    assert vltk("verify").stdout == printed[3]
    assert [row["path"] for row in json.loads(vltk("list", "artifacts", "--json").stdout)] == list(
        map(str, paths)
    )


@pytest.mark.parametrize(
    ("arguments", "piped", "status", "message"),
    [
        (["fetch", "no/such/list.tsv"], None, 1, "does not exist"),
        (["extract", "no/such/dataset"], None, 1, "does not exist"),
        (["extract", "{model}"], None, 2, "holds a model, but this needs a dataset"),
        (["pretrain", "{model}", "--arch", "lxmert"], None, 2, "holds a model, but this needs features"),
        (["eval", "{features}"], None, 2, "holds features, but this needs a model"),
        (["eval", "."], None, 2, "not an artifact"),
        (["eval", "s4://bucket/model"], None, 2, "no store called s4://"),
        (["extract"], "", 1, "pipe into `vltk extract` was empty"),
        (["eval"], "one\ntwo\n", 2, "takes one path"),
        (["eval"], None, 2, "No input was named"),
        (["pretrain", "--arch", "lxmret"], "", 2, "Unknown architecture 'lxmret' (did you mean 'lxmert'?)"),
        (["pretrain", "--arch", "clip", "--set", "width"], "", 2, "KEY=VALUE"),
        (["pretrain", "--arch", "clip", "--set", "widht=3"], "", 2, "did you mean 'width'"),
        (["extract", "--features", "regoin"], "", 2, "did you mean 'region'"),
        (["eval", "{model}", "--gallery", "many"], None, 2, "above 1 or 'all'"),
    ],
)
def test_bad_input_gets_one_sentence(vltk, shapes, model, arguments, piped, status, message):
    arguments = [argument.format(model=model, features=shapes.features) for argument in arguments]
    result = vltk(*arguments, piped=piped, status=status)
    (error,) = [line for line in result.stderr.splitlines() if "waiting for" not in line]
    assert message in error
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("what", "name"),
    [("datasets", "cc3m"), ("systems", "lxmert"), ("tasks", "retrieval"), ("extractors", "region")],
)
def test_lists(vltk, what, name):
    assert name in [row["name"] for row in json.loads(vltk("list", what, "--json").stdout)]
    assert name in vltk("list", what).stdout


@pytest.mark.parametrize(
    ("arguments", "avoided"), [(["--help"], {"numpy", "pyarrow", "rich"}), (["list", "systems"], {"torch"})]
)
def test_light_commands_import_nothing_heavy(arguments, avoided):
    log = subprocess.run(
        [sys.executable, "-X", "importtime", *VLTK[1:], *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "click" in imported
    assert not imported & avoided


def test_a_folder_whose_name_is_not_utf_8_is_refused_before_it_is_made(vltk, tmp_path):
    for command in (["fetch", "shapes", "-o"], ["inspect"]):
        assert "caf? is not in UTF-8" in vltk(*command, tmp_path / "caf\udce9", status=2).stderr
    assert not list(tmp_path.iterdir())
