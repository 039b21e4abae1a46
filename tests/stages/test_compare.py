import csv
import json
import shutil
import signal
import subprocess
import time
from statistics import fmean

import pytest
from pytest import approx

from tests.conftest import VLTK
from tests.convert import published
from vltk.errors import UsageError, VltkError
from vltk.metrics.scales import is_higher_better
from vltk.stages.compare import compare
from vltk.stages.compare.variants import variants_of
from vltk.stages.distil import distil
from vltk.stages.evaluate import beside, evaluate
from vltk.stages.export import export
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.finetune import finetune
from vltk.stages.import_model import import_model
from vltk.stages.inspect import inspect
from vltk.stages.pretrain import pretrain
from vltk.stages.verify import verify
from vltk.store import workspace as home
from vltk.store.artifact import Artifact
from vltk.store.parquet import read_parquet

NARROW = {"width": 32, "layers": 1}
QUICK = {"size": "tiny", "batch_size": 16, "settings": NARROW, "workers": 1}
FORMULA = "=cmd<b>$x$"
# It learns nothing at that rate.
ABLATION = {"arch": "visualbert", "variants": {"full": {}, FORMULA: {"learning_rate": 1e-9}}}
ABLATION |= {"steps": 6, "seeds": 2} | QUICK


def summary(path):
    return json.loads((path / "comparison.json").read_text())


def runs_in(path, kind):
    return {
        row["name"]: [(path / run[kind]).resolve() for run in row["runs"]]
        for row in summary(path)["variants"]
    }


def kinds():
    return [one.kind for one in home.artifacts()]


