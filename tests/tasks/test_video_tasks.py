"""The model's window is shorter than the videos, so all of this also reads videos window by window."""

import json
import shutil
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import vltk
from vltk import Artifact
from vltk.batches.clips import Clips
from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.identity import image_ids
from vltk.batches.streams import Layout, Stream
from vltk.batches.subtitles import Subtitles
from vltk.batches.task_loader import TaskLoader
from vltk.batches.visuals import CPU, cut_into_patches
from vltk.errors import UsageError, VltkError
from vltk.media.videos import sample_frames
from vltk.metrics.measures import estimate, median
from vltk.sources import moving_shapes
from vltk.stages.evaluate.source import source_for
from vltk.stages.in_use import ModelInUse
from vltk.stages.model_inputs import visual_source
from vltk.stages.raw_media import RawMedia
from vltk.stages.task_times import inside_videos
from vltk.tasks import find_task
from vltk.tasks.candidates import ABSENT
from vltk.tasks.moments import nearest_span, span_scores, without_overlaps
from vltk.tasks.steps import in_order
from vltk.train.saved import Config, load_model

OWN = ["video-qa", "moments", "corpus-moments", "steps", "segmentation", "sentiment"]
SHARED = ["retrieval", "choices", "entailment", "captioning"]
ON_CPU = {"workers": 1, "device": "cpu", "precision": "fp32"}
SMALL = {"size": "tiny", "batch_size": 4, **ON_CPU}


@pytest.fixture(scope="module")
def films(videos, tmp_path_factory):
    """With a model for every task, and the held-out videos as a user's own files."""
    folder, dataset, features = (
        tmp_path_factory.mktemp("films"),
        Artifact.open(videos.dataset),
        videos.features,
    )
    settings = {"width": 32, "max_frames": 8, "contrastive_weight": 1, "matching_weight": 1}
    tasks = "+".join(OWN + SHARED)
    model = vltk.finetune(
        task=tasks, arch="hero", data=features, steps=10, settings=settings, output=folder / "model", **SMALL
    )
    (folder / "own").mkdir()
    files, lines = {}, dataset.table("subtitles").to_pylist()
    for row, data in (pair for shard in dataset.shards for pair in shard.members("mp4")):
        if row["split"] == "val":
            files[row["key"]] = file = folder / "own" / f"film{len(files)}.mp4"
            file.write_bytes(data)
            cues = (
                f"00:{line['start']:06.3f} --> 00:{line['end']:06.3f}\n{line['text']}"
                for line in lines
                if line["media"] == [row["key"]]
            )
            file.with_suffix(".vtt").write_text("\n\n".join(["WEBVTT", *cues]) + "\n")
    return SimpleNamespace(dataset=dataset, features=features, model=model, files=files, folder=folder)


def scored(films, task, model=None, **options):
    folder = vltk.evaluate(model or films.model, task=task, **options, **ON_CPU)
    report = json.loads((folder / "scores.json").read_text())
    return SimpleNamespace(
        folder=folder, rows=pq.read_table(folder / "predictions.parquet").to_pylist(), **report
    )


def in_use(films):
    system = load_model(films.model)
    return system, visual_source([Artifact.open(films.features)], system, 1)


@pytest.mark.parametrize("task", OWN + SHARED)
def test_score_agrees_with_eval(films, task):
    found = scored(films, task)
    assert found.scores and vltk.score(predictions=found.folder)["scores"] == found.scores
    assert ("t2i_median_rank" in found.scores) == (task == "retrieval")


@pytest.mark.parametrize(("task", "name"), [("moments", "SVMR"), ("corpus-moments", "VCMR")])
def test_moments_are_exported_as_tvrs_server_takes_them(films, task, name):
    found = scored(films, task)
    [file] = vltk.export(found.folder).iterdir()
    submission = json.loads(file.read_text())
    assert len(submission[name]) == 3 * len(submission["video2idx"]) == 3 * len(films.files)
    assert vltk.score(task, predictions=file, references=films.dataset.path)["scores"] == found.scores


