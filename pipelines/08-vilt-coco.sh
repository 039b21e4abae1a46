#!/usr/bin/env bash
# ViLT starts from an ImageNet ViT, as in its paper, and reads COCO's pixels, so nothing is extracted. It is
# pretrained on Karpathy's train split, fine-tuned for retrieval, and ranks his test split in folds of 1,000.
#
#     bash pipelines/08-vilt-coco.sh
#
# CAPTIONS says what to fetch, as in CAPTIONS="coco-karpathy --from DIR".
#
# Hardware, time and result: the full setting has not been run, and needs a GPU. The small one, on 100
# generated scenes and with no ViT, takes about 20 s of one core, and its score means little.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${CAPTIONS:=shapes --limit 100}" "${SIZE:=tiny}" "${TOWER=}" "${STEPS:=20}" \
    "${TASK_STEPS:=5}" "${BATCH_SIZE:=32}"
read -ra captions <<<"${CAPTIONS:-coco-karpathy}"
tower=${TOWER-google/vit-base-patch32-384}

vltk fetch "${captions[@]}" |
    vltk pretrain --arch vilt --size "${SIZE:-base}" --batch-size "${BATCH_SIZE:-256}" ${STEPS:+--steps "$STEPS"} \
        ${tower:+--set vision_tower="$tower"} --set alignment_weight=0.1 |
    vltk finetune --task retrieval ${TASK_STEPS:+--steps "$TASK_STEPS"} |
    vltk eval --gallery 1000
