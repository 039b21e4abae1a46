"""A summary of any artifact, complete or not."""

import json
from collections import Counter
from typing import Any

import pyarrow.compute as pc

from vltk.stages.adopt import is_foreign, open_data
from vltk.store.artifact import Artifact, PathLike
from vltk.store.names import COMPARISON, METRICS, SCORES
from vltk.store.parquet import read_parquet
from vltk.store.shards import survey_loans


def inspect(path: PathLike) -> dict[str, Any]:
    artifact = open_data(path) if is_foreign(path) else Artifact.peek(path)
    manifest, folder = artifact.manifest, artifact.path
    summary: dict[str, Any] = {
        "path": str(folder),
        "kind": manifest.kind,
        "complete": manifest.complete,
        "command": manifest.command,
        "bytes": artifact.disk_bytes(),
        "inputs": [str(artifact.input_path(record)) for record in manifest.inputs],
        "counts": manifest.counts,
        "options": manifest.options,
        "details": manifest.details,
    }
    if artifact.shards:
        summary |= {"revision": artifact.revision, "shards": len(artifact.shards)}
        summary["tables"] = {name: _examples_by_split(artifact, name) for name in artifact.table_names()}
        summary |= _borrowing(artifact)
        if artifact.media == "video":
            summary["video_seconds"] = pc.sum(artifact.stored(["duration"])["duration"]).as_py()
    if (folder / METRICS).exists():
        steps = read_parquet(folder / METRICS)
        summary["last_step"] = steps.slice(len(steps) - 1).to_pylist()[0]
    if (folder / SCORES).exists():
        summary |= json.loads((folder / SCORES).read_bytes())
    if manifest.complete and manifest.kind == "comparison":
        found = json.loads(artifact.file(COMPARISON).read_bytes())
        scores = {row["name"]: row["score"] for row in found["variants"]}
        summary |= {"measure": found["measure"], "scores": scores}
    return summary


def _borrowing(artifact: Artifact) -> dict[str, list[str]]:
    survey_loans(artifact.shards)
    tars = {tar for shard in artifact.shards for tar in shard.loans()}
    found = {
        "borrows_from": sorted({str(tar.parent) for tar in tars}),
        "problems": sorted({fault for shard in artifact.shards for fault in shard.broken_loans()}),
    }
    return {name: values for name, values in found.items() if values}


def _examples_by_split(artifact: Artifact, table: str) -> Counter[str]:
    counts = pc.value_counts(artifact.table(table, ["split"])["split"]).to_pylist()
    return Counter({entry["values"]: entry["counts"] for entry in counts})
