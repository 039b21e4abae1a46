"""`vltk score` on files as they are published, and the submissions of `vltk export` read back by it."""

import io
import json
import subprocess
import sys

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources import published
from tests.sources.published import UNIT, lines, write
from vltk import Artifact, VltkError, export, fetch, score
from vltk.metrics.examples import Paired
from vltk.stages.export.leaderboards import WRITERS, Origin
from vltk.store.names import PREDICTIONS, SCORES, SCORES_FILES
from vltk.store.output import Output

QA = 'id,answer\n1,Red\n2,two\n3,"cat, dog"\n4,NA\n'


@pytest.fixture
def scored(tmp_path):
    def scored(task, predictions, references, **options):
        write(tmp_path / "given", predictions | references)
        [path], paths = ([tmp_path / "given" / name for name in files] for files in (predictions, references))
        return score(task, predictions=path, references=paths, **options)

    return scored


@pytest.mark.parametrize(
    "predictions",
    [
        {"p.csv": "1,red\n2,2\n3,cat dog\n4,no\n"},
        {"p.csv": '\ufeffMy run\r\n\r\nAnswer;Question ID\r\nred;1\r\n2;2\r\n"cat, dog";3\r\n;4\r\n;\r\n'},
        {"p.tsv": "index\tprediction\n4\tno\n3\tcat, dog\n2\t2\n1\tred"},
        {"p.json": {"1": "red", "2": 2, "3": "cat dog", "4": "no"}},
        {
            "p.jsonl": lines(
                {"question_id": n + 1.0, "answer": a} for n, a in enumerate(["red", "2", "cat dog", ""])
            )
        },
    ],
)
def test_any_table_of_predictions_gives_the_same(scored, predictions):
    assert scored("vqa", predictions, {"r.csv": QA})["scores"] == {"accuracy": 75}


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ({"p.json": '{"1": "a", "1": "b"}'}, "more than once"),
        ({"p.json": '[{"id": 1, "answer": NaN}]'}, "NaN"),
        ({"p.json": '[{"id": 1, "answer": "a"}'}, "cannot be read as the predictions of vqa"),
        ({"p.json": [{"id": 1, "guess": "a"}]}, "needs a column prediction or answer"),
        ({"p.json": ""}, "has no rows"),
        ({"p.csv": "1,red\n3,cat, dog\n"}, "the row of '3' has 3 cells"),
        ({"p.csv": "1,café".encode("latin-1")}, "not UTF-8"),
        ({"p.csv": "1,red\n"}, r"3 examples \('2', '3', '4'\) are without a prediction.*--partial"),
        ({"p.txt": "a\nb\nc\nd\n"}, "has no ids"),
    ],
)
def test_a_bad_file_is_explained(scored, predictions, message):
    with pytest.raises(VltkError, match=message):
        scored("vqa", predictions, {"r.csv": QA})


def test_a_mistyped_folder_is_named(tmp_path):
    with pytest.raises(VltkError, match="scroes does not exist"):
        score(predictions=tmp_path / "scroes")


def test_a_part_is_scored_only_on_request_and_says_so(test_data, tmp_path):
    path = test_data / "coco-mini/annotations/captions_val2017.json"
    captions = {row["image_id"]: row["caption"] for row in json.loads(path.read_bytes())["annotations"]}
    write(
        tmp_path,
        {"r.json": [{"image_id": id_, "caption": captions[id_], "id": 0} for id_ in list(captions)[:5]]},
    )
    report = score("captioning", predictions=tmp_path / "r.json", references=path, partial=True)
    assert (report["scores"]["bleu4"], report["protocol"]["examples"]) == (100, 5)
    assert report["protocol"]["partial"] == f"only those predicted, of {len(captions)} examples"


def test_lines_keep_their_places(scored):
    references = {"r.de": "Ein Hund läuft nach Hause.\nNein.\n\n"}
    report = scored("translation", {"p.txt": "ein hund läuft nach hause .\n\n"}, references)
    assert (report["scores"]["bleu4"], report["protocol"]["language"]) == (71.65, "de")  # exp(1 - 8 / 6)
    with pytest.raises(VltkError, match="1 lines for 2 references"):
        scored("translation", {"p.txt": "ein hund\n"}, references)


