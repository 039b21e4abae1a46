"""What the terminal and the pages both say of scores and settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

LONGEST_LIST = 8
WORST_SHOWN, BEST_SHOWN = 20, 5
FEW_EXAMPLES = 10  # where there are too many groups to show, those with fewer give way
NO_VALUE = "(missing)"  # the name of that group
LABELS = {
    "mlm": "masked-word",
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
    "without_labels": "The boxes of {without_labels:,} examples have no labels, so each was an 'object'.",
    "shuffled_images": "Each example was shown another's image: this is a baseline.",
    "shuffled_frames": "Each video's frames were shown in a random order: this is a baseline.",
}


def label(name: str) -> str:
    return LABELS.get(name) or name.replace("t2i_r", "text to image R@").replace("i2t_r", "image to text R@")


def caveats(protocol: Mapping[str, Any]) -> Iterator[str]:
    if seen := protocol.get("images_seen_in_training"):
        yield (
            f"The model was trained on {seen:,} of these images, so the scores overstate how it generalises."
        )
    yield from (caveat.format_map(protocol) for name, caveat in CAVEATS.items() if name in protocol)


def some_groups(groups: Sequence[Mapping[str, Any]], measure: str) -> tuple[list[Any], str]:
    """Those of `eval --by` that are shown, with None for a gap, and what to say if that is not all."""
    most = WORST_SHOWN + BEST_SHOWN
    if len(groups) <= most:
        return list(groups), ""
    scored = [one for one in groups if measure in one["scores"]]
    shown: list[Any] = [one for one in scored if one["examples"] >= FEW_EXAMPLES] or list(scored)
    enough = f" with {FEW_EXAMPLES} examples or more" * (len(shown) < len(scored))
    if len(shown) > most:
        shown[WORST_SHOWN:-BEST_SHOWN] = [None]
    return (
        shown,
        f"These are the worst and best{enough}, of {len(groups):,} groups: scores.json has them all.",
    )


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
