"""Visual Dialog's scores (Das et al., 2017), of 100 candidate answers at each round."""

import numpy as np

from vltk.metrics.examples import Findings, Paired
from vltk.metrics.labels import rank
from vltk.metrics.measures import mean, ratio
from vltk.metrics.retrieval import CUTOFFS, TIE_RULE


def ndcg(scores: list[float], relevance: list[float]) -> float:
    """With linear gain, over as many places as there are relevant candidates. Ties put the worse first."""
    gains = np.array(relevance, np.float64)
    depth = np.count_nonzero(gains)
    discounts = 1 / np.log2(np.arange(depth) + 2)
    order = np.lexsort((gains, -np.array(scores)))
    return float(gains[order[:depth]] @ discounts / (np.sort(gains)[::-1][:depth] @ discounts))


def require_all_options(examples: Paired) -> None:
    fits = (
        list(map(len, rounds)) == [len(each or ()) for each in options]
        for rounds, options in examples.having("options")
    )
    examples.require(fits, "have a score for each option of each round")


def dialogue(examples: Paired) -> Findings:
    require_all_options(examples)
    ranks = [
        np.array(
            [
                rank(scores, true)
                for scores, true in zip(rounds, truths, strict=True)
                if scores and true is not None
            ]
        )
        for rounds, truths in examples.having("true_options")
    ]
    counts = list(map(len, ranks))
    measures = {"mrr": ratio([(1 / row).sum() for row in ranks], counts)}
    measures |= {f"r{cutoff}": ratio([(row <= cutoff).sum() for row in ranks], counts) for cutoff in CUTOFFS}
    measures["mean_rank"] = ratio([row.sum() for row in ranks], counts, scale=1)
    gains = np.array(
        [
            ndcg(rounds[judged - 1], relevance) if judged and any(relevance or ()) else np.nan
            for rounds, judged, relevance in examples.having("relevance_round", "relevance")
        ]
    )
    measures["ndcg"] = mean(gains, np.isfinite(gains))
    return measures, {"rounds": sum(counts), "ties": TIE_RULE, "scale": "0-100, but for mean_rank"}