def test_the_catalogues_readers_serve_without_pictures(scored):
    references = _only(published.refcoco("refcoco", "unc"), "refcoco.zip")
    assert scored("referring", {"p.json": {"2": UNIT}}, references, split="testA")["scores"] == {
        "accuracy": 100
    }
    with pytest.raises(VltkError, match="choose one with --split"):
        scored("referring", {"p.json": {"2": UNIT}}, references)

    boxes = {f"{photo}-0-{at}": [UNIT] for photo in (5, 6) for at in (0, 1)}
    report = scored("grounding", {"p.json": boxes}, _only(published.entities(), "val.txt", "annotations.zip"))
    assert (report["scores"]["r1"], report["protocol"]["without_answers"]) == (100, 2)

    report = scored("captioning", {"p.json": {"2": "a 2"}}, published.karpathy(), split="test")
    assert report["scores"]["bleu2"] == 100

    ranks = {"p.json": [{"image_id": 4, "round_id": 1, "ranks": [1, 2]}]}
    found = scored("dialogue", ranks, _only(published.visdial(), "1.0_val.zip", "annotations.json"))["scores"]
    assert (found["mrr"], found["ndcg"]) == (50, 85.97)


def _mosi():
    with h5py.File(file := io.BytesIO(), "w") as stored:
        stored["name/data/WKA5OygbEKI/features"] = [[2.0], [-1.0]]
        stored["name/data/WKA5OygbEKI/intervals"] = [[0.0, 1.0], [1.0, 2.0]]
    return {"CMU_MOSI_Opinion_Labels.csd": file.getvalue()}


def _only(files, *endings):
    return {name: content for name, content in files.items() if name.endswith(endings)}


TVQA = {f"a{at}": "x" for at in range(5)} | {"q": "?", "ts": "NaN-NaN", "answer_idx": 3, "vid_name": "v"}
VIOLIN = {"c": {"file": "c", "split": "validate", "sub": [], "statement": [["Yes.", "No."]]}}
CLIP = {"vid_name": "v", "ts": [0, 2], "clip_id": 7, "descs": [{"desc": "A cat"}, {"desc": "A dog"}]}
SENTENCES = [{"video_id": f"video{number}", "caption": "a dog"} for number in (0, 7010)]
COOKED = {
    "subset": "validation",
    "recipe_type": 1,
    "annotations": [{"id": 0, "segment": [1, 5], "sentence": "a dog"}],
}
CROSSTASK = {
    "tasks_primary.txt": "11\nMake Tea\nhttp://x\n3\nboil,pour,stir\n",
    "videos.csv": "11,c,u\n",
    "videos_val.csv": "11,c,u\n",
    "annotations/11_c.csv": "1,0,1\n3,4,6\n",
}
CREPE = {"filename": "1.jpg", "caption": "a dog", "negative_caption": "a cat"}
WINOGROUND = {"id": 0, "image_0": "a", "image_1": "b", "caption_0": "a", "caption_1": "b"}
# Each has a task, its files, their split, predictions of which half are right, and the score that says so.
HALF_RIGHT = {
    "snli-ve": (
        "entailment",
        _only(published.snli_ve(), "dev.jsonl.gz"),
        None,
        {"5n": "neutral", "6n": "no"},
        "accuracy",
    ),
    "violin": (
        "entailment",
        {"violin_annotation.json": VIOLIN},
        "val",
        {"c-0-true": "true", "c-0-false": "true"},
        "accuracy",
    ),
    "tvqa": (
        "choices",
        {"tvqa_val.jsonl": lines(TVQA | {"qid": at} for at in (1, 2))},
        None,
        {"1": 3, "2": 0},
        "accuracy",
    ),
    "textcaps": (
        "captioning",
        _only(published.textcaps(), "val.json"),
        None,
        {f"{5:016x}": "a 5", f"{6:016x}": "no no"},
        "bleu1",
    ),
    "msrvtt": (
        "captioning",
        {"MSRVTT_data.json": {"sentences": SENTENCES}},
        "test",
        {"video7010": "a cow"},
        "bleu1",
    ),
    "youcook2": (
        "captioning",
        {"youcookii_annotations_trainval.json": {"database": {"v": COOKED}}},
        "val",
        {"v_0": "a cow"},
        "bleu1",
    ),
    "tvc": ("captioning", {"tvc_val_release.jsonl": lines([CLIP])}, None, {"7": "a cow"}, "bleu1"),
    "crosstask": (
        "steps",
        {"crosstask_release.zip": published.zipped(CROSSTASK)},
        "val",
        {"11_c": [0, 2, 3]},
        "recall",
    ),
    "mosi": ("sentiment", _mosi(), "val", {f"WKA5OygbEKI[{at}]": 1 for at in (0, 1)}, "accuracy"),
    "sugarcrepe": (
        "foils",
        {"swap_obj.json": {"0": CREPE, "1": CREPE}},
        None,
        {"0": [2, 1], "1": [1, 1]},
        "accuracy",
    ),
    "winoground": (
        "foils",
        {"examples.jsonl": lines([WINOGROUND, WINOGROUND | {"id": 1}])},
        None,
        {"0": [2, 1, 1, 2], "1": [2, 1, 3, 4]},
        "group",
    ),
}


