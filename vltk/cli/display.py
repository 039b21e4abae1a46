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
    "t2i_median_rank": "text to video median rank",
    "i2t_median_rank": "video to text median rank",
}
CAVEATS = {  # by the key of the protocol that calls for each
    "incomplete": "This is not the whole split: {incomplete}.",
    "weights_chosen_on": "These weights were chosen for their score on {weights_chosen_on}, which flatters "
    "them there: report another split.",
    "other_network": "These were judged by {other_network}: they are not FID and Inception Score.",
    "texts_cut": "The model read only {cut_at} tokens of {texts_cut:,} of the texts: see --set max_tokens.",
    "shuffled_images": "Each example was shown another's image: this is a baseline.",
    "shuffled_frames": "Each video's frames were shown in a random order: this is a baseline.",
}


def show_scores(report: Mapping[str, Any], *, stdout: bool = False, in_full: bool = False) -> None:
    """`in_full` adds the protocol, for scores that are kept nowhere else."""
    protocol, scores = report["protocol"], report["scores"]
    columns = {"score": {name: f"{score:,.{2 + (name == 'mae')}f}" for name, score in scores.items()}}
    columns["95% interval"] = {
        name: f"{low:,.2f} to {high:,.2f}" for name, (low, high) in protocol.get("intervals", {}).items()
    }
    columns["chance"] = {name: f"{score:,.2f}" for name, score in protocol.get("chance", {}).items()}
    widths = {
        title: max(9, len(title), *map(len, cells.values())) for title, cells in columns.items() if cells
    }
    rows = [
        [_label(name), *(columns[title].get(name, "").rjust(width) for title, width in widths.items())]
        for name in scores
    ]
    if rows:
        first = f"split {protocol['split']}" if "split" in protocol else report["task"]
        show_table([first, *(title.rjust(width) for title, width in widths.items())], rows, stdout=stdout)
    for name, value in protocol.items() if in_full else ():
        if not isinstance(value, Mapping) and name not in CAVEATS:
            say(f"{name.replace('_', ' ')}: {f'{value:,}' if isinstance(value, int) else value}")
    if "gallery" in protocol:
        say(
            f"Retrieval: {protocol['captions']:,} captions of {protocol['images']:,} images, "
            f"gallery size {protocol['gallery']:,}, folds {protocol['folds']:,}."
        )
    if seen := protocol.get("images_seen_in_training"):
        say(f"The model was trained on {seen:,} of these images, so the scores overstate how it generalises.")
    for name, caveat in CAVEATS.items():
        if name in protocol:
            say(caveat.format_map(protocol))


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
