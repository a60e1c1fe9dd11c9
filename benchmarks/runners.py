"""The real daemon and 16 real `paceline runner`s, between SCRIPTED workers and a SCRIPTED trainer.

Run it from the checkout's root, as `python -m benchmarks.runners`. docs/benchmarks.md has the method.
"""

import argparse
import signal
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil

from benchmarks.load import ENVS, MIB, REPLY_TOKENS, describe_health, health_delays, mean_context
from orchestrator.results.status import current_status
from paceline._core.runfolder.faults import recorded_faults
from tests.support.runs import wait_until
from tests.support.scripted_run import ScriptedRun

GROUP_SIZE = 8
GROUPS_PER_STEP = 128
WORDS = 1984  # which gives contexts of about 2,000 tokens
WORKERS = 2
SETTLE_S = 3
OWN_SESSION = ["setsid"]  # Linux shares out the CPU by session, and each stands for a machine


def settings(options, go):
    groups_per_s = options.turns_per_s / options.turns / GROUP_SIZE / options.runners
    args = {"words": WORDS, "turns": options.turns, "go_path": go, "groups_per_s": groups_per_s}
    return [
        f"train.envs.low.env={ENVS}:Paced",
        *(f"train.envs.low.args.{name}={value}" for name, value in args.items()),
        "train.envs.low.timeout_s=3600",
        f"train.groups_per_step={GROUPS_PER_STEP}",
        f"train.group_size={GROUP_SIZE}",
        f"train.max_staleness={2 * options.episodes // GROUP_SIZE // GROUPS_PER_STEP + 2}",
        f"train.concurrency={options.episodes}",
        f"train.sampling.max_tokens={REPLY_TOKENS}",
        "model.max_length=4096",
        "orchestrator.runners=0",
        f"runner.episodes={options.episodes // options.runners}",
    ]


def turns_served(run):
    total = 0
    for url in current_status(run.folder).workers:
        with urllib.request.urlopen(f"{url}/scripted/served") as reply:
            total += int(reply.read())
    return total


def episodes_in_flight(run):
    return int(run.metrics()["paceline_groups_playing{split=train}"]) * GROUP_SIZE


def reading(run, daemon):
    """The time, the daemon's CPU time, and how many turns and groups there have been."""
    groups = sum(1 for _ in run.folder.groups.glob("*/*.msgpack"))
    return np.array([time.monotonic(), sum(daemon.cpu_times()[:2]), turns_served(run), groups])


def peak_memory_bytes(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def is_full(run, options):
    """Whether every episode is a task on a runner, and has had its earlier turns."""
    tasks = [
        count for name, count in run.metrics().items() if name.startswith("paceline_runner_asyncio_tasks")
    ]
    return (
        sum(count > options.episodes / options.runners for count in tasks) == options.runners
        and episodes_in_flight(run) == options.episodes
        and turns_served(run) >= options.episodes * (options.turns - 1)
    )


def fill(run, options):
    """Returns the delays of /healthz until the run is full."""
    delays, began = health_delays(run, 2), time.monotonic()
    while not is_full(run, options):
        delays += health_delays(run, 2)
        assert time.monotonic() - began < 900 and not recorded_faults(run.folder), "the run did not fill up"
    return delays


def measure(run, options, daemon):
    """The CPU time is taken first, since a hundred answers a second to /healthz would count in it."""
    before, in_flight = reading(run, daemon), [episodes_in_flight(run)]
    time.sleep(options.seconds)
    _, cpu_s, _, groups_for_cpu = (middle := reading(run, daemon)) - before
    in_flight.append(episodes_in_flight(run))
    delays = health_delays(run, options.seconds)
    seconds, _, turns, groups = reading(run, daemon) - before
    in_flight.append(episodes_in_flight(run))
    runners = [psutil.Process(pid).memory_info().rss / MIB for pid in run.pids("runner")]
    core_share = cpu_s / (middle[0] - before[0])
    print(f"{min(in_flight)} to {max(in_flight)} episodes in flight over {len(runners)} runners")
    print(f"  contexts of {mean_context(run):.0f} tokens; turns an episode: {options.turns}")
    print(f"  {turns / seconds:.0f} turns/s and {groups / seconds:.1f} groups/s, for {seconds:.0f} s")
    print(f"  steps trained: {current_status(run.folder).step}; faults: {len(recorded_faults(run.folder))}")
    print(f"  the largest runner has {max(runners):.0f} MiB")
    print(f"the daemon: at most {peak_memory_bytes(daemon) / MIB:.0f} MiB; {describe_health(delays)}")
    print(f"  {cpu_s / groups_for_cpu * 1000:.1f} ms of CPU a group, which is {core_share:.1%} of a core")
    print(f"  at that cost, it would fill a core at {options.runners / core_share:.0f} such runners")
    if groups * GROUP_SIZE * options.turns < 0.95 * options.turns_per_s * seconds:
        print("This machine did not keep the pace, so these figures are not for the load that was asked for.")


def main(options):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves nothing behind
    with tempfile.TemporaryDirectory() as home:
        go, began = Path(home, "go"), time.monotonic()
        with ScriptedRun(Path(home), 10**6, *settings(options, go)) as run:
            for _ in range(WORKERS):
                run.start_role("worker", f"--tokens={REPLY_TOKENS}", within=OWN_SESSION)
            run.start_role("trainer", within=OWN_SESSION)
            commands = [run.start(command="orchestrator", within=OWN_SESSION)]
            wait_until(lambda: current_status(run.folder).url)
            daemon = psutil.Process(run.pids("orchestrator")[0])
            for index in range(options.runners):
                commands.append(run.start(f"--index={index}", command="runner", within=OWN_SESSION))
            try:
                health = describe_health(fill(run, options))
                print(f"full after {time.monotonic() - began:.0f} s; till then, {health}", flush=True)
                go.touch()
                time.sleep(SETTLE_S)
                measure(run, options, daemon)
            finally:
                for command in commands:
                    command.kill()  # their reapers end the rest
                wait_until(lambda: not (run.pids("runner") or run.pids("orchestrator")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=65_536)
    parser.add_argument("--runners", type=int, default=16)
    parser.add_argument("--turns", type=int, default=2, help="an episode's; fewer mean more groups a second")
    parser.add_argument("--turns-per-s", type=float, default=400)
    parser.add_argument("--seconds", type=float, default=20, help="of each of the two measurements")
    main(parser.parse_args())
