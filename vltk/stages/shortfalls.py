"""What a dataset lacks of a split, which a score or a submission would otherwise pass over in silence."""

from collections.abc import Iterator

import pyarrow.compute as pc

from vltk.store.artifact import Artifact

OFFICIAL_COUNTS = {  # by dataset and split: of examples or, where those are captions, of images
    "vqa-v1": {"val": 121_512, "test": 244_302},
    "vqa-v2": {"val": 214_354, "test": 447_793},
    "gqa": {"testdev": 12_578},
    "nlvr2": {"dev": 6982, "test1": 6967, "test2": 6970},
    "snli-ve": {"dev": 17_858, "test": 17_901},
    "vcr": {"val": 26_534, "test": 25_263},
    "coco-2014": {"val": 40_504},
    "coco-karpathy": {"val": 5000, "test": 5000},
    "flickr30k": {"val": 1014, "test": 1000},
    "nocaps": {"val": 4500, "test": 10_600},
    "visdial": {"val": 2064, "test": 8000},
    "multi30k": {"val": 1014, "test_2016_flickr": 1000, "test_2017_flickr": 1000},
    "r2r": {"val_seen": 1020, "val_unseen": 2349, "test": 4173},
    "tvr": {"val": 10_895, "test_public": 5445},
}


def shortfalls(
    dataset: Artifact, split: str, examples: int | None = None, features: Artifact | None = None
) -> Iterator[str]:
    """A clause for each. `examples` is how many the split was found to have."""
    source = dataset.manifest.options.get("source", "")
    official = OFFICIAL_COUNTS.get(source, {}).get(split) if examples is not None else None
    is_limited = not dataset.manifest.details.get("plan", {}).get("is_whole_source", True)
    if official and examples != official:
        yield f"{source} has {official:,} examples in {split}, not {examples:,}"
    elif is_limited and not official and not source.startswith("shapes"):  # which has no end
        yield "the dataset was fetched with --limit"
    tried = dataset.index(["key", "split"]).filter(pc.field("split").isin(split.split("+")))["key"].unique()
    if lost := pc.index_in(tried, (features or dataset).stored(["key"])["key"]).null_count:
        yield f"{lost:,} of its {len(tried):,} files failed or were filtered out, with their examples"
