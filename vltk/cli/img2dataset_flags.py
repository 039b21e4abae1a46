"""img2dataset's flags, put into the words of `vltk fetch`."""

import re
from collections import deque

from vltk.errors import UsageError

RENAMED = {
    "output_folder": "--output",
    "url_col": "--url-column",
    "caption_col": "--caption-column",
    "bbox_col": "--blur-column",
    "processes_count": "--workers",
    **{
        name: f"--{name.replace('_', '-')}"
        for name in (
            *("image_size", "resize_mode", "encode_quality", "min_image_size", "max_image_area"),
            *("encode_format", "max_aspect_ratio", "compute_hash", "verify_hash", "save_additional_columns"),
        )
    },
}
# What each becomes when it is true, and when it is false.
SWITCHES = {
    "resize_only_if_bigger": (["--no-enlarge"], ["--enlarge"]),
    "skip_reencode": (["--skip-reencode"], ["--reencode"]),
    "ignore_ssl_certificate": (["--ignore-ssl-certificate"], []),
}
# A pattern for the values that ask for what vltk does anyway, and why any other is refused.
FIXED = {
    "input_format": (r"(txt|csv|tsv|jsonl?)(\.gz)?|parquet", "that is not a format of lists"),
    "output_format": ("webdataset", "a dataset is always WebDataset tars with Parquet indexes"),
    "upscale_interpolation": ("lanczos", "images are enlarged with a Lanczos filter"),
    "downscale_interpolation": ("area", "the filter for shrinking is chosen by the scale"),
    "disable_all_reencoding": ("false", "every image is checked, and --resize-mode no keeps its size"),
    "extract_exif": ("false", "EXIF is never stored, since it holds locations"),
    "incremental_mode": ("incremental", "the same command resumes, and another -o starts afresh"),
    "distributor": ("multiprocessing", "--runner ray and --part spread it over machines"),
    "enable_wandb": ("false", "progress goes to stderr"),
    "oom_shard_count": ("5", "shards' names have five digits"),
    "number_sample_per_shard": (None, "the size of a shard follows from the number of rows"),
    "thread_count": (None, "downloads are asynchronous, and --per-host limits them"),
    "max_shard_retry": (None, "a dead worker's shards are tried again for as long as that helps"),
    "user_agent_token": (None, "the agent name is always vltk"),
    "disallowed_header_directives": (None, "X-Robots-Tag is always obeyed"),
    "subjob_size": (None, "it does not use Spark"),
    "wandb_project": (None, "progress goes to stderr"),
}
BOOLEANS = {*SWITCHES, *(name for name, (usual, _) in FIXED.items() if usual == "false")}
LISTS = ("verify_hash", "save_additional_columns")


def translate(arguments: list[str]) -> list[str]:
    """Flags may be written `--name value` or `--name=value`, with dashes or underscores."""
    waiting, translated = deque(arguments), []
    while waiting and waiting[0] != "--":
        argument = waiting.popleft()
        flag, equals, value = argument.partition("=")
        name = flag[2:].replace("-", "_")
        if not flag.startswith("--") or name not in {"url_list", *RENAMED, *SWITCHES, *FIXED}:
            translated.append(argument)
            continue
        if not equals and name in BOOLEANS:
            value = waiting.popleft() if waiting and waiting[0].lower() in ("true", "false") else "True"
        elif not equals and not waiting:
            raise UsageError(f"{flag} needs a value.")
        elif not equals:
            value = waiting.popleft()
        translated += _in_our_words(flag, name, value)
    return [*translated, *waiting]


def _in_our_words(flag: str, name: str, value: str) -> list[str]:
    if name == "url_list":
        return [value if "/" in value or value.startswith("~") else f"./{value}"]  # never a dataset's name
    if name in SWITCHES:
        if value.lower() not in ("true", "false"):
            raise UsageError(f"{flag} is True or False, not {value!r}.")
        return SWITCHES[name][value.lower() == "false"]
    if name in FIXED:
        usual, reason = FIXED[name]
        if usual and re.fullmatch(usual, value, re.IGNORECASE):
            return []
        raise UsageError(f"{flag} {value} does not apply to vltk ({reason}): leave it out.")
    if value == "None" or (name, value) == ("compute_hash", "none"):
        return []
    if name in LISTS and value.startswith(("[", "(")):
        items = [item.strip(" \"'") for item in value.strip("[]()").split(",")]
        value = items[0] if name == "verify_hash" else ",".join(items)  # a hash's length tells its kind
    return [f"{RENAMED[name]}={value}"]
