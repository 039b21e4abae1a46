"""How long the light commands take to answer, beside a bare interpreter.

python benchmarks/start_up.py
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = 11
VLTK = Path(sys.executable).with_name("vltk")
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "vltk --help": [VLTK, "--help"],
    "vltk list systems": [VLTK, "list", "systems"],
}


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    for name, command in COMMANDS.items():
        print(f"{name:20} {statistics.median(seconds(command) for _ in range(RUNS)):.3f} s")
