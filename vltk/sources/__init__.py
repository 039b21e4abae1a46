"""Where rows come from: named datasets, URL lists, folders and text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from vltk.errors import VltkError, unknown

if TYPE_CHECKING:
    from vltk.sources.source import Request, Source


@dataclass(frozen=True)
class Dataset:
    source: str  # a function from a request to a source, within this package
    splits: str
    summary: str


# fmt: off
DATASETS = {name: Dataset(*entry) for name, *entry in [
    ("shapes", "shapes:source", "train val", "Generated scenes of coloured shapes, with every task's table"),
    ("cc3m", "cc3m:source", "train validation", "Conceptual Captions: 3.3 million URLs with alt text"),
    ("cc3m-wds", "catalogue.web:CC3M_WDS.source", "train validation", "A copy of 2.9 million CC3M photos"),
    ("cc12m", "catalogue.web:cc12m", "train", "Conceptual 12M, from a copy of 11 million of its photos"),
    ("sbu", "catalogue.web:SBU.source", "train", "SBU Captions: a million Flickr URLs with captions"),
    ("coyo", "catalogue.web:COYO.source", "train", "COYO-700M: 747 million URLs with alt text"),
    ("datacomp", "catalogue.web:DATACOMP.source", "train", "DataComp's small pool, with faces blurred"),
    ("datacomp-1b", "catalogue.web:DATACOMP_1B.source", "train", "DataComp-1B, with faces blurred"),
    ("coco", "catalogue.coco:source", "train val", "COCO's captions and boxes, in the splits of 2017"),
    ("coco-2014", "catalogue.coco:OF_2014.source", "train val", "COCO in the splits of 2014"),
    ("coco-karpathy", "catalogue.coco:KARPATHY.source", "train val test", "COCO in Karpathy's splits"),
    ("coco-lxmert", "catalogue.coco:LXMERT.source", "train minival", "COCO in LXMERT's splits"),
    ("visual-genome", "catalogue.genome:VISUAL_GENOME.source", "train", "Regions, questions and objects"),
    ("flickr8k", "flickr8k:source", "train dev test", "8,000 Flickr photos with five captions each"),
    ("flickr30k", "catalogue.flickr30k:CAPTIONS.source", "train val test", "In Karpathy's splits (--from)"),
    ("flickr30k-entities", "catalogue.flickr30k:ENTITIES.source", "train val test",
     "The boxes of the phrases in Flickr30k's captions (--from)"),
    ("nocaps", "catalogue.open_images:NOCAPS.source", "val test", "Captions of objects that COCO lacks"),
    ("textcaps", "catalogue.open_images:TEXTCAPS.source", "train val test", "Captions that quote signs"),
    ("textvqa", "catalogue.open_images:TEXTVQA.source", "train val test", "Questions on text in photos"),
    ("open-images", "catalogue.open_images:BOXES.source", "train validation test",
     "Open Images V6: boxes, and the captions of Localized Narratives"),
    ("multi30k", "catalogue.flickr30k:MULTI30K.source",
     "train val test_2016_flickr test_2017_flickr test_2017_mscoco test_2018_flickr",
     "Flickr30k's captions in German, French and Czech (--from)"),
    ("fashion-gen", "catalogue.fashion_gen:source", "train validation", "Described clothes (--from)"),
    ("vqa-v1", "catalogue.vqa:V1.source", "train val test", "Open-ended questions on COCO's photos"),
    ("vqa-v2", "catalogue.vqa:V2.source", "train val test", "VQA with balanced answers"),
    ("gqa", "catalogue.genome:GQA.source", "train val testdev test", "GQA's balanced questions"),
    ("gqa-all", "catalogue.genome:GQA_ALL.source", "train val testdev test challenge", "All of GQA"),
    ("nlvr2", "catalogue.reasoning:NLVR2.source", "train dev test1 test2",
     "Statements about pairs of photos (--from)"),
    ("snli-ve", "catalogue.flickr30k:SNLI_VE.source", "train dev test", "Visual entailment (--from)"),
    ("vcr", "catalogue.reasoning:VCR.source", "train val test", "Visual Commonsense Reasoning (--from)"),
    ("refcoco", "catalogue.refcoco:REFCOCO.source", "train val testA testB", "Referring expressions"),
    ("refcoco+", "catalogue.refcoco:REFCOCO_PLUS.source", "train val testA testB",
     "Referring expressions without words for places"),
    ("refcocog", "catalogue.refcoco:REFCOCOG.source", "train val test", "Longer referring expressions"),
    ("visual7w", "catalogue.genome:TELLING.source", "train val test", "Questions with four answers"),
    ("visual7w-pointing", "catalogue.genome:POINTING.source", "train val test", "Questions with four boxes"),
    ("guesswhat", "catalogue.dialogues:GUESSWHAT.source", "train valid test", "Games of finding an object"),
    ("visdial", "catalogue.dialogues:VISDIAL.source", "train val test", "Visual Dialog 1.0"),
    ("valse", "catalogue.foils:VALSE.source", "test", "Captions with foils, by phenomenon (--from)"),
    ("sugarcrepe", "catalogue.foils:SUGARCREPE.source", "test", "COCO's captions, subtly changed (--from)"),
    ("winoground", "catalogue.foils:WINOGROUND.source", "test", "Two photos and two captions (--from)"),
    ("glue", "catalogue.glue:source", "train dev test", "One of GLUE's tasks on text (--from)"),
    ("shapes-world", "shapes_world:source", "train val", "Generated buildings, with ways to follow in them"),
    ("r2r", "catalogue.room_to_room:source", "train val_seen val_unseen test", "Room-to-Room (--from)"),
    ("shapes-video", "moving_shapes:source", "train val", "Generated videos of shapes that move in turn"),
    ("msrvtt", "catalogue.msrvtt:OFFICIAL.source", "train val test", "10,000 clips with 20 captions each"),
    ("msrvtt-1ka", "catalogue.msrvtt:JSFUSION.source", "train test", "MSR-VTT's 1k-A, for retrieval"),
    ("youcook2", "catalogue.instructional:YOUCOOK2.source", "train val", "Captioned steps of recipes"),
    ("howto100m", "catalogue.instructional:HOWTO100M.source", "train", "1.2 million narrated videos"),
    ("how2", "catalogue.instructional:HOW2.source", "train val dev5",
     "Instructional clips with English and Portuguese text (--from)"),
    ("coin", "catalogue.instructional:COIN.source", "train test", "Videos of 180 tasks, with timed steps"),
    ("crosstask", "catalogue.instructional:CROSSTASK.source", "train val", "The ordered steps of 18 tasks"),
    ("avsd", "catalogue.avsd:AVSD.source", "train val test", "Dialogues about Charades' videos (--from)"),
    ("tvqa", "catalogue.television:TVQA.source", "train val test_public", "Questions on TV clips (--from)"),
    ("tvr", "catalogue.television:TVR.source", "train val test_public", "Moments in TV clips (--from)"),
    ("tvc", "catalogue.television:TVC.source", "train val test_public", "Captions of TV moments (--from)"),
    ("violin", "catalogue.television:VIOLIN.source", "train val test", "Statements about clips (--from)"),
    ("cmu-mosi", "catalogue.mosi:MOSI.source", "train val test", "The sentiment of spoken opinions"),
    ("webvid", "catalogue.web_videos:WEBVID.source", "train val", "Stock clips, from your own list (--from)"),
    ("yt-temporal", "catalogue.web_videos:YT_TEMPORAL.source", "train val",
     "YouTube videos with transcripts, from your own list (--from)"),
]}
# fmt: on
OTHER_NAMES = {
    "vqa": "vqa-v2",
    "vg": "visual-genome",
    "mscoco": "coco",
    "coyo-700m": "coyo",
    "mosi": "cmu-mosi",
    "room-to-room": "r2r",
}


def find_source(names: Sequence[str], request: "Request") -> "Source":
    """A dataset's name wins over a folder of that name, which is written `./name`."""
    from vltk.sources import corpus, folder, url_list  # `vltk list` needs only the table above

    if len(names) == 1:
        name, path = names[0], Path(names[0]).expanduser()
        if name in DATASETS or not path.exists():
            if dataset := _dataset_called(name):
                return resolve_name(f"{__name__}.{dataset.source}")(request)
            if _plain(name).replace("+", "").isalnum():
                raise unknown("dataset, file or folder", name, DATASETS)
        if name and path.is_dir():
            texts = corpus.files_in(path)
            if texts and (request.text or all(corpus.is_corpus(text, request) for text in texts)):
                return corpus.source(texts, request, path.resolve().name)
            if request.text:
                raise VltkError(f"{path} is not a folder of text alone: with --text, name the files of text.")
            return folder.source(path, request)
    paths = url_list.find_lists(names)
    if request.text or all(path.is_file() and corpus.is_corpus(path, request) for path in paths):
        return corpus.source(paths, request)
    return url_list.source(paths, request)


def _dataset_called(name: str) -> Dataset | None:
    spellings = {
        _plain(other): own for other, own in [*OTHER_NAMES.items(), *zip(DATASETS, DATASETS, strict=True)]
    }
    return DATASETS.get(spellings.get(_plain(name), ""))


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
