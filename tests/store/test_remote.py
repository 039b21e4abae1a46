"""The store's promises, on a real S3 server."""

import hashlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest

from tests.object_store import HOST, KEY, SECRET, client
from vltk.errors import UsageError, VltkError
from vltk.stages.verify import verify
from vltk.store import workspace
from vltk.store.artifact import Artifact
from vltk.store.files import atomic, sha256_of, write_text
from vltk.store.locks import Lock
from vltk.store.output import Output
from vltk.store.paths import follow, locate, reference
from vltk.store.remote import claims, service
from vltk.store.samples import Samples

SCHEMA = pa.schema({"key": pa.string(), "status": pa.string()})


def content(number, size):
    return np.random.default_rng(number).bytes(size)


def write(folder, shards=2, rows=3, size=1000, kind="dataset", inputs=()):
    out = Output(kind, "toy", {}, inputs, folder)
    with out.writing():
        for shard in out.waiting(list(map(out.shard, range(shards)))):
            with shard.writer(SCHEMA, ["jpg"]) as writer:
                for number in range(shard.number * rows, (shard.number + 1) * rows):
                    writer.add({"key": f"{number:06d}", "status": "success"}, {"jpg": content(number, size)})
                writer.tables["captions"] = pa.table({"id": ["0"], "media": [[f"{number:06d}"]]})
        return Artifact.open(out.finish({"success": rows * shards}, shards=shards))


def read(samples, numbers):
    return [members["jpg"] for members in samples.read(np.array(numbers))]


def test_some_rows_of_a_member_are_read_from_a_store_as_from_a_disk(bucket, tmp_path):
    samples, found = (
        Samples([write(tmp_path / "near"), write(f"{bucket}/far")], ["jpg"]),
        np.empty((6, 10), np.uint8),
    )
    samples.read_rows(
        np.array([10, 1, 10]), "jpg", found, rows=np.array([2, 3, 1]), from_end=np.array([100, 5, 1])
    )
    assert found.tobytes() == content(4, 1000)[:20] + content(1, 1000)[950:980] + content(4, 1000)[990:]


def test_an_artifact_is_the_same_on_a_store_and_can_be_copied_either_way(bucket, tmp_path):
    near, far = write(tmp_path / "near"), write(f"{bucket}/far é+%20")
    assert far.fingerprint == near.fingerprint
    client().get(f"{far.path}/", f"{tmp_path}/down/", recursive=True)
    client().put(f"{near.path}/", f"{bucket}/up/", recursive=True)
    for copy in (tmp_path / "down", f"{bucket}/up"):
        assert verify(copy) == []
        assert read(Samples(write(copy, shards=3), ["jpg"]), [8, 0]) == [content(8, 1000), content(0, 1000)]


def test_a_store_with_folders_and_renames_works_too(monkeypatch, tmp_path):
    monkeypatch.setenv("VLTK_HOME", f"memory://{tmp_path.name}/home")
    dataset = write(None)
    features = write(None, kind="features", inputs=[dataset])
    assert [found.path for found in workspace.artifacts()] == [dataset.path, features.path]
    assert workspace.last_artifact().inputs()[0].path == dataset.path
    assert verify(features.path) == []
    assert read(Samples(dataset, ["jpg"]), [4]) == [content(4, 1000)]


def test_inputs_are_recorded_by_url_only_where_they_lie_elsewhere(bucket, tmp_path):
    near, far = write(tmp_path / "near"), write(f"{bucket}/far")
    for folder, recorded in [
        (tmp_path / "made", ["../near", f"{bucket}/far"]),
        (f"{bucket}/made", [f"file://{near.path}", "../far"]),
    ]:
        made = write(folder, kind="features", inputs=[near, far])
        assert [record.path for record in made.manifest.inputs] == recorded
        assert [one.path for one in made.inputs()] == [near.path, far.path]
    assert read(Samples([near, far], ["jpg"]), [7, 2, 11]) == [content(n, 1000) for n in (1, 2, 5)]


@pytest.mark.parametrize("path", ["s3://a/b/c", "s3://a", "s3://other/b", "gs://a/b", "/data/50% é"])
@pytest.mark.parametrize("folder", ["s3://a/b/d/", "s3://a", "/data/x"])
def test_a_reference_leads_back(path, folder):
    path, folder = locate(path), locate(folder)
    assert follow(folder, reference(path, folder)) == path


