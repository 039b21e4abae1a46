#!/usr/bin/env bash
# Retrieval from two pretrained models, on a laptop: a frozen DINOv2's tokens and MiniLM's words are projected
# and pooled by their maximum, as in COOKIE but without its added layers, which 6,000 photos are too few to
# train. It learns on Flickr8k's train split, and ranks among the 1,000 photos of its dev split.
#
#     bash pipelines/05-flickr8k-dual-encoder.sh FLICKR8K_FOLDER
#
# IMAGES, IMAGE_SIZE, STEPS and BATCH_SIZE make the run smaller or larger. Hardware, time and result: see
# "Retrieval from pretrained towers" in docs/benchmarks.md.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${IMAGES:=210}" "${IMAGE_SIZE:=84}" "${STEPS:=15}" "${BATCH_SIZE:=48}"

data=${1:?Name the folder that holds the Flickr8k photos, captions and split lists.}

# Only MiniLM's last two layers learn, at a tenth of the rate.
rates=text_tower:0.1,text_embedder:0$(printf ',text_stack.layers.%s:0' 0 1 2 3)
settings=(
    text_tower=sentence-transformers/all-MiniLM-L6-v2 rates="$rates"
    width=1024 layers=0 shared_layers=0 cell_network=512 textual_weight=0 visual_weight=0
    root_features=false feature_dropout=0.2 most_regions=7
    muon=false learning_rate=2e-3 weight_decay=0.1
)

vltk fetch flickr8k --from "$data" ${IMAGES:+--limit "$IMAGES"} |
    vltk extract --features patch --model facebook/dinov2-small --grid 3 --image-size "${IMAGE_SIZE:-224}" |
    vltk pretrain --arch cookie --size tiny --steps "${STEPS:-450}" --batch-size "${BATCH_SIZE:-256}" \
        "${settings[@]/#/--set=}" |
    vltk eval --gallery all
