import base64
import json
import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import vltk
from tests import made_up
from vltk import Artifact, VltkError
from vltk.batches.draws import Draws
from vltk.batches.streams import Layout, Stream
from vltk.batches.task_loader import TaskBatch
from vltk.batches.visuals import StoredFeatures
from vltk.errors import UsageError
from vltk.media.images import decode_image
from vltk.nn.attention import Grid
from vltk.nn.layers import initialise
from vltk.objectives.actor_critic import actor_critic, returns_of
from vltk.sources import shapes_world
from vltk.sources.buildings import VIEW_BOXES, Building, directions_of
from vltk.sources.scenes import COLOURS
from vltk.systems import navigation
from vltk.systems.navigation.recurrent_vln_bert import Consulting
from vltk.tasks.episodes import Episode, Eyes, Walker, exploring
from vltk.tasks.navigation import Navigation

# From a, b is to the north and c to the east. From b, d is to the east and up some stairs.
HOUSE = Building(list("abcd"), [[0, 0, 0], [0, 4, 0], [5, 0, 0], [4, 4, 3]], [[1, 2], [0, 3], [0], [1]])
WAYS = {"red dog": "abd", "blue cat": "ac", "the water": "ab", "on grass": "bac"}
ROWS = [HOUSE.episode("house", path, 0.0) | {"instruction": text} for text, path in WAYS.items()]
ROWS = [row | {"samples": list(map("abcd".index, row["viewpoints"]))} for row in ROWS]


class Panoramas:
    def __init__(self, seed=0):
        self.features = np.random.default_rng(seed).random((4, 36, 24), np.float32)

    def load(self, numbers, device):
        boxes = len(numbers) * [np.float32(VIEW_BOXES)]
        return {"features": Stream.pack(list(self.features[numbers])), "boxes": Stream.pack(boxes)}


EYES = Eyes(Panoramas(), torch.device("cpu"))


def build(arch, **settings):
    task = Navigation(made_up.model(arch), replace(Navigation.defaults, moves=4, **settings))
    initialise(task, 0.15)
    numbers = np.arange(len(ROWS))
    return task, TaskBatch(Draws(0, 0), ROWS, numbers, numbers, {}, Layout(4 * [4]), source=Panoramas())


def test_an_option_has_the_view_that_matterport_numbers_for_its_direction():
    walkers = [Walker(Episode(ROWS[0]), list(path)) for path in ("a", "ab", "ac")]
    sight = EYES.sight(walkers)
    moves = sight.options.positions > 0
    assert (sight.rows % 36)[moves].tolist() == [12, 15, 18, 27, 21]
    assert sight.angles[moves, 0].tolist() == pytest.approx(np.array([0, 1, 2, 1, -2]) * math.pi / 2)
    assert sight.views["angles"].values[2 * 36 + 15].tolist() == pytest.approx([0, 0], abs=1e-5)


def test_a_path_marks_the_view_that_leads_on():
    route = EYES.along([(Episode(ROWS[0]), "abd")])["route"].values.view(3, 36, 3)
    assert route[:2, :12, 1].argmax(1).tolist() == [0, 3] and not route[2, :, :2].any()
    assert route[:, 0, 2].tolist() == [0, 1, 2]


def test_exploring_walks_every_path_and_ends_with_the_chosen_one():
    assert "".join(exploring(["ac", "abd", "ab"], "ab")) == "abdbacab"


def test_returns_add_progress_to_the_end():
    assert returns_of([4, 8, 2]) == pytest.approx([-1 + 0.9 * 2.8, 2.8, 2]) and returns_of([3]) == [-2]


def test_the_actor_follows_the_advantage_and_only_the_critic_moves_its_guess():
    taken, entropies, values = (torch.tensor([0.5, 3.0], requires_grad=True) for _ in range(3))
    actor_critic(taken, entropies, values, [2, 2]).backward()
    assert taken.grad.tolist() == values.grad.tolist() == [-1.5, 1] and (entropies.grad < 0).all()


def test_the_worlds_instructions_name_what_is_seen_along_their_paths():
    *_, last = shapes_world._rows("any")
    for _, row in last.examples:
        episode, seen = Episode(row | {"samples": row["media"]}), []
        for here, there in pairwise(row["path"]):
            pixels = decode_image(shapes_world._jpeg(episode.samples[here]), 32)
            headings, _ = directions_of(np.array([[at / 4, 0, (at + 1) / 4, 1] for at in range(4)]))
            middle = pixels[16, 32 * np.cos(headings - episode.direction(here, there)[0]).argmax() + 16]
            seen.append(min(COLOURS, key=lambda colour: math.dist(COLOURS[colour], middle.tolist())))
        assert seen == [word for word in row["instruction"].split() if word in COLOURS]


