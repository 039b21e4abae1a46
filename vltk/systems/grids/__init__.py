"""Systems that put words and a grid of cells or patches through one encoder."""

from vltk.systems.entry import DESCRIPTION, TRANSFORMERS, Entry

SYSTEMS = {
    "pixel-bert": Entry(
        "grids.pixel_bert",
        "pixels",
        "A trained CNN's cells, sampled at random",
        DESCRIPTION,
        departs="The CNN learns by AdamW, not SGD, and starts at random unless a vision_tower is named",
        task="vqa",
        parameters=135,
    ),
    "soho": Entry(
        "grids.soho",
        "pixels",
        "A trained CNN's cells, as entries of a moving dictionary",
        DESCRIPTION,
        departs="As pixel-bert; and a learned gate mixes each cell with its entry",
        task="nlvr2",
    ),
    "fashionbert": Entry(
        "grids.fashionbert",
        "features",
        "Patches that a CNN saw one by one, with adaptive loss weights",
        DESCRIPTION,
        departs="A patch's projection has a bias, in place of a segment table",
        task="retrieval",
        parameters=111,
        extraction={"features": "grid", "grid": "8", "crops": True},
    ),
    "vilt": Entry(
        "grids.vilt",
        "pixels",
        "One stream on raw patches",
        TRANSFORMERS,
        departs="No RandAugment; transport (alignment_weight=0.1) and sampling (most_regions=200) are off",
        task="vqa",
        parameters=112,
    ),
    "vlmo": Entry(
        "grids.vlmo",
        "pixels",
        "Shared attention, and an expert for each modality",
        DESCRIPTION,
        departs="No BEiT stage; patches also have absolute positions; only captions are hard negatives",
        task="vqa",
    ),
}
