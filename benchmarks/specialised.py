"""Each specialised system at `tiny` on its own task, beside itself with its pictures shuffled.

    python benchmarks/specialised.py [ARCH...] [--home DIR]

A system is pretrained on `shapes`, fine-tuned unless its task is scored zero-shot, and scored on the
held-out scenes. One that navigates learns that from the start, in `shapes-world`.
Every stage keeps its output in --home, so the same command goes on from where it was.
"""

import argparse
import json
import os
from dataclasses import dataclass
from pathlib import Path

import vltk
from vltk.sources.shape_tasks import ITALIAN_COLOURS, ITALIAN_KINDS
from vltk.systems import SYSTEMS

FEATURES = {"features": "region", "boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 128}
ITALIAN = {kind: [phrase.split()[1]] for kind, phrase in ITALIAN_KINDS.items()} | ITALIAN_COLOURS
ITALIAN |= {"a": ["un", "una"], "an": ["un", "una"], "see": ["vedo"]}
FEW_OPTIONS = {"rounds": 1, "negatives": 3}


@dataclass(frozen=True)
class Trial:
    measure: str
    pretraining: int  # steps
    tunings: tuple = ()  # each stage's steps and settings; with none, the task is scored zero-shot
    scorings: tuple = ({},)  # the settings of each way of scoring


TRIALS = {
    "vd-bert": Trial("mrr", 300, ((150, FEW_OPTIONS),), ({}, {"generative": True})),
    "visdial-bert": Trial("mrr", 200, ((100, FEW_OPTIONS),)),
    "rvl-bert": Trial("r50", 500, ((150, {}),)),
    "m3p": Trial("t2i_r10", 300),
    "tap": Trial("accuracy", 300, ((200, {}),)),
    "kaleido-bert": Trial("t2i_r1", 250, scorings=({"gallery": 10},)),
}
VIEWS = {"features": "grid", "grid": "1x4", "crops": True, "model": "timm/resnet18.a1_in1k", "image_size": 32}
NAVIGATING = {"prevalent": 100, "vln-bert": 150, "recurrent-vln-bert": 100}  # steps
SHORT_WALKS = {"moves": 5, "reinforcement_weight": 0, "count_exploring": False}  # imitation alone is quicker


def dictionary(home):
    lines = ("\t".join([word, *translations]) for word, translations in ITALIAN.items())
    (path := home / "italian.tsv").write_text("\n".join(lines))
    return str(path)


def rows(arch, features, home, **cores):
    trial, task = TRIALS[arch], SYSTEMS[arch].task
    settings = {"dictionary": dictionary(home)} if arch == "m3p" else {}
    options = {"arch": arch, "size": "tiny", "steps": trial.pretraining, "settings": settings}
    model = vltk.pretrain(features, **options, output=home / arch / "model", **cores)
    for steps, settings in trial.tunings:
        model = vltk.finetune(model, task=task, steps=steps, settings=settings, **cores)
    length = " + ".join(map(str, [trial.pretraining, *(steps for steps, _ in trial.tunings)]))
    for scoring in trial.scorings:
        folders = (
            vltk.evaluate(model, task=task, settings=scoring, shuffle_images=shuffled, **cores)
            for shuffled in (False, True)
        )
        scores = [json.loads((one / "scores.json").read_text())["scores"][trial.measure] for one in folders]
        named = ", ".join([task, *(f"{key}={str(value).lower()}" for key, value in scoring.items())])
        yield arch, named, length, trial.measure, *scores


def navigation_rows(arch, **cores):
    views, steps = vltk.extract(vltk.fetch("shapes-world", **cores), **VIEWS, **cores), NAVIGATING[arch]
    options = {"arch": arch, "size": "tiny", "steps": steps, "settings": SHORT_WALKS, "precision": "fp32"}
    model = vltk.finetune(task="navigation", data=views, **options, **cores)
    folders = [vltk.evaluate(model, shuffle_images=shuffled, **cores) for shuffled in (False, True)]
    for measure in ("success_rate", "spl"):
        scores = [json.loads((one / "scores.json").read_text())["scores"][measure] for one in folders]
        yield arch, "navigation", f"0 + {steps}", measure, *scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("systems", nargs="*", metavar="ARCH")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/specialised"))
    parser.add_argument("--features", type=Path, help="those of shapes, if they are already extracted")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    os.environ["VLTK_HOME"], cores = str(arguments.home), {"workers": arguments.workers}
    arguments.home.mkdir(parents=True, exist_ok=True)

    features = arguments.features or vltk.extract(vltk.fetch("shapes", **cores), **FEATURES, **cores)
    print(f"| System | Task | Steps | Measure | Score | Shuffled | Far above |\n{'|---' * 7}|")
    for arch in arguments.systems or [*TRIALS, *NAVIGATING]:
        found = rows(arch, features, arguments.home, **cores) if arch in TRIALS else None
        for *names, seen, shuffled in found or navigation_rows(arch, **cores):
            is_far = "yes" if seen >= (shuffled + 100) / 2 else "NO"
            print(f"| {' | '.join(names)} | {seen:.1f} | {shuffled:.1f} | {is_far} |", flush=True)


if __name__ == "__main__":
    main()
