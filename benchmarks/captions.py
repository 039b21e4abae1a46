"""Caption scoring, from files to BLEU-1 to 4, ROUGE-L and CIDEr-D, beside pycocoevalcap with its tokeniser.

    pip install --no-deps pycocoevalcap==1.2    # it also needs Java
    python benchmarks/captions.py DATA/flickr8k/Flickr8k.token.txt [--images N...] [--repeats N]

Each photo's first caption is scored against its other four. Each contender is a new process that reads the
same two files, and the best of the repeats counts. The peer starts Java once, not twice as its own driver
does, and runs neither METEOR nor SPICE. vltk also draws its intervals. The scores are compared.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

PEER = """
import json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

results, annotations = (json.load(open(path)) for path in sys.argv[1:])
texts = {}
for side, rows in enumerate([annotations["annotations"], results]):
    for row in rows:
        texts.setdefault((side, row["image_id"]), []).append(row)
tokens = PTBTokenizer().tokenize(texts)
truths, given = ({row["image_id"]: tokens[side, row["image_id"]] for row in results} for side in (0, 1))
scores = Bleu(4).compute_score(truths, given, verbose=0)[0]
scores += [scorer().compute_score(truths, given)[0] for scorer in (Rouge, Cider)]
print(json.dumps({"scores": {at: round(100 * score, 2) for at, score in enumerate(scores)}}))
"""


def timed(command):
    started = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return time.perf_counter() - started, list(json.loads(output)["scores"].values())


def compare(photos, folder, repeats):
    results, annotations = folder / "results.json", folder / "annotations.json"
    rows = [[{"image_id": at, "caption": text} for text in texts] for at, texts in enumerate(photos)]
    results.write_text(json.dumps([first for first, *_ in rows]))
    annotations.write_text(json.dumps({"annotations": [row for _, *others in rows for row in others]}))
    ours = [sys.executable, "-m", "vltk", "score", "--task", "captioning", "--json"]
    ours += ["--predictions", results, "--references", annotations]
    runs = [[timed(ours), timed([sys.executable, "-c", PEER, results, annotations])] for _ in range(repeats)]
    (seconds, scores), (peer_seconds, peer_scores) = map(min, zip(*runs, strict=True))
    agreement = "equal scores" if scores == peer_scores else f"but {scores} is not {peer_scores}"
    print(
        f"{len(photos):,} images: vltk {seconds:.2f} s, pycocoevalcap {peer_seconds:.2f} s, "
        f"{peer_seconds / seconds:.1f}x, {agreement}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("captions", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 5000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    by_photo = defaultdict(list)
    for line in options.captions.read_text().splitlines():
        name, caption = line.split("\t")
        by_photo[name.partition("#")[0]].append(caption)
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.images:
            compare(list(by_photo.values())[:count], Path(scratch), options.repeats)
