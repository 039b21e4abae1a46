"""Every system at `tiny`, trained through the command line and scored on held-out pictures.

    python benchmarks/systems.py shapes [ARCH...]
    python benchmarks/systems.py flickr8k [ARCH...] --from FLICKR8K_FOLDER

The score is text-to-image recall in galleries of 100. On `shapes`, a system that cannot rank is asked
instead for each masked colour and kind of shape. Either way it is scored again with the pictures shuffled.
On Flickr8k every system gets the same number of pairs: two thirds to pretrain, a third to learn retrieval.
Pairs a second and peak memory are those of the whole `pretrain` command on one core, by its CPU time.

Results are kept in --home. The systems that are named are run again; with none named, those not yet run.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import vltk
from vltk.batches.examples import Examples
from vltk.batches.mixture import dataset_of
from vltk.batches.streams import on_device_of
from vltk.cli import main as command_line
from vltk.metrics.retrieval import ranks
from vltk.nn.layers import set_precision
from vltk.sources.scenes import COLOURS
from vltk.sources.shapes import OUTLINES
from vltk.stages.model_inputs import visual_source
from vltk.store.artifact import Artifact
from vltk.systems import SYSTEMS

GALLERY, TEXTS_AT_ONCE = 100, 5
HELD_OUT = {"shapes": ("val", 200), "flickr8k": ("dev", 300)}  # the split, and how many of its pictures
BATCH_SIZE, USUAL_STEPS = 64, {"shapes": 300, "flickr8k": 300}
# Systems that need longer on `shapes`.
SHAPES_STEPS = {
    "soho": 600,
    "vilt": 600,
    "unified-vlp": 800,
    "vl-bert": 500,
    "oscar": 500,
    "minivlm": 500,
}
# As the other systems' `tiny` presets have it.
SETTINGS = {"vilt": ["swap_half=false", "matching_weight=4"]}


def prepare(arguments):
    """The features, whose dataset the systems that read pixels take."""
    home = arguments.home
    if arguments.data == "shapes":
        dataset = vltk.fetch("shapes", output=home / "shapes")
        kind = {"features": "region", "boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 128}
    else:
        dataset = vltk.fetch("flickr8k", from_=arguments.folder, output=home / "flickr8k")
        kind = {"features": "grid", "model": "facebook/dinov2-small", "image_size": 224, "grid": "3"}
    return vltk.extract(dataset, **kind, output=home / f"{arguments.data}-features")


def run(*words):
    with redirect_stdout(StringIO()), redirect_stderr(said := StringIO()):
        try:
            command_line([*map(str, words), "--device=cpu", "--workers=1"], standalone_mode=False)
        except BaseException as error:
            raise RuntimeError(said.getvalue()) from error


def measure(arch, features, steps, arguments):
    started, changes = time.process_time(), [*SETTINGS.get(arch, ()), *arguments.set]
    if arguments.data == "flickr8k" and hasattr(SYSTEMS[arch].load().PRESETS["tiny"], "tags"):
        changes.append("tags=false")  # a grid has no classes
    settings = [f"--set={one}" for one in changes]
    tuning = steps // 3 * (arguments.data == "flickr8k")
    with tempfile.TemporaryDirectory() as folder:
        model, batch = Path(folder, "model"), f"--batch-size={BATCH_SIZE}"
        budget = batch, f"--steps={steps - tuning}"
        run("pretrain", features, f"--arch={arch}", "--size=tiny", *budget, *settings, "-o", model)
        seconds = time.process_time() - started
        # Linux counts in kilobytes.
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if tuning:  # its own validation is not used, so the gallery is a cheap one
            budget, tuned = (batch, f"--steps={tuning}"), Path(folder, "tuned")
            run("finetune", model, "--task=retrieval", "--set=gallery=10", *budget, "-o", tuned)
            model = tuned
        scores = score(vltk.load_model(model), arch, Artifact.open(features), *HELD_OUT[arguments.data])
    speed = {"steps": steps, "pairs": (steps - tuning) * BATCH_SIZE / seconds, "memory": memory}
    return scores | speed | {"settings": changes, "cpu": time.process_time() - started}


@torch.no_grad()
def score(model, arch, features, split, pictures):
    dataset = dataset_of(features)
    source = features if SYSTEMS[arch].reads == "features" else dataset
    examples = Examples.read(dataset, source).in_splits(split).captions()
    samples, firsts = (one[:pictures] for one in np.unique(examples["sample"], return_index=True))
    # A caption for each picture, taking the five kinds in turn.
    captions = examples.take(firsts + np.arange(len(firsts)) % 5).texts()
    visuals, text = (
        visual_source([source], model, 1),
        model.tokenizer.encode(captions, model.preset.max_tokens),
    )
    set_precision(model, torch.bfloat16)
    judge = recalls if model.ranks_by or hasattr(model, "tasks") else masked_words
    galleries = np.arange(len(samples)).reshape(-1, GALLERY)
    found = [
        judge(model, text.select(one), model.encode_images(visuals.load(samples[one]))) for one in galleries
    ]
    return {name: 100 * float(np.mean([one[name] for one in found])) for name in found[0]}


def recalls(model, text, images):
    texts, parts = model.encode_text(text), np.arange(GALLERY).reshape(-1, TEXTS_AT_ONCE)

    def by_new_head(some, images):
        owners, shown = np.indices((TEXTS_AT_ONCE, GALLERY)).reshape(2, -1)
        scores = model.tasks["retrieval"].pair_scores(some.select(owners), images.select(shown))
        return scores.view(TEXTS_AT_ONCE, GALLERY)

    similarity = model.similarity if model.ranks_by else by_new_head
    scores = torch.cat([similarity(texts.select(part), images) for part in parts]).float().numpy()
    right = np.eye(GALLERY, dtype=bool)
    placed, shuffled = ranks(scores, right), ranks(np.roll(scores, 1, axis=1), right)
    return {f"R@{k}": (placed <= k).mean() for k in (1, 5, 10)} | {"shuffled": (shuffled <= 10).mean()}


def masked_words(model, text, images):
    """A caption's colours and kinds, one at a time."""
    asked = model.tokenizer.encode([*COLOURS, *OUTLINES], 3).values[1::3]
    rows = np.flatnonzero(torch.isin(text.values, asked).numpy())
    owners, copies = text.layout.owners[rows], text.select(text.layout.owners[rows])
    hidden = copies.layout.firsts + text.layout.positions[rows]
    tokens = copies.values.index_fill(0, on_device_of(asked, hidden), model.tokenizer.mask_id)
    texts = model.encode_text(copies.with_values(tokens))

    def accuracy(shown):
        states = model.fuse(
            texts, images.select(shown), texts.layout.firsts + text.layout.positions[rows]
        ).words
        return (
            (model.word_head(states, model.text_embedder.words).argmax(1) == text.values[rows]).float().mean()
        )

    return {"words": accuracy(owners), "shuffled": accuracy((owners + 1) % GALLERY)}


