"""Every task, fine-tuned on `shapes` from one pretrained model, and scored on the held-out scenes.

    python benchmarks/tasks.py [TASK...] [--arch NAME] [--home DIR]

Each model is scored again with every example given another's image. It is far above chance if it is at least
half-way from that score to 100 or, for CIDEr-D, to what the true captions themselves score. A task on text
alone is held against its commonest class instead.

Every stage keeps its output in --home, so the same command goes on from where it was.
"""

import argparse
import json
import os
from collections import Counter
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

import vltk
from vltk.metrics.scoring import score
from vltk.store.artifact import Artifact
from vltk.tasks import TASKS

PRETRAINING_STEPS, USUAL_STEPS = 600, 200
PRETRAINING = {"contrastive_weight": 4, "max_tokens": 64}
FEATURES = {"features": "region", "boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 128}
# The scores to report, if not accuracy. The first is the main one.
MEASURES = {
    "vcr": ["q_ar", "q_a", "qa_r"],
    "retrieval": ["t2i_r10", "i2t_r10"],
    "grounding": ["r1"],
    "captioning": ["cider", "bleu4"],
    "dialogue": ["mrr", "ndcg"],
    "relationships": ["r50"],
    "translation": ["bleu4"],
}
STEPS = {}
# In pictures.py and specialised.py.
ELSEWHERE = ("generation", "scene-text", "multilingual-retrieval", "navigation")
CAPTIONS = 5  # of each scene
ZERO_SHOT = {
    "retrieval": {},
    "classification": {"prompts": "a {}|a picture of a {}|there is a {}"},
    "foils": {},
}


def scores(model, task, **options):
    return json.loads((vltk.evaluate(model, task=task, **options) / "scores.json").read_text())["scores"]


def majority(dataset, task):
    rows = dataset.table(task).to_pylist()
    [(label, _)] = Counter(row["label"] for row in rows if row["split"] == "train").most_common(1)
    held_out = [row["label"] for row in rows if row["split"] == "val"]
    return {"accuracy": 100 * held_out.count(label) / len(held_out)}


def best_cider(dataset):
    """That of the true captions themselves, each handed in as its picture's prediction."""
    rows = dataset.table("captions").filter(pc.field("split") == "val")
    images = [media[0] for media in rows["media"].to_pylist()[::CAPTIONS]]
    each = (pa.table({"id": images, "prediction": rows["caption"][at::CAPTIONS]}) for at in range(CAPTIONS))
    return fmean(score("captioning", rows, one, intervals=False).scores["cider"] for one in each)


def lines(model, task, steps, dataset, **options):
    seen = scores(model, task, **options)
    chance = (
        majority(dataset, task) if task == "glue" else scores(model, task, shuffle_images=True, **options)
    )
    for measure in MEASURES.get(task, ["accuracy"]):
        bar = (chance[measure] + (best_cider(dataset) if measure == "cider" else 100)) / 2
        figures = " | ".join(f"{figure:.1f}" for figure in (seen[measure], chance[measure], bar))
        yield f"| {task} | {steps} | {measure} | {figures} | {'yes' if seen[measure] >= bar else 'NO'} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--arch", default="lxmert")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/tasks"))
    parser.add_argument("--features", type=Path, help="those of shapes, if they are already extracted")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    os.environ["VLTK_HOME"], cores = str(arguments.home), {"workers": arguments.workers}

    features = arguments.features or vltk.extract(vltk.fetch("shapes", **cores), **FEATURES, **cores)
    [dataset] = Artifact.open(features).inputs()
    pretrained = vltk.pretrain(
        features, arch=arguments.arch, size="tiny", steps=PRETRAINING_STEPS, settings=PRETRAINING, **cores
    )
    print("| Task | Steps | Measure | Score | Chance | Half-way | Far above |\n|---|---|---|---|---|---|---|")
    usual = [name for name, entry in TASKS.items() if not entry.needs_video and name not in ELSEWHERE]
    for task in arguments.tasks or usual:
        if task in ZERO_SHOT:
            options = {"data": features, "settings": ZERO_SHOT[task], **cores}
            print(*lines(pretrained, task, "zero-shot", dataset, **options), sep="\n", flush=True)
        steps = STEPS.get(task, USUAL_STEPS)
        model = vltk.finetune(pretrained, task=task, steps=steps, **cores)
        print(*lines(model, task, steps, dataset, **cores), sep="\n", flush=True)
        if task == "referring":  # another picture's regions are all wrong, which makes chance too low
            options = {"settings": {"given_boxes": True}, **cores}
            print(*lines(model, task, f"{steps}, given boxes", dataset, **options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
