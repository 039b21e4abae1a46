"""Each specialised system at `tiny` on its own task, beside itself with its pictures shuffled.

    python benchmarks/specialised.py [ARCH...] [--home DIR]

A system is pretrained on `shapes`, fine-tuned with its task's default settings, and scored on the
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


@dataclass(frozen=True)
class Trial:
    measure: str
    pretraining: int  # steps
    tunings: tuple  # the steps of each fine-tuning of that model, where 0 scores it zero-shot
    scorings: tuple = ({},)  # the settings of each way of scoring


TRIALS = {
    "vd-bert": Trial("mrr", 400, (200,), ({}, {"generative": True})),
    "visdial-bert": Trial("mrr", 300, (200,)),
    "rvl-bert": Trial("r50", 500, (150,)),
    "m3p": Trial("t2i_r10", 400, (0, 400)),
    "tap": Trial("accuracy", 300, (300,)),
    "kaleido-bert": Trial("t2i_r1", 400, (0,), ({"gallery": 10},)),
}
VIEWS = {"features": "grid", "grid": "1x4", "crops": True, "model": "timm/resnet18.a1_in1k", "image_size": 32}
WALKS = {  # the steps and settings of each run
    "prevalent": [(100, {"moves": 5})],
    "vln-bert": [(150, {"count_exploring": False})],
    "recurrent-vln-bert": [(100, {"moves": 5}), (200, {"moves": 5, "imitation_weight": 0})],
}


def dictionary(home):
    lines = ("\t".join([word, *translations]) for word, translations in ITALIAN.items())
    (path := home / "italian.tsv").write_text("\n".join(lines))
    return str(path)


def scored(model, task, measures, settings, **cores):
    """Each measure, with its score and with that of shuffled pictures."""
    folders = [
        vltk.evaluate(model, task=task, settings=settings, shuffle_images=shuffled, **cores)
        for shuffled in (False, True)
    ]
    both = [json.loads((one / "scores.json").read_text())["scores"] for one in folders]
    return [(measure, *(scores[measure] for scores in both)) for measure in measures]


def named(task, settings):
    return ", ".join([task, *(f"{key}={str(value).lower()}" for key, value in settings.items())])


def rows(arch, features, home, **cores):
    trial, task = TRIALS[arch], SYSTEMS[arch].task
    settings = {"dictionary": dictionary(home)} if arch == "m3p" else {}
    start = vltk.pretrain(
        features, arch=arch, size="tiny", steps=trial.pretraining, settings=settings, **cores
    )
    for steps in trial.tunings:
        model = vltk.finetune(start, task=task, steps=steps, **cores) if steps else start
        for scoring in trial.scorings:
            for figures in scored(model, task, [trial.measure], scoring, **cores):
                yield arch, named(task, scoring), f"{trial.pretraining} + {steps}", *figures


def navigation_rows(arch, **cores):
    views = vltk.extract(vltk.fetch("shapes-world", **cores), **VIEWS, **cores)
    for steps, settings in WALKS[arch]:
        options = {"arch": arch, "size": "tiny", "steps": steps, "settings": settings, "precision": "fp32"}
        model = vltk.finetune(task="navigation", data=views, **options, **cores)
        for figures in scored(model, "navigation", ["success_rate", "spl"], {}, **cores):
            yield arch, named("navigation", settings), f"0 + {steps}", *figures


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
    for arch in arguments.systems or [*TRIALS, *WALKS]:
        found = rows(arch, features, arguments.home, **cores) if arch in TRIALS else None
        for *names, seen, shuffled in found or navigation_rows(arch, **cores):
            is_far = "yes" if seen >= (shuffled + 100) / 2 else "NO"
            print(f"| {' | '.join(names)} | {seen:.1f} | {shuffled:.1f} | {is_far} |", flush=True)


if __name__ == "__main__":
    main()
