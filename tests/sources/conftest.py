import hashlib
import shutil
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.servers import serve
from tests.sources.published import as_bytes, ranged
from vltk.sources.downloads import Download


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """It stands in for every dataset's host, so that none is ever asked."""
    with serve() as server:
        monkeypatch.setenv("VLTK_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("VLTK_MIRROR", server.url)
        # The estimate goes by the real dataset's size.
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**15))
        yield server


@pytest.fixture
def publish(server, monkeypatch):
    """Serve files by their names in the cache. Where a checksum is published, it becomes theirs."""
    sums = {}

    def get(download):
        return vars(download)["sha256"] and sums.get(download.name)

    monkeypatch.setattr(Download, "sha256", property(get, lambda self, sum_: vars(self).update(sha256=sum_)))

    def publish(files, route=ranged):
        for name, content in files.items():
            server.routes[f"/{quote(name)}"] = route(as_bytes(content))
            sums[name] = hashlib.sha256(as_bytes(content)).hexdigest()

    return publish
