"""The one training loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from vltk.batches.loader import Batch
from vltk.errors import if_out_of_memory
from vltk.progress import ProgressBar, say
from vltk.systems.system import System
from vltk.train.gradients import Gradients
from vltk.train.logs import Log
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import Team
from vltk.train.run import Run
from vltk.train.schedule import Budget, learning_rate, objectives_for
from vltk.train.stopping import Stopped, stop_requests
from vltk.train.validation import Validation, describe

VALIDATIONS = 10  # evenly spread over a run
LEAST_STEPS_PER_VALIDATION = 50  # on average, so that a very short run is not mostly validation


@dataclass
class Trainer:
    model: System
    optimiser: Optimiser
    team: Team
    micro_batch: int
    varies: bool = False  # whether steps differ in the weights that they use

    def __post_init__(self) -> None:
        varies = bool(self.varies or self.model.preset.one_objective or self.model.preset.objective_starts)
        self.gradients = Gradients(self.model, self.optimiser, self.team, self.micro_batch, varies)

    def update(self, batch: Batch, rate: float) -> dict[str, Tensor]:
        half = max(min(self.micro_batch, len(batch.places)) // 2, 1)
        cure = f"--micro-batch-size {half} or --recompute, which leave the batch as it is"
        with if_out_of_memory(f"run the same command with {cure}"):
            values = self.gradients.fill(batch)
        norm = self.optimiser.gradient_norm()
        self.optimiser.step(rate, norm)
        if decay := self.model.preset.average_decay:
            self.optimiser.average(decay, batch.draws.step + 1)
        return values | {"gradient_norm": norm}


def train(
    stage: str,
    trainer: Trainer,
    run: Run,
    batches: Iterator[Batch],
    validation: Validation | None,
    budget: Budget,
    log: Log,
    deadline: float,
    last_step: float,
) -> BaseException | None:
    """Continue `run` to the end of its budget, unless `last_step` or the clock's `deadline` comes first.

    An early stop is returned, to be raised once the leader has saved and closed everything: the first rank to
    exit ends the others.
    """
    model, team = trainer.model, trainer.team
    (seconds,) = team.largest(run.seconds)  # ranks must agree on all that decides a step
    spent = budget.spent(run.step, seconds) if run.step else 0
    with stop_requests() as signalled, ProgressBar(stage, budget.steps, "steps", run.step) as bar:
        while spent < 1:
            with log.waiting_for_data():
                batch = next(batches)
            rate = learning_rate(model.preset, budget.spent(run.step + 0.5, seconds))
            if isinstance(batch, Batch):  # a task chooses its own losses
                batch = replace(batch, objectives=objectives_for(model, batch, spent))
            run.record(trainer.update(batch, rate), rate)

            is_over = time.monotonic() >= deadline or run.step >= last_step
            seconds, is_signalled, is_late, is_due = team.largest(
                run.seconds, signalled.is_set(), is_over, run.is_checkpoint_due
            )
            before, spent = spent, budget.spent(run.step, seconds)
            bar.note = f"loss {run.history.last['loss']:.3f}"
            bar.total = budget.steps or round(run.step / min(spent, 1))
            bar.advance()
            crossed = int(spent * VALIDATIONS) > int(before * VALIDATIONS)
            is_long = bar.total >= VALIDATIONS * LEAST_STEPS_PER_VALIDATION
            if validation and (spent >= 1 or (crossed and is_long)) and (figures := validation()):
                run.record_validation(figures)
                say(describe(run.step, figures))
            is_stopping = bool(is_signalled or is_late) and spent < 1
            if is_due or is_stopping:
                run.checkpoint()
            log.catch_up(run.history, is_final=is_stopping or spent >= 1)
            if is_stopping:
                message = (
                    f"Stopped after step {run.step:,}, as asked: run the same command again to continue."
                )
                return KeyboardInterrupt() if is_signalled else Stopped(message)
        run.finish(averaged=model.preset.average_decay > 0)
    log.catch_up(run.history, is_final=True)
    return None
