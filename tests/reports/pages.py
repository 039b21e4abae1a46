"""Reading back what a report wrote, with no browser."""

import base64
import csv
import html
import io
import re

import numpy as np
from PIL import Image


def section(page, title):
    """Its HTML."""
    return re.search(f"<h2>{title}</h2>(.*?)</section>", page.read_text(encoding="utf-8"), re.S)[1]


def text_of(source):
    source = source if isinstance(source, str) else source.read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", source, flags=re.S)).split())


def cards(page, title):
    return re.findall("<article>(.*?)</article>", section(page, title), re.S)


def pictures(source):
    found = re.findall(r'image/jpeg;base64,([^"]*)', source)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))) for one in found]


def rows_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
