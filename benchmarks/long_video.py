"""Peak memory of each stage, in megabytes, as its video grows to an hour.

    python benchmarks/long_video.py [MINUTES...]

The video is a generated test picture with a subtitle every four seconds. Each stage is a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from vltk.progress import show_table

EXTRACT = ["--features=frame", "--model=timm/resnet18.a1_in1k", "--image-size=64", "--grid=2"]
PRETRAIN = ["--size=tiny", "--steps=10", "--train-split=all"]
HERO = ["--arch=hero", "--batch-size=64", "--set=contrastive_weight=1"]
VIOLET = ["--arch=violet", "--batch-size=8"]


def make_video(folder, minutes):
    folder.mkdir()
    picture = ["-f", "lavfi", "-i", f"testsrc=size=64x64:rate=2:duration={60 * minutes}"]
    encoding = ["-pix_fmt", "yuv420p", "-preset", "ultrafast", "-threads", "1"]
    subprocess.run(["ffmpeg", "-v", "error", *picture, *encoding, folder / "talk.mp4"], check=True)

    def clock(seconds):
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},000"

    cues = (
        f"{n + 1}\n{clock(4 * n)} --> {clock(4 * n + 3)}\nthis is line {n}\n" for n in range(15 * minutes)
    )
    (folder / "talk.srt").write_text("\n".join(cues))


def peak_megabytes(*words):
    """Of the command's largest process. Linux counts in kilobytes."""
    command = [sys.executable, "-m", "vltk", *map(str, words), "--workers=1"]
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        said.seek(0)
        if status:
            raise RuntimeError(said.read())
    return usage.ru_maxrss / 1e3


def peaks(folder, minutes):
    files, dataset, frames, model, violet, vectors = (
        folder / name for name in ("files", "dataset", "frames", "model", "violet", "vectors")
    )
    make_video(files, minutes)
    peak_megabytes("fetch", files, "--split=all", "-o", dataset)
    commands = {
        "`extract`": ["extract", dataset, *EXTRACT, "-o", frames],
        "`pretrain` HERO": ["pretrain", frames, *HERO, *PRETRAIN, "-o", model],
        "`pretrain` VIOLET": ["pretrain", dataset, *VIOLET, *PRETRAIN, "-o", violet],
        "Embed": ["extract", frames, "--features=embedding", "--model", model, "-o", vectors],
        "`search`": ["search", vectors, "--text=line 70"],
        "`predict`": ["predict", model, files / "talk.mp4", "--text=line 70"],
    }
    return {name: peak_megabytes(*words, "--device=cpu") for name, words in commands.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("minutes", nargs="*", type=int, default=[5, 60])
    rows = []
    for minutes in parser.parse_args().minutes:
        with tempfile.TemporaryDirectory() as folder:
            found = peaks(Path(folder), minutes)
        rows.append([str(minutes), *(f"{peak:,.0f}" for peak in found.values())])
    show_table(["Minutes", *found], rows, stdout=True)


if __name__ == "__main__":
    main()
