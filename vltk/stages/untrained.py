"""Fine-tuning from the start leaves the heads of pretraining as they were drawn. They must give no score."""

from vltk.errors import UsageError
from vltk.store.artifact import Artifact
from vltk.store.manifest import MANIFEST
from vltk.systems.generative.base import LIKELIHOOD
from vltk.systems.system import System
from vltk.tasks import find_task
from vltk.tasks.candidates import Matching
from vltk.tasks.retrieval import Retrieval
from vltk.tasks.tuned import FineTuned

ONLY_TASKS = "only_tasks"  # in a model's details, if neither it nor any before it was pretrained


def only_tasks(model: Artifact) -> list[str] | None:
    """All that a model has learned, if it was never pretrained. None too if its past is gone."""
    manifest = model.manifest
    if ONLY_TASKS in manifest.details or "task" not in manifest.options:
        return manifest.details.get(ONLY_TASKS)
    tasks = manifest.options["task"].split("+")
    starts = [model.input_path(record) for record in manifest.inputs if record.kind == "model"]
    if not starts:
        return tasks
    earlier = only_tasks(Artifact.peek(starts[0])) if (starts[0] / MANIFEST).is_file() else None
    return earlier and list(dict.fromkeys([*earlier, *tasks]))


def refuse_untrained(trained: Artifact, system: System, task: str | None) -> None:
    """A `task` of None is the objectives of pretraining."""
    if not isinstance(system, FineTuned) or (task is not None and task in system.tasks):
        return
    learned = only_tasks(trained)
    if not learned or "generation" in learned:  # which is taught by the losses of pretraining
        return
    writes_likelihoods = system.ranks_by == LIKELIHOOD and "captioning" in learned
    ranks = writes_likelihoods or any(issubclass(find_task(name), Retrieval | Matching) for name in learned)
    if task in (None, "generation", "captioning") or not ranks:
        cure = f"fine-tune it for {task}, or start from a pretrained model" if task else "leave out --task"
        raise UsageError(
            f"This model was trained for {' and '.join(learned)} alone, with no pretraining, so "
            f"{task or 'pretraining'} would use a head that has learned nothing: {cure}."
        )