@pytest.mark.parametrize("name", HALF_RIGHT)
def test_official_files(scored, name):
    task, files, split, predictions, measure = HALF_RIGHT[name]
    assert scored(task, {"p.json": predictions}, files, split=split)["scores"][measure] == 50


def test_vqa_s_real_annotations_of_one_image_have_no_interval(scored, test_data):
    document = json.loads(
        (test_data / "annotations/vqa-v2/v2_mscoco_train2014_annotations.json").read_bytes()
    )
    results = {"p.json": {row["question_id"]: "net" for row in document["annotations"]}}
    assert scored("vqa", results, {"r.json": document})["scores"] == {"accuracy": 33.33}
    document["annotations"] = [row | {"image_id": 458752} for row in document["annotations"]]
    assert scored("vqa", results, {"r.json": document})["protocol"]["intervals"] == {}


def test_gqa_s_real_questions(scored, test_data):
    questions = json.loads((test_data / "annotations/gqa/questions.json").read_bytes())
    results = [{"questionId": id_, "prediction": row["answer"]} for id_, row in questions.items()]
    results[0]["prediction"] += "s"
    found = scored("gqa", {"p.json": results}, {"r.json": questions})["scores"]
    assert found["accuracy"] == round(100 - 100 / len(results), 2)


def test_visual7w_s_positions_are_those_of_its_fetched_table(scored, tmp_path):
    files = published.visual7w("telling")
    dataset = fetch("visual7w", from_=write(tmp_path / "own", files), split="test", workers=1)
    right = {
        row["id"]: row["choices"].index("Ann.") for row in Artifact.open(dataset).table("choices").to_pylist()
    }
    found = scored("choices", {"p.json": right}, _only(files, "telling.zip"), split="test")
    assert found["scores"] == {"accuracy": 100}


def test_real_annotations_under_any_name(scored, test_data):
    real = test_data / "annotations"
    rows = list(map(json.loads, (real / "tvr/tvr_val_release.jsonl").read_text().splitlines()))
    results = [{"desc_id": row["desc_id"], "predictions": [[0, *row["ts"], 1]]} for row in rows]
    submission = {"p.json": {"video2idx": {rows[0]["vid_name"]: 0}, "SVMR": results, "VCMR": results}}
    assert scored("moments", submission, {"r.jsonl": lines(rows)})["scores"]["r1_iou70"] == 100
    share = sum(row["vid_name"] == rows[0]["vid_name"] for row in rows) / len(rows)
    found = scored("corpus-moments", submission, {"r.jsonl": lines(rows)})["scores"]
    assert found["r1_iou70"] == round(100 * share, 2) < 50

    videos = json.loads((real / "coin/COIN.json").read_bytes())["database"]
    nothing = {
        name: [""] * int(video["duration"] + 1)
        for name, video in videos.items()
        if video["subset"] == "testing"
    }
    found = scored("segmentation", {"p.json": nothing}, {"COIN.json": {"database": videos}}, split="test")[
        "scores"
    ]
    assert found["accuracy"] == found["all_background"] > found["accuracy_in_steps"] == 0


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a/dev.tsv", 'gj\t1\t\tHe "said.\ngj\t0\t*\tSaid he the.\n', {"mcc": 100, "accuracy": 100}),
        ("a/dev.tsv", 'Quality\t#1 ID\t#1 String\n1\t7\t"So\n1\t8\tNo"\n', {"accuracy": 50, "f1": 66.67}),
        ("QQP/dev.tsv", "id\tqid1\tis_duplicate\n70\t1\t1\n90\t2\t0\n", {"accuracy": 100, "f1": 100}),
        ("SST-2/dev.tsv", "sentence\tlabel\nfine \t1\nbad \t1\n", {"accuracy": 50}),
    ],
)
def test_glue(scored, name, text, expected):
    assert scored("glue", {"p.tsv": "index\tprediction\n0\t1\n1\t0\n"}, {name: text})["scores"] == expected


