import uuid

import pytest

from tests import object_store


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not object_store.find_server():
        pytest.skip("needs SeaweedFS: put `weed` on PATH, or name it in VLTK_WEED")
    with object_store.object_store(tmp_path_factory.mktemp("seaweed")) as relay:
        yield relay


@pytest.fixture
def relay(server):
    server.reset()
    yield server
    server.reset()


@pytest.fixture
def bucket(relay, tmp_path, monkeypatch):
    """The URL of an empty folder on the server."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield f"{object_store.BUCKET}/{uuid.uuid4().hex[:8]}"
    assert not list((tmp_path / "cwd").iterdir()), "a URL was taken for a local path"
