"""The datasets of videos, on real excerpts or on files in their published layouts.

Those on YouTube are only listed, or fetched from files that stand for their videos.
"""

import gzip
import io
import json
import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.numbered import painted, write_numbered
from tests.stages.test_fetch_videos import SRT, failures, folder_of, numbers_in, other, samples, table
from vltk.download.cache import obtain
from vltk.errors import VltkError
from vltk.sources import find_source
from vltk.sources.source import Request
from vltk.stages.fetch import fetch

WATCH = "https://www.youtube.com/watch?v="


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """250 seconds, of which each shows its number."""
    return write_numbered(tmp_path_factory.mktemp("film") / "h264.mp4", range(250), rate=1).read_bytes()


@pytest.fixture
def own(tmp_path, film):
    def write(videos, files=(), copied=()):
        stand_ins = {f"videos/{name}.mp4": other(film, at) for at, name in enumerate(videos)}
        folder = folder_of(tmp_path / "own", stand_ins | dict(files))
        for path in copied:
            shutil.copy(path, folder)
        return folder

    return write


@pytest.fixture
def real(test_data):
    return test_data / "annotations"


def rows_of(name, limit=None, **options):
    listing = find_source([name], Request(**options)).open(limit, obtain)
    return {split: list(listing.rows(split)) for split in listing.counts}


