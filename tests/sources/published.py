"""Tiny copies of the named datasets in their published layouts, and a server that sends parts of files.

Each builder returns the files by their names in the cache. Every photo is 40 by 20 pixels, and a split has
the photos `IDS[split]`, listed from the last to the first.
"""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

from tests.servers import answer, picture

SIZE = {"width": 40, "height": 20}
IDS = {"train": [4, 3, 2, 1], "val": [6, 5], "test": [8, 7]}
PART = {"train": "train2014", "val": "val2014", "test": "test2015"}
XYWH, UNIT = [10, 5, 20, 10], [0.25, 0.25, 0.75, 0.75]
OVERRUN, CLIPPED = [30, 0, 50, 10], [0.75, 0, 1, 0.5]


def photo(number):
    return picture(number, (40, 20))


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, as_bytes(content))
    return file.getvalue()


def tarred(files, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def ranged(data):
    """A route like a file server's."""

    def route(handler):
        if not (span := handler.headers.get("Range")):
            return answer(200, data)(handler)
        start, last = span.removeprefix("bytes=").split("-")
        start, last = int(start), int(last or len(data) - 1)
        headers = {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
        return answer(206, data[start : last + 1], headers)(handler)

    return route


def coco_name(number):
    part = next(PART[split] for split in IDS if number in IDS[split])
    return f"COCO_{part}_{number:012d}"


def coco_photos():
    return {
        f"coco/{part}.zip": zipped({f"{part}/{coco_name(n)}.jpg": photo(n) for n in sorted(IDS[split])})
        for split, part in PART.items()
    }


def genome_photos():
    home = "visual-genome"
    about = [
        {"image_id": n, **SIZE, "coco_id": 100 + n if n % 2 else None, "flickr_id": None} for n in range(1, 9)
    ]
    return {
        f"{home}/images.zip": zipped({f"VG_100K/{n}.jpg": photo(n) for n in (2, 4, 6, 8)}),
        f"{home}/images2.zip": zipped({f"VG_100K_2/{n}.jpg": photo(n) for n in (1, 3, 5, 7)}),
        f"{home}/image_data.json.zip": zipped({"image_data.json": about}),
    }


def flickr_photos():
    return {"own/flickr30k-images.tar": tarred({f"flickr30k-images/{n}.jpg": photo(n) for n in range(1, 9)})}


def instances(numbers):
    return {
        "images": [{"id": n, **SIZE, "flickr_url": f"http://a.test/9/{n}0_ab_z.jpg"} for n in numbers],
        "annotations": [
            {"id": 10 * n + at, "image_id": n, "bbox": box, "category_id": at + 1, "iscrowd": 0}
            for at, box in enumerate([OVERRUN, XYWH])
            for n in numbers
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }


def coco(year=2017):
    files = {}
    for split in ("train", "val"):
        captions = [{"image_id": n, "caption": f"{word} {n}\n"} for word in "AB" for n in sorted(IDS[split])]
        files[f"annotations/instances_{split}{year}.json"] = instances(IDS[split])
        files[f"annotations/captions_{split}{year}.json"] = instances(IDS[split]) | {"annotations": captions}
    return coco_photos() | {f"coco/annotations_trainval{year}.zip": zipped(files)}


def karpathy():
    def document(splits, name):
        return {
            "images": [
                {"filename": f"{name(n)}.jpg", "imgid": 99, "split": split, "sentences": [{"raw": f"A {n}"}]}
                for n, split in splits.items()
            ]
        }

    of_coco = {4: "train", 6: "restval", 3: "train", 5: "val", 2: "test"}
    of_flickr = {n: split for split in IDS for n in IDS[split]}
    files = {
        "dataset_coco.json": document(of_coco, coco_name),
        "dataset_flickr30k.json": document(of_flickr, str),
    }
    return {"karpathy/caption_datasets.zip": zipped(files)}


def coco_karpathy():
    photos = zipped({f"val2014/{coco_name(n)}.jpg": photo(n) for n in (2, 5, 6)})
    return coco_photos() | karpathy() | {"coco/val2014.zip": photos}


def coco_lxmert():
    return coco_photos() | {
        f"lxmert/mscoco_{name}.json": [
            {"img_id": coco_name(n), "sentf": {"mscoco": [f"A {n}"], "vqa": ["Why?"]}} for n in numbers
        ]
        for name, numbers in [("train", IDS["train"]), ("nominival", [6]), ("minival", [5])]
    }


def vqa(version):
    files = coco_photos()
    for split, part in PART.items():
        asked = [
            {"image_id": n, "question_id": 10 * n + at, "question": f"Q{at} {n}?"}
            for at in (0, 1)
            for n in IDS[split]
        ]
        questions = {f"{version}OpenEnded_mscoco_{part}_questions.json": {"questions": asked}}
        if split == "test":
            questions[f"{version}OpenEnded_mscoco_test-dev2015_questions.json"] = {"questions": asked[:1]}
        else:
            answers = [
                {"question_id": q["question_id"], "question_type": "q", "answer_type": "other"}
                | {"answers": [{"answer": str(q["question_id"])}, {"answer": "no"}]}
                for q in reversed(asked)
            ]
            member = {f"{version}mscoco_{part}_annotations.json": {"annotations": answers}}
            files[f"vqa/{version}Annotations_{split.title()}_mscoco.zip"] = zipped(member)
        files[f"vqa/{version}Questions_{split.title()}_mscoco.zip"] = zipped(questions)
    return files


def refcoco(name, cut_by):
    splits = ["train", "val", "test", "train"] if cut_by == "umd" else ["train", "val", "testA", "testB"]
    references = [
        {"image_id": n, "ann_id": 10 * n + 1, "split": split, "file_name": f"{coco_name(n)}_1.jpg"}
        | {"sentences": [{"sent_id": n, "raw": "LEFT", "sent": f"{name} {n}"}]}
        for n, split in zip(IDS["train"], splits, strict=True)
    ]
    members = {
        f"{name}/refs({cut_by}).p": pickle.dumps(references, protocol=0),
        f"{name}/instances.json": instances(IDS["train"]),
    }
    return coco_photos() | {f"refcoco/{name}.zip": zipped(members)}


def guesswhat():
    def game(n):
        things = [{"id": 7, "category": "cat", "bbox": OVERRUN}, {"id": 3, "category": "dog", "bbox": XYWH}]
        qas = [{"question": "A dog?", "answer": "Yes"}]
        return {"id": 50 + n, "image": {"id": n, **SIZE}, "objects": things, "object_id": 3, "qas": qas} | {
            "status": "success"
        }

    return coco_photos() | {
        f"guesswhat/guesswhat.{split}.jsonl.gz": gzip.compress(lines(map(game, numbers)).encode())
        for split, numbers in [("train", [4, 6, 3]), ("valid", [2]), ("test", [5])]
    }


def visdial():
    files = coco_photos()
    for split, numbers in [("train", IDS["train"]), ("val", [4]), ("test", [4])]:  # three different photos 4
        rounds = [{"question": 1, "answer": 0, "answer_options": [1, 0], "gt_index": 1}]
        if split == "test":
            rounds = [{"question": 1, "answer": 0}, {"question": 0, "answer_options": [0, 1]}]
        dialogs = [{"image_id": n, "caption": f"A {n}", "dialog": rounds} for n in numbers]
        data = {"dialogs": dialogs, "answers": ["yes", "no"], "questions": ["day", "night"]}
        files[f"visdial/visdial_1.0_{split}.zip"] = zipped({f"visdial_1.0_{split}.json": {"data": data}})
        if split != "train":
            name = f"VisualDialog_{split}2018"
            files[f"visdial/{name}.zip"] = zipped({f"{name}/{name}_{4:012d}.jpg": photo(IDS[split][0])})
    dense = [{"image_id": 4, "round_id": 1, "gt_relevance": [0.5, 1.0]}]
    return files | {"visdial/visdial_1.0_val_dense_annotations.json": dense}


def visual_genome():
    numbers, (x, y, w, h) = range(1, 9), XYWH
    region = {"x": x, "y": y, "width": w, "height": h}
    thing = {"x": 30, "y": 0, "w": 50, "h": 10, "names": ["cat"]}
    members = {
        "region_descriptions": [
            {"id": n, "regions": [{"region_id": 10 * n, "phrase": f"A {n} ", **region}]} for n in numbers
        ],
        "question_answers": [
            {"id": n, "qas": [{"qa_id": n, "question": "What?", "answer": "This."}] * (n != 2)}
            for n in numbers
        ],
        "attributes": [
            {"image_id": n, "attributes": [thing | {"attributes": ["red"]}, thing]} for n in numbers
        ],
    }
    return genome_photos() | {
        f"visual-genome/{name}.json.zip": zipped({f"{name}.json": records})
        for name, records in members.items()
    }


def gqa():
    def questions(*photos, answered=True, prefix="0"):
        known = {"answer": "bus", "entailed": ["07"], "groups": {"global": "thing"}}
        known["types"] = {"structural": "query", "detailed": "relS"}
        return {
            f"{prefix}{n}": {"imageId": str(n), "question": "What?", "isBalanced": prefix == "0"}
            | (known if answered else {})
            for n in photos
        }

    members = {"train_all_questions/train_all_questions_1.json": questions(1, prefix="9")}
    for kind in ("balanced", "all"):
        train = (
            "train_balanced_questions" if kind == "balanced" else "train_all_questions/train_all_questions_0"
        )
        members |= {
            f"{train}.json": questions(*IDS["train"]),
            f"val_{kind}_questions.json": questions(5),
            f"testdev_{kind}_questions.json": questions("n6"),
            f"test_{kind}_questions.json": questions("n7", answered=False),
            f"challenge_{kind}_questions.json": questions("n8", answered=False),
        }
    photos = zipped({f"images/n{n}.jpg": photo(n) for n in (6, 7, 8)})
    return genome_photos() | {"gqa/questions1.2.zip": zipped(members), "gqa/gqa-images.zip": photos}


def visual7w(kind):
    answers = {"answer": "Ann.", "multiple_choices": ["Bo.", "Cy.", "Di."]}
    if kind == "pointing":
        answers = {"answer": 9, "multiple_choices": [8, 8, 8]}
    images = [
        {
            "image_id": n,
            "split": split,
            "qa_pairs": [{"qa_id": n, "type": "who", "question": "Who?", **answers}],
        }
        for split in IDS
        for n in IDS[split]
    ]
    boxes = [
        {"box_id": number, **dict(zip(("x", "y", "width", "height"), box, strict=True))}
        for number, box in [(8, OVERRUN), (9, XYWH)]
    ]
    member = {f"dataset_v7w_{kind}.json": {"images": images, "boxes": boxes}}
    return genome_photos() | {f"visual7w/dataset_v7w_{kind}.zip": zipped(member)}


def text_in_photos(prefix, said):
    files = {
        f"textvqa/{prefix}_{split}.json": {
            "data": [{"image_id": f"{n:016x}", **said(n, split != "test")} for n in numbers]
        }
        for split, numbers in IDS.items()
    }
    return files | {
        "textvqa/train_val_images.zip": zipped({f"train_images/{n:016x}.jpg": photo(n) for n in range(1, 7)}),
        "textvqa/test_images.zip": zipped({f"test_images/{n:016x}.jpg": photo(n) for n in (7, 8)}),
    }


def textcaps():
    return text_in_photos("TextCaps_0.1", lambda n, is_open: {"caption_str": f"A {n}"} if is_open else {})


def textvqa():
    def said(n, is_open):
        return {"question_id": n, "question": "What?"} | ({"answers": ["stop"]} if is_open else {})

    return text_in_photos("TextVQA_0.5.1", said)


def entities():
    def box(*corners):
        edges = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        return f"<bndbox>{''.join(f'<{edge}>{value}</{edge}>' for edge, value in edges)}</bndbox>"

    objects = (
        "<annotation><size><width>40</width><height>20</height></size>"
        f"<object><name>1</name><name>2</name>{box(11, 6, 31, 16)}</object>"
        f"<object><name>2</name>{box(31, 1, 60, 11)}</object>"
        "<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object></annotation>"
    )
    sentence = "[/EN#1/people A girl] and [/EN#2/people/other her band] in [/EN#3/scene a park] .\n"
    members = {f"Sentences/{n}.txt": sentence for n in range(1, 9)}
    members |= {f"Annotations/{n}.xml": objects for n in range(1, 9)}
    lists = {f"flickr30k-entities/{split}.txt": "".join(f"{n}\n" for n in IDS[split]) for split in IDS}
    return flickr_photos() | lists | {"flickr30k-entities/annotations.zip": zipped(members)}


def snli_ve():
    def pairs(numbers):
        return lines(
            {"captionID": f"{n}.jpg#0", "pairID": f"{n}{label[0]}", "gold_label": label}
            | {"sentence1": "The caption.", "sentence2": f"A {n}"}
            for n in numbers
            for label in ("neutral", "-")
        )

    return flickr_photos() | {
        f"snli-ve/snli_ve_{name}.jsonl.gz": gzip.compress(pairs(IDS[split]).encode())
        for name, split in [("train", "train"), ("dev", "val"), ("test", "test")]
    }


def nlvr2():
    sets = {"train": [2, 1], "dev": [3], "test1": [4], "test2": [5]}
    files = {
        f"nlvr2/{split}.json": lines(
            {"identifier": f"{split}-{n}-0-{at}", "sentence": f"S{at}", "label": label}
            for at, label in enumerate(["True", "False"])
            for n in numbers
        )
        for split, numbers in sets.items()
    }
    photos = {
        f"images/{split}/7/{split}-{n}-0-img{side}.png": photo(2 * n + side)
        for split, numbers in sets.items()
        for n in numbers
        for side in (0, 1)
    }
    return files | {"own/images.zip": zipped(photos)}


def vcr():
    def record(split, n):
        return {
            "annot_id": f"{split}-{n}",
            "img_id": f"{split}-i{n}",
            "img_fn": f"movie/a@{n}.jpg",
            "metadata_fn": f"movie/a@{n}.json",
            "objects": ["person", "car"],
            "question": ["Why", "are", [0, 1], "here", "?"],
            "answer_choices": [[[1], "broke"], ["No"]],
            "rationale_choices": [["So"], ["See", [0]]],
        } | ({} if split == "test" else {"answer_label": 0, "rationale_label": 1})

    scene = {**SIZE, "boxes": [[10, 5, 30, 15, 0.9], [30, 0, 80, 10, 0.8]]}
    photos = {f"vcr1images/movie/a@{n}.jpg": photo(n) for n in range(1, 9)}
    photos |= {f"vcr1images/movie/a@{n}.json": scene for n in range(1, 9)}
    records = {f"{split}.jsonl": lines(record(split, n) for n in IDS[split]) for split in IDS}
    return {"own/vcr1images.zip": zipped(photos), "own/vcr1annots.zip": zipped(records)}


# Files under own/ are those that the user has to ask for.
BUILDERS = {
    "coco": coco,
    "coco-2014": lambda: coco(2014),
    "coco-karpathy": coco_karpathy,
    "coco-lxmert": coco_lxmert,
    "vqa-v1": lambda: vqa(""),
    "vqa-v2": lambda: vqa("v2_"),
    "refcoco": lambda: refcoco("refcoco", "unc"),
    "refcoco+": lambda: refcoco("refcoco+", "unc"),
    "refcocog": lambda: refcoco("refcocog", "umd"),
    "guesswhat": guesswhat,
    "visdial": visdial,
    "visual-genome": visual_genome,
    "gqa": gqa,
    "gqa-all": gqa,
    "visual7w": lambda: visual7w("telling"),
    "visual7w-pointing": lambda: visual7w("pointing"),
    "textcaps": textcaps,
    "textvqa": textvqa,
    "flickr30k": lambda: flickr_photos() | karpathy(),
    "flickr30k-entities": entities,
    "snli-ve": snli_ve,
    "nlvr2": nlvr2,
    "vcr": vcr,
}
