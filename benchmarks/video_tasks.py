"""Whether video systems use time, and whether each video task is learned, on the held-out `shapes-video`.

    python benchmarks/video_tasks.py time [ARCH...] [--home DIR]
    python benchmarks/video_tasks.py tasks [TASK...] [--arch NAME] [--home DIR]

`time` trains each system, at size tiny and from the start, for questions, segmentation and moments in turn.
The questions of direction are scored again with the frames shuffled. The moments are held against the one
fixed window that does best on the training split. `tasks` goes on from such a model to each other task, and
scores it again with every example given another's video. A score is far above its baseline if it is at least
half-way from that to 100.

Subtitles are left out, since they tell when each shape is on screen. Every stage keeps its output in --home,
so the same command goes on from where it was.
"""

import argparse
import json
import os
from itertools import combinations
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import vltk
from vltk.metrics.boxes import iou
from vltk.metrics.scoring import score
from vltk.sources.moving_shapes import SECONDS
from vltk.store.artifact import Artifact
from vltk.systems import SYSTEMS, find_system

FEATURES = {"features": "frame", "model": "timm/resnet18.a1_in1k", "image_size": 64, "classes": True}
REGIONS = {
    "features": "region",
    "fps": 0.25,
    "regions": 2,
    "image_size": 64,
}  # ActBERT's own would take hours
FIRST_TASKS = ["video-qa", "segmentation", "moments"]
FIRST_STEPS, FURTHER_STEPS = 600, 150
# VIOLET's usual 8 frames would show a turn of two seconds only once. The others see one a second too.
SETTINGS = {"hero": {"subtitles": False}, "vx2text": {"subtitles": False}, "violet": {"max_frames": SECONDS}}
PRETRAINING = {"violet": 300}  # steps on the captions, for the one system that has no trained backbone
MEASURES = {
    "retrieval": "t2i_r10",
    "choices": "accuracy",
    "entailment": "accuracy",
    "captioning": "bleu4",
    "corpus-moments": "r5_iou70",
    "steps": "recall",
    "segmentation": "accuracy",
    "sentiment": "pearson",
}
# Many videos have the same moment, so a large corpus has no one right answer.
LIMITS = {"corpus-moments": 50}


def trained(arch, features, arguments):
    if "region" in find_system(arch).joins and not arguments.features:
        dataset = Artifact.open(features[0]).first_input
        features = [*features, vltk.extract(dataset.path, **REGIONS, workers=arguments.workers)]
    system = {"arch": arch, "size": "tiny", "settings": SETTINGS.get(arch, {}), "workers": arguments.workers}
    start = vltk.pretrain(features, steps=PRETRAINING[arch], **system) if arch in PRETRAINING else None
    return vltk.finetune(start, task=FIRST_TASKS, data=features, steps=arguments.steps, **system)


def report(model, **options):
    return json.loads((vltk.evaluate(model, **options) / "scores.json").read_text())


def fixed_window(dataset):
    """The R@1 at IoU 0.7 of the window of whole seconds that does best in training."""
    train, val = (dataset.table("moments").filter(pc.field("split") == name) for name in ("train", "val"))
    windows = list(combinations(range(SECONDS + 1), 2))
    hits = iou(windows, list(zip(train["start"].to_pylist(), train["end"].to_pylist(), strict=True))) >= 0.7
    predictions = pa.table(
        {"id": val["id"], "prediction": [[[*windows[hits.sum(1).argmax()], 1]]] * len(val)}
    )
    return score("moments", val, predictions, intervals=False).scores["r1_iou70"]


def against(figure, baseline):
    return f"{figure:.1f} | {baseline:.1f} | {'yes' if figure >= (baseline + 100) / 2 else 'NO'}"


def use_of_time(features, arguments):
    print("| System | Direction | Shuffled frames | Far above | Moments | Fixed window | Far above |")
    print("|---" * 7 + "|")
    baseline, cores = fixed_window(Artifact.open(features[0]).first_input), {"workers": arguments.workers}
    for arch in arguments.names or [name for name, entry in SYSTEMS.items() if entry.video]:
        model = trained(arch, features, arguments)
        seen, shuffled = (
            report(model, shuffle_frames=shuffles, **cores)["protocol"]["by_question_type"]["direction"]
            for shuffles in (False, True)
        )
        found = report(model, task="moments", **cores)["scores"]["r1_iou70"]
        print(f"| {arch} | {against(seen, shuffled)} | {against(found, baseline)} |", flush=True)


def other_tasks(features, arguments):
    print("| Task | Measure | Score | Another's video | Far above |\n|---|---|---|---|---|")
    first = trained(arguments.arch, features, arguments)
    for task in arguments.names or MEASURES:
        model, cores = first, {"workers": arguments.workers}
        if task not in FIRST_TASKS:
            model = vltk.finetune(first, task=task, steps=FURTHER_STEPS, **cores)
        seen, chance = (
            report(model, shuffle_images=shuffles, task=task, limit=LIMITS.get(task), **cores)["scores"]
            for shuffles in (False, True)
        )
        measure = MEASURES[task]
        print(f"| {task} | {measure} | {against(seen[measure], chance[measure])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["time", "tasks"])
    parser.add_argument("names", nargs="*", metavar="ARCH|TASK")
    parser.add_argument("--arch", default="hero")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/video-tasks"))
    parser.add_argument(
        "--features", type=Path, nargs="+", help="those of shapes-video, if already extracted"
    )
    parser.add_argument("--steps", type=int, default=FIRST_STEPS, help="of the first three tasks")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    os.environ["VLTK_HOME"], cores = str(arguments.home), {"workers": arguments.workers}
    features = arguments.features or [vltk.extract(vltk.fetch("shapes-video", **cores), **FEATURES, **cores)]
    (use_of_time if arguments.part == "time" else other_tasks)(features, arguments)


if __name__ == "__main__":
    main()
