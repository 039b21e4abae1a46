"""What `eval` is asked to score, with the defaults that come from the model and from the dataset."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.store.artifact import Artifact
from vltk.store.splits import validation_split
from vltk.tasks import PRETRAINING, find_task
from vltk.tasks.tuned import changed, refuse_untuned, scoring_settings
from vltk.train.saved import Config

USUAL_GALLERY = 100


@dataclass(frozen=True)
class Request:
    task: str | None  # None is the model's own objectives
    settings: dict[str, Any]  # those that are not the task's own; a `gallery` of 0 is all the images
    official_split: str | None = None

    @classmethod
    def settle(
        cls, config: Config, task: str | None, settings: Mapping[str, Any], gallery: int | str | None
    ) -> Self:
        if task is None and len(config.tasks) > 1:
            say(
                f"eval: the model has heads for {', '.join(config.tasks)}. This scores the first; see --task."
            )
        if (task := task or next(iter(config.tasks), PRETRAINING)) != PRETRAINING:
            return cls(task, _typed(task, config, dict(settings), gallery))
        if settings:
            raise UsageError("--set is for a task: name one with --task.")
        return cls(None, {} if gallery == "usual" else {"gallery": gallery or 0})

    def on(self, dataset: Artifact) -> Self:
        """A named dataset has its official protocol, wherever nothing else was asked for."""
        source = dataset.manifest.options.get("source", "")
        official = dict(find_task(self.task).official.get(source, {})) if self.task else {}
        usual = {"gallery": USUAL_GALLERY} if self.task in (None, "retrieval") else {}
        split = official.pop("split", None)
        return replace(self, settings=usual | official | self.settings, official_split=split)

    @property
    def options(self) -> dict[str, Any]:
        """As the manifest lists them."""
        others = {name: value for name, value in self.settings.items() if name != "gallery"}
        gallery = {"gallery": self.settings["gallery"] or None} if "gallery" in self.settings else {}
        return {"task": self.task or PRETRAINING} | gallery | ({"settings": others} if others else {})

    def split_among(self, names: list[str], held_out: str | None) -> str:
        """The official one, or the one that the model held out, or the data's validation split."""
        for split in filter(None, [self.official_split, held_out, validation_split(names)]):
            if set(split.split("+")) <= set(names):
                return split
        raise VltkError(
            f"The data has no validation split: choose one of {', '.join(sorted(names))} with --split."
        )


def _typed(task: str, config: Config, given: dict[str, Any], gallery: int | str | None) -> dict[str, Any]:
    """Those that were asked for, as the task's own types."""
    own = find_task(task).defaults
    if gallery != "usual":
        if not hasattr(own, "gallery"):
            raise UsageError(f"{task} ranks among no images: leave out --gallery.")
        given["gallery"] = gallery or 0
    if task in config.tasks:
        settled = scoring_settings(replace(own, **config.tasks[task]["settings"]), given)
    else:
        refuse_untuned(task)
        settled = changed(own, given)
    return {name: value for name, value in asdict(settled).items() if name in given}
