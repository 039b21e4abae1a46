"""What a filter has measured and decided about each shard. It is kept, so that neither is done twice."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.stages.filter.rules import Verdicts
from vltk.store.parquet import read_parquet, write_parquet
from vltk.store.shards import Shard

SCORE = "match_score"
VERDICTS = pa.schema(
    {"key": pa.string(), "failure": pa.string(), "error_message": pa.string(), SCORE: pa.float32()}
)
CAPTIONS_KEY = b"dropped_captions"


@dataclass(frozen=True)
class Notes:
    folder: Path  # the filter's output

    def path(self, topic: str, shard: Shard) -> Path:
        return self.folder / "notes" / topic / shard.index_path.name

    def write_verdicts(self, shard: Shard, verdicts: Verdicts, lost_elsewhere: Iterable[str]) -> None:
        """`lost_elsewhere` are dropped samples of other shards that this one's examples name."""
        best = np.full(len(verdicts.keys) + 1, np.nan)
        np.fmax.at(best, verdicts.owners[: len(verdicts.scores)], verdicts.scores)
        columns = [verdicts.keys, verdicts.reasons, verdicts.details, pa.array(best[:-1], from_pandas=True)]
        others = pa.Table.from_pylist([{"key": key, "failure": ""} for key in lost_elsewhere], VERDICTS)
        table = pa.concat_tables([pa.table(columns, VERDICTS.names).cast(VERDICTS), others])
        dropped = json.dumps(np.flatnonzero(~verdicts.caption_is_kept).tolist())
        write_parquet(table.replace_schema_metadata({CAPTIONS_KEY: dropped}), self.path("verdicts", shard))

    def read_verdicts(self, shard: Shard) -> tuple[dict[str, dict[str, Any]], list[int]]:
        """Each sample's verdict by its key, and the places of the captions that go."""
        table = read_parquet(self.path("verdicts", shard))
        return {row["key"]: row for row in table.to_pylist()}, json.loads(table.schema.metadata[CAPTIONS_KEY])

    def were_kept(self, shard: Shard, keys: pa.ChunkedArray) -> np.ndarray:
        kept = read_parquet(self.path("verdicts", shard), ["key", "failure"]).filter(
            pc.field("failure").is_null()
        )
        return pc.is_in(keys, kept["key"]).to_numpy()