@pytest.mark.parametrize("arch", navigation.SYSTEMS)
def test_a_batch_in_parts_has_the_losses_of_the_whole_and_trains_all_of_the_head(arch):
    task, batch = build(arch)
    whole, parts = task(batch), list(map(task, batch.split(3)))
    own = {"prevalent": {"action", "reward", "mlm"}, "vln-bert": {"path", "mlm"}}
    assert whole.keys() == own.get(arch, {"action", "reward"})
    for name, loss in whole.items():
        assert loss.count == sum(part[name].count for part in parts)
        torch.testing.assert_close(loss.total, sum(part[name].total for part in parts), atol=1e-3, rtol=1e-4)
    sum(loss.total for loss in whole.values()).backward()
    assert all(one.grad.any() and one.grad.isfinite().all() for one in task.parameters())


@pytest.mark.parametrize("arch", navigation.SYSTEMS)
def test_it_learns_to_go_where_it_is_told_without_reading_the_path(arch):
    task, batch = build(arch, reinforcement_weight=0, masked_weight=0, count_exploring=False)
    optimiser = torch.optim.Adam([*task.system.parameters(), *task.parameters()], 3e-3, fused=True)
    for _ in range(100):
        (loss,) = task(batch).values()
        if loss.mean < 0.1:  # then each true choice has more than half the probability
            break
        loss.mean.backward()
        optimiser.step()
        optimiser.zero_grad()
    secret = replace(batch, all_rows=[row | {"path": None} for row in ROWS])
    assert ["".join(row["prediction"]) for row in task.predict(secret)] == list(WAYS.values())


@pytest.mark.parametrize("arch", ["prevalent", "recurrent-vln-bert"])
def test_an_agent_learns_from_rewards_alone(arch):
    task, batch = build(arch, imitation_weight=0, masked_weight=0)
    places = np.arange(16)
    batch = replace(batch, all_rows=8 * ROWS[1:3], places=places, image_ids=places)
    optimiser = torch.optim.Adam([*task.system.parameters(), *task.parameters()], 2e-3, fused=True)

    def arrives():
        """Both start from one place, so only the instruction tells where to stop."""
        walks = task.predict(replace(batch, places=places[:2]))
        return [row["prediction"][-1] for row in walks] == ["c", "b"]

    assert not arrives()
    for step in range(500):
        task(replace(batch, draws=Draws(0, step)))["reward"].mean.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 10 == 9 and arrives():
            break
    assert arrives()


@pytest.mark.parametrize("arch", ["prevalent", "recurrent-vln-bert"])
@torch.no_grad()
def test_an_agent_remembers_what_it_saw_a_step_before(arch):
    (task, _), episode, found = build(arch), Episode(ROWS[0]), []
    for eyes in (EYES, replace(EYES, source=Panoramas(seed=1))):
        texts, states = task.agent.begin(task.system, task.system.encode_text(task.tokens(["red dog"])))
        _, states = task.agent(task.system, texts, states, eyes.sight([Walker(episode, ["a"])]))
        found.append(task.agent(task.system, texts, states, EYES.sight([Walker(episode, ["a", "b"])]))[0])
    assert not torch.allclose(*found, atol=1e-4)


@torch.no_grad()
def test_the_recurrent_state_attends_as_in_a_whole_sequence_and_that_is_its_policy():
    attention, both = made_up.model("recurrent-vln-bert").stack.layers[0].attention, torch.randn(7, 32)
    context = Consulting(Layout([3]), Stream(both[3:], Layout([4])), heads=4)
    expected = Grid(Layout([7]), 4, both.device).attend(attention, both)[:3]
    torch.testing.assert_close(context.attend(attention, both[:3]), expected)
    queries, keys, _ = attention.qkv(both).view(7, 3, 4, 8).unbind(1)
    torch.testing.assert_close(context.scores, torch.einsum("hd,khd->kh", queries[0], keys).mean(1) / 8**0.5)


