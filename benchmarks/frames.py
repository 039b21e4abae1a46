"""Eight exact frames from a clip, beside decord and torchcodec.

    python benchmarks/frames.py [VIDEO...] [--repeats N]

The videos default to those in $VLTK_TEST_DATA/videos. Every contender opens the file and returns the same
eight frames, evenly spread, as full-size RGB arrays. The pictures are compared.
The peers are handed the frames' numbers or times for nothing, and each counts with its fastest way of
asking that gives the right pictures. Every contender has a process of its own, and the same allocator
settings. Each video has one core, as in a stage or a data loader, and the best of the repeats counts.
"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from vltk.allocator import reuse_freed_memory
from vltk.media.cutting import find_ffmpeg
from vltk.media.videos import Video, even_times, probe_video, sample_frames
from vltk.progress import show_table

COUNT = 8
COLOUR_ROUNDING = 4  # the mean difference, of 255, that is forgiven a peer with another FFmpeg


def vltk_frames(path, numbers, times):
    return [frame.pixels for frame in sample_frames(path, COUNT)]


def decord_batch(path, numbers, times):
    import decord

    return decord.VideoReader(path, num_threads=1).get_batch(numbers).asnumpy()


def decord_in_order(path, numbers, times):
    import decord

    reader, frames = decord.VideoReader(path, num_threads=1), []
    for gap in np.diff(numbers, prepend=-1).tolist():
        if gap > 1:
            reader.skip_frames(gap - 1)
        frames.append(reader.next().asnumpy() if gap else frames[-1])
    return frames


def torchcodec_decoder(path, seek_mode):
    import torch
    from torchcodec.decoders import VideoDecoder

    torch.set_num_threads(1)
    return VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode=seek_mode)


def torchcodec_exact(path, numbers, times):
    return torchcodec_decoder(path, "exact").get_frames_at(numbers).data.numpy()


def torchcodec_approximate(path, numbers, times):
    return torchcodec_decoder(path, "approximate").get_frames_played_at(times).data.numpy()


def vltk_without_skipping(path, numbers, times):
    """What is left of vltk's way without its skipping, on the same FFmpeg: it separates the two gains."""
    from vltk.media import decoding

    decoding.SKIPS_SAFELY = ()
    return vltk_frames(path, numbers, times)


WAYS = {
    "vltk": [vltk_frames],
    "decord": [decord_batch, decord_in_order],
    "torchcodec": [torchcodec_exact, torchcodec_approximate],
    "vltk, no skipping": [vltk_without_skipping],
}


def timed(way, request):
    """Seconds, and a sample of the pixels; or None if this way cannot read the file."""
    reuse_freed_memory()
    start = time.perf_counter()
    try:
        frames = way(*request)
    except (RuntimeError, ValueError, IndexError):
        return None
    return time.perf_counter() - start, np.stack([frame[::4, ::4] for frame in frames])


def best_seconds(pools, path, repeats):
    """By contender; NaN for one that has no way to give the right pictures."""
    with Video(path) as video:
        times = even_times(COUNT, 0, video.duration)
        numbers = video.frame_numbers(times)
        middles = (np.append(video.timeline.seconds, video.duration)[[numbers, numbers + 1],]).mean(0)
        request = str(path), numbers.tolist(), (middles + video.timeline.origin).tolist()
        expected = np.stack([frame.pixels[::4, ::4] for frame in video.frames(times)]).astype(int)
    best = dict.fromkeys(WAYS, np.nan)
    for _ in range(repeats):  # in turns, so that a slow spell of the machine falls on all alike
        for name, ways in WAYS.items():
            for seconds, pixels in filter(
                None, (pools[name].submit(timed, way, request).result() for way in ways)
            ):
                if (
                    pixels.shape == expected.shape
                    and np.abs(pixels - expected).mean((1, 2, 3)).max() < COLOUR_ROUNDING
                ):
                    best[name] = np.fmin(best[name], seconds)
    return np.array(list(best.values()))


def usual_videos(folder, scratch):
    """The test videos as they are, and two again as x264 writes by default, which is with B-frames."""
    singles = sorted([*folder.glob("misc/*.mp4"), *folder.glob("misc/*.webm"), *folder.glob("msvd/*")])
    groups = {path.name[:20]: [path] for path in singles} | {"msrvtt": sorted(folder.glob("msrvtt/*.mp4"))}
    for path in (*folder.glob("misc/*.webm"), *folder.glob("msvd/UXs*")):
        copy = Path(scratch, f"{path.stem}.mp4")
        subprocess.run([find_ffmpeg(), "-v", "error", "-i", path, "-an", "-c:v", "libx264", copy], check=True)
        groups[f"{path.name[:14]}, x264"] = [copy]
    return groups


def compare(groups, repeats):
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in WAYS}
    best_seconds(pools, next(iter(groups.values()))[0], 1)  # the imports
    rows = []
    for name, paths in groups.items():
        seconds = np.mean([best_seconds(pools, path, repeats) for path in paths], 0)
        info = probe_video(paths[0])
        kind = f"{info.codec} {info.height}p {info.rate:.0f} fps"
        milliseconds = ("wrong" if np.isnan(each) else f"{1000 * each:.0f}" for each in seconds)
        rows.append([name, kind, *milliseconds, f"{np.fmin(*seconds[1:3]) / seconds[0]:.2f}x"])
    for pool in pools.values():
        pool.shutdown()
    print(f"Milliseconds for {COUNT} frames of a video, on one core")
    show_table(["", "", *WAYS, "vltk is"], rows, stdout=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.videos and "VLTK_TEST_DATA" not in os.environ:
        parser.error("name some videos, or set VLTK_TEST_DATA")
    with tempfile.TemporaryDirectory() as scratch:
        groups = {path.name: [path] for path in arguments.videos}
        compare(
            groups or usual_videos(Path(os.environ["VLTK_TEST_DATA"], "videos"), scratch), arguments.repeats
        )


if __name__ == "__main__":
    main()
