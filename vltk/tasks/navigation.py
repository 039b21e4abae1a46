"""Following an instruction over a graph of viewpoints: a step at a time, or by choosing a whole path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, take
from vltk.batches.visuals import Visual
from vltk.errors import UsageError
from vltk.metrics.navigation import NEAR
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.objectives.actor_critic import actor_critic, returns_of
from vltk.objectives.losses import Loss
from vltk.objectives.masking import Masked
from vltk.objectives.pairs import true_pairs
from vltk.sources.buildings import shortest_paths
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.navigation.base import Navigator, log_shares
from vltk.systems.system import System
from vltk.tasks.episodes import Episode, Eyes, Path, Walker, exploring
from vltk.tasks.negatives import as_pairs
from vltk.tasks.task import Row, Settings, Task, TaskBatch

PATHS_AT_ONCE = 64

# Given the step's number, the walkers that go on, by number and as themselves, and their options' log shares.
Choose = Callable[[int, np.ndarray, list[Walker], Tensor], np.ndarray]


@dataclass(frozen=True)
class NavigationSettings(Settings):
    max_tokens: int = 80
    moves: int = 15  # the most that an agent makes
    imitation_weight: float = 1.0
    reinforcement_weight: float = 0.2
    masked_weight: float = 1.0
    path_moves: int = 6  # the most in a path that may be chosen
    negatives: int = 3  # wrong paths beside the true one
    count_exploring: bool = True  # whether the walk to a chosen path's end goes along all the others first

    when_scoring = ("max_tokens", "moves", "path_moves", "count_exploring")

    def __post_init__(self) -> None:
        if not (self.moves and self.path_moves and self.negatives):
            raise UsageError("moves, path_moves and negatives must each be at least 1.")
        if not (self.imitation_weight or self.reinforcement_weight):
            raise UsageError(
                "There is nothing to learn from: raise imitation_weight or reinforcement_weight."
            )


class Step(NamedTuple):
    walkers: np.ndarray  # those that had not stopped, by number
    shares: Tensor  # [walkers, most options], as logarithms
    taken: Tensor  # [walkers], those of the options that were taken
    states: Tensor


class Navigation(Task):
    table, targets, images = "paths", ("path",), None
    inputs = ("instruction", "scan", "heading", "viewpoints", "positions", "links")
    defaults = NavigationSettings()
    examples_at_once = 64
    settings: NavigationSettings
    system: Fusion

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        self.agent, width = cast(Navigator, system).agent(), system.region_width
        if self.agent:
            self.critic = nn.Sequential(Transform(self.shape(width)), Linear(width, 1))

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        if not isinstance(system, Navigator):
            return "it reads no directions, as prevalent, vln-bert and recurrent-vln-bert do"
        if type(system).agent is Navigator.agent and not system.weight("matching"):
            return "it has no matching head to score a path with"
        return None

    @property
    def protocol(self) -> dict[str, Any]:
        if self.agent:
            return {"search": "none: a single greedy walk"}
        counted = "counted" if self.settings.count_exploring else "not counted"
        return {"search": f"among the shortest paths from the start; exploring them is {counted} as walked"}

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        settings, (eyes, episodes, texts) = self.settings, self._read(batch)
        totals = {}
        if not self.agent:
            totals["path"] = self._selection(batch, eyes, episodes, texts)
        if self.agent and settings.imitation_weight:
            _, steps = self._walk(eyes, episodes, texts, _as_told, moves=None)
            totals["action"] = -settings.imitation_weight * torch.cat([one.taken for one in steps]).sum()
        if self.agent and settings.reinforcement_weight:
            totals["reward"] = settings.reinforcement_weight * self._reinforce(batch, eyes, episodes, texts)
        losses = {name: Loss(total, len(batch)) for name, total in totals.items()}
        if settings.masked_weight and cast(Navigator, self.system).masks_instructions:
            words = self._masked_words(batch, self._seen_on_the_way(batch, eyes, episodes))
            losses["mlm"] = words.weighted(settings.masked_weight)
        return losses

    def predict(self, batch: TaskBatch) -> list[Row]:
        eyes, episodes, texts = self._read(batch)
        if self.agent:
            walkers, _ = self._walk(eyes, episodes, texts, _greedily, self.settings.moves)
            return [{"prediction": one.path} for one in walkers]
        options = [self._paths(one) or [[one.start]] for one in episodes]
        best = self._path_shares(eyes, episodes, texts, options, PATHS_AT_ONCE).argmax(1).tolist()
        return [
            {"prediction": exploring(own, own[at]) if self.settings.count_exploring else own[at]}
            for own, at in zip(options, best, strict=True)
        ]

    def _read(self, batch: TaskBatch) -> tuple[Eyes, list[Episode], Stream]:
        if hasattr(self.system, "unshard"):  # a sharded layer must run as often on every rank
            raise UsageError("Episodes differ in length, so navigation cannot be sharded: leave out --fsdp.")
        assert batch.source
        texts = self.system.encode_text(self.tokens(batch["instruction"]))
        return Eyes(batch.source, self.device), list(map(Episode, batch.rows)), texts

    # A step at a time

    def _walk(
        self, eyes: Eyes, episodes: list[Episode], texts: Stream, choose: Choose, moves: int | None
    ) -> tuple[list[Walker], list[Step]]:
        """Until all have stopped. One that has stopped costs nothing more."""
        assert self.agent
        walkers, going, steps = [Walker(one, [one.start]) for one in episodes], np.arange(len(episodes)), []
        texts, states = self.agent.begin(self.system, texts)
        for number in range(moves) if moves else count():
            sight = eyes.sight(own := [walkers[at] for at in going])
            scores, states = self.agent(self.system, texts.select(going), states, sight)
            chosen = choose(number, going, own, shares := log_shares(scores, sight.options))
            taken = take(shares.flatten(), np.arange(len(own)) * shares.shape[1] + chosen)
            steps.append(Step(going, shares, taken, states))
            for walker, option in zip(own, chosen, strict=True):
                walker.take(option)
            if not chosen.any():
                break
            going, states = going[chosen > 0], take(states, np.flatnonzero(chosen))
        return walkers, steps

    def _reinforce(self, batch: TaskBatch, eyes: Eyes, episodes: list[Episode], texts: Stream) -> Tensor:
        """The loss of advantage actor-critic, on walks that are drawn from the policy."""

        def draw(number: int, going: np.ndarray, walkers: list[Walker], shares: Tensor) -> np.ndarray:
            noise = batch.draws.gumbel("move", batch.places[going, None], number, np.arange(shares.shape[1]))
            return (shares.detach().cpu().numpy() + noise).argmax(1)

        walkers, steps = self._walk(eyes, episodes, texts, draw, self.settings.moves)
        returns = [returns_of([one.episode.to_goal[name] for name in one.path]) for one in walkers]
        return actor_critic(
            torch.cat([one.taken for one in steps]),
            -torch.cat([(one.shares.exp() * one.shares).sum(1) for one in steps]),
            self.critic(torch.cat([one.states for one in steps]))[:, 0].float(),
            [returns[at][number] for number, one in enumerate(steps) for at in one.walkers],
        )

    # A path at a time

    def _paths(self, episode: Episode) -> list[list[str]]:
        paths = shortest_paths(episode.graph, episode.start)
        return [path for path in paths if len(path) <= self.settings.path_moves + 1]

    def _selection(self, batch: TaskBatch, eyes: Eyes, episodes: list[Episode], texts: Stream) -> Tensor:
        options = []
        for place, episode in zip(batch.places, episodes, strict=True):
            wrong = [path for path in self._paths(episode) if episode.to_goal[path[-1]] >= NEAR]
            order = batch.draws.uniform("wrong path", place, np.arange(len(wrong))).argsort()
            options.append([episode.row["path"], *(wrong[at] for at in order[: self.settings.negatives])])
        return -self._path_shares(eyes, episodes, texts, options, sum(map(len, options)))[:, 0].sum()

    def _path_shares(
        self,
        eyes: Eyes,
        episodes: list[Episode],
        texts: Stream,
        options: Sequence[Sequence[Path]],
        at_once: int,
    ) -> Tensor:
        layout, scores = Layout(list(map(len, options))), []
        ways = [(episode, path) for episode, own in zip(episodes, options, strict=True) for path in own]
        for start in range(0, len(ways), at_once):
            seen = self.system.encode_images(eyes.along(ways[start : start + at_once]))
            told = texts.select(layout.owners[start : start + at_once])
            scores.append(self.system.match_scores(told, seen))
        return log_shares(torch.cat(scores), layout)

    # Masked words

    def _seen_on_the_way(self, batch: TaskBatch, eyes: Eyes, episodes: list[Episode]) -> Visual:
        """The true path or, for a system that reads one panorama at a time, one of its steps."""
        paths = batch["path"]
        if not self.agent:
            return eyes.along(list(zip(episodes, paths, strict=True)))
        steps = batch.draws.below(list(map(len, paths)), "masked step", batch.places)
        walkers = [Walker(one, path[: at + 1]) for one, path, at in zip(episodes, paths, steps, strict=True)]
        return eyes.sight(walkers).views

    def _masked_words(self, batch: TaskBatch, visual: Visual) -> Loss:
        system, text = self.system, self.tokens([row["instruction"] for row in batch.all_rows])
        pairs = replace(as_pairs(batch, text), visual=visual, objectives=frozenset({"mlm"}))
        seen = system.look(visual)
        masked = Corrupted(
            system.mask_words(pairs), Masked.nowhere(seen["features"]), true_pairs(pairs), seen
        )
        return system.losses(pairs, masked)["mlm"]


def _as_told(number: int, going: np.ndarray, walkers: list[Walker], shares: Tensor) -> np.ndarray:
    onward = [one.episode.row["path"][number + 1 :] for one in walkers]
    pairs = zip(walkers, onward, strict=True)
    return np.array([1 + one.neighbours.index(rest[0]) if rest else 0 for one, rest in pairs])


def _greedily(number: int, going: np.ndarray, walkers: list[Walker], shares: Tensor) -> np.ndarray:
    return shares.argmax(1).cpu().numpy()


TASK = Navigation
