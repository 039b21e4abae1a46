"""The one training loop."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vltk.batches.loader import Batch, Loader
from vltk.errors import VltkError
from vltk.progress import ProgressBar, say
from vltk.systems.system import System
from vltk.train.optimiser import Optimiser
from vltk.train.run import Run
from vltk.train.schedule import Budget, learning_rate
from vltk.train.validation import held_out_losses, measures

VALIDATIONS = 10  # evenly spread over a run
LEAST_STEPS_PER_VALIDATION = 50  # on average, so that a very short run is not mostly validation


def train(
    model: System,
    optimiser: Optimiser,
    run: Run,
    data: Loader,
    held_out: Loader | None,
    budget: Budget,
    seed: int,
) -> None:
    """Continue `run` to the end of its budget."""
    batches = data.training(model.preset.batch_size, seed, start=run.step)
    spent = budget.spent(run.step, run.seconds) if run.step else 0
    with _stop_requests() as stop, ProgressBar("pretrain", budget.steps, "steps", done=run.step) as bar:
        while spent < 1:
            rate = learning_rate(model.preset, budget.spent(run.step + 0.5, run.seconds))
            run.record(update(model, optimiser, next(batches), rate))
            before, spent = spent, budget.spent(run.step, run.seconds)
            bar.note = f"loss {run.rows[-1]['loss']:.3f}"
            bar.total = budget.steps or round(run.step / min(spent, 1))
            bar.advance()
            crossed = int(spent * VALIDATIONS) > int(before * VALIDATIONS)
            if held_out and (
                spent >= 1 or (crossed and bar.total >= VALIDATIONS * LEAST_STEPS_PER_VALIDATION)
            ):
                _validate(model, held_out, run)
            if stop.is_set():
                run.checkpoint()
                raise KeyboardInterrupt
            run.checkpoint_if_due()
    run.finish()


def backward(model: System, batch: Batch) -> dict[str, float]:
    """Fill the gradients, and return the total and each named loss."""
    model.train()
    torch.manual_seed(int(batch.draws.below(2**53, "dropout")[0]))
    losses = model(batch)
    total = model.total(losses)
    total.backward()
    values = torch.stack([total, *(loss.mean for loss in losses.values())]).tolist()
    return dict(zip(["loss", *losses], values, strict=True))


def update(model: System, optimiser: Optimiser, batch: Batch, rate: float) -> dict[str, float]:
    values = backward(model, batch)
    norm = optimiser.gradient_norm()
    if not math.isfinite(values["loss"] + float(norm)):
        raise VltkError(
            f"The loss or its gradient is not finite at step {batch.draws.step + 1:,}: "
            "lower the rate with --set learning_rate=..., or check the input with `vltk verify`."
        )
    optimiser.step(rate, norm)
    return values | {"learning_rate": rate, "gradient_norm": float(norm)}


def _validate(model: System, held_out: Loader, run: Run) -> None:
    if not (losses := held_out_losses(model, held_out)):
        return  # so few examples that nothing was masked
    values = {"loss": float(model.total(losses))} | {
        name: value for name, (value, _) in measures(losses).items()
    }
    if not math.isfinite(values["loss"]):
        raise VltkError(
            f"The held-out loss is not finite at step {run.step:,}: lower --set learning_rate=..."
        )
    say(
        f"step {run.step:,}, held out: " + ", ".join(f"{name} {value:,.2f}" for name, value in values.items())
    )
    run.record_validation(values | {name: float(loss.mean) for name, loss in losses.items()})


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that the step can end and be saved. A second one is obeyed."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only that thread may handle signals
        yield stop
        return

    def request(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
