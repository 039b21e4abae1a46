#!/usr/bin/env bash
# A CLIP for your own photos, from a pretrained DINOv2 and MiniLM. It is scored on the photos that were held
# out, and then searches all of them for TEXT.
#
#     bash pipelines/09-clip-own-folder.sh FOLDER TEXT [OPTION...]
#
# Each photo has its captions in a .txt beside it, a line each. The options go to `vltk fetch`, so
# `--captions FILE` names a list instead. To search again: vltk search --text "..."
#
# Hardware, time and result: the full setting has not been run; docs/models.md has a short run with these towers.
# The small one takes about 30 s of one core on 100 Flickr8k photos, which is too few for its score to mean much.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${IMAGES:=100}" "${IMAGE_SIZE:=56}" "${STEPS:=8}" "${BATCH_SIZE:=24}"
folder=${1:?Name the folder that holds your photos.}
text=${2:?Give a text to search them for.}

photos=$(vltk fetch "$folder" ${IMAGES:+--limit "$IMAGES"} "${@:3}")
model=$(
    vltk pretrain "$photos" --arch clip --size tiny --steps "${STEPS:-1000}" --batch-size "${BATCH_SIZE:-64}" \
        --set text_tower=sentence-transformers/all-MiniLM-L6-v2 --set vision_tower=facebook/dinov2-small \
        --set image_size="${IMAGE_SIZE:-224}"
)
vltk eval "$model" --gallery all
vltk extract "$photos" --features embedding --model "$model" | vltk search --text "$text" >&2
