"""`vltk cache`, against a Hub on loopback that serves the real models, and is then gone."""

import hashlib
import os
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.servers import answer, serve
from vltk.errors import UsageError
from vltk.stages.cache import cache_weights
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

TOWER = "sentence-transformers/all-MiniLM-L6-v2"


class Mirror(dict):
    """Routes to whatever this machine's own cache has."""

    def get(self, path, default=None):
        name, _, file = path.lstrip("/").partition("/resolve/")
        file = file.partition("/")[2]
        cached = try_to_load_from_cache(name, file) if file else None
        headers = {"X-Repo-Commit": "0" * 40}
        if not isinstance(cached, str):
            return answer(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = Path(cached).read_bytes()
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'

        def route(handler):
            handler.send_response(200)
            for pair in (headers | {"Content-Length": str(len(data))}).items():
                handler.send_header(*pair)
            handler.end_headers()
            handler.wfile.write(data if handler.command == "GET" else b"")

        return route


def test_it_must_be_told_what_will_run():
    with pytest.raises(UsageError, match="--features"):
        cache_weights()
    with pytest.raises(UsageError, match="--arch"):
        cache_weights(features="patch", size="tiny")


@pytest.mark.slow
def test_what_was_cached_runs_with_the_hub_gone(tmp_path, vltk, monkeypatch):
    cache_weights(arch="lxmert", size="tiny", settings={"text_tower": TOWER})  # for the mirror to serve
    system = ["--arch", "lxmert", "--size", "tiny", "--set", f"text_tower={TOWER}"]
    dataset = fetch("shapes", limit=12, image_size=64)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serve() as hub:
        hub.routes = Mirror()
        monkeypatch.setattr(hub.RequestHandlerClass, "do_HEAD", hub.RequestHandlerClass.do_GET, raising=False)
        environment |= {"HF_HOME": str(tmp_path / "weights"), "HF_ENDPOINT": hub.url}
        vltk("cache", *system, env=environment)
        assert sum(path.endswith("/model.safetensors") for path in set(hub.paths)) == 2
        hub.routes, asked = {}, len(hub.requests)
        features = vltk("extract", dataset, "--image-size", 64, env=environment).stdout.strip()
        assert len(hub.requests) == asked
    model = vltk("pretrain", features, *system, "--steps", 1, "--batch-size", 4, env=environment)
    assert Artifact.open(model.stdout.strip()).manifest.counts["steps"] == 1
