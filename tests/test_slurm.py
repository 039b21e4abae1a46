"""The Slurm recipe, with stand-ins for the scheduler's commands that run each job here and at once."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from vltk.store.artifact import Artifact

RECIPE = Path(__file__).parent.parent / "pipelines" / "03-slurm.sh"
TOGETHER = """
together() {  # VARIABLE FIRST LAST COMMAND...
    local pids=() status=0
    for number in $(seq "$2" "$3"); do env "$1=$number" "${@:4}" & pids+=($!); done
    for pid in "${pids[@]}"; do wait "$pid" || status=1; done
    return $status
}
"""
STAND_INS = {
    "sbatch": """
        last=1
        while [[ $1 == --* ]]; do
            case $1 in
                --array=*) last=${1#*=1-} ;;
                --nodes=*) export SLURM_NNODES=${1#*=} ;;
                --export=*) export "${1#*,}" ;;
            esac
            shift
        done
        export SLURM_JOB_ID=$$ SLURM_JOB_NODELIST=here
        until
            echo "$VLTK_STEP" >>started
            together SLURM_ARRAY_TASK_ID 1 "$last" bash "$@" >&2 || exit 1
            ! rm requeued 2>/dev/null
        do :; done
        echo $SLURM_JOB_ID
    """,
    "srun": 'shift; together SLURM_NODEID 0 $((SLURM_NNODES - 1)) "$@"',
    "scontrol": "if [[ $1 == requeue ]]; then touch requeued; else echo 127.0.0.1; echo second; fi",
}


@pytest.mark.slow
def test_arrays_and_a_requeued_run_on_two_nodes_make_the_model_of_an_uninterrupted_one(tmp_path, vltk):
    (scripts := tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        (scripts / name).write_text(f"#!/usr/bin/env bash\n{TOGETHER}\n{body}\n")
        (scripts / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    system, training = "--arch lxmert --size tiny", "--steps 4 --batch-size 8 --workers 1 --device cpu"
    settings = {"SMALL": "1", "PORT": port, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    settings["PATH"] = os.pathsep.join([str(scripts), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", RECIPE, "shapes"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, stdin=subprocess.DEVNULL, check=True)

    assert (tmp_path / "started").read_text().split() == ["fetch", "extract", "pretrain", "pretrain"]
    features, model = (Artifact.open(tmp_path / "cluster-out" / name) for name in ("features", "model"))
    whole = vltk("pretrain", features.path, *system.split(), *training.split(), "--devices", 2).stdout.strip()
    assert (
        model.manifest.files["model.safetensors"] == Artifact.open(whole).manifest.files["model.safetensors"]
    )
