"""Systems that read a video's frames in time."""

from vltk.systems.entry import DESCRIPTION, Entry

SYSTEMS = {
    "videobert": Entry(
        "video.videobert",
        "features",
        "A video as a sentence of cluster ids, in BERT's own vocabulary",
        DESCRIPTION,
        departs="Centroids are projected; text or video alone is an input to mix in; no joined lines",
        task="captioning",
        extraction={"features": "codes", "over": "frame"},
        video=True,
        joins={"codes": {"features": "codes"}},
    ),
    "hero": Entry(
        "video.hero",
        "features",
        "Each subtitle with its frames, then a temporal transformer",
        DESCRIPTION,
        departs="Frames are shuffled before fusion; one subtitle a video is a query; no hard negatives",
        task="retrieval",
        video=True,
    ),
    "univl": Entry(
        "video.univl",
        "features",
        "Two encoders by MIL-NCE, then a cross encoder and a decoder",
        DESCRIPTION,
        departs="MIL-NCE is on projected cosines; matching has one negative, not the whole batch",
        task="captioning",
        video=True,
    ),
    "victor": Entry(
        "video.victor",
        "features",
        "Order and reconstruction tasks, and contrasts with momentum queues",
        DESCRIPTION,
        departs="Each side's vector is made without the other; the temperature is learned",
        task="retrieval",
        video=True,
    ),
}