def test_a_test_that_hides_its_videos_is_searched_among_those_of_its_split(films, monkeypatch):
    secret = [("moments", {"text": "the red star grows", "is_unplaced": True})]
    annotated = moving_shapes.annotated
    monkeypatch.setattr(moving_shapes, "annotated", lambda *film: annotated(*film)._replace(examples=secret))
    dataset = vltk.fetch("shapes-video", split="val", limit=3, workers=1)
    found = scored(films, "corpus-moments", data=dataset, split="val")
    assert not found.scores and found.protocol["videos"] == 3
    [file] = vltk.export(found.folder).iterdir()
    for row in json.loads(file.read_text())["VCMR"]:
        assert {span[0] for span in row["predictions"]} == {0, 1, 2}


@pytest.mark.parametrize("task", ["moments", "corpus-moments", "steps", "segmentation", "sentiment"])
def test_the_parts_of_a_batch_add_up_to_it(films, task):
    system, source = in_use(films)
    head, ids = system.task(task), image_ids([films.dataset])[0]
    examples = Examples.concat(
        [Examples.read_table(films.dataset, Artifact.open(films.features), head.table, ids)]
    )
    batch = TaskLoader(examples, source, CPU, task).batch(np.arange(7), Draws(0, 3), augment=True)
    parts = list(map(head, batch.split(2)))
    for name, whole in head(batch).items():
        if not whole.coupling:
            summed = parts[0][name] + parts[1][name]
            assert summed.count == whole.count
            torch.testing.assert_close(summed.total, whole.total, rtol=1e-4, atol=1e-4)


def batch_of(source, rows):
    """These columns, for examples of the videos whose numbers are `sample`."""
    table = pa.Table.from_pylist([row | {"samples": [row["sample"]], "image": row["sample"]} for row in rows])
    return TaskLoader(Examples(table), source, CPU).batch(np.arange(len(rows)), Draws(0, 0), augment=True)


def test_only_a_window_of_a_longer_video_meets_a_text_whose_moment_is_elsewhere(films):
    system, source = in_use(films)

    def negatives(*moments):
        rows = [dict(zip(("sample", "text", "start", "end"), one, strict=True)) for one in moments]
        return system.task("moments")(batch_of(source, rows))["span"].count - len(rows)

    assert negatives((0, "red", 0, 2), (1, "blue", 0, 2)) == 2
    assert negatives((0, "red", 0, 1), (0, "blue", 11, 12)) == 2
    assert negatives((0, "red", 0, 2), (0, "blue", 1, 2)) == 0
    assert negatives((0, "red", 0, 1), (0, "red", 11, 12)) == 0
    settings = {"width": 32, "max_frames": 12}  # which is all of a video
    model = vltk.finetune(
        task="moments", arch="hero", data=films.features, steps=1, settings=settings, **SMALL
    )
    source = visual_source([Artifact.open(films.features)], system := load_model(model), 1)
    assert negatives((0, "red", 0, 2), (1, "blue", 0, 2)) == 0


def test_a_question_teaches_any_of_its_answers(films):
    system, source = in_use(films)
    head = system.task("video-qa")

    def loss(*answers):
        return head(batch_of(source, [{"sample": 0, "question": "what?", "answers": answers}]))["answer"]

    alone, second = loss(head.labels[1]), loss("unheard of", head.labels[1])
    assert second.count == 1 and second.total == alone.total
    examples = Examples(pa.table({"answers": [["sofa", "couch"], ["couch"]]}))
    assert head.labels_of(examples, head.settings) == ["couch", "sofa"]


def test_ratings_are_judged_by_their_error_and_a_group_of_one_sign_keeps_its_polarity(films):
    head, ratings = in_use(films)[0].task("sentiment"), pa.table({"id": ["a", "b"], "score": [1.0, 5]})
    predictions = pa.table({"id": ["a", "b"], "prediction": [2.0, 3]})
    assert head.main_score(head.score(ratings, predictions)) == -1.5
    groups = scored(films, "sentiment", split="train", by="score").by["score"]["groups"]
    assert len(groups) > 1 and all("accuracy" in group["scores"] for group in groups)


