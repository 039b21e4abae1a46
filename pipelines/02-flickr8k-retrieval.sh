#!/usr/bin/env bash
# Does LXMERT learn? Three runs on Flickr8k's train split, scored on its dev split: one with its own
# objectives, one twice as long with a contrastive loss added, and the first again with captions dealt to the
# wrong photos, as a control.
#
#     bash pipelines/02-flickr8k-retrieval.sh FLICKR8K_FOLDER
#
# IMAGES, IMAGE_SIZE and STEPS make the run smaller or larger. Hardware, time and result: see "Learning" in
# docs/benchmarks.md.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${IMAGES:=400}" "${IMAGE_SIZE:=96}" "${STEPS:=30}"

data=${1:?Name the folder that holds the Flickr8k photos, captions and split lists.}
steps=${STEPS:-700}
shuffled=${VLTK_HOME:-vltk-out}/flickr8k-shuffled

features() {
    vltk fetch flickr8k --from "$1" ${IMAGES:+--limit "$IMAGES"} |
        vltk extract --features region --image-size "${IMAGE_SIZE:-320}" ${SMALL:+--regions 6}
}
pretrain() { vltk pretrain --arch lxmert --size tiny ${SMALL:+--batch-size 64 --set width=64} "$@"; }

real=$(features "$data")
pretrain "$real" --steps "$steps" | vltk eval
pretrain "$real" --steps $((2 * steps)) --set contrastive_weight=4 | vltk eval

# The control has the same photos. Only the training captions move, so it meets the same dev split.
if [[ ! -d $shuffled ]]; then
    rm -rf "$shuffled.partial"
    python3 - "$data" "$shuffled.partial" <<'PYTHON'
import random, shutil, sys
from pathlib import Path

copy = Path(shutil.copytree(*sys.argv[1:], copy_function=shutil.copyfile))
for folder in (copy, *filter(Path.is_dir, copy.rglob("*"))):
    folder.chmod(0o755)
train = set((copy / "Flickr_8k.trainImages.txt").read_text().split())
rows = [line.split("\t") for line in (copy / "Flickr8k.token.txt").read_text("utf-8").splitlines()]
moved = [row for row in rows if row[0].partition("#")[0] in train]
for row, caption in zip(moved, random.Random(0).sample([row[1] for row in moved], len(moved))):
    row[1] = caption
(copy / "Flickr8k.token.txt").write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
PYTHON
    mv "$shuffled.partial" "$shuffled"
fi
features "$shuffled" | pretrain --steps "$steps" | vltk eval
