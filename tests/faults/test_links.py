"""Links that go silent. In the first test, the worker and the trainer's model are scripted."""

import contextlib
import json
import select
import socket
import threading

import pytest

from orchestrator.results.status import current_status
from paceline._core.runfolder.faults import recorded_faults
from tests.support.namespaces import bridged_namespaces
from tests.support.runs import Run, assert_accounted_for, turns_of, wait_until
from tests.support.scripted_run import ScriptedRun

QUICK_TO_NOTICE = ["orchestrator.silence_s=4", "train.envs.low.args.think_s=0.2"]


def assert_each_batch_arrived_once(run, steps):
    groups = assert_accounted_for(run, steps)
    expected = []
    for step in range(1, steps + 1):
        trained = sum((group["step"], group["status"]) == (step, "trained") for group in groups)
        expected += [[step, place, int(place == trained)] for place in range(trained + 1)]
    assert run.received() == expected
    assert not any(episode["error"] for group in groups for episode in group["episodes"])


class Proxy:
    """Connections that are open when it `swallow`s stay open, and deliver nothing ever after."""

    def __init__(self, port):
        self._target, self._peers, self._swallowed = ("127.0.0.1", port), {}, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self._must_swallow = threading.Event()
        self.swallow = self._must_swallow.set
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self):
        with contextlib.suppress(OSError, ValueError):  # closed, by either end or by the test
            while True:
                if self._must_swallow.is_set():
                    self._must_swallow.clear()
                    self._swallowed, self._peers = [*self._swallowed, *self._peers], {}
                for ready in select.select([self.listener, *self._peers], [], [], 0.05)[0]:
                    if ready is self.listener:
                        near, far = ready.accept()[0], socket.create_connection(self._target)
                        self._peers |= {near: far, far: near}
                    else:
                        self._peers[ready].sendall(ready.recv(1 << 16))


def test_a_link_that_swallows_its_traffic_is_named_and_each_batch_arrives_once(tmp_path):
    with ScriptedRun(tmp_path, 30, *QUICK_TO_NOTICE) as run:
        run.start_role("worker")
        process = run.start(command="orchestrator")
        (entry,) = wait_until(lambda: list(run.folder.live.glob("processes/orchestrator-*")))
        listed = json.loads(entry.read_text())
        proxy = Proxy(int(listed["samples_address"].rpartition(":")[2]))
        with proxy.listener:
            listed["samples_address"] = f"tcp://127.0.0.1:{proxy.listener.getsockname()[1]}"
            entry.write_text(json.dumps(listed))
            run.start_role("trainer", "--silence-s=2")
            run.reach_step(3)
            proxy.swallow()
            wait_until(lambda: recorded_faults(run.folder))
            assert run.metrics()["paceline_restarts_total{role=link}"] >= 1
            assert process.wait() == 0
        assert {fault["role"] for fault in run.status()["faults"]} == {"link"}
        assert "the link to the trainer failed" in run.output("orchestrator")
        assert_each_batch_arrived_once(run, 30)


@pytest.fixture
def hosts():
    with bridged_namespaces("orchestrator", "worker", "trainer") as found:
        yield found


@pytest.mark.system
def test_partitions_between_real_roles_heal_and_each_batch_is_trained_once(tmp_path, tiny_model, hosts):
    within, connect = hosts
    addresses = ["orchestrator.host=192.0.2.1", "inference.host=192.0.2.2", "run.steps=30", "eval.every=0"]
    with Run(tmp_path, tiny_model, *addresses, *QUICK_TO_NOTICE, "trainer.lr=1e-3") as run:
        roles = [
            run.start(command=role, within=within[role]) for role in ("trainer", "worker", "orchestrator")
        ]
        run.reach_step(3)
        pids = {role: run.pids(role) for role in within}
        connect("trainer", False)
        wait_until(lambda: [fault for fault in recorded_faults(run.folder) if fault.role == "link"])
        connect("trainer", True)
        run.reach_step(current_status(run.folder).step + 5)
        connect("worker", False)
        wait_until(lambda: "silent for 4 s" in str(current_status(run.folder).worker_faults))
        connect("worker", True)
        run.reach_step(current_status(run.folder).step + 5)
        assert {role: run.pids(role) for role in within} == pids
        assert [process.wait() for process in roles] == [0, 0, 0]
        groups = assert_accounted_for(run, 30)
        assert not any(episode["error"] for group in groups for episode in group["episodes"])
        for line in run.steps():
            trained = [
                group for group in groups if (group["step"], group["status"]) == (line["step"], "trained")
            ]
            assert line["loss_tokens"] == sum(
                len(turn["token_ids"]) for each in trained for turn in turns_of(each)
            )
