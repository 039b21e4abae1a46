"""The manual's examples run, its options exist and its links lead somewhere.

A new example is found by itself. If it names a file or an artifact, add that to `manual/stand_ins.py`.
"""

import pkgutil
import re
import shutil
import socket
import subprocess
import sys
from functools import cache, wraps
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest import mock
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies

import click
import pytest

import vltk
from tests.manual import pages
from tests.manual.pages import PAGES, ROOT, name_of
from tests.servers import serve
from tests.sources.published import as_bytes, ranged
from vltk.cli import COMMANDS, main
from vltk.sources.downloads import Download, hub

BLOCKS = [block for page in PAGES for block in pages.blocks(page)]
EXTENDING = "extending.md"
OPTION = re.compile(r"(?<![\w-])--?[a-z][\w-]*")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        path, _, anchor = unquote(link).partition("#")
        target = (page.parent / path).resolve() if path else page
        return not target.exists() or (anchor and anchor not in pages.anchors(target))

    assert list(filter(is_broken, pages.links(page))) == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        targets = {(page.parent / link.partition("#")[0]).resolve() for link in pages.links(page)}
        reached += (targets & set(PAGES)) - set(reached)
    assert {page for page in PAGES if "docs" in page.relative_to(ROOT).parts} <= set(reached)


@cache
def options_of(name):
    with click.Context(main) as context:
        parameters = main.get_command(context, name).get_params(context)
    return {option for one in parameters for option in (*one.opts, *one.secondary_opts)}


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "benchmarks"], ids=name_of)
def test_the_options_in_sentences_and_tables_exist(page):
    wrong = []
    for span in pages.spans(page):
        for part in span.split(" | "):
            first = part.removeprefix("vltk ").split()[0]
            if part.startswith("vltk ") and first not in COMMANDS:
                wrong.append(part)
            elif first in COMMANDS or first.startswith("--"):
                known = set().union(*map(options_of, [first] if first in COMMANDS else COMMANDS))
                wrong += [f"{option} in `{part}`" for option in OPTION.findall(part) if option not in known]
    assert wrong == []


def test_every_option_is_in_the_manual():
    named = set(OPTION.findall(" ".join(page.read_text() for page in PAGES)))
    options = {option for name in COMMANDS for option in options_of(name) if option.startswith("--")}
    assert options - named - {"--help", "--output"} == set()  # the manual writes -o


def film(number):
    """Twenty seconds with sound."""
    sources = [f"testsrc=d=20:s=48x32:r=2,hue=h={40 * number}", "sine=d=20:r=8000"]
    inputs = [word for source in sources for word in ("-f", "lavfi", "-i", source)]
    options = ["-pix_fmt", "yuv420p", "-movflags", "frag_keyframe", "-f", "mp4", "-"]
    return subprocess.run(
        ["ffmpeg", "-v", "error", *inputs, *options], check=True, stdout=subprocess.PIPE
    ).stdout


def shrink_stages(patch):
    """Only what an example calls: a stage that another calls is left as it is."""
    from tests.manual.smaller import SMALLER

    for module in pkgutil.walk_packages(vltk.stages.__path__, "vltk.stages."):
        import_module(module.name)  # or one could import a shrunk stage, and keep it
    running = []

    def shrunk(stage, smaller):
        @wraps(stage)
        def call(*inputs, **options):
            if not running:
                options |= smaller(*inputs, **options) | {"workers": 1}
            running.append(stage)
            try:
                made = stage(*inputs, **options)
            finally:
                running.pop()
            if stage.__name__ == "fetch":  # which succeeds without some of its rows
                assert not vltk.Artifact.open(made).manifest.counts.get("failures")
            return made

        return call

    for smaller in SMALLER:
        stage = getattr(vltk, smaller.__name__)
        patch.setattr(sys.modules[stage.__module__], stage.__name__, shrunk(stage, smaller))


@pytest.fixture(scope="module")
def host():
    with serve() as server:
        yield server


@pytest.fixture(scope="module")
def reader(host, tmp_path_factory):
    from tests.manual import stand_ins
    from tests.manual.reader import Reader

    folder, films = tmp_path_factory.mktemp("reader"), cache(film)
    for name, content in (stand_ins.served(films) | stand_ins.cc3m(host.url)).items():
        host.routes[f"/{quote(name)}"] = ranged(as_bytes(content))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLTK_MIRROR", host.url)
        patch.setenv("VLTK_CACHE", str(folder / "cache"))
        # A named dataset's size and checksums are the real one's.
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**15))
        for checksum in ("md5", "sha256"):
            patch.setattr(Download, checksum, property(lambda self: None, lambda self, value: None))
        shrink_stages(patch)
        yield Reader(folder, stand_ins.own_files(host.url, films))


@pytest.fixture
def follow(reader, host, monkeypatch):
    """Nothing is asked of any host but ours, which must have it, and the Hub, for models."""
    allowed = [urlsplit(url).hostname for url in (host.url, hub(), "//hf.co", *getproxies().values())]
    look_up, strangers = socket.getaddrinfo, []

    def guarded(name, *arguments, **options):
        if not any(f".{name}".endswith(f".{one}") for one in allowed):
            strangers.append(name)
            raise socket.gaierror(f"No example may ask for {name}.")
        return look_up(name, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.delenv("VLTK_HOME")
    host.requests.clear()
    yield reader.follow
    assert (strangers, set(host.paths) - host.routes.keys()) == ([], set())


@pytest.mark.slow
@pytest.mark.parametrize("block", [block for block in BLOCKS if block.page != EXTENDING], ids=str)
def test_an_example_runs(block, follow):
    follow(block)


@pytest.mark.slow
def test_the_system_and_the_task_that_the_manual_adds_are_trained_and_scored(follow, monkeypatch):
    """A block of Python names its file in its first line. It is that file, or goes at the end of it."""
    from vltk.metrics.scoring import SCORERS
    from vltk.systems import SYSTEMS, one_stream
    from vltk.tasks import TASKS

    patch, sizes = mock.patch.dict, (len(SYSTEMS), len(TASKS))
    with patch(SYSTEMS), patch(one_stream.SYSTEMS), patch(TASKS), patch(SCORERS):
        for block in (block for block in BLOCKS if block.page == EXTENDING):
            if not block.is_python:
                follow(block)
                continue
            path = re.match(r"# (vltk/\S+\.py)", block.text)[1]
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            if not (ROOT / path).exists():
                monkeypatch.setitem(sys.modules, name, ModuleType(name))
            exec(compile(block.text, path, "exec"), vars(import_module(name)))
            SYSTEMS.update(one_stream.SYSTEMS)  # as at start-up
        assert (len(SYSTEMS) - 1, len(TASKS) - 1) == sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "vltk fetch shapes --limits 10",
        "vltk pretrain FEATURES --arch lxmert --set contrastive=1",
        "vltk fetch shapes | vltk eval",
    ],
)
def test_a_wrong_example_fails(text, follow):
    with pytest.raises(pytest.fail.Exception, match="ended with status"):
        follow(pages.Block("", "", 0, text, is_python=False))


@pytest.mark.slow
def test_no_excuse_or_stand_in_has_outlived_its_example():
    from tests.manual.reader import CANNOT_RUN
    from tests.manual.stand_ins import MEANT

    assert [part for part in CANNOT_RUN if not any(part in block.text for block in BLOCKS)] == []
    assert MEANT.keys() <= {place for one in BLOCKS for place in (one.page, f"{one.page}#{one.anchor}")}
