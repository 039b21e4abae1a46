"""Systems that are pretrained to write."""

from vltk.systems.entry import DESCRIPTION, Entry

SYSTEMS = {
    "simvlm": Entry(
        "generative.simvlm",
        "pixels",
        "An encoder-decoder that continues a text from an image and a prefix",
        DESCRIPTION,
        departs="It has BERT's vocabulary, and text alone comes in batches of its own",
        task="vqa",
    ),
    "m6": Entry(
        "generative.m6",
        "features",
        "One stack that denoises and continues text, with optional experts",
        DESCRIPTION,
        departs="Experts have no capacity limit and no balancing loss; it does not generate images",
        task="captioning",
        parameters=327,
        extraction={"features": "grid", "grid": "7", "crops": True},
    ),
    "xgpt": Entry(
        "generative.xgpt",
        "features",
        "An encoder and a decoder with the same weights, which also generate regions",
        DESCRIPTION,
        departs="Regions have no encoder of their own, and denoising has no attention between text and image",
        task="captioning",
    ),
    "tden": Entry(
        "generative.tden",
        "features",
        "Two encoders feed a joint encoder and a decoder; a second pass reads its own guesses",
        DESCRIPTION,
        departs="Matching is contrastive, on mean states; only the joint encoder's guesses are sampled",
        task="captioning",
    ),
    "vivo": Entry(
        "generative.vivo",
        "features",
        "Learns to name an image's set of tags, with no captions",
        DESCRIPTION,
        departs="Tags are the stored regions' classes; captions are decoded with no constraints",
        task="captioning",
    ),
    "opt": Entry(
        "generative.opt",
        "features",
        "Text, image and sound, with whole modalities masked and rebuilt",
        DESCRIPTION,
        departs="Sound is averaged to 4 rows a second; the image decoder is trained but draws no pictures",
        task="retrieval",
        joins={"audio": {"features": "audio", "fps": 4}, "codes": {}},
    ),
}