def test_a_spans_score_is_the_sum_of_what_it_claims():
    layout = Layout([3, 5])
    seconds = np.stack([2.0 * layout.positions + 10, 2.0 * layout.positions + 12], 1)
    outputs = Stream(torch.randn(8, 3, generator=torch.Generator().manual_seed(0)), layout).with_marks(
        span=seconds
    )
    for own, scores, spans in zip(outputs.values.split([3, 5]), *span_scores(outputs), strict=True):
        expected = {
            (2 * first + 10, 2 * end + 10): float(own[first:end, 0].sum() + own[first, 1] + own[end - 1, 2])
            for first, end in combinations(range(len(own) + 1), 2)
        }
        found = {
            tuple(span): score
            for span, score in zip(spans.tolist(), scores.tolist(), strict=True)
            if score != ABSENT
        }
        assert found == pytest.approx(expected, abs=1e-5)
        targets = [spans[nearest_span(spans, *true)].tolist() for true in [(11.8, 16.3), (0, 1), (13, 13)]]
        assert targets == [[12, 16], [10, 12], [12, 14]]


def test_only_a_span_of_the_same_video_suppresses_another():
    found = np.array([[0, 0, 4, 9], [1, 0, 4, 8], [0, 0, 3, 7], [0, 2, 4, 6]])
    assert without_overlaps(found, 0.5, 10)[:, 3].tolist() == [9, 8, 6]


@pytest.mark.parametrize("seed", range(5))
def test_ordered_steps_have_the_best_total_and_medians_are_numpys(seed):
    rng = np.random.default_rng(seed)
    scores, ranks = rng.normal(size=(3, 7)), rng.integers(1, 30, 10 + seed)
    assert tuple(in_order(scores)) == max(
        combinations(range(7), 3), key=lambda at: scores[range(3), at].sum()
    )
    assert in_order(scores[:, :1]) == [0, 0, 0]
    assert estimate({"rank": median(ranks, ranks != 7)}, {}).scores["rank"] == np.median(ranks[ranks != 7])


def test_every_part_of_a_long_video_is_searched(films):
    found = scored(films, "moments", settings={"most_overlap": 0})
    bounds = np.array([span[:2] for row in found.rows for span in row["prediction"]])
    assert (bounds.min(), bounds.max()) == (0, 12)
    assert {len(row["prediction"]) for row in scored(films, "segmentation").rows} == {12}


def test_a_corpus_search_finds_in_each_video_what_a_search_of_that_video_does(films):
    system, source = in_use(films)
    head, texts = system.task("corpus-moments"), ["the red star grows", "the blue circle moves left"]
    with torch.no_grad():
        windows = head.windows(source, np.arange(4))
        among_all = head.best_spans(texts, windows, [np.arange(2)] * len(windows))
        alone = head.best_spans(texts, *head.own_windows(source, [3, 1]))
    for video, everywhere, own in zip([3, 1], among_all, alone, strict=True):
        np.testing.assert_allclose(everywhere[everywhere[:, 0] == video][0, 1:], own[0, 1:], atol=1e-3)
    few = scored(films, "corpus-moments", settings={"shortlist": 1})
    assert {len({span["video"] for span in row["prediction"]}) for row in few.rows} == {1}