@pytest.fixture(scope="module")
def ablation(shapes, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLTK_HOME", str(tmp_path_factory.mktemp("ablation")))
        return compare(shapes.features, **ABLATION)


@pytest.fixture
def in_its_workspace(ablation, monkeypatch):
    monkeypatch.setenv("VLTK_HOME", str(ablation.parent))


def test_its_runs_are_those_of_the_plain_stages(shapes, ablation, in_its_workspace):
    plain = [
        evaluate(pretrain(shapes.features, arch="visualbert", steps=6, seed=seed, **QUICK)) for seed in (0, 1)
    ]
    assert runs_in(ablation, "scores")["full"] == plain
    found = summary(ablation)
    row = next(row for row in found["variants"] if row["name"] == "full")
    reports = [json.loads((one / "scores.json").read_text()) for one in plain]
    assert row["score"] == approx(fmean(one["scores"]["rsum"] for one in reports), abs=0.01)
    assert row["interval"][0] < row["score"] < row["interval"][1]
    assert (found["measure"], row["steps"], row["examples_seen"], found["notes"]) == ("rsum", 6, 96, [])
    assert [one["verdict"] for one in found["differences"]] == ["noise"]


def test_it_is_an_artifact_in_whose_files_a_name_stays_text(ablation, tmp_path):
    assert verify(ablation) == []
    assert inspect(ablation)["counts"] == {"variants": 2, "runs": 4}
    assert inspect(ablation)["scores"].keys() == {"full", FORMULA}
    with (ablation / "variants.csv").open(encoding="utf-8-sig") as file:
        assert {row["variant"] for row in csv.DictReader(file)} == {"full", f"'{FORMULA}"}
    for name in ("comparison.html", "compute.svg"):
        assert "=cmd&lt;b&gt;$x$" in (ablation / name).read_text()
    copy = shutil.copytree(ablation, ablation.parent.with_name(tmp_path.name + "-copy") / "copy")
    (copy / "comparison.json").write_text("{}")
    assert [fault.split()[0] for fault in verify(copy)] == ["comparison.json"]


def test_a_further_seed_trains_only_its_own_runs(shapes, ablation, in_its_workspace, capsys):
    before = {one: one.stat().st_mtime_ns for one in ablation.parent.glob("*/*.safetensors")}
    assert compare(shapes.features, **ABLATION) == ablation
    more = compare(shapes.features, **ABLATION | {"seeds": 3})
    assert "compare: 2 of 6 runs: about" in capsys.readouterr().err
    assert runs_in(more, "model")["full"][:2] == runs_in(ablation, "model")["full"]
    assert before == {one: one.stat().st_mtime_ns for one in before}
    assert home.last_artifact().path == more
    learned = summary(compare(shapes.features, **ABLATION | {"seeds": 3, "measure": "perplexity"}))
    assert [(one["first"], one["verdict"]) for one in learned["differences"]] == [("full", "real")]


def test_finished_runs_are_grouped_by_all_but_their_seeds(ablation, in_its_workspace):
    models, scores = runs_in(ablation, "model"), runs_in(ablation, "scores")
    found = summary(compare([*scores[FORMULA][::-1], *models["full"], scores["full"][0]]))
    assert {row["name"]: len(row["runs"]) for row in found["variants"]} == {
        "visualbert learning_rate=0.004": 2,
        "visualbert learning_rate=1e-09": 2,
    }
    ours, theirs = found["differences"][0], summary(ablation)["differences"][0]
    assert (ours["interval"], ours["p"]) == (theirs["interval"], theirs["p"])
    with pytest.raises(UsageError, match="nothing but their seeds"):
        compare(scores["full"])
    with pytest.raises(UsageError, match="only one run"):
        compare(models["full"][0])
    with pytest.raises(UsageError, match="finished, so --steps cannot"):
        compare(scores["full"], steps=5)


def test_smaller_models_are_named_as_such_and_grouped_by_seed(ablation, monkeypatch):
    monkeypatch.setattr(beside, "MOST_RUNS", 1)
    models = runs_in(ablation, "model")["full"]
    rounded = [export(one, int8=True, limit=2, workers=1) for one in models]
    student = distil(models[0], size="tiny", steps=1, batch_size=2, settings={"width": 8}, workers=1)
    found = summary(compare([*models, *rounded, student], limit=4, workers=1))
    runs = {row["name"]: len(row["runs"]) for row in found["variants"]}
    assert runs == {"visualbert": 2, "visualbert int8": 2, "visualbert distilled": 1}


def test_imported_models_are_named_by_their_folders(shapes, tmp_path):
    for name, activation in (("quick", "quick_gelu"), ("plain", "gelu")):
        published.clip(tmp_path / "published" / name, activation)
        import_model(tmp_path / "published" / name, output=tmp_path / name)
    found = summary(compare([tmp_path / "quick", tmp_path / "plain"], data=shapes.dataset, workers=1))
    assert {row["name"] for row in found["variants"]} == {"clip data=quick", "clip data=plain"}


def test_a_variant_that_cannot_rank_is_compared_on_what_it_can_do(shapes):
    variants = {"all": {}, "words": {"matching_weight": 0}}
    options = ABLATION | {"variants": variants, "steps": 1, "measure": "mlm_accuracy"}
    [gap] = summary(compare(shapes.features, **options))["differences"]
    assert gap["verdict"] == "noise" and gap["interval"][1] - gap["interval"][0] > 1


def test_variants_that_are_fine_tuned_alike_are_refused(shapes):
    variants = {"a": {"finetune.learning_rate": "1e-3"}, "b": {"finetune.learning_rate": "0.001"}}
    options = ABLATION | {"variants": variants, "steps": 0, "task": "vqa", "finetune_steps": 1}
    with pytest.raises(UsageError, match="a and b come to the same settings"):
        compare(shapes.features, **options)


def test_runs_whose_first_models_are_gone_are_not_taken_for_seeds_of_one_variant(shapes, workspace):
    starts = [pretrain(shapes.features, arch="visualbert", steps=at + 1, seed=at, **QUICK) for at in (0, 1)]
    tuned = [finetune(one, task="vqa", steps=1, seed=at, workers=1) for at, one in enumerate(starts)]
    for model in tuned:
        evaluate(model, limit=4, workers=1)
    for start in starts:
        shutil.rmtree(start)
    path = compare(sorted(workspace.glob("*-scores-*")))
    assert {row["name"] for row in summary(path)["variants"]} == {
        f"visualbert init={one.name}" for one in starts
    }
    assert any("put it back" in note for note in summary(path)["notes"])
    assert compare(sorted(workspace.glob("*-scores-*"))) == path


@pytest.mark.parametrize(
    ("measure", "is_higher"),
    [("accuracy_length", True), ("frechet_distance", False), ("t2i_median_rank", False)],
)
def test_a_measure_runs_the_right_way(measure, is_higher):
    assert is_higher_better(measure) == is_higher


def test_one_seed_never_makes_a_difference_real(ablation):
    scores = runs_in(ablation, "scores")
    found = summary(compare([scores["full"][0], *scores[FORMULA]], measure="perplexity"))
    assert found["differences"][0]["verdict"] in ("noise", "one seed")
    assert found["variants"][0]["name"].endswith("0.004") and not found["higher_is_better"]
    assert found["variants"][0]["interval"] is None
    assert "one seed of visualbert learning_rate=0.004" in found["notes"][0]
    assert "only as a total" in found["notes"][1]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"gallery": 4}, "gallery: 4, not"),
        ({"limit": 5}, "examples: 25 "),
        ({"split": "train", "limit": 5}, "split"),
    ],
)
def test_scores_that_were_not_taken_alike_are_refused_or_left_untested(ablation, other, named):
    runs = [runs_in(ablation, "scores")["full"][0], evaluate(runs_in(ablation, "model")[FORMULA][0], **other)]
    with pytest.raises(UsageError, match=f"1e-09 differs from .* in .*{named}"):
        compare(runs)
    assert "comparison" not in kinds()
    found = summary(compare(runs, allow_differences=True))
    assert (found["differences"][0]["verdict"], found["differences"][0]["p"]) == ("not comparable", None)
    assert named in found["notes"][0]
    with pytest.raises(UsageError, match="differs from"):
        compare(runs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variants": {"a": {}, "b": {"widht": 3}}}, "b: Unknown setting 'widht'"),
        ({"variants": {"a": {}, "b": {"starts": "mml:0.5"}}}, "b: Unknown objective in starts"),
        ({"variants": {"a": {}, "b": {"mlm_weight": 1}}}, "a and b come to the same settings"),
        ({"variants": {"a": {}, "b": {"matching_weight": 0}}}, "There is no rsum for b"),
        ({"variants": {"a": {}, "b": {"finetune.width": 64}}, "task": "vqa"}, "b: The settings make"),
        ({"variants": {"a": {}, "b": {"finetune.lora": 2}}}, "Nothing is fine-tuned"),
        ({"variants": {"a": {}, "b": {"steps": 0}}}, "b: steps=0 .* needs a --task"),
        ({"variants": {"a": {}, "b": {"eval.gallery": 3}}}, "scored alike"),
        ({"variants": {"a": {}, "b": {"extract.grid": "2"}}}, "b: --grid does not apply to region"),
        (
            {"variants": {"a": {}, "b": {"own_vocabulary": 60}}, "measure": "perplexity"},
            "different tokenizers",
        ),
        ({"variants": {"a": {}}}, "only one variant"),
        ({"task": "vqa", "zero_shot": True}, "full: This model has no head for vqa"),
        ({"split": "tset"}, "Unknown split 'tset'"),
        ({"measure": "rsun"}, "did you mean 'rsum'"),
        ({"baseline": "ful"}, "did you mean 'full'"),
        ({"seeds": [1, 1]}, "distinct seeds"),
        ({"seeds": 600}, "1,200 runs"),
    ],
)
def test_a_mistake_in_any_variant_is_refused_before_any_training(shapes, workspace, changes, message):
    with pytest.raises(VltkError, match=message):
        compare(shapes.features, **ABLATION | changes)
    assert not workspace.exists()


