#!/usr/bin/env bash
# LXMERT is pretrained on CC3M's detected regions, fine-tuned on VQA v2's train split, and scored on its val.
#
#     bash pipelines/07-lxmert-cc3m-vqa.sh
#
# CAPTIONS and QUESTIONS say what to fetch, as in QUESTIONS="vqa-v2 --from DIR". VQA's photos get the
# features that the model was pretrained on.
#
# Hardware, time and result: the full setting has not been run. It needs a GPU, and over 400 GB for CC3M's
# features. The small one, on 100 generated scenes, takes about 30 s of one core, and its score means little.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${CAPTIONS:=shapes --limit 100}" "${QUESTIONS:=shapes --limit 100}" "${SIZE:=tiny}" \
    "${STEPS:=20}" "${TASK_STEPS:=20}" "${BATCH_SIZE:=32}"
read -ra captions <<<"${CAPTIONS:-cc3m}"
read -ra questions <<<"${QUESTIONS:-vqa-v2 --split train+val}"

vqa=$(vltk fetch "${questions[@]}")
vltk fetch "${captions[@]}" |
    vltk extract --features region ${SMALL:+--image-size 64 --regions 6} |
    vltk pretrain --arch lxmert --size "${SIZE:-base}" --batch-size "${BATCH_SIZE:-256}" ${STEPS:+--steps "$STEPS"} |
    vltk finetune --task vqa --data "$vqa" ${TASK_STEPS:+--steps "$TASK_STEPS"} |
    vltk eval
