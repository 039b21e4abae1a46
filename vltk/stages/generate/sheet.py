"""Painted pictures as files: one for each, a listing, and a contact sheet as a picture and as a page."""

import html
import io
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageDraw, ImageFont

LISTING, SHEET, PAGE = "pictures.json", "sheet.png", "sheet.html"
NAME_LETTERS = 40
SHEET_ROWS, SHEET_COLUMNS, SHEET_SIDE = 32, 8, 96  # the page has all the pictures
GAP, LABEL_WIDTH, LABEL_LETTERS, FONT_SIZE, LINE_HEIGHT = 4, 230, 34, 13, 17
PAGE_HEAD = (
    '<!doctype html><meta charset="utf-8"><title>Pictures</title>'
    "<style>body{font-family:sans-serif}p{white-space:pre-wrap}img{min-width:128px;margin:2px}</style>"
)


class Painted(NamedTuple):
    """A text's pictures, the best first."""

    text: str
    pictures: np.ndarray  # bytes, [pictures, height, width, 3]
    codes: np.ndarray  # [pictures, rows, columns]
    scores: Sequence[float | None]


def write_pictures(folder: Path, found: Sequence[Painted], request: str) -> None:
    folder.mkdir()
    listing, page = [], [PAGE_HEAD]
    for number, (text, pictures, codes, scores) in enumerate(found, 1):
        page.append(f'<p dir="auto">{html.escape(text)}</p>')
        words = "-".join(re.findall(r"\w+", text))[:NAME_LETTERS].split("-")
        for rank, (picture, own, score) in enumerate(zip(pictures, codes, scores, strict=True), 1):
            name = "-".join([f"{number:03}", *filter(None, words), f"{rank}.png"])
            (folder / name).write_bytes(as_png(picture))
            listing.append({"text": text, "rank": rank, "file": name, "score": score, "codes": own.tolist()})
            page.append(f'<img src="{quote(name)}" alt="Picture {rank}">')
    (folder / LISTING).write_text(json.dumps({"request": request, "pictures": listing}) + "\n")
    (folder / PAGE).write_text("\n".join(page) + "\n", encoding="utf-8")
    contact_sheet([(one.text, one.pictures[:SHEET_COLUMNS]) for one in found[:SHEET_ROWS]]).save(
        folder / SHEET
    )


def as_png(picture: np.ndarray) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def contact_sheet(rows: Sequence[tuple[str, np.ndarray]]) -> Image.Image:
    """Each text beside its pictures. Small ones are enlarged by a whole factor, which blurs nothing."""
    count, side = rows[0][1].shape[:2]
    side *= -(-SHEET_SIDE // side)
    sheet = Image.new("RGB", (LABEL_WIDTH + count * (side + GAP), len(rows) * (side + GAP) + GAP), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(FONT_SIZE)
    for row, (text, pictures) in enumerate(rows):
        top = GAP + row * (side + GAP)
        lines = textwrap.wrap(text, LABEL_LETTERS, max_lines=side // LINE_HEIGHT, placeholder=" ...")
        for number, line in enumerate(lines):
            canvas.text((2 * GAP, top + GAP + number * LINE_HEIGHT), line, "black", font)
        for column, picture in enumerate(pictures):
            enlarged = Image.fromarray(picture).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (LABEL_WIDTH + column * (side + GAP), top))
    return sheet