def show(results, data):
    if data == "shapes":
        columns = ["Steps", "Measure", "Score", "Shuffled", "Far above"]
    else:
        columns = ["R@1", "R@5", "R@10", "Shuffled", "Pairs a second", "Peak GB"]
    print(f"| System | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for arch, row in results.items():
        name = " ".join([arch, *row["settings"]])
        if data == "shapes":
            main = "R@10" if "R@10" in row else "words"
            is_far = "yes" if row[main] >= (row["shuffled"] + 100) / 2 else "NO"
            cells = [row["steps"], main, f"{row[main]:.0f}", f"{row['shuffled']:.0f}", is_far]
        else:
            cells = [f"{row[key]:,.0f}" for key in ("R@1", "R@5", "R@10", "shuffled", "pairs")]
            cells.append(f"{row['memory']:.1f}")
        print(f"| {name} | {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", choices=HELD_OUT)
    parser.add_argument("systems", nargs="*", metavar="ARCH")
    parser.add_argument("--from", dest="folder", type=Path)
    parser.add_argument("--features", type=Path, help="features that are already extracted")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/systems"))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_intermixed_args()

    features = arguments.features or prepare(arguments)
    (folder := arguments.home / f"{arguments.data}-results").mkdir(parents=True, exist_ok=True)
    files = {arch: folder / f"{arch}.json" for arch in arguments.systems or SYSTEMS}
    context = get_context("forkserver")
    context.set_forkserver_preload(["__main__", "vltk.stages.pretrain", "torch._dynamo"])
    for arch in arguments.systems or [arch for arch, file in files.items() if not file.exists()]:
        longer = SHAPES_STEPS.get(arch) if arguments.data == "shapes" else None
        with ProcessPoolExecutor(1, context) as process:  # its own, so that its peak memory is its own
            steps = arguments.steps or longer or USUAL_STEPS[arguments.data]
            row = process.submit(measure, arch, features, steps, arguments).result()
        files[arch].write_text(json.dumps(row))
        print(f"{arch}: {row['cpu']:.0f} s of CPU", flush=True)
    show({arch: json.loads(file.read_text()) for arch, file in files.items()}, arguments.data)


if __name__ == "__main__":
    main()
