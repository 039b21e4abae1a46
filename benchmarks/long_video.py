"""Peak memory of extracting from a video, and of training on it, as the video grows to an hour.

    python benchmarks/long_video.py [MINUTES...]

The video is a generated test picture with a subtitle every four seconds. Each stage is a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXTRACT = ["--features=frame", "--model=timm/resnet18.a1_in1k", "--image-size=64", "--grid=2"]
PRETRAIN = ["--arch=hero", "--size=tiny", "--steps=10", "--batch-size=64", "--train-split=all"]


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("minutes", nargs="*", type=int, default=[5, 60])
    print("| Minutes | Features, MB | `extract`, peak MB | `pretrain`, peak MB |\n|---|---|---|---|")
    for minutes in parser.parse_args().minutes:
        with tempfile.TemporaryDirectory() as name:
            files, dataset, frames, model = (
                Path(name, one) for one in ("files", "dataset", "frames", "model")
            )
            make_video(files, minutes)
            peak_megabytes("fetch", files, "--split=all", "-o", dataset)
            extracting = peak_megabytes("extract", dataset, *EXTRACT, "--device=cpu", "-o", frames)
            training = peak_megabytes("pretrain", frames, *PRETRAIN, "--device=cpu", "-o", model)
            stored = sum(file.stat().st_size for file in frames.glob("*.tar")) / 1e6
            print(f"| {minutes} | {stored:.0f} | {extracting:,.0f} | {training:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
