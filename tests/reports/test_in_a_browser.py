"""What only a browser can tell: that text stays text, and where things are drawn."""

import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import vltk
from tests import foreign
from tests.browser import find_browser, open_browser
from tests.servers import serve


@pytest.fixture(scope="module")
def browser():
    if not find_browser():
        pytest.skip("needs chromium and chromedriver on the PATH")
    with open_browser() as opened:
        yield opened


def own_features(dataset):
    return vltk.extract(dataset, features="patch", image_size=32, patch_size=16, workers=1)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A page of each kind, from captions that would reach our own server if they were not text."""
    folder = tmp_path_factory.mktemp("hostile")
    with serve() as server:
        captions = [
            f'<script>fetch("{server.url}/a"); document.title = "ran"</script>',
            f'"><img src="{server.url}/b" onerror="document.title = \'ran\'">',
            f"</style><style>@import '{server.url}/c';</style>",
            f'</p></article><iframe src="{server.url}/d"></iframe><meta http-equiv="refresh" content="0">',
            "<a href=\"javascript:document.title='ran'\">here</a> {{ 7 * 7 }} $\\frac{$ &amp;",
            "<svg onload=alert(1)>" + "w" * 300,
        ]
        samples = {
            f"{number:03}": {"jpg": foreign.photo(number), "txt": captions[number % 6]}
            for number in range(24)
        }
        dataset = vltk.fetch(
            foreign.write_samples(folder / "tars" / "0.tar", samples), output=folder / "<b>set"
        )
        features = own_features(dataset)
        options = {"size": "tiny", "steps": 2, "batch_size": 4, "val_split": "train", "workers": 1}
        model = vltk.pretrain(features, arch="lxmert", settings={"width": 16}, **options)
        made = {
            "dataset": dataset,
            "features": features,
            "model": model,
            "scores": vltk.evaluate(model, workers=1),
        }
        yield {kind: vltk.report(path) for kind, path in made.items()}, captions, server, made


@pytest.mark.parametrize("kind", ["dataset", "features", "model", "scores"])
def test_captions_stay_text_even_without_the_policy_and_fit_a_phone(browser, hostile, kind, tmp_path):
    pages, captions, server, _ = hostile
    source, count = re.subn(
        r'<meta http-equiv="Content-Security-Policy".*', "", pages[kind].read_text("utf-8")
    )
    (page := tmp_path / "page.html").write_text(source, "utf-8")
    browser.show(page, width=360)
    assert count == 1 and browser.title.endswith("vltk") and not server.requests
    assert [url for url in browser.requested() if not url.startswith("data:")] == [page.as_uri()]
    assert not browser.all("script, iframe, h1 *, [onerror], [onload], a:not([href^='#'])")
    assert browser.execute_script("return [...document.images].every(one => one.naturalWidth)")
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    shown = browser.execute_script(
        "return [...document.querySelectorAll('.caption')].map(p => p.textContent)"
    )
    assert set(shown) <= set(captions) and (len(set(shown)) > 1 if kind != "model" else browser.all(".words"))


def test_the_policy_would_stop_what_escaping_missed(browser, hostile, tmp_path):
    pages, captions, server, _ = hostile
    source = pages["dataset"].read_text("utf-8")
    browser.show(pages["dataset"])
    assert not browser.get_log("browser")  # it refuses nothing of the page's own
    (page := tmp_path / "page.html").write_text(source.replace("<main>", "".join(captions[:3])), "utf-8")
    browser.show(page)
    assert browser.all("script") and browser.title != "ran" and not server.requests


def test_it_is_light_or_dark(browser, hostile):
    brightness = []
    for dark in (False, True):
        browser.show(hostile[0]["dataset"], width=360, height=200, dark=dark)
        brightness.append(np.asarray(Image.open(io.BytesIO(browser.get_screenshot_as_png())))[..., :3].mean())
    assert brightness[0] > 200 and brightness[1] < 60


def test_choosing_a_word_outlines_its_heaviest_region_with_no_script(browser, hostile):
    browser.show(hostile[0]["model"], scripts=False)
    card = browser.all("article")[0]
    for word in browser.all(".words label", card)[1:3]:
        word.click()
        [remark] = [one for one in browser.all("p.of-word", card) if one.is_displayed()]
        [veil] = [one for one in browser.all("svg", card) if one.is_displayed()]
        number = browser.all("input", word)[0].get_attribute("id").removeprefix("word-")
        assert all(one.get_attribute("class").endswith(f"of-{number}") for one in (remark, veil))
        outline = browser.all(".heaviest", veil)[0]
        stated = [float(outline.get_dom_attribute(name)[:-1]) / 100 for name in ("x", "y")]
        assert corners(outline, browser.all("img", card)[0])[:2] == pytest.approx(stated, abs=0.02)


def corners(box, picture):
    """Where it is drawn, as shares of the picture."""
    (x, y, width, height), (left, top, across, down) = (
        [one.rect[name] for name in ("x", "y", "width", "height")] for one in (box, picture)
    )
    return (np.array([x, y, x + width, y + height]) - 2 * [left, top]) / (2 * [across, down])


def marked(size, box, turned=False):
    """A white photo with a red box. A turned one is stored on its side, as phones do."""
    image, exif = Image.new("RGB", size, "white"), Image.Exif()
    image.paste("red", [round(side * size[at % 2]) for at, side in enumerate(box)])
    exif[0x0112] = 6 if turned else 1
    (image.rotate(90, expand=True) if turned else image).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def red_on_screen(picture):
    """The corners of the red, as shares of the picture."""
    pixels = np.asarray(Image.open(io.BytesIO(picture.screenshot_as_png)).convert("RGB")).astype(int)
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1:].max(2) > 128)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / (2 * pixels.shape[1::-1])


@pytest.mark.parametrize("width", [360, 1200])
def test_boxes_lie_on_their_objects_and_grids_on_the_crop(browser, marked_features, width):
    regions, grids = marked_features
    browser.show(regions, width, height=1800)
    assert len(browser.all("article")) == 2
    for card in browser.all("article"):
        [picture], [box] = browser.all("img", card), browser.all(".box", card)
        assert box.text == "<i>red</i>"
        browser.execute_script("arguments[0].style.visibility = 'hidden'", box)
        assert corners(box, picture) == pytest.approx(red_on_screen(picture), abs=0.025)
    browser.show(grids, width)
    for card in browser.all("article"):
        [picture] = browser.all("img", card)
        cells = np.array([corners(box, picture) for box in browser.all(".box", card)])
        # This backbone sees the middle 95% of the short side, as a square.
        sides = np.array([picture.rect["width"], picture.rect["height"]])
        margins = (1 - 0.95 * sides.min() / sides) / 2
        assert [*cells[0, :2], *cells[-1, 2:]] == pytest.approx([*margins, *1 - margins], abs=0.02)


@pytest.fixture(scope="module")
def marked_features(tmp_path_factory):
    """Of a wide photo and a tall one, which are both shrunk as they are fetched."""
    folder, box = tmp_path_factory.mktemp("marked"), [0.1, 0.3, 0.45, 0.9]
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "<i>red</i>"}]}
    for number, (width, height) in enumerate([(600, 250), (300, 500)]):
        (folder / f"{number}.jpg").write_bytes(marked((width, height), box, turned=height > width))
        bbox = [box[0] * width, box[1] * height, (box[2] - box[0]) * width, (box[3] - box[1]) * height]
        coco["images"].append({"id": number, "file_name": f"{number}.jpg", "width": width, "height": height})
        coco["annotations"].append({"id": number, "image_id": number, "category_id": 1, "bbox": bbox})
    (listing := folder / "instances.json").write_text(json.dumps(coco))
    dataset = vltk.fetch(folder, boxes=listing, image_size=128, workers=1)
    backbone, options = "timm/resnet18.a1_in1k", {"image_size": 64, "workers": 1}
    regions = vltk.extract(dataset, boxes=True, backbone=backbone, **options)
    return vltk.report(regions), vltk.report(
        vltk.extract(dataset, features="grid", model=backbone, **options)
    )
