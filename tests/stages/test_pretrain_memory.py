import io
import resource
import subprocess
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest

from tests.conftest import VLTK
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.store.shards import SUCCESS

ALLOWED_BYTES = 3_000_000_000
IMAGES, REGIONS, WIDTHS = 9500, 40, {"features": 6144, "boxes": 4}


def large_features(dataset):
    members = {}
    for name, width in WIDTHS.items():
        np.save(file := io.BytesIO(), np.random.default_rng(0).random((REGIONS, width)).astype(np.float16))
        members[f"{name}.npy"] = file.getvalue()
    out = Output("features", "large", {}, [dataset])
    index = pa.schema({"key": pa.string(), "status": pa.string(), "rows": pa.int32()})
    with out.writing():
        for shard in dataset.shards:
            with out.shard(shard.number).writer(index, list(members), shard) as writer:
                for key in shard.stored(["key"])["key"].to_pylist():
                    writer.add({"key": key, "status": SUCCESS, "rows": REGIONS}, members)
        out.manifest.details["widths"] = WIDTHS
        return Artifact.open(out.finish({}, shards=len(dataset.shards)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_store_larger_than_the_memory_allowed_trains_with_flat_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own reserves a gigabyte of the allowance
    features = large_features(Artifact.open(fetch("shapes", limit=IMAGES)))
    assert features.disk_bytes() > 1.5 * ALLOWED_BYTES
    command = [
        *VLTK,
        "pretrain",
        features.path,
        "--arch=lxmert",
        "--size=tiny",
        "--set=width=16",
        "--steps=900",
    ]
    command += ["--batch-size=16", "--device=cpu", "--workers=1", "-o", tmp_path / "model"]
    resident = []
    with subprocess.Popen(command) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (ALLOWED_BYTES, ALLOWED_BYTES))
        while process.poll() is None:
            if (tmp_path / "model" / "config.json").exists():
                resident.append(psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.2)
    assert process.returncode == 0
    early, late = (max(part) for part in np.array_split(resident[: len(resident) * 3 // 4], 2))
    print(f"{features.disk_bytes():,} stored; resident {early:,}, then {late:,}, peak {max(resident):,}")
    for shard in features.shards:
        shard.tar_path.unlink()
    assert late < 1.1 * early  # the matrix library caches code for up to 1,024 shapes
