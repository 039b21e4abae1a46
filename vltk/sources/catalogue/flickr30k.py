"""Flickr30k (Young et al., 2014) and what was built on its photos: Entities, SNLI-VE and Multi30k."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from vltk.sources.catalogue.coco import KARPATHY_ZIP, karpathy_images
from vltk.sources.catalogue.holdings import Entry, File, Holdings, loose, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import FLICKR30K, coco_id, flickr_row, stem, unit_box
from vltk.sources.source import Row

ENTITIES_HOME = "https://github.com/BryanPlummer/flickr30k_entities/raw/master"
ENTITIES_ZIP = published(f"{ENTITIES_HOME}/annotations.zip", "flickr30k-entities", 30e6)
SENTENCES = File("Sentences/*.txt", ENTITIES_ZIP, r"Sentences/\d+\.txt")
OBJECTS = File("Annotations/*.xml", ENTITIES_ZIP, r"Annotations/\d+\.xml")
PHRASE = re.compile(r"\[/EN#(\d+)/(\S+)\s([^\]]*)\]")

SNLI_HOME = "https://storage.googleapis.com/allennlp-public-data/snli-ve"
MULTI30K_HOME = "https://github.com/multi30k/dataset/raw/master/data/task1"


def _caption_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for image, captions in karpathy_images(files, pick):
        yield flickr_row(stem(image["filename"]), captions=captions)


def _entity_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    sentences = files.once(_by_photo, SENTENCES)
    objects = files.once(_by_photo, OBJECTS) if files.has(OBJECTS) or not files.owns(SENTENCES) else {}
    for photo in filter(pick.wants, filter(None, files.lines(pick.file)) if pick.split else sentences):
        boxes, size = _chain_boxes(files, objects[photo]) if objects else ({}, None)
        captions, phrases = [], []
        for number, line in enumerate(filter(None, files.lines(sentences[photo]))):
            captions.append(PHRASE.sub(r"\3", line))
            for at, marked in enumerate(PHRASE.finditer(line)):
                start = len(PHRASE.sub(r"\3", line[: marked.start()]))
                phrase = {
                    "id": f"{photo}-{number}-{at}",
                    "sentence": captions[-1],
                    "start": start,
                    "end": start + len(marked[3]),
                    "types": marked[2].split("/"),
                    "boxes": boxes.get(marked[1], []),
                    "drawn_on": size,
                }
                phrases.append(("phrases", phrase))
        if not captions:
            raise ValueError("it is empty")
        yield flickr_row(photo, captions=captions, examples=phrases)


def _by_photo(files: Holdings, file: File) -> dict[str, Entry]:
    return {stem(entry.name): entry for entry in files.parts(file)}


def _chain_boxes(files: Holdings, entry: Entry) -> tuple[dict[str, list[list[float]]], list[int]]:
    """The boxes of each chain of phrases that mean one thing, and the picture's size."""
    with files.open(entry) as file:
        root = ElementTree.parse(file).getroot()
    size = [int(root.findtext(f"size/{side}", "")) for side in ("width", "height")]
    boxes = defaultdict(list)
    for thing in root.iterfind("object[bndbox]"):
        corners = [int(thing.findtext(f"bndbox/{edge}", "")) - 1 for edge in ("xmin", "ymin", "xmax", "ymax")]
        for chain in thing.iterfind("name"):
            boxes[(chain.text or "").strip()].append(unit_box(corners, size))
    return boxes, size


def _entailment_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    """`sentence1`, the photo's caption, is left out: a model that reads it need not look."""
    for part in files.parts(pick.file):
        for pair in files.json_lines(part):
            if (label := pair["gold_label"]) != "-":  # the annotators did not agree
                example = {"id": pair["pairID"], "sentence": pair["sentence2"], "label": label}
                yield flickr_row(pair["captionID"].partition(".")[0], examples=[("statements", example)])


def _translation_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    """Only their line numbers tie the sentences to the photos."""
    names = list(filter(None, files.lines(pick.file)))
    texts = {}
    for language in ("en", "de", "fr") if "2017" in pick.split else ("en", "de", "fr", "cs"):
        file = loose(f"{MULTI30K_HOME}/raw/{pick.split}.{language}.gz", "multi30k")
        if language == "en" or files.has(file):
            texts[language] = lines = list(files.lines(file))
            if len(lines) < len(names) or any(lines[len(names) :]):
                raise ValueError(f"it has {len(lines):,} lines for {len(names):,} photos")
    english = texts.pop("en")
    for at, name in enumerate(names):
        examples = [
            ("translations", {"id": f"{pick.split}-{at + 1}-{code}", "text": english[at], **translated})
            for code, lines in texts.items()
            if (translated := {"language": code, "translation": lines[at]})["translation"]
        ]
        row = flickr_row(stem(name), captions=[english[at]], examples=examples)
        yield row._replace(origins=[f"coco:{found}"]) if (found := coco_id(row.location)) else row


_KARPATHY = File("dataset_flickr30k.json", KARPATHY_ZIP)
CAPTIONS = Named(
    "flickr30k",
    {name: Split(images, _KARPATHY) for name, images in [("train", 29_000), ("val", 1014), ("test", 1000)]},
    _caption_rows,
    FLICKR30K,
)
ENTITIES = Named(
    "flickr30k-entities",
    {
        name: Split(
            images,
            # Multi30k has lists of the same names.
            loose(f"{ENTITIES_HOME}/{name}.txt", "flickr30k-entities", pattern=rf"(?<!splits/){name}\.txt"),
        )
        for name, images in [("train", 29_783), ("val", 1000), ("test", 1000)]
    },
    _entity_rows,
    FLICKR30K,
    unsplit=SENTENCES,
)
SNLI_VE = Named(
    "snli-ve",
    {
        name: Split(images, loose(f"{SNLI_HOME}/snli_ve_{name}.jsonl.gz", "snli-ve"))
        for name, images in [("train", 29_783), ("dev", 1000), ("test", 1000)]
    },
    _entailment_rows,
    FLICKR30K,
    unsplit=File("*.jsonl", pattern=r"[^/]*(snli_?ve|pairs)[^/]*\.jsonl"),
)
MULTI30K = Named(
    "multi30k",
    {
        name: Split(
            images,
            loose(
                f"{MULTI30K_HOME}/image_splits/{name}.txt", "multi30k", pattern=rf"image_splits/{name}\.txt"
            ),
        )
        for name, images in [
            ("train", 29_000),
            ("val", 1014),
            ("test_2016_flickr", 1000),
            ("test_2017_flickr", 1000),
            ("test_2017_mscoco", 461),
            ("test_2018_flickr", 1071),
        ]
    },
    _translation_rows,
    FLICKR30K,
)
