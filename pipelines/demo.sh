#!/usr/bin/env bash
# All four stages on generated scenes, in a workspace of its own. Only the detector is downloaded.
#
#     bash pipelines/demo.sh [STEPS]
#
# Hardware, time and result: see "The demo" in docs/benchmarks.md.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${IMAGES:=300}" "${IMAGE_SIZE:=64}" "${STEPS:=40}"
export VLTK_HOME=vltk-demo

vltk fetch shapes ${IMAGES:+--limit "$IMAGES"} |
    vltk extract --features region --image-size "${IMAGE_SIZE:-128}" ${SMALL:+--regions 6} |
    vltk pretrain --arch lxmert --size tiny --steps "${1:-${STEPS:-300}}" ${SMALL:+--batch-size 48} \
        --set contrastive_weight=4 |
    vltk eval
