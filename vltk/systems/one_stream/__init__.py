"""Systems that put words and regions through one encoder."""

from vltk.systems.entry import DESCRIPTION, Entry

SYSTEMS = {
    "unified-vlp": Entry(
        "one_stream.unified_vlp",
        "features",
        "One stream, two attention masks",
        DESCRIPTION,
        departs="It does not start from UniLM",
        task="captioning",
    ),
}
