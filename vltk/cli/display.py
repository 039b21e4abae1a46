"""Scores and manifests, laid out for reading."""

from collections.abc import Iterator, Mapping
from typing import Any

from vltk.progress import say, show_table

LONGEST_LIST = 8
LABELS = {
    "perplexity": "perplexity of masked words",
    "mlm_accuracy": "masked-word accuracy",
    "matching_accuracy": "matching accuracy",
    "qa_accuracy": "answer accuracy",
    "rsum": "sum of recalls",
}


def show_scores(report: Mapping[str, Any], *, stdout: bool = False) -> None:
    protocol = report["protocol"]
    rows = [
        (_label(name), f"{score:9,.2f}", f"{protocol['chance'][name]:9,.2f}")
        for name, score in report["scores"].items()
    ]
    show_table([f"split {protocol['split']}", "score".rjust(9), "chance".rjust(9)], rows, stdout=stdout)
    if "gallery" in protocol:
        say(
            f"Retrieval: {protocol['captions']:,} captions of {protocol['images']:,} images, "
            f"gallery size {protocol['gallery']:,}, folds {protocol['folds']:,}."
        )
    if seen := protocol["images_seen_in_training"]:
        say(f"The model was trained on {seen:,} of these images, so the scores overstate how it generalises.")


def _label(name: str) -> str:
    return LABELS.get(name) or name.replace("t2i_r", "text to image R@").replace("i2t_r", "image to text R@")


def flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested fields as dotted names and short values."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            more = [f"... ({len(value):,} in all)"] * (len(value) > LONGEST_LIST)
            yield prefix + name, ", ".join([*map(str, value[:LONGEST_LIST]), *more])
        elif value is not None:
            yield prefix + name, str(value)
