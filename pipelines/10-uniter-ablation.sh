#!/usr/bin/env bash
# Which of UNITER's objectives help? It is pretrained on COCO with all five, without each in turn, and not at
# all. Each run is fine-tuned for VQA, and tested against the full set. VQA's val photos are COCO's val2014,
# which pretraining holds out.
#
#     bash pipelines/10-uniter-ablation.sh [OPTION...]
#
# The options go to `vltk compare`: --dry-run, say. CAPTIONS and QUESTIONS say what to fetch.
#
# Hardware, time and result: the full setting, 21 runs, has not been run, and needs a GPU. The small one, 7 runs
# of 10 steps or fewer on 60 generated scenes, takes about 30 s of one core, and says nothing of the objectives.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${CAPTIONS:=shapes --limit 60}" "${QUESTIONS:=shapes --limit 60}" "${SIZE:=tiny}" \
    "${STEPS:=6}" "${TASK_STEPS:=4}" "${SEEDS:=1}"
read -ra captions <<<"${CAPTIONS:-coco-2014}"
read -ra questions <<<"${QUESTIONS:-vqa-v2 --split train+val}"

variants=(--variant all --variant "no-pretraining steps=0")
for objective in mlm alignment region_distribution region_feature; do
    variants+=(--variant "no-$objective ${objective}_weight=0")
done
variants+=(--variant "no-matching matching_weight=0 alignment_weight=0") # alignment rides on matching's steps

# The features are extracted by `compare` itself, so that --dry-run does not wait for them.
vqa=$(vltk fetch "${questions[@]}")
vltk fetch "${captions[@]}" |
    vltk compare --arch uniter --size "${SIZE:-base}" --features region "${variants[@]}" --baseline all \
        --steps "${STEPS:-50000}" --seeds "${SEEDS:-3}" \
        --task vqa --data "$vqa" --finetune-steps "${TASK_STEPS:-40000}" \
        ${SMALL:+--set extract.image_size=64 --set extract.regions=6 --set width=32 --batch-size 16} "$@"