def test_shuffled_frames_are_the_same_frames_at_the_same_times(films):
    _, source = in_use(films)
    clips = Clips.along(source, np.array([0, 5]))
    plain = clips.load(np.arange(4))
    source.shuffles_frames = True
    shuffled, alone = clips.load(np.arange(4)), clips.load(np.array([3]))
    assert torch.equal(plain["times"].values, shuffled["times"].values)
    assert torch.equal(shuffled["features"].values[-8:], alone["features"].values)
    for before, after in zip(
        plain["features"].values.split(8), shuffled["features"].values.split(8), strict=True
    ):
        assert before.tolist() != after.tolist() and sorted(before.tolist()) == sorted(after.tolist())

    baseline = scored(films, "moments", shuffle_frames=True)
    assert baseline.protocol["shuffled_frames"] and baseline.rows != scored(films, "moments").rows
    with pytest.raises(UsageError, match="baseline"):
        vltk.export(baseline.folder)


def test_a_file_gets_the_answer_that_eval_gives(films):
    ask, (key, file) = vltk.Predictor(films.model, **ON_CPU), next(iter(films.files.items()))
    for task, table in [("moments", "moments"), ("steps", "steps"), ("sentiment", "sentiment")]:
        row = next(row for row in films.dataset.table(table).to_pylist() if row["media"] == [key])
        expected = next(one["prediction"] for one in scored(films, task).rows if one["id"] == row["id"])
        [found] = ask(file, task=task, text=row.get("text") or (), choices=row.get("labels", ()))
        np.testing.assert_allclose(np.ravel(found["prediction"])[:6], np.ravel(expected)[:6], atol=0.02)
    [[time]] = (row["prediction"] for row in ask(file, task="steps", choices=["the red star grows"]))
    assert 0 < time < 12
    [found] = ask(list(films.files.values())[:2], task="corpus-moments", text="the red star grows")
    assert {span["video"] for span in found["prediction"]} == set(found["photos"])

    (broken := films.folder / "broken.mp4").write_text("<html>")
    with pytest.raises(VltkError, match=r"broken\.mp4 cannot be read as a video"):
        ask(broken, task="segmentation")
    with pytest.raises(UsageError, match="is not a video"):
        ask([file, "photo.jpg"], task="segmentation")


def test_the_command_prints_a_span(films, vltk):
    file = next(iter(films.files.values()))
    printed = vltk("predict", films.model, file, "--task", "moments", "--text", "the red star grows").stdout
    start, end = map(float, printed.split(","))
    assert 0 <= start < end <= 12