@pytest.mark.slow
def test_inputs_that_would_be_scored_on_other_images_are_refused_before_any_training(tmp_path):
    dataset = fetch("shapes", limit=40, workers=1)
    options = {"arch": "visualbert", "steps": 2} | QUICK
    with pytest.raises(UsageError, match="of different datasets"):
        compare([dataset, fetch("shapes", limit=10, workers=1, output=tmp_path / "few")], **options)

    whole = extract(dataset, features="patch", image_size=32, patch_size=16, workers=1)
    stored = Artifact.open(dataset).stored(["key", "split", "jpg_offset"]).to_pylist()
    lost = next(row for row in stored if row["split"] == "val")
    with (dataset / "00000.tar").open("r+b") as tar:
        tar.seek(lost["jpg_offset"])
        tar.write(bytes(100))
    lacking = extract(dataset, features="patch", image_size=32, patch_size=8, workers=1)
    with pytest.raises(UsageError, match=f"only one has features for 1 of them, such as {lost['key']}"):
        compare([whole, lacking], **options)
    assert "model" not in kinds()


def test_variants_are_every_combination_but_a_reader_of_pixels_is_run_once(shapes):
    dataset, vary = Artifact.open(shapes.dataset), {"minutes": ["1", "2"]}
    found = variants_of([dataset], {"steps": 5}, ["uniter", "clip"], ["grid", "patch"], vary, {}, 1)
    assert [one.name for one in found] == [
        f"{start} minutes={minutes}"
        for start in ("uniter grid", "uniter patch", "clip")
        for minutes in (1, 2)
    ]
    assert found[3].changes == {"arch": "uniter", "extract.features": "patch", "minutes": 2}
    assert found[4].changes == {"arch": "clip", "minutes": 1}


