import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vltk.errors import VltkError
from vltk.sources.gather import gather
from vltk.sources.lists import read_rows
from vltk.sources.source import Request, Row

A, B, C = "http://x.test/a.jpg", "https://x.test/b.png", "http://x.test/c?id=3"
PAIRS = [(A, "a dog runs"), (B, "un café noir"), (C, "two red birds")]
RECORDS = [{"url": url, "caption": caption} for url, caption in PAIRS]


def lines(template, head="", end="\n"):
    return head + "".join(template.format(url=url, caption=caption) + end for url, caption in PAIRS)


@pytest.fixture
def read(tmp_path):
    def run(content, name="list.txt", urls=True, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(tmp_path / name, Request(**options), urls=urls))

    return run


def pairs(rows):
    return [row.problem[0] if row.problem else (row.location, *row.captions) for row in rows]


FORMS = {
    "cc3m": lines("{caption}\t{url}"),
    "url first": lines("{url}\t{caption}"),
    "csv": lines("{url},{caption}", "url,caption\n"),
    "csv without a header": lines("{caption},{url}"),
    "excel": lines("{url};{caption};;", "\ufeffsep=;\r\nURL;Caption;;\r\n;;;\r\n", "\r\n"),
    "title": lines('"{caption}","{url}"', "My images, 2024\n\nAlt Text,Image URL\n", "\n\n"),
    "title without a header": lines("{caption}\t{url}", "Exported on Monday\n"),
    "padded": lines(" {url} | {caption} ", " url | text \n", "\r"),
    "unknown names": lines("7,{url},{caption}", "nr,adresse,beschreibung\n"),
    "page and image": lines("http://x.test/page,{url},{caption}", "url,image_url,caption\n"),
    "joined files": lines("{url},{caption}", "url,caption\n").replace(f"{B}", f"url,caption\n{B}"),
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "json array": json.dumps(RECORDS, indent=2),
    "json pairs": json.dumps(PAIRS),
    "json under a key": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "json columns": json.dumps({"image_urls": [A, B, C], "captions": [caption for _, caption in PAIRS]}),
    "json by url": json.dumps(dict(PAIRS)),
    "json by id": json.dumps(dict(enumerate(RECORDS))),
    "pandas": json.dumps({name: {n: row[name] for n, row in enumerate(RECORDS)} for name in RECORDS[0]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(read, form):
    assert pairs(read(FORMS[form])) == PAIRS


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", pa.Codec("zstd").compress)],
)
def test_compressed_lists(read, suffix, compress):
    data = bytes(compress(FORMS["cc3m"].encode()))
    assert pairs(read(data, f"list.tsv.{suffix}")) == PAIRS
    with pytest.raises(VltkError, match="cut short"):
        read(data[:-12], f"list.tsv.{suffix}")


def test_parquet_ids_stay_strings_and_text_may_be_null(read):
    file = io.BytesIO()
    pq.write_table(pa.table({"SAMPLE_ID": [2**60 + 1, 7], "URL": [A, B], "TEXT": ["a dog", None]}), file)
    rows = read(file.getvalue(), "part.parquet")
    assert [(row.source_id, row.captions) for row in rows] == [(str(2**60 + 1), ["a dog"]), ("7", [])]


def test_parquet_may_hold_pandas_times(read):
    file = io.BytesIO()
    pq.write_table(pa.table({"url": [A], "seen": pa.array([1], pa.timestamp("ns"))}), file)
    assert pairs(read(file.getvalue(), "part.parquet")) == [(A,)]


def test_a_subset_is_a_split_only_if_it_is_named_like_one(read):
    assert [read(f"url,subset\n{A},{name}\n")[0].split for name in ("Test", "animals")] == ["test", ""]


def test_a_long_json_array_is_read_across_chunks(read):
    records = [{"url": f"{A}?{n}", "caption": "word " * 200} for n in range(4000)]
    assert [row.location for row in read(json.dumps(records))] == [record["url"] for record in records]


@pytest.mark.parametrize("header", ["", "url\n"])
def test_a_plain_list_is_cut_at_line_ends_only(read, header):
    urls = [f"{A}?crop=10,20,x0,y0", f"{C};v=2,3", "http://x.test/w_1,h_2/my photo.jpg"]
    assert pairs(read(header + "\n".join(urls))) == [(url,) for url in urls]


def test_bare_quotes_are_text_and_swallow_nothing(read):
    captions = ['" open only', "plain", 'close only "', '"whole"', 'a 5 " nail', '" a " and " b "', '"']
    for template in ("{0}\t{1}\n", "{1}\t{0}\n"):
        text = "".join(template.format(caption, A) for caption in captions)
        assert pairs(read(text)) == [(A, caption) for caption in captions]


@given(
    st.lists(st.text('ab ,;|"\t\n', max_size=12).map(lambda text: f"x{text}y"), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, captions, separator, quoting, url_first):
    path = tmp_path_factory.mktemp("csv") / "list.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        rows = [("url", "caption"), *((A, caption) for caption in captions)]
        writer.writerows(row if url_first else row[::-1] for row in rows)
    assert pairs(read_rows(path, Request(), urls=True)) == [(A, caption) for caption in captions]


def test_a_long_list_with_captions_of_two_lines_and_one_stray_quote(read):
    captions = [f"{'word ' * 100}\nline {n}" for n in range(6000)]
    rows = [f'{A}\t"{caption}"\n' for caption in captions]
    rows[3000], captions[3000] = f'{A}\t"never closed\n', '"never closed'
    assert pairs(read("url\tcaption\n" + "".join(rows))) == [(A, caption) for caption in captions]


def test_unquoted_commas_are_mended_where_only_one_reading_is_possible(read):
    text = f"url,caption,n\n{A}?crop=1,2,a dog,1\n{A},a dog, a cat,2\n{A},dog,cat,3\n{B},a bird,4\n"
    rows = read(text)
    assert pairs(rows) == [(f"{A}?crop=1,2", "a dog"), (A, "a dog, a cat"), "bad_row", (B, "a bird")]
    assert rows[2].location == "list.txt:4" and "quotes" in rows[2].problem[1]


def test_captions_full_of_other_separators_do_not_mislead(read):
    captions = ["red, white; blue", "a|b, c", "one, two, three"]
    for template in ("{0}\t{1}\n", "{1}\t{0}\n", '"{0}",{1}\n', '{1},"{0}"\n', '{1};"{0}"\n'):
        text = "".join(template.format(caption, A) for caption in captions)
        assert pairs(read(text)) == [(A, caption) for caption in captions]


def test_the_cut_that_leaves_a_clean_url_wins(read):
    assert pairs(read(f"{A},a dog; running\n{B},a cat; sitting\n")) == [
        (A, "a dog; running"),
        (B, "a cat; sitting"),
    ]


def test_hashes_and_licences_are_not_taken_for_captions(read, capfd):
    assert pairs(read(f"url,md5,license\n{A},9f2ab4,CC BY 4.0\n")) == [(A,)]
    assert "Found no captions" in capfd.readouterr().err


def test_a_bad_row_costs_that_row(read):
    assert pairs(read(f"no url here\t\na dog\t{A}\nhalf a row\na cat\t{B}\n")) == [
        *("bad_row", (A, "a dog"), "bad_row", (B, "a cat"))
    ]
    text = f'{{"url": "{A}\n{json.dumps(RECORDS[1])}\n{{"caption": "lost"}}\n'
    assert pairs(read(text)) == ["bad_row", PAIRS[1], "bad_row"]


def test_other_columns(read):
    text = f"Image ID,url,caption_1,caption_2,Split,video,question,answer\n007,{A},one,two,Val,v1,Who?,me\n"
    assert read(text, group_by="video") == [Row(A, "007", "val", "v1", ["one", "two"], [("Who?", ["me"])])]


def test_columns_can_be_named_and_ambiguity_asks_for_that(read):
    text = f"a dog\tein Hund\t{A}\n"
    with pytest.raises(VltkError, match="'1' or '2': choose with --caption-column"):
        read(text)
    assert pairs(read(text, caption_column="2")) == [(A, "ein Hund")]
    with pytest.raises(VltkError, match="no column 'nope': its columns are 'url', 'caption'"):
        read(FORMS["csv"], url_column="nope")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for_by_name(read, encoding):
    with pytest.raises(VltkError, match="--encoding"):
        read(FORMS["csv"].encode(encoding))
    assert pairs(read(FORMS["csv"].encode(encoding), encoding=encoding)) == PAIRS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("url,caption\n", "no rows"),
        ("[]", "no rows"),
        ("file,caption\na.jpg,a dog\n", "FOLDER --captions"),
        (json.dumps(RECORDS)[:-20], "not valid JSON"),
        ('{"images": 3, "annotations": [1]}', "no column"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04", "spreadsheet"),
    ],
)
def test_what_is_not_a_list_is_explained(read, content, message):
    with pytest.raises(VltkError, match=message):
        read(content)


def test_files_may_be_named_by_id_alone(read):
    assert pairs(read("123\ta dog\n124\ta cat\n", urls=False)) == [("123", "a dog"), ("124", "a cat")]


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg#0\tone, two\nb.jpg#0\ta cat\n",
        "a.jpg#0 one, two\nb.jpg#0 a cat\n",
        "image,caption\na.jpg#0,one, two\nb.jpg#0,a cat\n",
        "image_name| comment_number| comment\na.jpg#0| 0| one, two\nb.jpg#0| 0| a cat\n",
    ],
)
def test_the_flickr_caption_files_in_circulation(read, text):
    assert pairs(read(text, urls=False)) == [("a.jpg#0", "one, two"), ("b.jpg#0", "a cat")]


def test_the_real_cc3m_list_is_split_on_tabs_alone(test_data):
    path = test_data / "annotations/cc3m/Validation_GCC-15833-rows.tsv"
    expected = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]
    assert pairs(read_rows(path, Request(), urls=True)) == [
        (url, caption.strip()) for caption, url in expected
    ]


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.booleans())), st.integers(1, 7), st.booleans())
def test_gathering_under_a_limit_gives_the_start_of_gathering_all(entries, limit, has_splits):
    rows = [
        Row(name, split=("val" if is_val else "train") * has_splits, captions=[str(at)])
        for at, (name, is_val) in enumerate(entries)
    ]
    images = {}
    for row in rows:
        images.setdefault(row.location, (row.split or "train", []))[1].extend(row.captions)
    for split in ("train", "val"):
        expected = [(name, *captions) for name, (own, captions) in images.items() if own == split]
        assert pairs(gather(rows, None).rows(split)) == expected
        assert pairs(gather(rows, limit).rows(split))[:limit] == expected[:limit]
