"""What the manual's examples take the reader to have: files, published models, and earlier stages' work."""

import base64
import gzip
import io
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import transformers as hf

from tests.convert import published as models
from tests.foreign import photo
from tests.manual.smaller import RESNET
from tests.sources import published
from tests.sources.published import IDS, coco_name, lines, tarred, zipped

# A name in an example is a link to what its command prints. LAST is the workspace's last artifact.
MADE = {
    "DATASET": "vltk fetch shapes",
    "FEATURES": "vltk extract DATASET",
    "CODES": "vltk extract DATASET --features codes",
    "MODEL": "vltk pretrain FEATURES --arch lxmert --set contrastive_weight=1",
    "MODEL_B": "vltk pretrain FEATURES --arch uniter --set contrastive_weight=1",
    "QUESTIONS": "vltk fetch photos --captions rows.csv --save-additional-columns country,question_type",
    "TUNED": "vltk finetune MODEL --task vqa --data QUESTIONS",
    "PAINTER": "vltk pretrain CODES --arch cm3",
    "OTHER": "vltk fetch photos",
    "COCO": "vltk extract OTHER",
    "GENOME": "vltk fetch visual-genome | vltk extract",
    "CORPUS": "vltk fetch wiki.train.raw",
    "clips": "vltk fetch shapes-video",
    "FRAMES": f"vltk extract clips --features frame --model {RESNET}",
    "WINDOWS": f"vltk extract clips --features frame --model {RESNET} --grid 1x2",
    "AUDIO": "vltk extract clips --features audio --fps 1",
    "HERO": "vltk pretrain FRAMES --arch hero --set contrastive_weight=1",
    "coco-dataset": "vltk fetch coco-lxmert",
    "nlvr2-dataset": "DATASET",
    "vltk-out/photos-6a37b2bd": "OTHER",
    "features": "FEATURES",
    "MSRVTT": "vltk fetch msrvtt",
    "VIDEOS": "clips",
    "MODEL_A": "MODEL",
    "LAST": "MODEL",
    **dict.fromkeys(["GQA", "VQA", "VISDIAL", "CC3M", "CAPTIONED", "REGIONS", "NOISY", "ROWS"], "FEATURES"),
    "CLEAN": "COCO",
    "MULTI30K": "vltk fetch translations.csv --task translation | vltk extract",
}
# Where a page, or a section of one, means something else by a name.
MEANT = {
    "compare.md#finished-runs": {
        "vltk-out/a-scores-0": "vltk eval MODEL_A",
        "vltk-out/b-scores-0": "vltk eval MODEL_B",
    },
    "deploy.md": {"MODEL": "vltk pretrain FEATURES --arch uniter --set layers=4"},
    "eval.md": {"MODEL": "TUNED"},
    "generate.md": {"MODEL": "PAINTER"},
    "import.md": {"DATASET": "coco-dataset", "features": None},
    "models.md#export": {"MODEL": "vltk pretrain DATASET --arch clip"},
    "predict.md#predict": {"MODEL": "TUNED"},
    "predict.md#videos": {"MODEL": "vltk finetune HERO --task moments"},
    "score.md": {"MODEL": "TUNED"},
    "tasks.md#tasks": {"FEATURES": "vltk fetch shapes --limit 50 | vltk extract"},  # two classes held out
    "tasks.md#classification": {"DATASET": "vltk fetch pets --task classification"},
    "tasks.md#scene-text": {"MODEL": "vltk pretrain FEATURES --arch tap"},
    "video.md#tasks": {"MODEL": "vltk finetune HERO --task video-qa", "FEATURES": "FRAMES"},
    "systems/generative.md": {"MODEL": "vltk pretrain FEATURES --arch xgpt"},
    "systems/generative.md#vivo": {"MODEL": "vltk pretrain FEATURES --arch vivo"},
    "systems/specialised.md#tap": {"MODEL": "vltk pretrain FEATURES --arch tap"},
    "systems/video.md": {"DATASET": "clips"},
    "systems/video.md#vx2text": {"DATASET": "FRAMES"},
}


def _clip(folder):
    with mock.patch.dict(models.LAYERS, num_hidden_layers=12):  # METER's example keeps 11
        models.clip(folder)


def _dinov2(folder):
    models.vision(folder, hf.Dinov2Config(**models.LAYERS, image_size=32, patch_size=8))