def test_search_gives_spans_that_are_seen_and_lines_that_are_said(films):
    stored = vltk.extract(films.features, features="embedding", model=films.model, fps=0.25, **ON_CPU)
    lines = films.dataset.table("subtitles").to_pylist()
    name = lines[0]["text"].split()[2].rstrip(",")
    found = vltk.search(stored, text=[f"{name.upper()} comes!", name[:-1]], top=100, **ON_CPU)
    said = [row for row in found if row["found_in"] == "subtitles"]
    assert found[0] == said[0] and {row["query"] for row in said} == {f"{name.upper()} comes!"}
    assert sorted((row["key"], row["start"], row["end"], row["subtitle"]) for row in said) == sorted(
        (line["media"][0], line["start"], line["end"], line["text"]) for line in lines if name in line["text"]
    )
    seen = [row for row in found if row["query"] == name[:-1]]
    assert sorted((row["start"], row["end"]) for row in seen) == sorted([(0, 4), (4, 8), (8, 12)] * 20)

    system, source = in_use(films)
    sample = source.samples.columns["key"].to_pylist().index(seen[0]["key"])
    ranker = system.task("retrieval").ranker(Clips.along(source, np.array([sample]), 4))
    with torch.no_grad():
        cosines = F.normalize(ranker.text_vectors([name[:-1]])) @ ranker.image_vectors(np.arange(3)).T
    assert float(cosines[0, int(seen[0]["start"]) // 4]) == pytest.approx(seen[0]["score"], abs=2e-3)

    sharpened = vltk.search(stored, text="a star", top=30, rerank=films.model, **ON_CPU)
    assert len({row["end"] - row["start"] for row in sharpened}) > 1
    assert len(vltk.search(stored, text="a ring", top=120, rerank=films.model, **ON_CPU)) == 120


def test_an_image_dual_encoder_sees_the_mean_of_a_videos_frames(films):
    photos = vltk.fetch("shapes", limit=4, workers=1)
    model = vltk.pretrain(photos, arch="clip", steps=1, **SMALL)
    plain, shuffled = (
        scored(films, "retrieval", model, data=films.dataset.path, shuffle_frames=on) for on in (False, True)
    )
    assert plain.scores == shuffled.scores and "t2i_median_rank" in plain.scores
    assert "recall" in scored(films, "steps", model, data=films.dataset.path).scores

    system, file = load_model(model), next(iter(films.files.values()))
    frames = [
        system.fit_image(frame.pixels) for frame in sample_frames(file, 8, short_side=system.decoded_size)
    ]
    with torch.no_grad():
        each = system.image_vectors(
            system.encode_images(cut_into_patches(frames, system.preset.patch_size, CPU))
        )
        text = system.text_vectors(system.encode_text(system.tokenizer.encode(["a red star"], 20)))
    [found] = vltk.predict(model, file, text="a red star", **ON_CPU)
    assert found["prediction"] == pytest.approx(float(text[0] @ F.normalize(each.mean(0), dim=0)), abs=1e-3)

    stored = vltk.extract(films.dataset.path, features="embedding", model=model, **ON_CPU)
    reranked = vltk.search(stored, text="a ring", rerank=model, **ON_CPU)
    assert [(row["key"], row["start"]) for row in reranked[:3]] == [
        (row["key"], row["start"]) for row in vltk.search(stored, text="a ring", top=3, **ON_CPU)
    ]


def own_rows(films, tmp_path, task, text, **options):
    shutil.copytree(films.folder / "own", tmp_path / "own", dirs_exist_ok=True)
    (tmp_path / "own" / "rows.csv").write_text(text)
    return Artifact.open(vltk.fetch(tmp_path / "own" / "rows.csv", task=task, workers=1, **options))


def test_a_moments_times_are_its_own_however_they_are_written(films, tmp_path):
    rows = (
        "Video ID;Query;Start Time;End Time\nfilm0;it grows;0:02;4,5\nfilm1.mp4;it falls;3;6\nfilm1;no;5;2\n"
    )
    dataset = own_rows(films, tmp_path, "moments", rows)
    assert dataset.table("moments", ["text", "start", "end"]) == pa.table(
        {"text": ["it grows", "it falls"], "start": [2.0, 3], "end": [4.5, 6]}
    )
    assert dataset.stored(["duration"])["duration"].to_pylist() == [12, 12]
    assert len(dataset.table("subtitles")) == 6


def test_the_times_of_other_rows_cut_clips(films, tmp_path):
    rows = "file,start,end,question,answer\nfilm0.mp4,0,4,what?,grow\nfilm0.mp4,4,10,what?,shrink\n"
    dataset = own_rows(films, tmp_path, "vqa", rows)
    seconds = dict(zip(*dataset.stored(["key", "duration"]).to_pydict().values(), strict=True))
    found = {row["answers"][0]: seconds[row["media"][0]] for row in dataset.table("qa").to_pylist()}
    assert found == pytest.approx({"grow": 4, "shrink": 6}, abs=0.2)


STEPS = "video,labels,steps,starts,ends"


@pytest.mark.parametrize("task", ["steps", "segmentation"])
def test_the_times_of_steps_cut_no_clip(films, tmp_path, task):
    rows = f"{STEPS}\nfilm0,cut|fry,0|1,0|5,5|13\nfilm1,cut|fry,1,4,7\nfilm1,cut|fry,0,7,4\n"
    dataset = own_rows(films, tmp_path, task, rows)
    assert dataset.table("steps", ["starts", "ends"]).to_pydict() == {
        "starts": [[0, 5], [4]],
        "ends": [[5, 13], [7]],
    }
    assert dataset.stored(["duration"])["duration"].to_pylist() == [12, 12]
    assert dataset.manifest.counts["failures"] == {"bad_row": 1}
    assert scored(films, task, data=dataset.path, split="train+val").protocol["examples"] == 2


def test_steps_are_in_a_clip_only_if_its_columns_are_named(films, tmp_path):
    rows = f"{STEPS},start,end\nfilm0,cut|fry,1,1,2,4,10\n"
    with pytest.raises(UsageError, match="a step's or a clip's"):
        own_rows(films, tmp_path, "steps", rows)
    with pytest.raises(UsageError, match="cannot bound a clip"):
        own_rows(films, tmp_path, "steps", rows, start_column="starts", end_column="ends")
    dataset = own_rows(films, tmp_path, "steps", rows, start_column="start", end_column="end")
    assert dataset.stored(["duration"])["duration"].to_pylist() == pytest.approx([6], abs=0.2)
    assert dataset.table("steps")["starts"].to_pylist() == [[1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("video,label,start,end\nfilm0,cut,0,5\n", "with video, labels, steps, starts, ends"),
        (f"{STEPS}\nfilm0,cut|fry,0,0,5\nfilm0,cut|fry,1,5,9\n", "all of a video's in one row"),
    ],
)
def test_a_row_for_each_step_is_refused_before_anything_is_fetched(films, tmp_path, rows, message, capsys):
    with pytest.raises(VltkError, match=message):
        own_rows(films, tmp_path, "segmentation", rows)
    with pytest.raises(VltkError, match=message):
        vltk.finetune(films.model, task="segmentation", data=tmp_path / "own" / "rows.csv", **ON_CPU)
    assert "Fetching" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("moments", "video,text,start,end\nfilm0,it grows,1,13\nfilm1,it falls,2000,5000\n"),
        ("choices", "video,question,choices,answer,start,end\nfilm0,so?,x|y,x,,\nfilm1,so?,x|y,x,0,150\n"),
        ("steps", f"{STEPS}\nfilm0,cut,0,1,13\nfilm1,cut,0|0,1|12,2|13\n"),
    ],
)
def test_times_outside_a_video_are_not_trained_on(films, tmp_path, task, rows, capsys):
    dataset, table = own_rows(films, tmp_path, task, rows), find_task(task).table
    with pytest.raises(
        VltkError, match=r"1 of 2 examples lie outside their videos.*'2', whose video lasts 12 s"
    ):
        vltk.finetune(films.model, task=task, data=dataset.path, **ON_CPU)
    assert inside_videos(Examples(dataset.table(table)), dataset, table)["id"].tolist() == ["1"]
    assert "They are left out" in capsys.readouterr().err


