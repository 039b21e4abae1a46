"""The printed script, in a real bash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ASK = """
eval "$(vltk completion bash)"
compopt() { echo "<$2>"; }
COMP_WORDS=(vltk "$@") COMP_CWORD=$#
_vltk_completion vltk
printf '%s\\n' "${COMPREPLY[@]}"
"""
FILES = ["<default>"]  # bash is told to complete paths itself


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pre", ["pretrain", "predict"]),
        ("pretrain --arch vilb", ["vilbert"]),
        ("pretrain --size s", ["small"]),
        ("compare --arch clip,lx", ["clip,lxmert"]),
        ("finetune --task vqa+nl", ["vqa+nlvr2"]),
        ("eval --task pre", ["pretraining"]),
        ("extract --features gr", ["grid"]),
        ("fetch flickr8", ["flickr8.csv", "flickr8k"]),
        ("fetch --min_image_size nonsense --distributor spark my", FILES),
        ("eval --gallery x --data vl", FILES),
        ("report -o pa", FILES),
        ("extract --model my", FILES),
        ("predict MODEL --text a", []),
    ],
)
def test_bash_completes(typed, offered, tmp_path):
    (tmp_path / "flickr8.csv").touch()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", ASK, "bash", *typed.split()],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.stdout.split(), done.stderr) == (offered, "")


@pytest.mark.parametrize(("shell", "hook"), [("zsh", "compdef"), ("fish", "complete --no-files")])
def test_other_shells_get_their_own_script(vltk, shell, hook):
    assert hook in vltk("completion", shell).stdout
