"""Scoring retrieval from each query's best items, or from a matrix of scores."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.metrics.measures import Measure, Scored, columns, estimate, mean, median
from vltk.metrics.retrieval import CUTOFFS, TIE_RULE, Ranking, rank_in_blocks

DIRECTIONS = {"t2i": ("caption", "image"), "i2t": ("image", "caption")}  # what asks, and what is ranked
DEPTH = max(CUTOFFS)
RANKINGS = pa.schema(
    {
        "direction": pa.string(),
        "fold": pa.int32(),
        "query": pa.string(),  # a caption's id or an image's key
        "rank": pa.int32(),  # of the best right answer, from 1
        "top": pa.list_(pa.string()),
    }
)


def as_table(direction: str, fold: int, queries: pa.Array, items: pa.Array, ranking: Ranking) -> pa.Table:
    tops, count = ranking.tops[:, :DEPTH], len(queries)
    lists = pa.ListArray.from_arrays(np.arange(count + 1) * tops.shape[1], items.take(tops.ravel()))
    fields = [pa.repeat(direction, count), pa.repeat(fold, count), queries, ranking.ranks, lists]
    return pa.table(fields, RANKINGS.names).cast(RANKINGS)


class Truth:
    """The ids of a table's captions and images, each with the number of its picture."""

    def __init__(self, references: pa.Table) -> None:
        if not {"id", "media"} <= {*references.column_names} or references["media"].null_count:
            raise VltkError("Scoring retrieval needs each caption's id and image in the references.")
        media = pc.list_element(references["media"], 0).cast(pa.string()).combine_chunks()
        same = references["image"].combine_chunks() if "image" in references.column_names else media
        owners = same.dictionary_encode().indices.to_numpy()
        firsts = np.unique(owners, return_index=True)[1]
        self.ids = {
            "caption": references["id"].cast(pa.string()).combine_chunks(),
            "image": media.take(firsts),
        }
        self.pictures = {"caption": owners, "image": np.arange(len(firsts))}
        if len(self.ids["caption"].unique()) < len(owners):
            raise VltkError("Some ids are in the references more than once: keep one row for each.")

    def places(self, kind: str, ids: pa.Array) -> np.ndarray:
        places = pc.index_in(ids.cast(pa.string()), self.ids[kind])
        if places.null_count:
            stranger = ids.filter(places.is_null())[0].as_py()
            raise VltkError(
                f"The predictions name {stranger!r}, which is no {kind} of the references: "
                "see that both are of the same split."
            )
        return places.to_numpy()