def _t5(folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(**sizes, vocab_size=len(models.WORDS), decoder_start_token_id=0)
    models.save(folder, hf.T5ForConditionalGeneration(config), models.wordpiece())


def _wav2vec(folder):
    config = hf.Wav2Vec2Config(**models.LAYERS, conv_dim=[16] * 7)
    models.save(folder, hf.Wav2Vec2Model(config), hf.Wav2Vec2FeatureExtractor())


# A folder that has a Hub model's name is taken for it. These are narrow and random. Any other is downloaded.
WEIGHTS = {
    "google-bert/bert-base-uncased": models.bert,
    "sentence-transformers/all-MiniLM-L6-v2": models.bert,
    "FacebookAI/roberta-base": partial(models.bert, kind="Roberta"),
    "FacebookAI/xlm-roberta-base": partial(models.bert, kind="Roberta"),
    "google-t5/t5-base": _t5,
    "openai/clip-vit-base-patch32": models.clip,
    "openai/clip-vit-base-patch16": _clip,
    "facebook/dinov2-small": _dinov2,
    "facebook/wav2vec2-base-960h": _wav2vec,
}

PHOTOS = range(12)
COLOURS = ("red", "blue", "green")


def caption(n):
    return f"a {COLOURS[n % 3]} dog runs past door {n}"


def split(n):
    return {0: "val", 1: "test"}.get(n // 2, "train")


def csv(header, rows):
    return "".join(f"{line}\n" for line in (header, *rows))


def encoded(array, dtype=np.float32):
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()


def served(film):
    """The named datasets' files, by their names in the cache, and what the lists point at."""
    clips = [f"video{number}" for number in (0, 1, 6513, 6514, 7010, 7011)]
    sentences = [{"video_id": name, "caption": caption(n)} for n, name in enumerate(clips)]
    files = published.coco() | published.coco_karpathy() | published.coco_lxmert() | published.vqa("v2_")
    files |= {"coco/val2014.zip": published.coco_karpathy()["coco/val2014.zip"]} | published.visual_genome()
    return files | {
        "msrvtt/MSRVTT.zip": zipped(
            {f"MSRVTT/videos/all/{name}.mp4": film(n) for n, name in enumerate(clips)}
        ),
        "msrvtt/msrvtt_data.zip": zipped({"msrvtt_data/MSRVTT_data.json": {"sentences": sentences}}),
        "talk.mp4": film(0),
        "talk.html": '<html><title>A talk</title><video src="/talk.mp4"></video></html>',
        **{f"{n}.jpg": photo(n, (256, 208)) for n in PHOTOS},
    }


def cc3m(host):
    def part(numbers):
        rows = [{"image_url": f"{host}/{n}.jpg", "caption": caption(n)} for n in numbers]
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()

    parts = {"validation-0000": PHOTOS[:3], "train-0000": PHOTOS[3:8], "train-0001": PHOTOS[8:]}
    return {f"cc3m/{name}.parquet": part(numbers) for name, numbers in parts.items()}


def own_files(host, film):
    """What lies in the reader's folder."""
    return (
        _photos_and_rows()
        | _lists(host)
        | _tars()
        | _videos(film)
        | _downloaded_datasets()
        | _regions()
        | _room_to_room()
    )


def _photos_and_rows():
    def question(n):
        country = "FR" if n % 2 else "KE"
        return f"photos/{n}.jpg,What colour is the door?,{COLOURS[n % 3]},what,{country},{split(n)}"

    sign = {"question": "What does it say?", "answers": ["stop"], "words": ["stop"], "boxes": [[0, 0, 1, 1]]}
    prose = "".join(f"Then {caption(n)} and it does not come back until the evening.\n" for n in PHOTOS)
    answers = {
        "question_id": 1,
        "image_id": 1,
        "question_type": "what",
        "answer_type": "other",
        "multiple_choice_answer": "red",
    }
    return {
        **{f"photos/{n}.jpg": photo(n) for n in PHOTOS},
        **{f"photos/{n}.txt": caption(n) for n in PHOTOS},
        **{f"pets/{split(n)}/{'cat' if n % 2 else 'dog'}/{n}.jpg": photo(n) for n in PHOTOS},
        **{name: photo(0) for name in ("photo.jpg", "a.jpg", "b.jpg")},
        "captions.json": {f"{n}.jpg": caption(n) for n in PHOTOS},
        "rows.csv": csv("image,question,answer,question_type,country,split", map(question, PHOTOS)),
        "rows.jsonl": lines({"image": f"photos/{n}.jpg", **sign} for n in PHOTOS),
        "claims.csv": csv("image,sentence,label", (f"photos/{n}.jpg,{caption(n)},{n < 6}" for n in PHOTOS)),
        "translations.csv": csv(
            "image,text,language,translation,split",
            (f"photos/{n}.jpg,{caption(n)},de,ein Hund an Tür {n},{split(n)}" for n in PHOTOS),
        ),
        "words.txt": "red rot\nblue blau\n",
        "wiki.train.raw": prose,
        "wiki.valid.raw": prose.replace("dog", "cat"),
        "pages.jsonl.gz": gzip.compress(lines({"body": caption(n)} for n in PHOTOS).encode()),
        "results.json": [{"question_id": 1, "answer": "red"}],
        "v2_mscoco_val2014_annotations.json": {
            "annotations": [answers | {"answers": [{"answer": "red", "answer_id": 1}]}]
        },
    }


def _lists(host):
    return {
        "urls.csv": csv("url,text", (f"{host}/{n}.jpg,{caption(n)}" for n in PHOTOS)),
        "list.csv": csv("url,caption,scene_graph", (f"{host}/{n}.jpg,{caption(n)},(dog)" for n in PHOTOS)),
        "clips.csv": csv("url,start,end,caption", [f"{host}/talk.mp4,1,2,she opens the window"]),
        "pages.csv": csv("url,caption", [f"{host}/talk.html,she opens the window"]),
    }


def _tars():
    def tar(numbers):
        return tarred(
            {
                f"{n:09}.{kind}": content
                for n in numbers
                for kind, content in [
                    ("jpg", photo(n)),
                    ("txt", caption(n)),
                    ("json", {"similarity": n / 12}),
                ]
            }
        )

    return {
        "cc3m-output/00000.tar": tar(PHOTOS),
        "laion-tars/00000.tar": tar(PHOTOS),
        **{f"cc3m-train-{n:04}.tar": tar([n]) for n in range(16)},
        **{f"cc3m-validation-{n:04}.tar": tar([16 + n]) for n in range(16)},
    }


def _videos(film):
    subtitles = "1\n00:00:01,000 --> 00:00:15,000\nshe opens the window\n"
    return {
        "talk.mp4": film(0),
        "talk.en.srt": subtitles,
        **{f"talks/{n}.mp4": film(n) for n in range(2)},
        **{f"talks/{n}.en.srt": subtitles for n in range(2)},
    }


def _downloaded_datasets():
    foil = {"image_file": "0.jpg", "caption": "a dog", "foil": "a cat", "mturk": {"caption": 3}}
    return {
        "data/flickr30k/photos.tar": published.flickr_photos()["own/flickr30k-images.tar"],
        **{f"downloads/flickr8k/Images/{n}.jpg": photo(n) for n in PHOTOS},
        "downloads/flickr8k/captions.txt": csv("image,caption", (f"{n}.jpg,{caption(n)}" for n in PHOTOS)),
        **{f"glue_data/SST-2/{name}.tsv": "sentence\tlabel\ngood\t1\nbad\t0\n" for name in ("train", "dev")},
        "valse/existence.json": {"0": foil},
        "valse/0.jpg": photo(0),
    }


def _regions():
    def line(n):
        labels = [encoded([1, 2], np.int64), encoded([0.9, 0.8])] * 2
        arrays = encoded([[0, 0, 20, 10], [10, 5, 40, 20]]), encoded(np.random.default_rng(n).random((2, 8)))
        return "\t".join([coco_name(n), "20", "40", *labels, "2", *arrays]) + "\n"

    tables = {f"{name}2014_obj36": "".join(map(line, IDS[name])) for name in ("train", "val")}
    return {
        **{f"{name}.tsv": text for name, text in tables.items()},
        **{f"{name}.zip": zipped({f"{name}.tsv": text}) for name, text in tables.items()},
    }


def _room_to_room():
    """A corridor for each split."""
    files, views, places = {}, [], "abcd"
    for number, name in enumerate(["train", "val_seen", "val_unseen", "test"]):
        episode = {"path_id": number, "scan": name, "heading": 0.0, "instructions": ["go on", "walk ahead"]}
        files[f"R2R/R2R_{name}.json"] = [episode | {"path": list(places[: 1 if name == "test" else 3])}]
        files[f"R2R/connectivity/{name}_connectivity.json"] = [
            {"image_id": place, "included": True, "pose": [0, 0, 0, 2.0 * at, *[0] * 12]}
            | {"unobstructed": [abs(at - other) == 1 for other in range(len(places))]}
            for at, place in enumerate(places)
        ]
        features = np.random.default_rng(number).random((len(places), 36, 8))
        views += [f"{name}\t{a}\t640\t480\t60\t{encoded(b)}\n" for a, b in zip(places, features, strict=True)]
    return files | {"ResNet-152-imagenet.tsv": "".join(views)}
