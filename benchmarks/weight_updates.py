"""What a weight update costs under each transport, in real runs of the quick start, beside plain copies.

The runs are synchronous, so that an update has the machine to itself, as the copies have.
docs/benchmarks.md has the set-up.
"""

import argparse
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

UPDATE = re.compile(r"([\d.]+) s after its step, and was paused for ([\d.]+) s")


def run_updates(engine, transport, steps):
    """The medians of the delay and the pause, and the size of a version."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = [f"run.dir={scratch}", f"run.steps={steps}", "train.max_staleness=0", "eval.every=0"]
        settings += ["train.groups_per_step=4", "train.sampling.temperature=1.0"]
        settings += [f"inference.engine={engine}", f"inference.weights={transport}"]
        settings += ["eval.envs.held_out.args.eval_tasks=1"]
        command = [sys.executable, "-m", "orchestrator.cli", "run", "quickstart"]
        subprocess.run(
            command + [f"--set={each}" for each in settings], check=True, stdout=subprocess.DEVNULL
        )
        updates = UPDATE.findall(Path(scratch, "logs/orchestrator.log").read_text())
        size = sum(path.stat().st_size for path in Path(scratch).glob("weights/*/*.safetensors"))
    delay, pause = (statistics.median(map(float, column)) for column in zip(*updates, strict=True))
    return delay, pause, len(updates), size


def copy_in_memory(source, target):
    np.copyto(target, source)


def copy_over_loopback(source, target):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as out,
    ):
        sending = threading.Thread(target=out.sendall, args=(source,))
        sending.start()
        with server.accept()[0] as incoming:
            unfilled = memoryview(target)
            while unfilled:
                unfilled = unfilled[incoming.recv_into(unfilled) :]
        sending.join()


def median_seconds(copy, size):
    source, target, times = np.ones(size, np.uint8), np.ones(size, np.uint8), []
    for _ in range(15):
        started = time.perf_counter()
        copy(source, target)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["embedded"], choices=["embedded", "vllm"])
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    for engine in args.engines:
        for transport in ("files", "broadcast"):
            delay, pause, count, size = run_updates(engine, transport, args.steps)
            print(f"{engine}, {transport}: medians of {count} updates of {size / 1e6:.0f} MB")
            print(f"  step to serving {delay:.2f} s, paused {pause * 1000:.0f} ms")
            for copy in (copy_in_memory, copy_over_loopback):
                seconds = median_seconds(copy, size)
                print(
                    f"  pause / {copy.__name__} ({seconds * 1000:.0f} ms) = {pause / seconds:.2f}", flush=True
                )


if __name__ == "__main__":
    main()
