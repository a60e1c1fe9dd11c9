"""Kills and freezes the roles of a real run with a tiny model: `python -m benchmarks.chaos`."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

from paceline._core.runfolder.faults import recorded_faults
from tests.support.chaos import ROLES, chaos_settings, recipe_settings, survive_chaos
from tests.support.models import save_tiny_model
from tests.support.runs import Run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], dest="settings")
    parser.add_argument("--recipes", action="store_true", help="adds SFT, a teacher, roles and a curriculum")
    options = parser.parse_args()
    roles = (*ROLES, "sender") if "inference.weights=broadcast" in options.settings else ROLES
    home, began = Path(tempfile.mkdtemp(prefix="paceline-chaos-")), time.monotonic()
    if options.recipes:
        roles = (*roles, "teacher")
        options.settings += recipe_settings(save_tiny_model(home / "teacher", seed=1))
    print(f"The run is in {home}")
    with Run(
        home, save_tiny_model(home / "model"), *chaos_settings(options.faults), *options.settings
    ) as run:
        groups = survive_chaos(run, options.faults, options.seed, roles, lambda text: print(text, flush=True))
        print(f"{len(run.steps())} steps in {time.monotonic() - began:.0f} s")
        print("groups:", dict(Counter(group["reason"] or group["status"] for group in groups)))
        print("replaced:", dict(Counter(fault.role for fault in recorded_faults(run.folder))))
