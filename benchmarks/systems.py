"""Every system at `tiny`, trained through the command line and scored on held-out pictures.

    python benchmarks/systems.py shapes [ARCH...]
    python benchmarks/systems.py shapes-video [ARCH...]
    python benchmarks/systems.py flickr8k [ARCH...] --from FLICKR8K_FOLDER

The score is text-to-image recall in galleries of 100. On `shapes`, a system that cannot rank is asked
instead for each masked colour and kind of shape, and VIVO for its tags.
Either way it is scored again with the pictures shuffled.
The video systems are scored likewise on `shapes-video`, and only there unless they are named.
On Flickr8k the image-text systems get one number of pairs: two thirds to pretrain, a third for retrieval.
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
from vltk.batches.joined import stream_name
from vltk.batches.mixture import dataset_of
from vltk.batches.streams import on_device_of
from vltk.cli import main as command_line
from vltk.devices import PRECISIONS, choose_precision
from vltk.metrics.retrieval import ranks
from vltk.nn.layers import set_precision
from vltk.sources.scenes import COLOURS
from vltk.sources.shapes import OUTLINES
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import own_input
from vltk.store.artifact import Artifact
from vltk.systems import SYSTEMS, painting

GALLERY, TEXTS_AT_ONCE = 100, 5
MATCHING_FAMILIES = ("one_stream.", "grids.", "two_streams.", "dual.")
# The split, and how many of its pictures.
HELD_OUT = {"shapes": ("val", 200), "shapes-video": ("val", 100), "flickr8k": ("dev", 300)}
BATCH_SIZE, USUAL_STEPS = 64, {"shapes": 300, "shapes-video": 300, "flickr8k": 300}
# Systems that need other numbers of steps on `shapes` or `shapes-video`.
SHAPES_STEPS = {
    "univl": 150,
    "victor": 150,
    "soho": 600,
    "vilt": 600,
    "unified-vlp": 800,
    "vl-bert": 500,
    "rvl-bert": 500,
    "kaleido-bert": 400,
    "oscar": 500,
    "minivlm": 500,
    "m6": 200,
    "xgpt": 200,
    "tden": 150,
    "vivo": 200,
    "actbert": 200,
    "violet": 200,
}
# As the other systems' `tiny` presets have it.
SETTINGS = {"vilt": ["swap_half=false", "matching_weight=4"]}
SETTINGS["hero"] = SETTINGS["vx2text"] = ["subtitles=false"]  # which name the shapes


def prepare(arguments):
    """The features, whose dataset the systems that read pixels take."""
    home = arguments.home
    if arguments.data == "shapes":
        dataset = vltk.fetch("shapes", output=home / "shapes")
        kind = {"features": "region", "boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 128}
    elif arguments.data == "shapes-video":
        dataset = vltk.fetch("shapes-video", limit=1000, output=home / "shapes-video")
        kind = {"features": "frame", "model": "timm/resnet18.a1_in1k", "image_size": 64, "classes": True}
        few = {"fps": 0.25, "regions": 2, "image_size": 64}  # ActBERT's own would take hours
        arguments.beside.append(vltk.extract(dataset, **few, output=home / "shapes-video-regions"))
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
        changes += ["tag_set_weight=0", "caption_weight=1"] * (arch == "vivo")
    settings = [f"--set={one}" for one in changes]
    tuning = steps // 3 * (arguments.data == "flickr8k")
    with tempfile.TemporaryDirectory() as folder:
        model, batch = Path(folder, "model"), f"--batch-size={BATCH_SIZE}"
        budget = batch, f"--steps={steps - tuning}"
        joins = SYSTEMS[arch].joins
        beside = [
            one for one in arguments.beside if stream_name(Artifact.open(one).manifest.options) in joins
        ]
        run("pretrain", features, *beside, f"--arch={arch}", "--size=tiny", *budget, *settings, "-o", model)
        seconds = time.process_time() - started
        # Linux counts in kilobytes.
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if tuning:  # its own validation is not used, so the gallery is a cheap one
            budget, tuned = (batch, f"--steps={tuning}"), Path(folder, "tuned")
            run("finetune", model, "--task=retrieval", "--set=gallery=10", *budget, "-o", tuned)
            model = tuned
        scores = score(vltk.load_model(model), own_input(Artifact.open(model)), *HELD_OUT[arguments.data])
    speed = {"steps": steps, "pairs": (steps - tuning) * BATCH_SIZE / seconds, "memory": memory}
    return scores | speed | {"settings": changes, "cpu": time.process_time() - started}


@torch.no_grad()
def score(model, source, split, pictures):
    examples = Examples.read(dataset_of(source), source).in_splits(split).captions()
    found = np.unique(examples["sample"], return_index=True, return_counts=True)
    samples, firsts, counts = (one[:pictures] for one in found)
    # A caption for each picture, taking the kinds in turn.
    captions = examples.take(firsts + np.arange(len(firsts)) % counts).texts()
    visuals, text = (
        visual_source([source], model, 1),
        model.tokenizer.encode(captions, model.preset.max_tokens),
    )
    set_precision(model, PRECISIONS[choose_precision(None, torch.device("cpu"))])
    judge = recalls if model.ranks_by or hasattr(model, "tasks") else masked_words
    if judge is masked_words and hasattr(model, "tag_loss"):
        judge = masked_tags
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


def masked_tags(model, text, images):
    """All of a picture's tags at once, as a set."""
    tags = model.tags_of(images)

    def accuracy(shown):
        loss = model.tag_loss(images.select(shown), tags, tags.layout.marks["tag"] >= 0)
        return loss.correct / loss.count

    return {"words": accuracy(np.arange(GALLERY)), "shuffled": accuracy(np.roll(np.arange(GALLERY), 1))}


def show(results, data):
    if data != "flickr8k":
        columns = ["Steps", "Measure", "Score", "Shuffled", "Far above"]
    else:
        columns = ["R@1", "R@5", "R@10", "Shuffled", "Pairs a second", "Peak GB"]
    print(f"| System | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for arch, row in results.items():
        name = " ".join([arch, *row["settings"]])
        if data != "flickr8k":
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
    parser.add_argument("--beside", action="append", default=[], help="others, for systems that join them")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/systems"))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_intermixed_args()

    features = arguments.features or prepare(arguments)
    (folder := arguments.home / f"{arguments.data}-results").mkdir(parents=True, exist_ok=True)
    usual = [arch for arch, entry in SYSTEMS.items() if entry.video == (arguments.data == "shapes-video")]
    usual = [arch for arch in usual if arch not in painting.SYSTEMS]  # which have pictures.py
    if arguments.data == "flickr8k":
        usual = [arch for arch in usual if SYSTEMS[arch].module.startswith(MATCHING_FAMILIES)]
    files = {arch: folder / f"{arch}.json" for arch in arguments.systems or usual}
    context = get_context("forkserver")
    context.set_forkserver_preload(["__main__", "vltk.stages.pretrain", "torch._dynamo"])
    for arch in arguments.systems or [arch for arch, file in files.items() if not file.exists()]:
        longer = SHAPES_STEPS.get(arch) if arguments.data != "flickr8k" else None
        with ProcessPoolExecutor(1, context) as process:  # its own, so that its peak memory is its own
            steps = arguments.steps or longer or USUAL_STEPS[arguments.data]
            row = process.submit(measure, arch, features, steps, arguments).result()
        files[arch].write_text(json.dumps(row))
        print(f"{arch}: {row['cpu']:.0f} s of CPU", flush=True)
    show({arch: json.loads(file.read_text()) for arch, file in files.items()}, arguments.data)


if __name__ == "__main__":
    main()
