"""The heads of transformers' fine-tuned ViLT and LXMERT, as those of tasks."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vltk.convert.names import Names, affine
from vltk.convert.source import Source
from vltk.systems.system import System
from vltk.tasks import find_task
from vltk.tasks.tuned import HEADS, tuned_for


def named_labels(source: Source, count: int) -> list[str]:
    """Those of the config's `id2label`, if it has a name of its own for each."""
    labels = {int(number): label for number, label in (source.stated.get("id2label") or {}).items()}
    is_named = labels.keys() == set(range(count)) and labels.get(0) != "LABEL_0"
    return [labels[number] for number in range(count)] if is_named else []


def answering_task(source: Source) -> str:
    """The two have one head, and only a model's name tells which it learned."""
    return "gqa" if "gqa" in Path(source.name).name.lower() else "vqa"


def described(task: str, labels: list[str], norm_first: bool) -> dict[str, dict[str, Any]]:
    defaults: Any = find_task(task).defaults
    return {task: {"settings": asdict(replace(defaults, norm_first=norm_first)), "labels": labels}}


def head_names(model: System, dense: str, norm: str, output: str) -> Names:
    found: Names = {}
    for task in tuned_for(model):
        for ours, theirs in (("dense", dense), ("norm", norm), ("output", output)):
            found |= affine(f"{HEADS}.{task}.head.{ours}", theirs)
    return found