@torch.no_grad()
def test_vln_bert_tells_a_path_from_its_reverse_which_has_the_same_views():
    (task, _), episode = build("vln-bert"), Episode(ROWS[0])
    there, back = (EYES.along([(episode, path)]) for path in ("ab", "ba"))
    texts = task.system.encode_text(task.tokens(["red dog"]))
    visuals = there, there | {"route": back["route"]}
    one, other = (task.system.match_scores(texts, task.system.encode_images(own)) for own in visuals)
    assert abs(one - other) > 1e-4


def test_other_systems_are_refused():
    assert "no directions" in Navigation.obstacle(made_up.model("lxmert"), zero_shot=False)


@pytest.fixture
def published(tmp_path, test_data):
    """The first real episodes of each split, in corridors made of their paths, with random features."""
    (folder := tmp_path / "r2r" / "connectivity").mkdir(parents=True)
    corridors, lines, rng = {}, [], np.random.default_rng(0)
    for split in ("train", "val_seen", "val_unseen", "test"):
        records = json.loads((test_data / "annotations" / "r2r" / f"R2R_{split}.json").read_text())[:1]
        if split == "val_seen":  # whose buildings are those of training
            scan, path = next(iter(corridors.items()))
            records = [records[0] | {"scan": scan, "path": path[::-1]}]
        corridors.setdefault(records[0]["scan"], [*records[0]["path"], f"beyond{split}"][:6])
        records[0]["path"] = records[0]["path"][:6]
        (folder.parent / f"R2R_{split}.json").write_text(json.dumps(records))
    for scan, names in corridors.items():
        places = [
            {"image_id": name, "included": name != "closed", "pose": [0, 0, 0, 2.0 * at, *[0] * 12]}
            | {"unobstructed": [abs(at - other) == 1 for other in range(len(names) + 1)]}
            for at, name in enumerate([*names, "closed"])
        ]
        (folder / f"{scan}_connectivity.json").write_text(json.dumps(places))
        for name in names:
            views = np.float32(np.arange(36)[:, None] + rng.random((36, 8)) / 2)
            lines.append(f"{scan}\t{name}\t640\t480\t60\t{base64.b64encode(views.tobytes()).decode()}\r\n")
    (folder.parent / "ResNet-152-imagenet.tsv").write_text("".join(lines))
    return folder.parent


def test_room_to_room_from_its_files_to_a_submission(published):
    dataset = vltk.fetch("r2r", from_=published, workers=1)
    with pytest.raises(UsageError, match="has no panoramas"):
        vltk.extract(dataset)
    views = vltk.import_features(published / "ResNet-152-imagenet.tsv", data=dataset, workers=1)
    first = StoredFeatures([Artifact.open(views)]).load(np.array([0]))
    assert first["features"].values[:, 0].long().tolist() == list(range(36))
    options = {"arch": "vln-bert", "size": "tiny", "settings": made_up.small_settings("vln-bert")}
    model = vltk.finetune(task="navigation", data=views, steps=1, batch_size=2, workers=1, **options)
    assert Artifact.open(model).manifest.counts["examples"] == 3

    scores = vltk.evaluate(model, workers=1)
    report = json.loads((scores / "scores.json").read_text())
    assert (report["protocol"]["split"], report["protocol"]["images_seen_in_training"]) == ("val_unseen", 0)
    assert report["scores"]["oracle_success_rate"] == 100  # since it explored
    assert vltk.score(predictions=scores)["scores"] == report["scores"]
    official = [published / "R2R_val_unseen.json", published / "connectivity"]
    again = vltk.score("navigation", predictions=vltk.export(scores, partial=True), references=official)
    assert again["scores"] == pytest.approx(report["scores"])

    (file,) = vltk.export(vltk.evaluate(model, split="test", workers=1), partial=True).iterdir()
    (episode,) = json.loads((published / "R2R_test.json").read_text())
    starts = {row["instr_id"]: row["trajectory"][0][0] for row in json.loads(file.read_text())}
    assert starts == {f"{episode['path_id']}_{at}": episode["path"][0] for at in range(3)}


def test_a_path_that_leaves_its_graph_and_a_missing_graph_are_named(published):
    (episode,) = json.loads((file := published / "R2R_train.json").read_text())
    file.write_text(json.dumps([episode | {"path": episode["path"][::2]}]))
    with pytest.raises(VltkError, match=r"R2R_train\.json is damaged.*leaves the graph"):
        vltk.fetch("r2r", from_=published)
    (published / "connectivity" / f"{episode['scan']}_connectivity.json").unlink()
    with pytest.raises(VltkError, match=f"lack {episode['scan']}_connectivity"):
        vltk.fetch("r2r", from_=published)
