"""Choosing a spoken line for local matching to find, and hiding what would give its place away."""

import numpy as np

from vltk.batches.frames import SPAN
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, end_to_end
from vltk.batches.subtitles import LINE, SUBTITLES, lines_in
from vltk.batches.videos import TOLD
from vltk.batches.visuals import Visual

DECOYS = 4  # lines that are hidden with it, on average, unless that is over half of the others


def choose_lines(batch: Batch, visual: Visual, frames: Layout) -> tuple[Stream, np.ndarray, Visual]:
    """A line to find in each video, whether each frame is shown during it, and the video without that line.

    It is the example's own if that is narration, and otherwise one of the subtitles. A video with neither
    is asked its own text, which no frame answers. Other lines go too, or the one gap would be the answer.
    """
    own, count = batch.text.select(batch.places), len(frames)
    is_during = frames.marks.get(TOLD, np.zeros(frames.offsets[-1], bool))
    lines, owners, spans = lines_in(subtitles := visual.get(SUBTITLES), own.values.device)
    if not (subtitles and len(owners)):
        return own, is_during, visual
    videos = Layout(np.bincount(owners, minlength=count))
    is_asked = (videos.lengths > 0) & ~np.logical_or.reduceat(is_during, frames.firsts)
    numbers = batch.draws.below(videos.lengths, "asked line", batch.places)
    drawn = np.where(is_asked, videos.firsts + numbers, 0)
    (starts, ends), shown = spans[drawn][frames.owners].T, frames.marks[SPAN]
    is_during = is_during | (is_asked[frames.owners] & (shown[:, 0] < ends) & (shown[:, 1] > starts))

    shares = DECOYS / (videos.lengths - is_asked).clip(2 * DECOYS)
    is_hidden = batch.draws.uniform("decoy", batch.places[owners], videos.positions) < shares[owners]
    is_hidden[drawn[is_asked]] = True
    said = subtitles.layout
    rest = subtitles.only(~is_hidden[videos.firsts[said.owners] + said.marks[LINE]])
    asked = end_to_end(own, lines).select(np.where(is_asked, count + drawn, np.arange(count)))
    return asked, is_during, visual | {SUBTITLES: rest}
