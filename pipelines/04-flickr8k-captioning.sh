#!/usr/bin/env bash
# A captioner from nothing: a tiny UNITER learns to write on Flickr8k's train split, from a frozen DINOv2's
# features, and is scored on the dev split's five references.
#
#     bash pipelines/04-flickr8k-captioning.sh FLICKR8K_FOLDER
#
# IMAGES, IMAGE_SIZE and STEPS make the run smaller or larger. Hardware, time and result: see "Captioning" in
# docs/benchmarks.md.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${IMAGES:=120}" "${IMAGE_SIZE:=42}" "${STEPS:=40}"

data=${1:?Name the folder that holds the Flickr8k photos, captions and split lists.}

features=$(
    vltk fetch flickr8k --from "$data" ${IMAGES:+--limit "$IMAGES"} |
        vltk extract --features grid --model facebook/dinov2-small --grid 3x3 --image-size "${IMAGE_SIZE:-224}"
)
vltk finetune --arch uniter --size tiny --task captioning --data "$features" \
    --steps "${STEPS:-1200}" --batch-size 64 --set own_vocabulary=3000 | vltk eval --split dev
