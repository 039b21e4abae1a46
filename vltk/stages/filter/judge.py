"""Applying the rules that need the whole dataset, and writing down what is to become of each sample."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.stages.filter.copies import Comparison, Excluded
from vltk.stages.filter.notes import Notes
from vltk.stages.filter.rules import Rules, Verdicts
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.store.shards import Shard

if TYPE_CHECKING:
    from vltk.stages.filter.scores import Scorer


def judge(
    out: Output,
    source: Artifact,
    verdicts: dict[Shard, Verdicts],
    rules: Rules,
    excluded: list[Excluded],
    scorer: "Scorer | None",
) -> None:
    """Duplicates come last, so that the copy which is kept is one that passes the other rules."""
    notes, details = Notes(out.path), out.manifest.details
    comparison = None
    if excluded or rules.duplicates:
        comparison = Comparison(source, verdicts, excluded, notes, rules.distance or 0)
        comparison.exclude()
    if scorer:
        scorer.score(verdicts, notes)
        # Shards that come later meet the bar that the first ones set.
        least = details.setdefault("min_score", _least_score(rules, verdicts))
        for each in verdicts.values():
            each.drop_captions(~(each.scores >= least), "score", f"no caption of it scores {least:.4g}")
    if comparison and rules.duplicates:
        comparison.drop_duplicates(near=rules.duplicates == "near")

    lost = None
    for shard, each in verdicts.items():
        elsewhere = _named_elsewhere(shard)
        if len(elsewhere):
            lost = _lost_keys(source, verdicts, notes) if lost is None else lost
            elsewhere = elsewhere.filter(pc.is_in(elsewhere, lost))
        notes.write_verdicts(shard, each, elsewhere.to_pylist())
    details["judged"] = len(source.shards)
    out.save()


def _least_score(rules: Rules, verdicts: dict[Shard, Verdicts]) -> float:
    if rules.min_score is not None:
        return rules.min_score
    scores = np.concatenate([each.scores[each.live_captions] for each in verdicts.values()])
    scores = np.sort(scores[~np.isnan(scores)])
    kept = round(len(scores) * (rules.keep_share or 0))
    return float(scores[-kept]) if kept else float(np.finfo(np.float32).max)


def _named_elsewhere(shard: Shard) -> pa.Array:
    """The media of this shard's examples that it does not itself store."""
    media = [pc.list_flatten(shard.table(name, ["media"])["media"]) for name in shard.table_names()]
    named = pa.chunked_array([chunk for keys in media for chunk in keys.chunks], pa.string()).unique()
    return named.filter(pc.invert(pc.is_in(named, shard.stored(["key"])["key"])))


def _lost_keys(source: Artifact, verdicts: dict[Shard, Verdicts], notes: Notes) -> pa.ChunkedArray:
    chunks = []
    for shard in source.shards:
        keys = source.stored_in(shard, ["key"])["key"]
        chunks += keys.filter(
            ~(verdicts[shard].is_kept if shard in verdicts else notes.were_kept(shard, keys))
        ).chunks
    return pa.chunked_array(chunks, pa.string())