def rankings_of(references: pa.Table, matrix: np.ndarray, gallery: int = 0) -> pa.Table:
    """From a score for each caption and image, both in the order in which the references first name them.

    With a `gallery`, each run of so many images is a fold.
    """
    truth = Truth(references)
    shape = len(truth.ids["caption"]), len(truth.ids["image"])
    if matrix.shape not in (shape, shape[::-1]) or matrix.dtype.kind not in "fiu":
        raise VltkError(
            f"The references need a matrix of numbers for {shape[0]:,} captions by {shape[1]:,} images, "
            f"but this is {matrix.dtype} of shape {matrix.shape}."
        )
    matrix = matrix if matrix.shape == shape else matrix.T

    if shape[1] % (gallery := gallery or shape[1]):
        raise VltkError(
            f"{shape[1]:,} images do not make whole folds of {gallery:,}: choose another gallery."
        )

    def ranked(direction: str, scores: np.ndarray, fold: int) -> pa.Table:
        asking, answering = DIRECTIONS[direction]
        rows, items = (
            np.flatnonzero(truth.pictures[kind] // gallery == fold) for kind in (asking, answering)
        )

        def scores_of(block: slice) -> np.ndarray:
            if not np.isfinite(found := scores[np.ix_(rows[block], items)].astype(np.float64)).all():
                raise VltkError("Some of the scores are NaN or infinite: predict them again.")
            return found

        ranking = rank_in_blocks(
            scores_of, truth.pictures[asking][rows], truth.pictures[answering][items], DEPTH
        )
        return as_table(
            direction, fold, truth.ids[asking].take(rows), truth.ids[answering].take(items), ranking
        )

    sides = {"t2i": matrix, "i2t": matrix.T}
    return pa.concat_tables(
        ranked(*side, fold) for fold in range(shape[1] // gallery) for side in sides.items()
    )


def score_rankings(
    references: pa.Table, predictions: pa.Table, intervals: bool = True, medians: bool = False
) -> Scored:
    return Outcomes(references, predictions, medians).scored(intervals=intervals)


class Outcomes:
    """How each query fared.

    `predictions` has `direction`, `query` and `top`. It may leave out a direction, but no query of one.
    `medians` are those of its column `rank`.
    """

    def __init__(self, references: pa.Table, predictions: pa.Table, medians: bool = False) -> None:
        if not {"direction", "query", "top"} <= {*predictions.column_names} or not len(predictions):
            raise VltkError(
                "Predictions for retrieval have a direction, a query and its top items in each row."
            )
        given = predictions["direction"].unique().to_pylist()
        for odd in set(given) - DIRECTIONS.keys():
            raise VltkError(f"A direction is t2i (a caption asks) or i2t (an image asks), not {odd!r}.")
        self._truth, self._protocol = Truth(references), {"ties": TIE_RULE}
        if "rank" not in predictions.column_names:
            self._protocol = {}
        self._hits, self._ranks = {}, {}  # by direction, in the order of the references
        for direction in (one for one in DIRECTIONS if one in given):
            rows = predictions.filter(pc.field("direction") == direction)
            queries, hits = _hits(self._truth, direction, rows)
            self._hits[direction] = hits[queries.argsort()]
            if medians:
                self._ranks[direction] = rows["rank"].to_numpy()[queries.argsort()]

    def scored(self, captions: np.ndarray | None = None, intervals: bool = True) -> Scored:
        """Of all the queries, or of these rows of the references and their images."""
        owners = self._truth.pictures["caption"]
        captions = np.arange(len(owners)) if captions is None else captions
        asking = {"t2i": captions, "i2t": np.unique(owners[captions])}
        found = {direction: hits[asking[direction]] for direction, hits in self._hits.items()}
        sides, hits = np.repeat(list(found), list(map(len, found.values()))), np.vstack([*found.values()])
        measures = {
            f"{direction}_r{cutoff}": mean(hits[:, at], sides == direction)
            for direction in found
            for at, cutoff in enumerate(CUTOFFS)
        }
        if len(found) == len(DIRECTIONS):
            asked = [sides == direction for direction in found]
            counts = columns(*(hits.sum(1) * one for one in asked), *asked)
            measures["rsum"] = Measure(counts, lambda sums: 100 * (sums[:, :2] / sums[:, 2:]).sum(1))
        if self._ranks:
            ranks = np.concatenate([self._ranks[one][asking[one]] for one in found])
            measures |= {f"{one}_median_rank": median(ranks, sides == one) for one in found}
        pictures = [self._truth.pictures[DIRECTIONS[one][0]][asking[one]] for one in found]
        protocol = {"examples": len(captions), "captions": len(captions), "images": len(asking["i2t"])}
        return estimate(
            measures, protocol | self._protocol, np.concatenate(pictures).tolist(), intervals=intervals
        )


def _hits(truth: Truth, direction: str, rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Each query's place among the references, and whether it has a right item within each cutoff."""
    asking, answering = DIRECTIONS[direction]
    queries = truth.places(asking, rows["query"].combine_chunks())
    times = np.bincount(queries, minlength=len(truth.ids[asking]))
    for faulty, fault in ((times == 0, "no prediction"), (times > 1, "more than one prediction")):
        if faulty.any():
            raise VltkError(
                f"{faulty.sum():,} of the {asking}s, such as {truth.ids[asking][faulty.argmax()].as_py()!r}, "
                f"have {fault}: give one row for each."
            )
    tops = rows["top"].combine_chunks()
    if not pa.types.is_list(tops.type) or tops.null_count:
        raise VltkError(f"The top of each {asking} must be a list of {answering} ids, best first.")
    tops = pc.list_slice(tops, 0, DEPTH)
    lengths = tops.value_lengths().to_numpy()
    if "fold" not in rows.column_names and lengths.min() < min(DEPTH, len(truth.ids[answering])):
        raise VltkError(f"Recall at {DEPTH} needs that many in each top, but one has {lengths.min()}.")
    owners = np.repeat(np.arange(len(rows)), lengths)
    positions = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
    pictures = truth.pictures[asking][queries]
    is_right = truth.pictures[answering][truth.places(answering, tops.flatten())] == pictures[owners]
    first = np.full(len(rows), DEPTH)
    np.minimum.at(first, owners[is_right], positions[is_right])
    return queries, first[:, None] < np.array(CUTOFFS)