def submission(task, predicted, dataset="", **columns):
    name, text = WRITERS[task](Paired(pa.table(columns), predicted), Origin(dataset, "val"))
    return {name: text}


def test_room_to_room(tmp_path):
    places = [
        {"image_id": name, "included": True, "pose": [0, 0, 0, 4 * at, *[0] * 12]}
        | {"unobstructed": [abs(at - other) == 1 for other in range(3)]}
        for at, name in enumerate("abc")
    ]
    paths = [{"path_id": 7, "scan": "s", "path": list("abc"), "instructions": ["Go.", "Walk."]}]
    walks = submission("navigation", [list("ababc"), list("ab")], id=["7_0", "7_1"])
    write(tmp_path, {"connectivity/s_connectivity.json": places, "R2R_val.json": paths} | walks)
    references = [tmp_path / "R2R_val.json", tmp_path / "connectivity"]
    found = score("navigation", predictions=tmp_path / "r2r_val.json", references=references)["scores"]
    assert (found["success_rate"], found["spl"], found["error"]) == (50, 25, 2)


def test_submissions_have_the_official_forms(scored):
    def parsed(files):
        return json.loads(*files.values())

    assert parsed(submission("vqa", ["2"], id=["17"])) == [{"question_id": 17, "answer": "2"}]
    assert parsed(submission("gqa", ["2"], id=["17"])) == [{"questionId": "17", "prediction": "2"}]
    assert parsed(submission("captioning", ["a"], "nocaps", id=["0"])) == [{"image_id": 0, "caption": "a"}]
    clip = submission("captioning", ["a"], "tvc", id=["3"], group=["v"], span=[[1.5, 2.0]])
    assert parsed(clip) == {"vid_name": "v", "clip_id": 3, "ts": [1.5, 2], "descs": [{"desc": "a"}]}
    ranks = submission("dialogue", [[[], [0.2, 0.1, 0.7]]], id=["4"], options=[[[], list("abc")]])
    assert parsed(ranks) == [{"image_id": 4, "round_id": 2, "ranks": [2, 3, 1]}]
    texts = submission("translation", ["zehn", "neun\nb"], id=["val-10-de", "val-9-de"], language=["de"] * 2)
    assert texts == {"val.de": "neun b\nzehn"}
    assert submission("glue", ["1"], id=["0"], subset=["sst2"]) == {"SST-2.tsv": "index\tprediction\n0\t1"}
    window = {"video": "b", "start": 1, "end": 2, "score": 3}
    assert parsed(submission("corpus-moments", [[window]], id=["5"], text=["t"], media=[[]])) == {
        "video2idx": {"b": 0},
        "VCMR": [{"desc_id": 5, "desc": "t", "predictions": [[0, 1, 2, 3]]}],
    }

    row = [0, 1, 0, 0, *[1, 0, 0, 0], *[0, 0, 1, 0], *[0.25] * 8]
    truth = {"annot_id": "val-0", "img_id": "i", "answer_label": 1, "rationale_label": 2}
    truth |= {name: [["a", [0]]] * 4 for name in ("answer_choices", "rationale_choices")}
    report = scored("vcr", submission("vcr", [row], id=["val-0"]), {"val.jsonl": lines([truth])})
    assert report["scores"]["q_ar"] == 100


def evaluated(dataset, task, split, predictions):
    """A scores artifact, with no model to run."""
    out = Output("scores", "scores", {"predictions": predictions}, [Artifact.open(dataset)])
    with out.writing():
        pq.write_table(
            pa.table({"id": list(predictions), "prediction": list(predictions.values())}),
            out.path / PREDICTIONS,
        )
        (out.path / SCORES).write_text(json.dumps({"task": task, "scores": {}, "protocol": {"split": split}}))
        return out.finish({}, files=SCORES_FILES)


def test_export_refuses_a_split_that_is_not_the_official_one(tmp_path):
    own = write(tmp_path / "own", published.nlvr2())
    dataset = fetch("nlvr2", from_=own, split="dev", workers=1)
    whole = evaluated(dataset, "nlvr2", "dev", {"dev-3-0-0": "true", "dev-3-0-1": "true"})
    for scores, message in [
        (whole, "nlvr2 has 6,982 examples in dev"),
        (evaluated(dataset, "nlvr2", "dev", {"dev-3-0-0": "true"}), "Only 1 of the 2 examples"),
        (evaluated(dataset, "nlvr2", "dev", {"dev-9-0-0": "true"}), "for no example"),
        (evaluated(dataset, "entailment", "dev", {}), "has no submission file"),
    ]:
        with pytest.raises(VltkError, match=message):
            export(scores)
    [file] = export(whole, partial=True).iterdir()
    assert file.read_text() == "dev-3-0-0,True\ndev-3-0-1,True\n"
    official = score("nlvr2", predictions=file.parent, references=own / "nlvr2/dev.json")["scores"]
    assert official == score(predictions=whole)["scores"] == {"accuracy": 50, "consistency": 50}


