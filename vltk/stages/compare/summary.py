"""What `comparison.json` holds: each variant's score, and which differences are more than noise."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from vltk.errors import UsageError, unknown
from vltk.metrics.differences import LEVEL, Mean, Runs, difference, holm, mean_of
from vltk.metrics.scales import is_higher_better, is_percentage
from vltk.reports.wording import caveats
from vltk.stages.compare.results import Result, choose_measure
from vltk.store.paths import reference

REAL, NOISE, ONE_SEED, INCOMPARABLE = "real", "noise", "one seed", "not comparable"
ALLOW = "give --allow-differences to list them without a test"
EQUAL_BUDGETS = 1.1  # the greatest ratio that still counts as equal

Variants = Mapping[str, Sequence[Result]]


def summarise(
    variants: Variants, measure: str | None, baseline: str | None, allows_differences: bool, folder: Path
) -> dict[str, Any]:
    """Paths in it are relative to `folder`."""
    if baseline and baseline not in variants:
        raise unknown("baseline", baseline, variants)
    variants = {name: sorted(runs, key=lambda run: run.seed) for name, runs in variants.items()}
    lead = variants[baseline or next(iter(variants))][0]
    measure = choose_measure(
        measure, lead.task, {name: list(own[0].scores) for name, own in variants.items()}
    )
    conditions = {name: runs[0].conditions(measure) for name, runs in variants.items()}
    unlike = [
        f"{name} differs from {baseline or next(iter(variants))} in {contrast}"
        for name, own in conditions.items()
        if (contrast := _contrast(own, lead.conditions(measure)))
    ]
    if unlike and not allows_differences:
        raise UsageError(f"{'; '.join(unlike)}: score all alike, or {ALLOW}.")

    runs = {name: _runs(own, measure) for name, own in variants.items()}
    rows = [_row(name, own, measure, mean_of(runs[name]), folder) for name, own in variants.items()]
    rows.sort(key=lambda row: row["score"], reverse=is_higher_better(measure))
    ranked = [row["name"] for row in rows]
    pairs = [(name, baseline) for name in ranked if name != baseline] if baseline else combinations(ranked, 2)
    return {
        "measure": measure,
        "higher_is_better": is_higher_better(measure),
        "protocol": lead.conditions(measure),
        "variants": rows,
        "differences": _differences(list(pairs), runs, conditions),
        "notes": [*(f"{line}." for line in unlike), *_notes(variants, runs, rows, measure)],
    }


def _contrast(own: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    names = [name for name in {**other, **own} if own.get(name) != other.get(name)]
    return " and ".join(f"{name}: {own.get(name)}, not {other.get(name)}" for name in names)


def _runs(results: Sequence[Result], measure: str) -> Runs:
    seeds, scores = [one.seed for one in results], np.array([one.score(measure) for one in results])
    tallies = [tally for one in results if (tally := one.tally(measure))]
    if len(tallies) < len(results):
        examples = results[0].report["protocol"]["examples"]
        return Runs(seeds, scores, clusters=examples, is_share=is_percentage(measure))
    resampled = np.stack([tally.resampled([measure])[measure] for tally in tallies])
    return Runs(seeds, scores, resampled, tallies[0].clusters)


def _row(name: str, results: Sequence[Result], measure: str, mean: Mean, folder: Path) -> dict[str, Any]:
    costs = {key: [one.cost[key] for one in results] for key in results[0].cost}
    shared = [key for key in results[0].scores if all(key in one.scores for one in results)]
    return {
        "name": name,
        "score": _rounded(mean.value),
        "interval": _interval(mean),
        "scores": {key: _rounded(fmean(one.score(key) for one in results)) for key in shared},
        **{key: None if None in own else _rounded(fmean(filter(None, own))) for key, own in costs.items()},
        "runs": [
            {
                "seed": "/".join(map(str, one.seed)),
                "score": _rounded(one.score(measure)),
                "seconds": (seconds := one.cost["seconds"]) and _rounded(seconds),
                "model": reference(one.models[0].path, folder),
                "scores": reference(one.artifact.path, folder),
            }
            for one in results
        ],
    }


def _differences(
    pairs: Sequence[tuple[str, str]], runs: Mapping[str, Runs], conditions: Mapping[str, Any]
) -> list[dict[str, Any]]:
    gaps = {
        (first, second): difference(runs[first], runs[second])
        for first, second in pairs
        if conditions[first] == conditions[second]
    }
    tested = {pair: p for pair, gap in gaps.items() if (p := gap.p) is not None}
    adjusted = dict(zip(tested, holm(list(tested.values())), strict=True))

    def verdict(pair: tuple[str, str]) -> str:
        if pair not in gaps:
            return INCOMPARABLE
        if adjusted.get(pair, 0) >= LEVEL:
            return NOISE
        return REAL if all(len(runs[name].seeds) > 1 for name in pair) else ONE_SEED

    return [
        {
            "first": pair[0],
            "second": pair[1],
            "difference": _rounded(gaps[pair].value) if pair in gaps else None,
            "interval": _interval(gaps[pair]) if pair in gaps else None,
            "p": tested.get(pair),
            "adjusted_p": adjusted.get(pair),
            "verdict": verdict(pair),
        }
        for pair in pairs
    ]


def _notes(
    variants: Variants, runs: Mapping[str, Runs], rows: Sequence[Mapping[str, Any]], measure: str
) -> Iterator[str]:
    """What a reader must know before believing the table."""

    def of(names: Sequence[str]) -> str:
        return "every variant" if len(names) == len(variants) else ", ".join(names)

    if single := [name for name, own in runs.items() if len(own.seeds) == 1]:
        yield (
            f"There is one seed of {of(single)}, so the luck of training is not measured. A difference "
            f"marked '{ONE_SEED}' is between these particular models, and another seed may undo it."
        )
    if totals := [name for name, own in runs.items() if own.resampled is None]:
        yield f"{measure} is kept only as a total for {of(totals)}, so the examples' luck is not measured."
    if related := [name for name, own in variants.items() if _share_a_model(own)]:
        yield f"Runs of {of(related)} start from one model, so the luck of training that is not measured."
    if orphans := [name for name, own in variants.items() if own[0].lost_start]:
        yield f"A model behind {of(orphans)} is gone or has changed: put it back to group the seeds."
    said = {name: list(caveats(own[0].report["protocol"])) for name, own in variants.items()}
    for caveat in dict.fromkeys(text for own in said.values() for text in own):
        yield f"For {of([name for name, own in said.items() if caveat in own])}: {caveat}"
    if len({frozenset(_datasets(own[0])) for own in variants.values()}) > 1:
        yield "The variants were not all trained on the same datasets."
    minutes = {
        tuple(one.manifest.options.get("minutes") for one in own[0].models) for own in variants.values()
    }
    is_timed_alike = len(minutes) == 1 and any(minutes.pop())
    seen = [row["examples_seen"] for row in rows if row["examples_seen"]]
    if seen and max(seen) > EQUAL_BUDGETS * min(seen) and not is_timed_alike:
        yield f"The budgets differ: from {min(seen):,.0f} to {max(seen):,.0f} examples were seen."


def _share_a_model(results: Sequence[Result]) -> bool:
    return max(Counter(model.path for one in results for model in one.models).values()) > 1


def _datasets(result: Result) -> Iterator[str]:
    return (one.fingerprint for one in result.models[0].lineage() if one.kind == "dataset")


def _interval(mean: Mean) -> list[float] | None:
    return list(map(_rounded, ends)) if (ends := mean.interval) else None


def _rounded(value: float) -> float:
    return round(value, 4)
