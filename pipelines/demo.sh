#!/usr/bin/env bash
# All four stages on generated scenes, in a workspace of its own. Only the detector is downloaded.
#
#     bash pipelines/demo.sh [STEPS]
#
# Hardware, time and result: see "The demo" in docs/benchmarks.md.
set -euo pipefail
export VLTK_HOME=vltk-demo

vltk fetch shapes |
    vltk extract --features region --image-size 128 |
    vltk pretrain --arch lxmert --size tiny --steps "${1:-300}" --set contrastive_weight=4 |
    vltk eval
