"""VQA (Antol et al., 2015) and VQA v2 (Goyal et al., 2017): the open-ended questions on COCO's photos."""

from collections.abc import Iterator
from functools import partial

from vltk.sources.catalogue.holdings import File, Holdings, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import COCO, COCO_ZIPS, coco_row
from vltk.sources.cells import as_text
from vltk.sources.downloads import Download
from vltk.sources.source import Row

HOME = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
SPLITS = {"train": ("train2014", 82_783), "val": ("val2014", 40_504), "test": ("test2015", 81_434)}
SHA256 = {
    "Questions_Train": "c3b2bb6155528eeae95e0a914af394d6f0d98f8f2b51012c44b27778e1a96707",
    "Questions_Val": "e8839be5de2d711989bf0adc82e6717d1ce307d27c9b1dfb0abf413b79a5d4d0",
    "Questions_Test": "bd080c297fc863bf8258caa4864d3b5afab29373375a6637f8546338291e28c0",
    "Annotations_Train": "a5f5f97c162a4ad44896be08bac6deaa258aa3fec281afcc84fe85ae44cb1ebc",
    "Annotations_Val": "29377c35186d90aeab3e61bdad890f51215d1f88b700bd22ef19004d73bf284f",
    "v2_Questions_Train": "05a64b6e2582d06d7585f5429674a9a33851878be1bff9f8668cdcf792df611e",
    "v2_Questions_Val": "e71f6c5c3e97a51d050f28243e262b28cd0c48d11a6b4632d769d30d3f93222a",
    "v2_Questions_Test": "982e2e687a86514b78ea83af356d151976c5e3fb4168a29ca543610574082ad7",
    "v2_Annotations_Train": "fb101bcefe91422c543c2bb6d70af11eb3119d0ff745ae283d09acdf66250853",
    "v2_Annotations_Val": "0caae7c8d1dafd852727f5ac046bc1efca9b72026bd6ffa34fc489f3a7b3291e",
}


def _zip(version: str, kind: str, split: str) -> Download:
    name = f"{version}{kind}_{split.title()}"
    return published(f"{HOME}/{name}_mscoco.zip", "vqa", 20e6, SHA256.get(name))


def _rows(version: str, files: Holdings, pick: Pick) -> Iterator[Row]:
    asked = {}
    for question in files.items(pick.file, "questions"):
        if pick.wants(photo := as_text(question["image_id"])):
            asked[as_text(question["question_id"])] = photo, question["question"]
            yield coco_row(photo)

    def row(question_id: str, **columns: object) -> Row:
        photo, text = asked.pop(question_id)
        return Row(photo, examples=[("qa", {"id": question_id, "question": text, **columns})])

    if pick.split == "test":
        dev = File(pick.file.name.replace("test", "test-dev"), pick.file.download)
        in_dev = (
            {as_text(q["question_id"]) for q in files.items(dev, "questions")} if files.has(dev) else set()
        )
        for question_id in list(asked):
            yield row(question_id, answers=[], subset="test-dev" if question_id in in_dev else None)
        return
    name = f"{version}mscoco_{SPLITS[pick.split][0]}_annotations.json"
    for answered in (
        files.items(File(name, _zip(version, "Annotations", pick.split)), "annotations") if asked else ()
    ):
        if (question_id := as_text(answered["question_id"])) in asked:
            types = {column: answered.get(column) for column in ("question_type", "answer_type")}
            yield row(question_id, answers=[a["answer"] for a in answered["answers"]], **types)
        if not asked:
            return
    if asked:
        raise ValueError(f"it does not answer question {next(iter(asked))}")


def _named(name: str, version: str) -> Named:
    splits = {
        split: Split(
            images,
            File(f"{version}OpenEnded_mscoco_{part}_questions.json", _zip(version, "Questions", split)),
            [COCO_ZIPS[part]],
        )
        for split, (part, images) in SPLITS.items()
    }
    return Named(name, splits, partial(_rows, version), COCO)


V1, V2 = _named("vqa-v1", ""), _named("vqa-v2", "v2_")