def test_a_stored_step_that_ends_before_it_starts_is_refused():
    rows = pa.table({"id": ["a"], "labels": [["cut"]], "steps": [[0]], "starts": [[5.0]], "ends": [[2.0]]})
    with pytest.raises(VltkError, match="a step's start must not follow its end"):
        find_task("steps").choose(rows, None, training=True)


@pytest.mark.parametrize(("language", "lines"), [("de", ["rot"]), ("none", [])])
def test_a_model_is_given_the_subtitles_that_its_data_had(films, tmp_path, language, lines):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "film0.de.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nrot\n")
    rows = "video,score,split\nfilm0,1,train\nfilm0,2,train\nfilm1,2,val\n"
    dataset = own_rows(films, tmp_path, "sentiment", rows, subtitles=language)
    model = vltk.finetune(films.model, task="sentiment", data=dataset.path, steps=1, **ON_CPU)
    used = ModelInUse.open(model, **ON_CPU)
    with RawMedia(used.trained, used.system, used.hardware).opened([tmp_path / "own" / "film0.mp4"]) as given:
        assert given.source.subtitles.texts_of(np.arange(1)) == lines
    source = source_for(
        used.trained, Config.read(model), tmp_path / "own" / "rows.csv", False, "sentiment", workers=1
    )
    assert Subtitles([source]).texts_of(np.arange(1)) == lines