def test_captions_leave_under_their_sources_ids_and_torch_stays_out(tmp_path, test_data, vltk):
    coco = test_data / "coco-mini"
    dataset = fetch("coco", from_=coco, split="val", workers=1)
    captions = {
        row["media"][0]: row["caption"] for row in Artifact.open(dataset).table("captions").to_pylist()
    }
    scores = evaluated(dataset, "captioning", "val", captions)
    folder = vltk("export", "-o", tmp_path / "out", piped=f"{scores}\n").stdout.strip()
    assert export(scores, output=folder) == tmp_path / "out"

    arguments = ["score", "--task", "captioning", "--predictions", f"{folder}/captions_val_vltk_results.json"]
    arguments += ["--references", coco / "annotations/captions_val2017.json"]
    command = [sys.executable, "-X", "importtime", "-m", "vltk", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pyarrow" in done.stderr
    assert " torch" not in done.stderr
    report = json.loads(done.stdout)
    assert report["scores"]["bleu4"] == 100
    assert report["scores"] == score(predictions=scores)["scores"]
    assert "95% interval" in vltk(*arguments).stdout


def test_a_setting_may_have_spaces_around_its_equals_sign(vltk, tmp_path):
    (file := tmp_path / "captions.csv").write_text("id,caption\n1,a dog runs\n2,a cat sits\n")
    arguments = ["--task", "captioning", "--predictions", file, "--references", file, "--json"]
    report = json.loads(vltk("score", *arguments, "--set", "tokenised = true").stdout)
    assert report["protocol"]["scoring"] == {"tokenised": True}


def test_export_refuses_a_dataset_that_was_cut_short(test_data):
    dataset = fetch("coco", from_=test_data / "coco-mini", split="val", limit=2, workers=1)
    keys = Artifact.open(dataset).stored(["key"])["key"].to_pylist()
    with pytest.raises(VltkError, match="was fetched with --limit"):
        export(evaluated(dataset, "captioning", "val", dict.fromkeys(keys, "a dog")))


def test_bertscore_takes_the_best_reference(scored):
    predictions = {"p.json": {"a": "A dog runs.", "b": ""}}
    references = {"r.json": {"a": ["Stocks fell.", "A dog runs."], "b": ["A cat."]}}
    report = scored(
        "captioning", predictions, references, bertscore="sentence-transformers/all-MiniLM-L6-v2:2"
    )
    assert report["scores"]["bertscore_f"] == 50
    assert "layer 2" in report["protocol"]["bertscore"]


def test_bertscore_is_the_greedy_match_of_each_pair_alone(test_data):
    import torch
    from transformers import AutoModel, AutoTokenizer

    from vltk.stages.score.bertscore import bertscore

    name, folder = "sentence-transformers/all-MiniLM-L6-v2", test_data / "scorers/bertscore"
    texts, truths = ((folder / file).read_text().splitlines() for file in ("hyps.txt", "refs.txt"))
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    @torch.no_grad()
    def states(text):
        return model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[2][0]

    cosines = [
        torch.cosine_similarity(states(a)[:, None], states(b), -1) for a, b in zip(texts, truths, strict=True)
    ]
    sides = torch.tensor([[one[1:-1].amax(1).mean(), one[:, 1:-1].amax(0).mean()] for one in cosines])
    expected = [*sides.mean(0).tolist(), (2 * sides.prod(1) / sides.sum(1)).mean().item()]
    found = bertscore(f"{name}:2", texts, [[text] for text in truths]).scores
    assert [value / 100 for value in found.values()] == pytest.approx(expected, abs=1e-5)


def test_a_dialogue_with_an_id_is_not_known_by_its_image(scored):
    row = {
        "id": "d1",
        "image": "a.jpg",
        "questions": ["who?"],
        "options": [["me", "you"]],
        "true_options": [1],
    }
    report = scored("dialogue", {"p.json": [{"id": "d1", "prediction": [[0, 1]]}]}, {"r.jsonl": lines([row])})
    assert report["scores"]["r1"] == 100
