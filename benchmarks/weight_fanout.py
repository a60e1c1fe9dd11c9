"""Step to serving with one worker and with eight, each behind a slow link of its own. It needs root.

The run and its workers are real, with a small model. Each worker has a network namespace, and the kernel
limits its link. docs/benchmarks.md has the set-up.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.weight_updates import UPDATE
from paceline._core.runfolder.requests import set_paused
from tests.support.models import save_tiny_model
from tests.support.runs import Run, wait_until

SENDER, STEPS = "10.77.0.1", 8


def shell(*commands, within=()):
    for command in commands:
        subprocess.run([*within, *command.split()], check=True)


@contextlib.contextmanager
def machine(number, rate):
    """Gives its address, and the words that run a command on it."""
    holder, address = subprocess.Popen(["unshare", "--net", "sleep", "infinity"]), f"10.77.0.{number + 2}"
    try:
        wait_until(
            lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
        )
        within, link = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], f"to{holder.pid}"
        shell(
            f"ip link add {link} type veth peer name eth0 netns {holder.pid}",
            f"ip link set {link} master hub up",
        )
        shell(f"tc qdisc add dev {link} root tbf rate {rate} burst 16kb latency 2s")
        shell(
            f"ip address add {address}/24 dev eth0", "ip link set eth0 up", "ip link set lo up", within=within
        )
        yield address, within
    finally:
        holder.kill()
        holder.wait()


def step_to_serving(home, model, workers, rate, deltas):
    """The median over versions of the time until the last worker serves it, and of the bytes."""
    settings = [f"run.steps={STEPS}", "model.dtype=bfloat16", "trainer.lr=1e-5", "train.max_staleness=0"]
    settings += ["inference.weights=broadcast", f"inference.deltas={deltas}", "eval.every=0"]
    with Run(home, model, *settings) as run, contextlib.ExitStack() as stack:
        set_paused(run.folder, True)
        urls = []
        for number in range(workers):
            address, within = stack.enter_context(machine(number, rate))
            place = f"--set=inference.host={address}", "--set=inference.port=8000"
            run.start(*place, command="worker", within=within)
            urls.append(f"http://{address}:8000")
        process = run.start(
            f"--set=inference.host={SENDER}", "--set=inference.workers=0", f"--set=inference.urls={urls}"
        )
        log = run.folder.logs / "orchestrator.log"
        wait_until(lambda: log.exists() and log.read_text().count("has joined") == workers, seconds=600)
        set_paused(run.folder, False)
        assert process.wait() == 0, run.output()
        delays = defaultdict(list)
        for version, delay, _ in UPDATE.findall(log.read_text()):
            delays[int(version)].append(float(delay))
        timed = range(2, STEPS)  # the first and the last version are always whole
        updated = {version: len(delays[version]) for version in timed}
        assert set(updated.values()) == {workers}, f"workers by version: {updated}\n{log.read_text()}"
        nbytes = statistics.median(line["published_bytes"] for line in run.steps()[1:-1])
        return statistics.median(max(delays[version]) for version in timed), nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    if not parser.parse_args().isolated:  # so that the machine's own network stays as it is
        os.execvp(
            "unshare", ["unshare", "--net", sys.executable, "-m", "benchmarks.weight_fanout", "--isolated"]
        )
    shell("ip link set lo up", "ip link add name hub type bridge")
    shell(f"ip address add {SENDER}/24 dev hub", "ip link set hub up")
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "initializer_range": 0.02}
        model = save_tiny_model(Path(scratch, "model"), **sizes)
        for kind, deltas, rate in (("patches", "true", "4mbit"), ("whole", "false", "24mbit")):
            times = {}
            for workers in (1, 8):
                times[workers], nbytes = step_to_serving(
                    Path(scratch, f"{kind}{workers}"), model, workers, rate, deltas
                )
            figures = (
                f"{times[1]:.2f} s with one worker, {times[8]:.2f} s with eight ({times[8] / times[1]:.2f}x)"
            )
            print(f"{kind}, {nbytes / 1e6:.2f} MB over {rate}: {figures}", flush=True)


if __name__ == "__main__":
    main()
