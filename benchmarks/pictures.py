"""Do the pictures painted for held-out captions show the shapes that they name?

    python benchmarks/pictures.py [ARCH...] [--sheet FILE]

The image generators are pretrained at `tiny` on codes of `shapes`: 48 pixels, in grids of 6 x 6. DALL-E has
its own relaxed autoencoder, and the others share a vector-quantised one.
The judge is a small classifier that has seen only real renders. It names the colour and the kind of the shape
in each ninth of a picture. A score is the share of the captions' shapes that it finds. Chance is the same
score with each picture held against another's caption. No caption is among the training ones.
Painting many shapes would raise the score, so the table also counts them.

Everything is kept in --home, and an interrupted run continues.
"""

import argparse
import json
import random
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_model, save_model
from torch import nn

import vltk
from vltk.features.codebook import Codebook
from vltk.features.codes import square_crop
from vltk.features.pixels import fit
from vltk.sources.scenes import COLOURS, GRID, KINDS, PLACES, make_scene
from vltk.sources.shapes import describe, draw
from vltk.stages.generate import CANDIDATES_PER_PICTURE
from vltk.stages.generate.sheet import contact_sheet
from vltk.systems import painting

SIDE, CODEBOOK_IMAGES, MORE_IMAGES, CODEBOOK_STEPS, STEPS = 48, 5000, 10_000, 1200, 2000
JUDGE_SCENES, JUDGE_STEPS, CAPTIONS, SHEET_ROWS = 1500, 600, 200, 8
NO_COLOUR = len(COLOURS)


def render(scenes):
    return torch.stack([fit(draw(scene), square_crop(SIDE)) for scene in scenes]).numpy()


def ninths(pictures):
    cut = torch.from_numpy(pictures).view(-1, GRID, SIDE // GRID, GRID, SIDE // GRID, 3)
    return cut.permute(0, 1, 3, 5, 2, 4).flatten(0, 2) / 127.5 - 1


def trained_judge(file):
    torch.manual_seed(0)
    judge = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
    judge.extend([nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU()])
    judge.append(nn.Linear(64, NO_COLOUR + 1 + len(KINDS)))
    if file.exists():
        load_model(judge, file)
        return judge
    scenes = [make_scene(f"judge-{number}") for number in range(JUDGE_SCENES)]
    colours, kinds = torch.full((len(scenes), GRID**2), NO_COLOUR), torch.full((len(scenes), GRID**2), -100)
    for number, scene in enumerate(scenes):
        for shape in scene.shapes:
            at = number, PLACES.index(shape.place)
            colours[at], kinds[at] = list(COLOURS).index(shape.colour), KINDS.index(shape.kind)
    cells, colours, kinds = ninths(render(scenes)), colours.flatten(), kinds.flatten()
    optimiser, odds = torch.optim.Adam(judge.parameters()), torch.where(colours == NO_COLOUR, 0.05, 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=JUDGE_STEPS)
    for chosen in odds.multinomial(JUDGE_STEPS * 64, replacement=True).view(JUDGE_STEPS, -1):
        logits = judge(cells[chosen]).split([NO_COLOUR + 1, len(KINDS)], 1)
        sum(map(nn.functional.cross_entropy, logits, (colours[chosen], kinds[chosen]))).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    save_model(judge, file)
    return judge


def held_out(*datasets):
    """Scenes, each with a caption that no image of the datasets has. The five kinds are taken in turn."""
    tables = (vltk.Artifact.open(dataset).table("captions") for dataset in datasets)
    known = {caption for table in tables for caption in table["caption"].to_pylist()}
    scenes = ((number, make_scene(f"held-out-{number}")) for number in count())
    captioned = ((scene, describe(scene, random.Random(number))[number % 5]) for number, scene in scenes)
    return zip(*islice((one for one in captioned if one[1] not in known), CAPTIONS), strict=True)


@torch.no_grad()
def report(name, pictures, scenes, judge):
    logits = judge(ninths(pictures)).view(len(pictures), GRID**2, -1).split([NO_COLOUR + 1, len(KINDS)], 2)
    colours, kinds = (one.argmax(2).numpy() for one in logits)

    def found(shift):
        each = []
        for number, scene in enumerate(scenes):
            for shape in scene.shapes:
                is_colour = colours[number - shift] == list(COLOURS).index(shape.colour)
                is_both = is_colour & (kinds[number - shift] == KINDS.index(shape.kind))
                each.append((is_colour.any(), is_both.any()))
        return 100 * np.mean(each, 0)

    (colour, both), chances = found(0), np.mean([found(shift) for shift in range(1, 21)], 0)
    shapes = (colours != NO_COLOUR).sum(1).mean()
    print(
        f"| {name} | {both:.0f} | {chances[1]:.0f} | {colour:.0f} | {chances[0]:.0f} | {shapes:.1f} |",
        flush=True,
    )


def trained(arch, dataset, more, home, cores):
    name, own = ("relaxed-codes", {"dvae": True}) if arch == "dall-e" else ("codes", {})
    fitting = {"image_size": SIDE, "steps": CODEBOOK_STEPS, **own}
    codes = vltk.extract(dataset, features="codes", **fitting, output=home / name, **cores)
    more_codes = vltk.extract(more, features="codes", codebook=codes, output=home / f"more-{name}", **cores)
    training = {"size": "tiny", "steps": STEPS, "train_split": "train+val"}
    return vltk.pretrain([codes, more_codes], arch=arch, **training, output=home / arch, **cores)


def painted(model, captions, **options):
    folder = vltk.generate(model, text=captions, count=1, **options)
    listing = json.loads((folder / "pictures.json").read_text())["pictures"]
    return np.stack([np.array(Image.open(folder / row["file"])) for row in listing])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("systems", nargs="*", metavar="ARCH")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/pictures"))
    parser.add_argument(
        "--sheet", type=Path, help="where to save each system's pictures for the first captions"
    )
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    home, cores = arguments.home, {"workers": arguments.workers}

    dataset = vltk.fetch("shapes", limit=CODEBOOK_IMAGES, output=home / "shapes", **cores)
    more = vltk.fetch("shapes", limit=MORE_IMAGES, seed=1, output=home / "more-shapes", **cores)
    models = {
        arch: trained(arch, dataset, more, home, cores) for arch in arguments.systems or painting.SYSTEMS
    }
    judge, (scenes, captions) = trained_judge(home / "judge.safetensors"), held_out(dataset, more)
    real, columns = render(scenes), []

    print("| Pictures | Colour and kind | Chance | Colour | Chance | Shapes |\n|---|---|---|---|---|---|")
    report("Real renders", real, scenes, judge)
    for arch, model in models.items():
        book = Codebook.of(model)
        own_codes = book.autoencoder.encode(torch.from_numpy(real) / 127.5 - 1)[1].numpy()
        report(f"Those, through `{arch}`'s autoencoder", book.decode(own_codes), scenes, judge)
        ways = {f"`{arch}`, no guidance": {"candidates": 1, "guidance": 1}, f"`{arch}`": {"candidates": 1}}
        if vltk.load_model(model).ranks_by:
            ways[f"`{arch}`, the best of {CANDIDATES_PER_PICTURE}"] = {}
        for name, way in ways.items():
            report(name, pictures := painted(model, captions, **way, **cores), scenes, judge)
        columns.append(pictures)
    if arguments.sheet:
        contact_sheet(list(zip(captions, np.stack([real, *columns], 1)[:SHEET_ROWS], strict=False))).save(
            arguments.sheet
        )


if __name__ == "__main__":
    main()
