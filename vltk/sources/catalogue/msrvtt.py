"""MSR-VTT (Xu et al., 2016), in its own splits and in those of JSFusion (Yu et al., 2018), known as 1k-A."""

from collections import defaultdict
from collections.abc import Iterator

from vltk.sources.catalogue.holdings import File, Holdings, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import Collection
from vltk.sources.source import Row

VIDEOS = published("https://www.robots.ox.ac.uk/~maxbain/frozen-in-time/data/MSRVTT.zip", "msrvtt", 6.6e9)
TEXTS = published(
    "https://github.com/ArrowLuo/CLIP4Clip/releases/download/v0.0/msrvtt_data.zip", "msrvtt", 5e6
)
CAPTIONS = File("MSRVTT_data.json", TEXTS, r"(MSRVTT_data|MSR_VTT|\w*videodatainfo\w*|captions)\.json")
TEST_LIST = File("MSRVTT_JSFUSION_test.csv", TEXTS, r"MSRVTT_(JSFUSION_)?test\.csv")
NUMBERS = {"train": range(6513), "val": range(6513, 7010), "test": range(7010, 10_000)}


def _captions(files: Holdings) -> dict[str, list[str]]:
    """In the order of the videos. Repeats within a file count, but a video's captions in a second do not."""
    captions: dict[str, list[str]] = {}
    for part in files.parts(CAPTIONS):
        own = defaultdict(list)
        for path, video in (("sentences", "video_id"), ("annotations", "image_id")):
            for sentence in files.items(part, path):
                own[sentence[video]].append(sentence["caption"].strip())
        captions = own | captions
    return {video: captions[video] for video in sorted(captions, key=_number)}


def _number(video: str) -> int:
    return int(video.removeprefix("video"))


def _row(video: str, captions: list[str]) -> Row:
    return Row(video, video, captions=captions, origins=[f"msrvtt:{video}"])


def _official_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    captions = files.once(_captions)
    return (_row(video, captions[video]) for video in captions if _number(video) in NUMBERS[pick.split])


def _jsfusion_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    tested = {record["video_id"]: [record["sentence"]] for record in files.csv_records(TEST_LIST)}
    if pick.split == "test":
        return (_row(*entry) for entry in tested.items())
    return (_row(*entry) for entry in files.once(_captions).items() if entry[0] not in tested)


_CLIPS = Collection(media="video", typical_bytes=660e3)
OFFICIAL = Named(
    "msrvtt",
    {name: Split(len(NUMBERS[name]), CAPTIONS, [VIDEOS]) for name in NUMBERS},
    _official_rows,
    _CLIPS,
)
JSFUSION = Named(
    "msrvtt-1ka",
    {"train": Split(9000, CAPTIONS, [VIDEOS]), "test": Split(1000, CAPTIONS, [VIDEOS])},
    _jsfusion_rows,
    _CLIPS,
)
