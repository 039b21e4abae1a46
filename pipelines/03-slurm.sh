#!/usr/bin/env bash
# From URLs to a pretrained model on a Slurm cluster. Run it on a login node, in a folder that every node sees:
#
#     bash pipelines/03-slurm.sh cc3m
#
# The arguments go to `vltk fetch`. It caches the weights, and submits three jobs, of which each waits for the
# one before: an array that fetches, an array that extracts, and training on several nodes, which requeues
# itself ahead of each time limit. Only the login node and the fetching nodes need the internet. If a job
# fails, mend the cause and run the same command again. SBATCH_PARTITION and SBATCH_ACCOUNT work as usual.
#
# Hardware and result: it has not run under Slurm or on a GPU. tests/test_slurm.py runs the small setting
# on a CPU, with two parts, two nodes and one requeue, under stand-ins for sbatch, srun and scontrol. The model
# is then the same, bit for bit, as that of an uninterrupted run.
set -euo pipefail
if [[ ${SMALL:-} ]]; then
    : "${FETCH_PARTS:=2}" "${EXTRACT_PARTS:=2}" "${NODES:=2}" "${GPUS:=0}" "${CORES:=2}" "${TIME:=0:10:00}"
    : "${FEATURES:=--features patch --image-size 64}" "${SYSTEM:=--arch lxmert --size tiny}"
    : "${TRAINING:=--steps 4 --batch-size 8 --workers 1 --device cpu}" "${STOP_AFTER:=3steps}"
fi

: "${FETCH_PARTS:=6}" "${EXTRACT_PARTS:=8}" "${NODES:=4}" "${GPUS:=8}" "${CORES:=32}" "${PORT:=29500}"
: "${TIME:=12:00:00}" "${STOP_AFTER:=11:30:00}" "${OUT:=$PWD/cluster-out}"
read -ra features <<<"${FEATURES:---features region}"
read -ra system <<<"${SYSTEM:---arch lxmert}"
read -ra training <<<"${TRAINING:---batch-size 4096}"
export HF_HOME=${HF_HOME:-$OUT/weights/huggingface} TORCH_HOME=${TORCH_HOME:-$OUT/weights/torch}

# submit STEP [SBATCH OPTION...]: this script again, as a job. Prints the job's number.
submit() {
    sbatch --parsable --job-name="vltk-$1" --time="$TIME" --nodes=1 --ntasks-per-node=1 \
        --cpus-per-task="$CORES" --output="$OUT/logs/%x-%j.log" --open-mode=append --requeue \
        --kill-on-invalid-dep=yes --export="ALL,VLTK_STEP=$1" "${@:2}" "$0" "${source[@]}" | cut -d';' -f1
}
checkpoint() { cksum "$OUT/model/checkpoint.safetensors" 2>/dev/null || true; }

source=("$@")
case ${VLTK_STEP:-submit} in
submit)
    : "${1:?Name what to fetch, as for vltk fetch.}"
    mkdir -p "$OUT/logs"
    vltk cache "${features[@]}" "${system[@]}"
    fetching=$(submit fetch --array="1-$FETCH_PARTS")
    extracting=$(submit extract --array="1-$EXTRACT_PARTS" --gpus-per-node="$GPUS" --dependency="afterok:$fetching")
    pretraining=$(submit pretrain --nodes="$NODES" --gpus-per-node="$GPUS" --dependency="afterok:$extracting")
    echo "Submitted jobs $fetching, $extracting and $pretraining. The model will be $OUT/model." >&2
    ;;
fetch)
    vltk fetch ${SMALL:+--limit 120 --image-size 64} "${source[@]}" -o "$OUT/dataset" --part "$SLURM_ARRAY_TASK_ID/$FETCH_PARTS"
    ;;
extract)
    HF_HUB_OFFLINE=1 vltk extract "$OUT/dataset" "${features[@]}" -o "$OUT/features" \
        --part "$SLURM_ARRAY_TASK_ID/$EXTRACT_PARTS"
    ;;
pretrain)
    FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    before=$(checkpoint)
    # Slurm runs a copy of this script, which only the first node has, so the nodes are given a command.
    # shellcheck disable=SC2016
    if HF_HUB_OFFLINE=1 srun --cpus-per-task="$CORES" bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' - \
        --nnodes "$NODES" --nproc-per-node $((GPUS > 0 ? GPUS : 1)) --master-addr "$FIRST_NODE" --master-port "$PORT" \
        -m vltk pretrain "$OUT/features" "${system[@]}" "${training[@]}" -o "$OUT/model" --stop-after "$STOP_AFTER"; then
        exit
    fi
    # torchrun gives a stop the status of a failure. A run that got further goes on, and one that did not ends.
    [[ $(checkpoint) != "$before" ]]
    scontrol requeue "$SLURM_JOB_ID"
    ;;
esac
