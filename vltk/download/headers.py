"""What a response's headers ask of us."""

import time
from collections.abc import Iterable
from email.utils import mktime_tz, parsedate_tz

from vltk.download.policy import ROBOT_NAME

OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none", "noml"}
RULES_WITH_VALUES = {"max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"}


def opt_out(robots_tags: Iterable[str]) -> str | None:
    """The X-Robots-Tag rule that forbids us the image. `name:` limits the rules after it to one robot."""
    for tag in robots_tags:
        applies = True
        for rule in tag.lower().split(","):
            name, colon, rest = (part.strip() for part in rule.partition(":"))
            if colon and (name in RULES_WITH_VALUES or " " in name):  # a space: the time in a date
                continue
            if colon:
                applies, rule = name in (ROBOT_NAME, "*"), rest
            if applies and ":" not in rule and (found := OPT_OUTS.intersection(rule.split())):
                return min(found)
    return None


def retry_after_seconds(value: str) -> float | None:
    try:
        date = parsedate_tz(value)
        return max(mktime_tz(date) - time.time() if date else float(int(value)), 0.0)
    except (ValueError, OverflowError):
        return None
