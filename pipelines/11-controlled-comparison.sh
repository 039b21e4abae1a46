#!/usr/bin/env bash
# The VOLTA study (Bugliarello et al., 2021): five systems that differ only in their embedder and encoder are
# pretrained on CC3M with one recipe, and fine-tuned for VQA.
#
#     bash pipelines/11-controlled-comparison.sh [OPTION...]
#
# The options go to `vltk compare`: --dry-run, say. CAPTIONS and QUESTIONS say what to fetch. The detector is
# vltk's usual one and not the study's, so the scores will not be the study's.
#
# Hardware, time and result: the full setting, 15 runs, has not been run. It needs a GPU, and over 400 GB for
# CC3M's features. The small one, 5 runs of 8 steps on 60 generated scenes, takes about 25 s of one core, and
# says nothing of the systems.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${CAPTIONS:=shapes --limit 60}" "${QUESTIONS:=shapes --limit 60}" "${SIZE:=tiny}" \
    "${STEPS:=4}" "${TASK_STEPS:=4}" "${SEEDS:=1}"
read -ra captions <<<"${CAPTIONS:-cc3m}"
read -ra questions <<<"${QUESTIONS:-vqa-v2 --split train+val}"

# The features are extracted by `compare` itself, so that --dry-run does not wait for them.
vqa=$(vltk fetch "${questions[@]}")
vltk fetch "${captions[@]}" |
    vltk compare --arch lxmert,vilbert,vl-bert,visualbert,uniter --size "${SIZE:-base}" --set controlled=true \
        --features region ${STEPS:+--steps "$STEPS"} --seeds "${SEEDS:-3}" \
        --task vqa --data "$vqa" ${TASK_STEPS:+--finetune-steps "$TASK_STEPS"} \
        ${SMALL:+--set extract.image_size=64 --set extract.regions=6 --set width=48 --batch-size 16} "$@"