@pytest.mark.parametrize("url", ["s3://KEY:se/cret@b/x", "sftp://me:cret@h/x", "s3://b/x?Signature=cret"])
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="credentials") as error:
        locate(url)
    assert "cret" not in str(error.value).replace("credentials", "")


@pytest.mark.parametrize("name", ["00001.tar", "00001.parquet", "tables/captions/00001.parquet"])
def test_a_lost_file_is_found_and_made_again(bucket, name):
    path = write(bucket).path
    client().rm_file(f"{bucket}/{name}")
    (problem,) = verify(path)
    assert problem.startswith(name)
    assert not Output("dataset", "toy", {}, folder=path).is_complete
    assert verify(write(bucket).path) == []


def test_a_folder_with_the_users_files_is_refused(bucket):
    client().pipe_file(f"{bucket}/thesis.tex", b"precious")
    with pytest.raises(UsageError, match="did not write"):
        write(bucket)


def test_a_connection_that_drops_halfway_through_a_tar_costs_one_piece(bucket, relay):
    tar = write(bucket, shards=1, rows=24, size=1_000_000).shards[0].tar_path
    whole = client().cat_file(str(tar))
    relay.reset()
    relay.drop_at = len(whole) // 2
    assert sha256_of(tar) == hashlib.sha256(whole).hexdigest()
    assert relay.drops == 1
    assert len(whole) < relay.tar_bytes < len(whole) + 2_200_000


def test_samples_outlast_a_dropped_connection_and_an_outage(bucket, relay):
    samples = Samples(write(bucket, shards=1, rows=8, size=700_000), ["jpg"])
    relay.drop_at = 1_000_000
    assert read(samples, [3, 0, 1]) == [content(number, 700_000) for number in (3, 0, 1)]
    assert relay.drops == 1
    relay.is_down = True
    threading.Timer(3, setattr, (relay, "is_down", False)).start()  # longer than s3fs's own tries last
    assert read(samples, [7]) == [content(7, 700_000)]


@pytest.mark.slow
def test_an_outage_is_not_taken_for_damage(bucket, relay, monkeypatch):
    path = write(bucket).path
    monkeypatch.setattr(service._service(bucket), "patience", 0)
    monkeypatch.setattr(service, "PATIENCE_SECONDS", 0)
    relay.on_request = lambda method, path: setattr(relay, "is_down", relay.is_down or path.endswith(".tar"))
    with pytest.raises(VltkError, match="cannot be reached"):
        verify(path)


def test_a_tar_that_is_cut_short_or_gone_is_an_error(bucket):
    write(bucket)
    client().pipe_file(f"{bucket}/00000.tar", client().cat_file(f"{bucket}/00000.tar")[:2500])
    client().rm_file(f"{bucket}/00001.tar")
    dataset = Artifact.open(bucket).afresh()
    samples = Samples(dataset, ["jpg"])
    assert read(samples, [0]) == [content(0, 1000)]
    for number, message in ((1, "ends early"), (2, "ends early"), (3, "is gone")):
        with pytest.raises(VltkError, match=message):
            read(samples, [number])
    with pytest.raises(VltkError, match="ends early"):
        list(dataset.shards[0].members("jpg"))


@pytest.mark.parametrize(("room_gb", "most_requests"), [(1, 8), (0.002, 264), (0, 264)])
def test_shuffled_samples_share_requests_and_little_is_wasted(
    bucket, relay, monkeypatch, room_gb, most_requests
):
    monkeypatch.setenv("VLTK_READ_AHEAD_GB", str(room_gb))
    samples = Samples(write(bucket, rows=128, size=30_000), ["jpg"])
    relay.reset()
    for batch in np.random.default_rng(0).permutation(256).reshape(-1, 8).tolist():
        assert read(samples, batch) == [content(number, 30_000) for number in batch]
    assert len(relay.requests) <= most_requests
    assert relay.tar_bytes < 3 * 256 * 30_000
    assert read(pickle.loads(pickle.dumps(samples)), [5]) == [content(5, 30_000)]