def zip_of(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tar_of(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return content.getvalue()


def test_msrvtt_from_real_clips_in_both_protocols(test_data, real, publish):
    folder = test_data / "videos" / "msrvtt"
    official = rows_of("msrvtt", from_=folder)
    assert {split: len(rows) for split, rows in official.items()} == {"train": 17, "test": 7}
    assert {len(row.captions) for rows in official.values() for row in rows} == {20}

    tested = (real / "msrvtt" / "msrvtt_test.csv").read_text()
    publish({"msrvtt/msrvtt_data.zip": zip_of({"msrvtt_data/MSRVTT_JSFUSION_test.csv": tested})})
    sentences = {line.split(",")[2]: line.split(",", 3)[3] for line in tested.splitlines()}
    stored = samples(path := fetch("msrvtt-1ka", from_=folder, workers=1))
    in_test = {row["source_id"]: row["caption"] for row in stored if row["split"] == "test"}
    assert len(stored) == 24
    assert (
        in_test
        == {clip.stem: sentences[clip.stem] for clip in folder.iterdir() if clip.stem in sentences}
        != {}
    )
    assert len(table(path, "captions", "id")) == 20 * (24 - len(in_test)) + len(in_test)


def test_msrvtt_is_downloaded_as_far_as_the_limit(publish, film):
    names = [f"video{number}" for number in (7010, 7009, 6513, 6512, 0)]
    sentences = [{"video_id": name, "caption": name} for name in names]
    videos = {f"MSRVTT/videos/all/{name}.mp4": other(film, at) for at, name in enumerate(names)}
    texts = {"msrvtt_data/MSRVTT_data.json": json.dumps({"sentences": sentences})}
    publish({"msrvtt/MSRVTT.zip": zip_of(videos), "msrvtt/msrvtt_data.zip": zip_of(texts)})
    assert len(samples(fetch("MSR-VTT", limit=2, workers=1))) == 2
    stored = samples(fetch("msrvtt", workers=1))
    splits = {row["caption"][5:]: row["split"] for row in stored}
    assert splits == {"0": "train", "6512": "train", "6513": "val", "7009": "val", "7010": "test"}
    assert all(row["video"] == videos[f"MSRVTT/videos/all/{row['caption']}.mp4"] for row in stored)


def test_youcook2_agrees_with_the_published_retrieval_list(real, own, publish):
    annotations = real / "youcook2" / "youcookii_annotations_trainval.json"
    archive = gzip.compress(tar_of({annotations.name: annotations.read_bytes()}))
    publish({"youcook2/youcookii_annotations_trainval.tar.gz": archive})
    ours = {(row.location, *row.span): row.captions for row in rows_of("youcook2")["val"]}
    lines = (real / "youcook2" / "validation_youcook.csv").read_text().splitlines()[1:]
    theirs = {
        (WATCH + v, float(start), float(end)): [t.strip()]
        for end, start, _, t, v in (x.split(",") for x in lines)
    }
    in_both = [clip for clip in theirs if clip[0] in {url for url, *_ in ours}]
    assert len(in_both) > 50
    assert [ours[clip] for clip in in_both] == [theirs[clip] for clip in in_both]

    clips = samples(
        fetch("youcook2", from_=own(["Grilled cheese [GLd3aX16zBg]"]), split="train", limit=2, workers=1)
    )
    assert [numbers_in(clip["video"]) for clip in clips] == [list(range(90, 102)), list(range(114, 127))]
    assert (clips[0]["source_id"], clips[0]["task"]) == ("GLd3aX16zBg_0", "113")


def test_coin(real, own):
    rows = rows_of("coin", from_=real / "coin")
    assert (len(rows["train"]), len(rows["test"]), rows["train"][0].location) == (
        40,
        40,
        f"{WATCH}NLy71UrHElw",
    )
    path = fetch("coin", from_=own(["NLy71UrHElw"], copied=[real / "coin" / "COIN.json"]), workers=1)
    [steps] = table(path, "steps", "task", "label_ids", "steps", "starts", "ends")
    assert steps == ("PractisePoleVault", [373, 374, 375], [0, 1, 2], [21, 23, 25], [22, 24, 26])
    assert failures(path) == {"missing_file": 39}


def test_crosstask_counts_steps_from_nought_and_keeps_those_that_are_absent(own, publish):
    files = {
        "tasks_primary.txt": "11\nMake Tea\nhttp://x\n3\nboil,pour,stir\n\n12\nJump\nhttp://y\n1\njump\n\n",
        "videos.csv": "11,-a_b,u\n11,c,u\n99,related,u\n",
        "videos_val.csv": "11,c,u\n",
        "annotations/11_-a_b.csv": "3,1.5,2\n1,4,6\n",
        "annotations/11_c.csv": "2,0,1\n",
    }
    publish(
        {"crosstask/crosstask_release.zip": zip_of({f"crosstask_release/{n}": t for n, t in files.items()})}
    )
    path = fetch("crosstask", from_=own(["-a_b", "c"]), workers=1)
    assert table(path, "steps", "split", "task", "labels", "steps", "starts") == [
        ("train", "Make Tea", ["boil", "pour", "stir"], [2, 0], [1.5, 4]),
        ("val", "Make Tea", ["boil", "pour", "stir"], [1], [0]),
    ]


def test_howto100m_is_streamed_past_its_nan(own, publish):
    said = {"start": [1.0, 3.0, 4.0], "end": [4.2, 5.0, 6.0], "text": ["add {salt}", float("nan"), 5]}
    document = json.dumps({f"-{n}": said | {"padding": "x" * 1000} for n in range(3000)})
    publish({"howto100m/HowTo100M.zip": zip_of({"caption.json": document})})
    assert [row.location for row in rows_of("howto100m")["train"]] == [f"{WATCH}-{n}" for n in range(3000)]
    path = fetch("howto100m", from_=own(["-2999"]), limit=1, workers=1)
    assert table(path, "subtitles", "text", "start", "end") == [("add {salt}", 1, 4.2), ("5", 4, 6)]
    with pytest.raises(VltkError, match=r"caption\.json is damaged"):
        rows_of("howto100m", from_=own([], {"caption.json": document[:-9]}))


def test_how2(own):
    files = {
        "data/dev5/segments": "a_b_0 a_b 2.0 4.5\n",
        "data/dev5/text.id.en": "a_b_0 Cut it.\n",
        "data/dev5/text.id.pt": "a_b_0 Corte-o.\n",
    }
    path = fetch("how2", from_=own(["a_b"], files), workers=1)
    assert [(row["split"], numbers_in(row["video"])) for row in samples(path)] == [("dev5", [2, 3, 4])]
    assert table(path, "translations", "text", "translation") == [("Cut it.", "Corte-o.")]


def test_avsd_from_the_archives_of_charades(own, film):
    def dialogs(video, answer):
        rounds = [{"question": "who?", "answer": "a man"}, {"question": "why?", "answer": answer}]
        return json.dumps(
            {"dialogs": [{"image_id": video, "caption": "C", "summary": "S", "dialog": rounds}]}
        )

    files = {
        "valid_set4DSTC7-AVSD.json": dialogs("AB12C", "to eat"),
        "test_set4DSTC7-AVSD.json": dialogs("VC5RZ", "__UNDISCLOSED__"),
        "Charades_v1_480.zip": zip_of({"Charades_v1_480/AB12C.mp4": film}),
        "Charades_vu17_test_480.tar": tar_of(
            {"a.txt": b"a", "test/VC5RZ.mp4": other(film, 1), "z.txt": b"z"}
        ),
    }
    path = fetch("avsd", from_=own([], files), workers=1)
    assert {row["split"]: row["video"] for row in samples(path)} == {"val": film, "test": other(film, 1)}
    found = sorted(table(path, "dialogues", "split", "summary", "answers"))
    assert found == [("test", "S", ["a man", None]), ("val", "S", ["a man", "to eat"])]


def tv_subtitles(video):
    cues = [{"start": 1, "end": 2, "text": "Ann:  Hi."}, {"start": 82, "end": 84, "text": "Bye."}]
    return {"tvqa_preprocessed_subtitles.jsonl": json.dumps({"vid_name": video, "sub": cues})}


def test_tvqa_from_folders_of_frames(real, own):
    def jpeg(number):
        Image.fromarray(painted(number)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    video = "s03e21_seg02_clip_08"
    labelled = {f"a{n}": "x" for n in range(5)} | {"qid": 1, "q": "?", "ts": "NaN-NaN", "answer_idx": 0}
    files = tv_subtitles(video) | {f"frames/bbt/{video}/{n + 1:05d}.jpg": jpeg(n) for n in range(9)}
    files["tvqa_val.jsonl"] = json.dumps(labelled | {"vid_name": "other"})
    files["more.tar"] = tar_of({f"other/{n:05d}.jpg": jpeg(n) for n in (1, 2)})
    path = fetch("tvqa", from_=own([], files, [real / "tvqa" / "tvqa_test_public.jsonl"]), workers=1)
    tested, validated = samples(path)
    assert (numbers_in(tested["video"]), tested["duration"]) == (list(range(9)), pytest.approx(3))
    assert numbers_in(validated["video"]) == [1, 2]
    questions = table(path, "choices", "id", "answer", "start", "end")
    assert (questions[0], questions[-1]) == (("137292", None, 48.62, 60.02), ("1", 0, None, None))
    assert table(path, "choices", "choices")[0][0][:3:2] == ["The yogurt manufacturer.", "Stan Lee."]
    assert table(path, "subtitles", "text") == [("Ann: Hi.",)]


def test_tvr_keeps_the_queries_of_its_test_without_a_video(real, own):
    video, index = (
        "friends_s01e03_seg02_clip_19",
        {"test_public": {"lost": [1, 0], "a": [61, 1], "b": [61, 2]}},
    )
    folder = own([video, "a", "b"], copied=(real / "tvr").iterdir())
    assert list(rows_of("tvr", from_=folder)) == ["val"]
    path = fetch("tvr", from_=own([], {"tvr_video2dur_idx.json": json.dumps(index)}), workers=1)
    moments = {id_: rest for id_, *rest in table(path, "moments", "id", "media", "start", "end", "type")}
    assert moments["90200"][1:] == [16.48, 33.87, "v"]
    assert sum(moment == [[], None, None, None] for moment in moments.values()) == 100
    assert {row["source_id"] for row in samples(path)} == {video, "a", "b"}


def test_tvc_is_cut_into_its_moments(real, own):
    video = "friends_s10e10_seg02_clip_19"
    labelled = {"vid_name": "v", "ts": [0, 2], "clip_id": 7, "descs": [{"desc": "A "}, {"desc": "B"}]}
    files = tv_subtitles(video) | {"tvc_val_release.jsonl": json.dumps(labelled)}
    path = fetch("tvc", from_=own([video, "v"], files, (real / "tvc").iterdir()), workers=1)
    clip = samples(path)[0]
    assert [clip[name] for name in ("source_id", "group", "span", "start")] == [
        "102866",
        video,
        [80.64, 85.28],
        81,
    ]
    assert table(path, "subtitles", "text", "start", "end") == [("Bye.", 1, 3)]
    assert table(path, "captions", "caption") == [("A",), ("B",)]


def test_violin(own):
    clip = {"file": "c", "split": "validate", "sub": [["Hi.", [0, 1]]], "statement": [["Yes.", "No."]]}
    path = fetch("violin", from_=own(["c"], {"violin_annotation.json": json.dumps({"c": clip})}), workers=1)
    assert table(path, "statements", "split", "sentence", "label") == [
        ("val", "Yes.", "true"),
        ("val", "No.", "false"),
    ]
    assert table(path, "subtitles", "text", "start") == [("Hi.", None)]


def test_mosi(own, publish):
    def sequence(values, intervals):
        with h5py.File(file := io.BytesIO(), "w") as stored:
            for video in ("03bSnISJMiM", "WKA5OygbEKI", "c7UH_rxdZv4"):
                stored[f"name/data/{video}/features"] = np.array(values)[:, None]
                stored[f"name/data/{video}/intervals"] = intervals
        return file.getvalue()

    words = sequence([b"so", b"very", b"sp", b"good"], [[0, 1.0], [3, 4], [4, 5], [5, 6]])
    labels = sequence([2.5], [[3.0, 6.0]])
    publish({"cmu-mosi/CMU_MOSI_Opinion_Labels.csd": labels, "cmu-mosi/CMU_MOSI_TimestampedWords.csd": words})
    located = {split: rows[0].location.removeprefix(WATCH) for split, rows in rows_of("cmu-mosi").items()}
    assert located == {"train": "03bSnISJMiM", "val": "WKA5OygbEKI", "test": "c7UH_rxdZv4"}
    path = fetch("mosi", from_=own(["WKA5OygbEKI"]), workers=1)
    assert table(path, "sentiment", "id", "text", "score") == [("WKA5OygbEKI[0]", "very good", 2.5)]
    assert numbers_in(samples(path)[0]["video"]) == [3, 4, 5]


def test_webvid_from_a_real_list_and_from_its_urls_or_files(real, own, server, film, tmp_path):
    [rows] = rows_of("webvid", from_=real / "webvid" / "test_webvid.csv").values()
    assert (len(rows), rows[1].source_id) == (20, "5641526")
    assert rows[1].captions == ["Horse grazing - seperated on green screen"]
    server.routes["/a.mp4"] = film
    lists = {"results_2M_val.csv": f'contentUrl,videoid,name\n{server.url}/a.mp4,11,"Waves,\nat dusk"'}
    by_url = fetch("webvid", from_=folder_of(tmp_path / "lists", lists), allow_private=True, workers=1)
    for path in (by_url, fetch("webvid", from_=own(["000001_000050/11"], lists), workers=1)):
        assert [(r["source_id"], r["split"], r["caption"]) for r in samples(path)] == [
            ("11", "val", "Waves,\nat dusk")
        ]
    assert server.paths == ["/a.mp4"]


def test_yt_temporal_takes_the_subtitles_beside_its_videos(own):
    folder = own([], {"yttemporal1b_ids_val.csv": "video_id\n-abc\n"})
    assert rows_of("yt-temporal", from_=folder)["val"][0].location == f"{WATCH}-abc"
    path = fetch("yt-temporal", from_=own(["-abc"], {"videos/-abc.en.srt": SRT}), workers=1)
    assert table(path, "subtitles", "text") == [("first",), ("second",)]


@pytest.mark.parametrize("name", ["how2", "avsd", "tvqa", "tvr", "tvc", "violin", "webvid", "yt-temporal"])
def test_a_gated_dataset_says_how_to_obtain_it(name, server):
    with pytest.raises(VltkError, match=r"cannot be downloaded: .*(https://|withdrawn).*--from"):
        fetch(name)
    assert not server.requests
