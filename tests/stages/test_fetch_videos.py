"""Fetching videos from folders and from lists, on a loopback server."""

import hashlib
import io
import json
import os
import shutil
import tarfile
import tracemalloc

import av
import pytest

from tests.numbered import number_on, with_tone, write_numbered
from tests.servers import answer, in_turn, picture, serve, stream
from vltk.errors import UsageError, VltkError
from vltk.media.containers import VIDEO_SUFFIXES
from vltk.sources.cells import BadCell
from vltk.sources.locations import VIDEO_NAME
from vltk.sources.times import as_seconds
from vltk.stages.fetch import fetch
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact

SRT = "1\n00:00:00,200 --> 00:00:00,900\nfirst\n\n2\n00:00:01,200 --> 00:00:01,800\nsecond\n"
LOCAL = {"allow_private": True, "workers": 1}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """Frame n of each appears at n / 25 seconds."""
    folder = tmp_path_factory.mktemp("films")
    return {name: write_numbered(folder / name, range(100)).read_bytes() for name in ("h264.mp4", "vp8.webm")}


@pytest.fixture
def film(films):
    return films["h264.mp4"]


def other(film, number):
    """The same frames in other bytes."""
    return film + b"\0\0\0\x0cfree" + number.to_bytes(4)


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def listed(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def samples(path):
    """Each current row of the index, with its video."""
    dataset = Artifact.open(path)
    files = {row["key"]: data for shard in dataset.shards for row, data in shard.members("mp4")}
    names = dataset.shards[0].index().column_names
    return [row | {"video": files[row["key"]]} for row in dataset.stored(names).to_pylist()]


def numbers_in(video):
    with av.open(io.BytesIO(video)) as container:
        return [number_on(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def failures(path):
    return Artifact.open(path).manifest.counts["failures"]


def table(path, name, *columns):
    return [tuple(row.values()) for row in Artifact.open(path).table(name, list(columns)).to_pylist()]


def test_a_folder_is_stored_unchanged_and_a_bad_file_costs_its_row(tmp_path, films, film, monkeypatch):
    files = {
        "a.mp4": film,
        "a.txt": "one\ntwo",
        "a.en.srt": SRT,
        "a.de.srt": SRT.replace("first", "erste"),
        "b.mp4": films["vp8.webm"],
        "cut.mp4": film[: len(film) // 2],
        "page.mp4": "<html></html>",
        "mute.mp4": film,
        "mute.srt": "not subtitles",
    }
    folder = folder_of(tmp_path / "in", files)
    os.mkfifo(folder / "pipe.mp4")
    monkeypatch.setenv("PATH", "")  # no ffmpeg is needed
    path = fetch(folder, workers=1)
    a, b = samples(path)
    assert (a["video"], b["video"]) == (film, films["vp8.webm"])
    assert a["sha256"] == hashlib.sha256(film).hexdigest()
    facts = [a[name] for name in ("duration", "fps", "width", "height", "start", "end", "has_sound")]
    assert facts == [4, 25, 128, 64, 0, 4, False]
    assert failures(path) == {"corrupt_video": 1, "not_video": 1, "bad_subtitles": 1, "unreadable": 1}
    assert table(path, "captions", "caption") == [("one",), ("two",)]
    assert table(path, "subtitles", "text", "start", "end") == [("first", 0.2, 0.9), ("second", 1.2, 1.8)]
    with tarfile.open(path / "00000.tar") as tar:
        assert f"{b['key']}.webm" in tar.getnames()
    assert Artifact.open(path).manifest.details["media"] == "video"
    assert verify(path) == []
    assert not (path / ".scratch").exists()
    assert table(fetch(folder, workers=1, subtitles="de"), "subtitles", "text")[0] == ("erste",)
    assert fetch(folder, workers=1, media="video") == path


def test_adjacent_clips_share_no_frame_and_lose_none(tmp_path, film):
    rows = [("a.mp4", f"{at / 3:.4f}", f"0:0{(at + 1) / 3:.4f}", f"clip {at}") for at in range(12)]
    rows += [
        ("a.mp4", 9, 10, "past the end"),
        ("a.mp4", 2, 1, "backwards"),
        ("a.mp4", "0", "0.3333", "again"),
    ]
    captions = listed(tmp_path / "clips.csv", "video,Start Time,End Time,caption", rows)
    path = fetch(folder_of(tmp_path / "in", {"a.mp4": film, "a.srt": SRT}), captions=captions, workers=1)
    clips = samples(path)
    frames = [numbers_in(clip["video"]) for clip in clips]
    assert [number for numbers in frames for number in numbers] == list(range(100))
    for clip, numbers in zip(clips, frames, strict=True):
        assert [clip["start"], clip["end"]] == pytest.approx([numbers[0] / 25, (numbers[-1] + 1) / 25])
        assert clip["duration"] == pytest.approx(len(numbers) / 25)
        assert clip["sha256"] == hashlib.sha256(clip["video"]).hexdigest()
    assert (clips[1]["span"], clips[1]["source_id"]) == ([0.3333, 0.6667], "a.mp4#t=0.3333,0.6667")
    assert failures(path) == {"bad_span": 1, "bad_row": 1}
    assert table(path, "captions", "caption")[:3] == [("clip 0",), ("again",), ("clip 1",)]
    said = {media[0]: cue for media, *cue in table(path, "subtitles", "media", "text", "start", "end")}
    assert said[clips[2]["key"]] == ["first", 0, 0.22]  # that clip begins with the frame at 0.68 s
    assert clips[6]["key"] not in said


def test_a_video_is_downloaded_once_and_its_clips_share_a_split(tmp_path, film):
    with serve({f"/{n}.mp4?v=1": other(film, n) for n in range(4)}) as server:
        rows = [(f"{server.url}/{n}.mp4?v=1", at, at + 0.2, "x") for at in range(4) for n in range(4)]
        rows += [(f"{server.url}/{n}.mp4?v=1", at, at + 0.4, "x") for at in range(2) for n in range(4)]
        path = fetch(listed(tmp_path / "a.csv", "url,start,end,text", rows), allow_private=True, workers=2)
    assert sorted(server.paths) == sorted(server.routes)
    assert len(Artifact.open(path).shards) == 2
    clips = samples(path)
    assert len(clips) == 24
    assert len({(clip["url"], clip["split"]) for clip in clips}) == 4
    assert {clip["split"] for clip in clips} == {"train", "val"}


def test_a_clip_has_the_split_that_its_row_names(tmp_path, film):
    rows = [("a", 0, 1, "train"), ("a", 1, 2, "val"), ("a", 2, 3, "train"), ("a", 1, 2, "train")]
    rows += [("b", 0, 1, "test"), ("b", 1, 2, "")]
    folder = folder_of(tmp_path / "films", {"a.mp4": film, "b.mp4": other(film, 1)})
    captions = listed(folder / "a.csv", "video,start,end,split,caption", [(*row, "bars") for row in rows])
    path = fetch(folder, captions=captions, workers=1)
    splits = {(clip["url"][0], clip["span"][0]): clip["split"] for clip in samples(path)}
    assert splits == {
        ("a", 0): "train",
        ("a", 1): "val",
        ("a", 2): "train",
        ("b", 0): "test",
        ("b", 1): "test",
    }
    assert sorted(table(path, "captions", "split")) == 2 * [("test",)] + 2 * [("train",)] + 2 * [("val",)]


def test_keys_that_were_given_with_a_videos_clips_in_one_split_are_not_added_to(tmp_path, film):
    rows = [("a", 0, 1, "train", "x"), ("a", 1, 2, "val", "x"), ("b", 0, 1, "train", "x")]
    folder = folder_of(tmp_path / "films", {"a.mp4": film, "b.mp4": other(film, 1)})
    options = {"captions": listed(folder / "a.csv", "video,start,end,split,caption", rows), "workers": 1}
    old, new = (fetch(folder, limit=1, output=tmp_path / name, **options) for name in ("old", "new"))
    assert len(samples(fetch(folder, output=new, **options))) == 3
    manifest = Artifact.open(old).manifest
    del manifest.details["plan"]["splits_by_clip"]
    manifest.write(old)
    with pytest.raises(VltkError, match="delete it, and fetch it again"):
        fetch(folder, output=old, **options)
    assert len(samples(old)) == 1


def test_subtitles_may_have_another_encoding_than_their_list(tmp_path, film):
    files = {"a.mp4": film, "a.srt": SRT.replace("first", "café").encode("utf-16"), "b.mp4": other(film, 1)}
    folder = folder_of(tmp_path / "films", files | {"a.csv": "video,caption\na.mp4,thé\nb.mp4,bars\n"})
    options = {"captions": folder / "a.csv", "workers": 1}
    messages = Artifact.open(fetch(folder, **options)).index()["error_message"].drop_null().to_pylist()
    assert "save it as UTF-8, or name its encoding with --subtitle-encoding" in messages[0]
    path = fetch(folder, subtitle_encoding="utf-16", **options)
    assert table(path, "subtitles", "text") == [("café",), ("second",)]
    assert table(path, "captions", "caption") == [("thé",), ("bars",)]
    with pytest.raises(UsageError, match="Unknown encoding 'utf-61'"):
        fetch(folder, subtitle_encoding="utf-61", **options)


def test_a_raised_limit_a_lost_shard_and_a_retry_give_the_same_clips(tmp_path, film):
    with serve({"/a.mp4": film, "/b.mp4": other(film, 1)}) as server:
        rows = [
            (f"{server.url}/{n}.mp4", at, at + 0.2, s)
            for n, s in (("a", "train"), ("b", "val"))
            for at in (0, 1)
        ]
        source = listed(tmp_path / "a.csv", "url,start,end,split", rows)
        whole = samples(fetch(source, output=tmp_path / "whole", **LOCAL))
        server.routes["/b.mp4"] = in_turn(answer(503), answer(body=other(film, 1)))
        options = LOCAL | {"output": tmp_path / "grown", "retries": 0}
        assert len(samples(fetch(source, limit=1, **options))) == 1
        assert failures(fetch(source, **options)) == {"server_error": 2}
        (tmp_path / "grown" / "00000.tar").unlink()
        grown = samples(fetch(source, **options))
    assert [(r["key"], r["split"], r["video"]) for r in grown] == [
        (r["key"], r["split"], r["video"]) for r in whole
    ]


def test_an_update_follows_clips_subtitles_and_files(tmp_path, film, films):
    folder = folder_of(tmp_path / "in", {"a.mp4": film, "b.mp4": other(film, 1), "c.mp4": other(film, 2)})
    rows = [("a", 1, 1.2), ("a", 2, 2.2), ("b", 0, 1), ("c", 0, 0.2)]
    options = {"captions": tmp_path / "c.csv", "output": tmp_path / "out", "workers": 1, "update": True}
    listed(tmp_path / "c.csv", "video_id,start,end", rows)
    before = {row["source_id"]: row for row in samples(fetch(folder, **options))}
    listed(tmp_path / "c.csv", "video_id,start,end", [("a", 0, 0.2), *rows[1:]])
    folder_of(folder, {"b.srt": SRT, "c.mp4": films["vp8.webm"]})
    after = {row["source_id"]: row for row in samples(fetch(folder, **options))}
    assert sorted(after) == ["a#t=0,0.2", "a#t=2,2.2", "b#t=0,1", "c#t=0,0.2"]
    assert after["a#t=2,2.2"] == before["a#t=2,2.2"]
    assert after["a#t=0,0.2"]["split"] == before["a#t=2,2.2"]["split"]
    assert after["c#t=0,0.2"]["source_sha256"] == hashlib.sha256(films["vp8.webm"]).hexdigest()
    assert table(tmp_path / "out", "subtitles", "media", "text") == [([before["b#t=0,1"]["key"]], "first")]
    assert (
        sum(len(shard.index()) for shard in Artifact.open(tmp_path / "out").shards[1:]) == 4
    )  # one removed, two changed, one new


def test_size_and_rate_are_caps(tmp_path, film):
    folder = folder_of(tmp_path / "in", {"a.mp4": film})
    with_tone(folder / "a.mp4", folder / "b.mp4", 4)
    _, small = samples(fetch(folder, image_size=32, fps=5, workers=1))
    facts = [small[name] for name in ("width", "height", "original_height", "fps", "has_sound")]
    assert facts == [64, 32, 64, 5, True]
    assert numbers_in(small["video"]) == list(range(0, 100, 5))
    assert samples(fetch(folder, image_size=64, fps=25, workers=1))[0]["video"] == film


def test_a_missing_ffmpeg_is_reported_before_any_download(tmp_path, monkeypatch, workspace):
    monkeypatch.setenv("PATH", "")
    with serve() as server:
        whole = listed(tmp_path / "a.csv", "url", [[f"{server.url}/a.mp4"]])
        clips = listed(tmp_path / "b.csv", "url,start,end", [(f"{server.url}/a.mp4", 0, 1)])
        for source, options in ((whole, {"fps": 2}), (whole, {"image_size": 64}), (clips, {})):
            with pytest.raises(VltkError, match="needs the ffmpeg program"):
                fetch(source, **options, **LOCAL)
    assert not server.requests
    assert not list(workspace.glob("*/*.json"))


def test_an_endless_download_costs_its_row(tmp_path, film):
    routes = {
        "/a.mp4": film,
        "/flood.mp4": stream(bytes(100_000), count=10**9),
        "/drip.mp4": stream(b"x", count=10**9, pause=0.05),
    }
    with serve(routes) as server:
        source = listed(tmp_path / "a.csv", "url", [[server.url + name] for name in routes])
        path = fetch(source, max_bytes=3_000_000, timeout=1.5, **LOCAL)
    assert failures(path) == {"too_large": 1, "timeout": 1}
    assert samples(path)[0]["video"] == film


@pytest.mark.parametrize("route", ["folder", "url"])
def test_a_large_video_is_never_in_memory_whole(tmp_path, film, route):
    size = 60_000_000
    folder = folder_of(tmp_path / "in", {"a.mp4": film + (size + 8).to_bytes(4) + b"free"})
    os.truncate(folder / "a.mp4", total := len(film) + 8 + size)

    def send(handler):
        handler.send_response(200)
        handler.send_header("Content-Length", str(total))
        handler.end_headers()
        with (folder / "a.mp4").open("rb") as file:
            shutil.copyfileobj(file, handler.wfile)

    with serve({"/a.mp4": send, "/b.mp4": film}) as server:
        fetch(listed(tmp_path / "b.csv", "url", [[f"{server.url}/b.mp4"]]), **LOCAL)  # for its imports
        source = folder if route == "folder" else listed(tmp_path / "a.csv", "url", [[f"{server.url}/a.mp4"]])
        tracemalloc.start()
        path = fetch(source, **LOCAL)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < size / 2
    assert samples(path)[0]["video"] == (folder / "a.mp4").read_bytes()


def media_of(path):
    return Artifact.open(path).manifest.details.get("media", "image")


def test_photos_win_in_a_folder_unless_the_user_or_the_captions_say_otherwise(tmp_path, film, capsys):
    folder = folder_of(tmp_path / "in", {"a.jpg": picture(), "a.txt": "a dog"})
    both = listed(tmp_path / "both.csv", "file,image,caption", [("a.mp4", "a.jpg", "a dog")])
    bare = listed(tmp_path / "bare.csv", "id,caption", [("a", "a dog")])
    before = [fetch(folder, captions=captions, workers=1) for captions in (None, both, bare)]
    folder_of(folder, {"a.mp4": film, "a.srt": SRT})
    assert [fetch(folder, captions=captions, workers=1) for captions in (None, both, bare)] == before
    assert media_of(fetch(folder, workers=1, image_size=8)) == "image"
    assert "--media video fetches those instead" in capsys.readouterr().err
    named = listed(tmp_path / "named.csv", "a.mp4,a dog", [])
    for options in ({"media": "video"}, {"captions": named}, {"captions": both, "media": "video"}):
        assert samples(fetch(folder, workers=1, **options))[0]["video"] == film


@pytest.mark.parametrize(
    ("header", "paths", "options", "media"),
    [
        ("url", ["/a.MP4?x=1.jpg", "/a.webm"], {}, "video"),
        ("video_url", ["/a"], {}, "video"),
        ("url", ["/a"], {"media": "video"}, "video"),
        ("url", ["/p"], {}, "image"),
        ("url", ["/a.webm", "/a.MP4?x=1.jpg", "/p.jpg"], {}, "image"),
        ("video_url,image_url", ["/a.webm,{}/p.jpg"], {}, "image"),
        ("video_url,image_url", ["/a.webm,{}/p.jpg"], {"media": "video"}, "video"),
        ("video_url,image_url", ["/a.webm,{}/p.jpg"], {"url_column": "video_url"}, "video"),
    ],
)
def test_what_a_list_is_of(tmp_path, film, header, paths, options, media):
    routes = dict.fromkeys(["/a.MP4?x=1.jpg", "/a.webm", "/a"], film) | dict.fromkeys(
        ["/p", "/p.jpg"], picture()
    )
    with serve(routes) as server:
        rows = [[server.url + path.format(server.url)] for path in paths]
        assert media_of(fetch(listed(tmp_path / "a.csv", header, rows), **options, **LOCAL)) == media


def test_what_does_not_fit_is_refused(tmp_path, film):
    folder = folder_of(tmp_path / "in", {"a.mp4": film})
    for header in ("file,start_ms,end_ms", "file,start,duration"):
        with pytest.raises(UsageError, match="--start-column and --end-column"):
            fetch(folder, captions=listed(tmp_path / "a.csv", header, [("a.mp4", 1000, 2000)]))
    with pytest.raises(UsageError, match="--resize-mode does not apply to videos"):
        fetch(folder, resize_mode="border")
    with pytest.raises(UsageError, match="--fps is for videos"):
        fetch("shapes", fps=2)
    with pytest.raises(UsageError, match="not of videos"):
        fetch("shapes", media="video")


def test_times_as_people_write_them():
    forms = [75.5, "75.5", " 75,5", "1:15.5", "00:01:15,500", "0 days 00:01:15.500000", "PT1M15.5S", "75.5 s"]
    assert [as_seconds(form) for form in forms] == [75.5] * len(forms)
    assert [as_seconds(form) for form in (0, "1:00:00", "90:00", "1h2m")] == [0, 3600, 5400, 3720]
    for form in ("1,500", "-1", "nan", "1e999", "1:75", "1:75:00", "1:2:3:4", "soon", "PT", None):
        with pytest.raises(BadCell):
            as_seconds(form)


def test_lists_and_folders_know_the_same_endings():
    assert all(VIDEO_NAME.search(f"a{suffix}") for suffix in VIDEO_SUFFIXES)


def test_real_clips_through_the_command(vltk, test_data, tmp_path):
    folder = test_data / "videos" / "msrvtt"
    result = vltk("fetch", folder, "--captions", folder / "captions.json", "--limit", 3, "--workers", 1)
    assert "Stored 3 of 3 videos" in result.stderr
    first = samples(result.stdout.strip())[0]
    assert (first["source_id"], first["video"]) == ("video176", (folder / "video176.mp4").read_bytes())
    summary = json.loads(vltk("inspect", result.stdout.strip(), "--json").stdout)
    assert sum(summary["tables"]["captions"].values()) == 60
