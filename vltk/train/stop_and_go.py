"""Which task a step of multi-task training belongs to: 12-in-1's dynamic stop-and-go (Lu et al., 2020).

It is a function of the validation scores so far, so a resumed run needs nothing else.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

PATIENCE = 2  # checks without a rise
RISE, FALL = 0.001, 0.005  # as shares of the best score
RESTING_PERIOD = 4  # a stopped task takes part in one round of this many

Check = tuple[int, Mapping[str, float]]  # the steps that were done, and then each task's score


def is_stopped(scores: Iterable[float]) -> bool:
    """A task stops when its score no longer rises, and goes again when it has fallen."""
    best, stale, stopped = math.nan, 0, False
    for score in scores:
        if math.isnan(best) or score > best + RISE * abs(best):
            best, stale = score, 0
        else:
            stale += 1
        if not stopped:
            stopped = stale >= PATIENCE
        elif score < best - FALL * abs(best):
            stopped, stale = False, 0
    return stopped


def task_at(step: int, tasks: Sequence[str], checks: Sequence[Check] = ()) -> tuple[str, int]:
    """The task of a step, counted from 0, and how many steps it had before. With no checks, each in turn."""
    past = [check for check in checks if check[0] <= step]
    cycles = [_cycle(tasks, past[:known]) for known in range(len(past) + 1)]
    task = cycles[-1][step % len(cycles[-1])]

    def turns(cycle: list[str], steps: int) -> int:
        whole, rest = divmod(steps, len(cycle))
        return whole * cycle.count(task) + cycle[:rest].count(task)

    bounds = [0, *(steps for steps, _ in past), step]
    spells = zip(cycles, bounds[:-1], bounds[1:], strict=True)
    return task, sum(turns(cycle, stop) - turns(cycle, start) for cycle, start, stop in spells)


def _cycle(tasks: Sequence[str], checks: Sequence[Check]) -> list[str]:
    going = [task for task in tasks if not is_stopped(seen[task] for _, seen in checks if task in seen)]
    return [*tasks, *going * (RESTING_PERIOD - 1)]
