"""Which task each step trains, where one model learns several."""

from collections.abc import Mapping


class Turns:
    """The tasks take turns. A resumed run replays the calls, so a schedule may keep any state."""

    def __init__(self, steps_per_epoch: Mapping[str, int]) -> None:
        self.steps_per_epoch = dict(steps_per_epoch)  # by task, in the order that they were named
        self.step = 0

    def next(self) -> str:
        """The task of the next step."""
        self.step += 1
        return list(self.steps_per_epoch)[(self.step - 1) % len(self.steps_per_epoch)]

    def observe(self, scores: Mapping[str, float]) -> None:
        """Each task's main held-out score, 0 to 100: before the first step and after each validation."""