def test_opening_asks_for_each_index_once_and_for_nothing_else_shard_by_shard(bucket, relay, tmp_path):
    client().put(f"{write(tmp_path / 'near', shards=40).path}/", f"{bucket}/", recursive=True)
    relay.reset()
    for _ in range(2):
        dataset = Artifact.open(bucket)
        assert len(Samples(dataset, ["jpg"])) == 120
        assert len(dataset.table("captions")) == 40
        assert dataset.fingerprint
        assert Output("dataset", "toy", {}, folder=bucket).is_complete
    assert len(relay.requests) < 2 * 40 + 20


def test_an_upload_that_breaks_off_leaves_the_earlier_file(bucket, relay):
    write_text(path := locate(bucket) / "checkpoint", "earlier")
    seen = []

    def cut_once(method, _):
        if method == "PUT" and len(seen) < 2:
            seen.append(None)
            seen[-1] = client().cat_file(str(path))
            return len(seen) == 1
        return False

    relay.on_request = cut_once
    with atomic(path) as partial:
        partial.write_bytes(later := content(0, 3_000_000))
    assert seen == [b"earlier", b"earlier"]
    assert path.read_bytes() == later


def test_a_file_of_several_parts_arrives_whole(bucket):
    with atomic(path := locate(bucket) / "large") as partial:
        partial.write_bytes(data := content(0, 35_000_000))
    assert sha256_of(path) == hashlib.sha256(data).hexdigest()


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(claims, "LEASE_SECONDS", 2)


def test_there_is_one_writer_at_a_time(bucket, short_lease):
    with Output("dataset", "toy", {}, folder=bucket).writing():
        time.sleep(2.5)  # it renews its claim
        with pytest.raises(VltkError, match="Another process"):
            write(bucket)
    assert write(bucket).manifest.complete


def test_rivals_that_start_together_take_turns(bucket, short_lease):
    counter = locate(bucket) / "counter"
    write_text(counter, "0")

    def count(_):
        with Lock(counter.with_name(".lock")).held(wait=True):
            write_text(counter, str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, range(6)))
    assert counter.read_text() == "6"


WRITER = """
import sys
from vltk.store.files import atomic, write_text
from vltk.store.output import Output
out = Output("dataset", "toy", {}, folder=sys.argv[1])
with out.writing(), atomic(out.path / "late") as partial:
    partial.write_text("late")
    print(partial, flush=True)
    input()
"""


@contextmanager
def writer(bucket, **environment):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", WRITER, bucket]
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
        try:
            yield process, locate(process.stdout.readline().strip())
        finally:
            process.kill()


def test_a_writer_killed_on_this_machine_is_cleared_without_waiting(bucket):
    with writer(bucket) as (_, staged):
        assert staged.is_file()
    assert write(bucket).manifest.complete
    assert client().find(f"{bucket}/.lock.claims") == []  # one that had been waited out would leave a mark
    assert not staged.exists()


def test_a_silent_writer_elsewhere_is_ousted_and_writes_nothing_when_it_wakes(bucket, short_lease, tmp_path):
    with writer(bucket, TMPDIR=str(tmp_path)) as (process, _):
        process.send_signal(signal.SIGSTOP)
        write(bucket)
        process.send_signal(signal.SIGCONT)
        assert "another took over" in process.communicate("\n")[1]
    assert not client().exists(f"{bucket}/late")
    assert verify(bucket) == []


@pytest.mark.parametrize(
    ("url", "changes", "message"),
    [
        ("s3://no-such-bucket/x", {}, "There is no bucket s3://no-such-bucket"),
        (None, {"AWS_SECRET_ACCESS_KEY": "mistyped"}, "was refused"),
        (None, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "AWS_ACCESS_KEY_ID"),
        (None, {"AWS_PROFILE": "mistyped"}, "AWS_PROFILE"),
        (None, {"AWS_ENDPOINT_URL_S3": f"http://me:{SECRET}@{HOST}:{{closed}}"}, "check AWS_ENDPOINT_URL"),
    ],
)
def test_wrong_settings_get_one_sentence(vltk, bucket, url, changes, message):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        changes = {name: value.format(closed=closed.getsockname()[1]) for name, value in changes.items()}
        result = vltk("fetch", "shapes", "-o", url or bucket, status=1, env=os.environ | changes)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert KEY not in line
    assert SECRET not in line


def test_a_missing_package_is_named(bucket):
    script = "import sys; sys.modules['s3fs'] = None; from vltk.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "inspect", bucket], capture_output=True, text=True)
    assert result.returncode == 2
    assert "pip install s3fs" in result.stderr
