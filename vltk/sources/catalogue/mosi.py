"""CMU-MOSI (Zadeh et al., 2016): opinions in video reviews, each with a sentiment from -3 to 3."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vltk.errors import VltkError
from vltk.sources.catalogue.holdings import File, Holdings, loose
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.videos import YOUTUBE, clip_row
from vltk.sources.source import Row

HOME = "http://immortal.multicomp.cs.cmu.edu/CMU-MOSI"
LABELS = loose(f"{HOME}/labels/CMU_MOSI_Opinion_Labels.csd", "cmu-mosi", 1e6)
WORDS = loose(f"{HOME}/language/CMU_MOSI_TimestampedWords.csd", "cmu-mosi", 3e6)
PAUSE = "sp"
# The standard folds, which are in no file of the dataset. The other 52 videos are for training.
FOLDS = {
    "val": "WKA5OygbEKI c5xsKMxpXnc atnd_PF-Lbs bvLlb-M3UXU bOL9jKpeJRs _dI--eQ6qVU ZAIRrfG22O0 X3j2zQgwYgE "
    "aiEXnCPZubE ZUXBRvtny7o",
    "test": "tmZoasNr4rU zhpQhgha_KU lXPQBPVc5Cw iiK8YX8oH1E tStelxIAHjw nzpVDcQ0ywM etzxEpPuc6I cW1FSBF59ik "
    "d6hH302o4v8 k5Y_838nuGo pLTX3ipuDJI jUzDDGyPkXU f_pcplsH_V0 yvsjCA6Y5Fc nbWiPyCm4g0 rnaNMUZpvvg "
    "wMbj6ajWbic cM3Yna7AavY yDtzw_Y-7RU vyB00TXsimI dq3Nf_lMPnE phBUpBr1hSo d3_k5Xpfmik v0zCBqDeKcE "
    "tIrG4oNLFzE fvVhgmXxadc ob23OKe5a9Q cXypl4FnoZo vvZ4IcEtiZc f9O3YtZ2VfI c7UH_rxdZv4",
}
SPLIT_OF = {video: split for split, videos in FOLDS.items() for video in videos.split()}


def _sequences(files: Holdings, file: File) -> dict[str, list[tuple[float, float, Any]]]:
    """By video, each start and end with its value."""
    try:
        import h5py
    except ImportError:
        raise VltkError("CMU-MOSI's files are HDF5: install h5py (the extra `hdf5`).") from None
    with files.open(file) as opened:
        content = io.BytesIO(opened.read())
    try:
        with h5py.File(content) as stored:
            [sequence] = stored.values()
            return {
                video: [
                    (start, end, value)
                    for (start, end), (value,) in zip(
                        group["intervals"][()].tolist(), group["features"][()].tolist(), strict=True
                    )
                ]
                for video, group in sequence["data"].items()
            }
    except OSError as error:
        raise ValueError(str(error)) from None


def _rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    words = files.once(_sequences, WORDS) if files.has(WORDS) else {}
    for video, opinions in files.once(_sequences, LABELS).items():
        for at, (start, end, score) in enumerate(
            opinions if SPLIT_OF.get(video, "train") == pick.split else ()
        ):
            said = (
                word.decode()
                for since, until, word in words.get(video, ())
                if start <= (since + until) / 2 < end
            )
            text = " ".join(word for word in said if word != PAUSE)
            examples = [("sentiment", {"id": f"{video}[{at}]", "text": text or None, "score": score})]
            subtitles = [(start, end, text)] * bool(text)
            yield clip_row(
                video, max(start, 0), end, f"{video}[{at}]", examples=examples, subtitles=subtitles
            )


MOSI = Named(
    "cmu-mosi",
    {"train": Split(1284, LABELS), "val": Split(229, LABELS), "test": Split(686, LABELS)},
    _rows,
    replace(YOUTUBE, typical_bytes=500e3),
    by_url=True,
    has_clips=True,
)
