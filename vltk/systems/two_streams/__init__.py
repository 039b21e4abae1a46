"""Systems that give words and pictures encoders of their own, and then let them meet."""

from vltk.systems.entry import TRANSFORMERS, Entry

SYSTEMS = {
    "lxmert": Entry(
        "two_streams.lxmert",
        "features",
        "Two streams with tied cross-attention",
        TRANSFORMERS,
        departs="Questions are answered from the first step",
        task="vqa",
    ),
}
