"""Systems that were made for one task, one domain or many languages."""

from vltk.systems.entry import DESCRIPTION, Entry

SYSTEMS = {
    "vd-bert": Entry(
        "specialised.vd_bert",
        "features",
        "One stream over a dialogue, under two masks, so that it ranks and writes answers",
        DESCRIPTION,
        departs="A pair is pooled from its last token, and options compete in a softmax",
        task="dialogue",
        parameters=111,  # BERT's, and the projection of 2,048 features
    ),
    "visdial-bert": Entry(
        "specialised.visdial_bert",
        "features",
        "ViLBERT over a dialogue, whose words and regions are still masked",
        DESCRIPTION,
        departs="Options compete in a softmax, in a pass with nothing masked",
        task="dialogue",
        parameters=236,  # ViLBERT's
    ),
    "rvl-bert": Entry(
        "specialised.rvl_bert",
        "features",
        "VL-BERT over a subject and an object, with mask attention and a spatial module",
        DESCRIPTION,
        departs="Its mask attention is over stored regions or cells, not a trained CNN's map",
        task="relationships",
        parameters=113,  # VL-BERT's
    ),
    "m3p": Entry(
        "specialised.m3p",
        "features",
        "One stream for many languages, on captions that a dictionary code-switches",
        DESCRIPTION,
        departs="It starts from XLM-R only if text_tower says so, and fine-tuning is not code-switched",
        task="multilingual-retrieval",
    ),
    "tap": Entry(
        "specialised.tap",
        "features",
        "Reads OCR words and boxes, and answers by pointing at them",
        DESCRIPTION,
        departs="Its losses on OCR words belong to the task, and a word's own embedding stands for FastText",
        task="scene-text",
    ),
    "kaleido-bert": Entry(
        "specialised.kaleido_bert",
        "pixels",
        "55 patches at five scales, with a task for each scale",
        DESCRIPTION,
        departs="It aligns words and patches itself, trains its CNN, and predicts colours, not features",
        task="retrieval",
    ),
}
