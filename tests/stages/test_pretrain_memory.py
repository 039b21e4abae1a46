import io
import subprocess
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
def test_a_large_store_trains_in_flat_memory_of_under_half_its_size(tmp_path):
    features = large_features(Artifact.open(fetch("shapes", limit=IMAGES)))
    stored = features.disk_bytes()
    command = [*VLTK, "pretrain", features.path, "--arch=lxmert", "--size=tiny", "--set=width=16"]
    command += ["--steps=900", "--batch-size=16", "--device=cpu", "--workers=1", "-o", tmp_path / "model"]
    resident = []
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if (tmp_path / "model" / "config.json").exists():
                resident.append(psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.2)
    for shard in features.shards:
        shard.tar_path.unlink()
    assert process.returncode == 0
    early, late = (max(part) for part in np.array_split(resident[: len(resident) * 3 // 4], 2))
    print(f"{stored:,} stored; resident {early:,}, then {late:,}, peak {max(resident):,}")
    assert max(resident) < stored / 2
    # The steps between the two read about half of the store.
    assert late - early < stored / 20
