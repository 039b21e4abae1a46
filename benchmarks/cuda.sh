#!/usr/bin/env bash
# Check the CUDA path against the CPU's, then time it beside transformers.
#
#     bash benchmarks/cuda.sh FLICKR8K_FOLDER [BATCH_SIZE]
#
# The checks cover fp32 parity, bf16, accumulation, the kernel for variable-length attention, compilation,
# recomputation, and that a step never waits for the GPU.
set -euo pipefail
python=${PYTHON:-python}
root=$(dirname "$0")/..

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "There is no CUDA GPU here.")'
"$python" -m pytest -q -m gpu "$root/tests/test_cuda.py" "$root/tests/nn"
"$python" "$root/benchmarks/pretrain_step.py" "$1" --batch-size "${2:-1024}" --steps 12 --warm-up 4