def test_a_dry_run_adds_up_the_work_and_gives_systems_one_batch_size(shapes, workspace, capsys):
    sizes = {"arch": "visualbert", "variants": {"a": {"size": "tiny"}, "b": {"size": "base", "heads": 2}}}
    compare(shapes.features, **sizes, settings=NARROW | {"tokenizer": "own"}, steps=4, seeds=2, dry_run=True)
    said = capsys.readouterr().err
    assert "differ in batch_size, so all get the 64 of a" in said
    assert "compare: 4 of 4 runs: about" in said
    assert not workspace.exists()


@pytest.mark.slow
def test_kinds_of_features_are_extracted_and_each_run_is_fine_tuned(shapes, capsys):
    patches = {"extract.features": "patch", "extract.image_size": 32, "extract.patch_size": 16}
    variants = {"regions": {}, "patches": patches, "no pretraining": {"steps": 0}}
    options = ABLATION | {"variants": variants, "steps": 2, "seeds": 1, "baseline": "regions"}
    options |= {"task": "vqa", "finetune_steps": 3}
    compare(shapes.features, **options, dry_run=True)
    assert "known once its features exist" in capsys.readouterr().err and kinds() == []

    path = compare(shapes.features, **options)
    found, models = summary(path), runs_in(path, "model")
    assert {row["name"]: row["steps"] for row in found["variants"]} == {
        "regions": 5,
        "patches": 5,
        "no pretraining": 3,
    }
    assert Artifact.open(models["patches"][0]).first_input.manifest.options["features"] == "patch"
    assert [one["second"] for one in found["differences"]] == ["regions"] * 2
    assert found["measure"] == "accuracy"
    assert all(one["interval"] for one in found["differences"])  # so each example's score was found again


@pytest.mark.slow
def test_the_same_command_finishes_a_killed_comparison(shapes, workspace, vltk, tmp_path, monkeypatch):
    home.remember(shapes.features)  # which it must find again, though it is killed in a run on the dataset
    words = [
        "compare",
        "--variant",
        "a arch=visualbert layers=1",
        "--variant",
        "b arch=clip",
        "--size",
        "tiny",
    ]
    words += ["--set", "width=32", "--steps", "30", "--batch-size", "8", "--seeds", "1", "--workers", "1"]
    with subprocess.Popen([*VLTK, *words], stdin=subprocess.DEVNULL) as process:
        while not list(workspace.glob("*clip*/config.json")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    unfinished = [one for one in home.artifacts() if not one.manifest.complete]
    assert sorted(one.kind for one in unfinished) == ["comparison", "model"]
    assert all(one.how_to_finish.endswith(f"--workers 1 {shapes.features}`.") for one in unfinished)

    result = vltk(*words)
    assert "1 of 2 runs" in result.stderr
    listed = json.loads(vltk("list", "artifacts", "--json").stdout)
    assert [one["path"] + "\n" for one in listed if one["kind"] == "comparison"] == [result.stdout]
    path = home.last_artifact().path
    scores = [own[0] for own in runs_in(path, "scores").values()]
    assert (
        json.loads(vltk("compare", "--json", piped="\n".join(map(str, scores))).stdout)["measure"] == "rsum"
    )

    monkeypatch.setenv("VLTK_HOME", str(tmp_path / "other"))
    alone = pretrain(
        shapes.dataset, arch="clip", steps=30, **QUICK | {"batch_size": 8, "settings": {"width": 32}}
    )
    losses = [
        read_parquet(one / "metrics.parquet")["loss"] for one in (alone, runs_in(path, "model")["b"][0])
    ]
    assert losses[0] == losses[1]
