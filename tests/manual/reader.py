"""A reader who types the manual's examples in. bash reads each one, and this process runs its commands."""

import io
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
from torch.distributed.run import get_args_parser

from tests.manual.pages import ROOT
from tests.manual.stand_ins import MADE, MEANT, WEIGHTS
from tests.sources.published import write
from vltk.cli import main
from vltk.store import workspace

# By a part of the command. One of vltk's is still parsed.
CANNOT_RUN = {
    "--runner ray": "It needs a cluster and a bucket. tests/jobs starts one",
    "import uniter-base.pt": "An authors' release. tests/convert/test_authors.py writes its like",
    "import oscar-base/": "The same",
    "python -m spacy download": "It would install a package",
}

# With no PATH, every command comes here, and only once the one before it in a pipe has ended.
# An `export` stays in the shell, so no example leads to a store or moves a cache.
PROLOGUE = r"""
set -euo pipefail
PATH=/nowhere SLURM_ARRAY_TASK_ID=1
command_not_found_handle() {
    local piped= printed
    if [ -p /dev/stdin ]; then IFS= read -rd '' piped || piped="|$piped"; fi
    printf '%s\0' "$piped" $# "$@" >&$READER
    IFS= read -rd '' printed <&$READER
    printf %s "$printed"
}
"""


class Reader:
    def __init__(self, folder, files):
        self.folder, self.files, self.made = folder, files, {}
        for name, save in WEIGHTS.items():
            save(folder / "weights" / name)

    def follow(self, block):
        meant = MEANT.get(block.page, {}) | MEANT.get(f"{block.page}#{block.anchor}", {})
        with chdir(self._desk(block.text, meant)):
            workspace.home().mkdir(exist_ok=True)
            workspace.remember(self._made("LAST", meant))
            if block.is_python:
                exec(
                    compile(block.text, str(block), "exec"),
                    {},
                    _Variables(lambda name: self._made(name, meant)),
                )
            else:
                run_script(block.text)

    def _desk(self, text, meant):
        """A new folder, with the reader's files and all that the text names but does not make."""
        names = set(re.findall(r"(?<![\w/.-])(?<!-o )(?!codes\b)[\w/-]+(?![\w/.-])", text))
        names -= set(re.findall(r"-o (\S+)", text)) | set(re.findall(r"(\w+) = ", text))
        names |= meant.keys() - MADE.keys()  # those that a pattern finds
        links = {name: self._made(name, meant) for name in sorted(names) if (MADE | meant).get(name)}
        desk = write(Path(tempfile.mkdtemp(dir=self.folder)), self.files)
        for name, target in (links | {name: self.folder / "weights" / name for name in WEIGHTS}).items():
            (desk / name).parent.mkdir(exist_ok=True)
            (desk / name).symlink_to(target)
        return desk

    def _made(self, name, meant):
        command = meant.get(name) or MADE[name]
        if command in MADE:
            return self._made(command, {})
        if command not in self.made:
            with chdir(self._desk(command, {})):
                self.made[command] = Path(run_script(command).strip()).resolve()
        return self.made[command]


class _Variables(dict):
    """Those that a Python example uses without setting them."""

    def __init__(self, made):
        super().__init__(__name__="__main__", codes=np.zeros((64, 1), np.int32))
        self.made = made

    def __missing__(self, name):
        return self.made({"dataset": "DATASET", "model": "MODEL", "folder": "CODES"}[name])


def run_script(script):
    """What it prints."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile(newline="") as asked:
        with theirs:
            shell = subprocess.Popen(
                ["bash", "-c", PROLOGUE + script],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                env={"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "READER": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                text=True,
            )
        fields = _fields(asked)
        for piped in fields:
            words = [next(fields) for _ in range(int(next(fields)))]
            ours.sendall(f"{_run(words, piped)}\0".encode())
    printed, _ = shell.communicate()
    assert shell.returncode == 0, script
    return printed


def _fields(file):
    field = ""
    while letter := file.read(1):
        if letter == "\0":
            yield field
        field = "" if letter == "\0" else field + letter


def _run(words, piped):
    program, *arguments = words
    print("$", line := shlex.join(words), file=sys.stderr)
    if any(part in line for part in CANNOT_RUN):
        if program == "vltk":
            with click.Context(main) as context:
                main.get_command(context, arguments[0]).make_context(arguments[0], arguments[1:], context)
        return ""
    assert "://" not in line, "An example that names a host belongs in CANNOT_RUN."
    if program == "torchrun":  # as one rank
        launch = get_args_parser().parse_args(arguments)
        program, arguments = launch.module and launch.training_script, launch.training_script_args
    if program == "vltk":
        return _vltk(arguments, piped)
    assert program in OTHERS, f"{program} is no program that the manual uses."
    OTHERS[program](*arguments)
    return ""


def _vltk(arguments, piped):
    stdin = io.StringIO()
    if piped:
        reading, writing = os.pipe()
        os.write(writing, piped[1:].encode())
        os.close(writing)
        stdin = os.fdopen(reading)
    with stdin, mock.patch("sys.stdin", stdin), redirect_stdout(io.StringIO()) as printed:
        try:
            main(arguments, prog_name="vltk")
        except SystemExit as end:
            if end.code:
                pytest.fail(f"`vltk {shlex.join(arguments)}` ended with status {end.code}.", pytrace=False)
    return printed.getvalue()


def _script(path, *arguments):
    """A benchmark takes minutes, and has its parser only when it runs. Recipes have tests of their own."""
    source = (ROOT / path).read_text()
    for option in re.findall(r"--[\w-]+", " ".join(arguments)):
        assert f'"{option}"' in source, f"{path} has no {option}."


def _pip(install, requirement):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert install == "install"
    assert any(requirement in (f".[{name}]", *needs) for name, needs in extras.items()), requirement


def _make(target):
    assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def _unzip(path, _, folder):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)


OTHERS = {"python": _script, "bash": _script, "pip": _pip, "make": _make, "unzip": _unzip}
