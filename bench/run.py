"""Run every benchmark, one at a time, then summarize and plot all that build/bench holds.

Arguments select scripts by name; `summary` alone runs none. Results are kept for each MPI, so a
run with one and then the other plots both.
"""

import os
import subprocess
import sys
from pathlib import Path

import summary

BENCH = Path(__file__).parent
sys.path.append(str(BENCH.parent / "tests"))

from launch import launch  # noqa: E402

TIMED = ["collectives", "ops", "between_nodes", "family", "floors"]
TIMED += ["index_plan", "halo", "exact_sum"]
LOCAL = ["xla_gather", "xla_scatter"]
JOBS = [(name, 2) for name in TIMED] + [(name, 0) for name in LOCAL]
JOBS += [("memory", 4), ("scale", 4), ("scale", 16), ("scale", 64)]

os.environ["OPENBLAS_NUM_THREADS"] = "1"
for name, ranks in JOBS:
    if sys.argv[1:] and name not in sys.argv[1:]:
        continue
    script = BENCH / f"{name}.py"
    if ranks:
        job = launch(ranks, script, timeout=900)
        print(job.stdout, flush=True)
        job.check_returncode()
    else:
        subprocess.run([sys.executable, script], check=True, timeout=900)
summary.main()
