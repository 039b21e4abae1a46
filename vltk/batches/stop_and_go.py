"""12-in-1's dynamic stop-and-go (Lu et al., 2020): a task that has stopped improving is trained less."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from vltk.batches.turns import Turns

PATIENCE = 2  # checks without a rise
RISE, FALL = 0.001, 0.005  # as shares of the best score
RESTING_PERIOD = 4  # a stopped task takes part in one round of this many


@dataclass
class Progress:
    best: float
    stale_checks: int = 0
    is_stopped: bool = False

    def observe(self, score: float) -> None:
        has_risen = score > self.best + RISE * abs(self.best)
        self.best, self.stale_checks = (score, 0) if has_risen else (self.best, self.stale_checks + 1)
        if not self.is_stopped:
            self.is_stopped = self.stale_checks >= PATIENCE
        elif score < self.best - FALL * abs(self.best):
            self.is_stopped, self.stale_checks = False, 0


class StopAndGo(Turns):
    def __init__(self, steps_per_epoch: Mapping[str, int]) -> None:
        super().__init__(steps_per_epoch)
        self._progress: dict[str, Progress] = {}
        self._rounds = 0
        self._waiting: deque[str] = deque()  # in this round

    def next(self) -> str:
        while not self._waiting:
            everyone = self._rounds % RESTING_PERIOD == 0
            self._waiting.extend(task for task in self.steps_per_epoch if everyone or self._is_going(task))
            self._rounds += 1
        self.step += 1
        return self._waiting.popleft()

    def observe(self, scores: Mapping[str, float]) -> None:
        for task, score in scores.items():
            if task in self._progress:
                self._progress[task].observe(score)
            else:
                self._progress[task] = Progress(score)

    def _is_going(self, task: str) -> bool:
        return not (task in self._progress and self._progress[task].is_stopped)
