"""Image generators: one causal stack over words and the discrete codes of a picture."""

from vltk.systems.entry import DESCRIPTION, Entry

CODES = {"features": "codes"}

SYSTEMS = {
    "dall-e": Entry(
        "painting.dall_e",
        "features",
        "Paints a grid of codes after a padded text, through row, column and window masks",
        DESCRIPTION,
        departs="Vector-quantised codes by default; BERT's tokenizer; the masks save no work",
        task="generation",
        parameters=12_000,
        extraction=CODES,
    ),
    "cogview": Entry(
        "painting.cogview",
        "features",
        "Paints codes with sandwich norms, and ranks its pictures by its own caption loss",
        DESCRIPTION,
        departs="Captions while it pretrains; a code has its row and column; a mean loss for each side",
        task="captioning",
        parameters=4_000,
        extraction=CODES,
    ),
    "cm3": Entry(
        "painting.cm3",
        "features",
        "Causal masking, so that painting, captioning and infilling are prompts",
        DESCRIPTION,
        departs="A document is one picture and its caption, not a web page; a code has its row and column",
        task="captioning",
        parameters=2_700,
        extraction=CODES,
    ),
}
