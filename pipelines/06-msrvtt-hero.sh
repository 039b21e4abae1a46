#!/usr/bin/env bash
# From MSR-VTT's clips to a score: a tiny HERO learns from a frozen ResNet's frames. It is scored on the held-out
# split, and then on the clips that it was trained on.
#
#     bash pipelines/06-msrvtt-hero.sh MSRVTT_FOLDER
#
# With a few clips, as in the tests, the second score shows that it fits them, and neither shows that it
# generalises. BACKBONE, IMAGE_SIZE and STEPS make the run smaller or larger. Hardware, time and result: see
# "Video systems" in docs/benchmarks.md.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${BACKBONE:=timm/resnet18.a1_in1k}" "${IMAGE_SIZE:=64}" "${STEPS:=50}"

data=${1:?Name the folder that holds the MSR-VTT clips and captions.}

model=$(
    vltk fetch msrvtt --from "$data" |
        vltk extract --features frame --model "${BACKBONE:-timm/resnet50.a1_in1k}" --image-size "${IMAGE_SIZE:-224}" |
        vltk pretrain --arch hero --size tiny --steps "${STEPS:-150}" --batch-size 32
)
vltk eval "$model"
vltk eval "$model" --split train
