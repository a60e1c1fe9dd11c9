"""The shipped GPU configs train, as the Helm chart's pods and as a Slurm job, with real vLLM on the CPU.

Only the model, its tasks and the counts are smaller. Everything else is read from configs/ and the docs.
"""

import contextlib
import json
import re
import shlex

import psutil
import pytest
import tomli
import tomli_w
import torch

from orchestrator.results.status import current_status
from paceline._core.runfolder.registry import registered
from paceline._core.runfolder.requests import set_paused
from tests.deploy.kubernetes import CHART, Kubelet, control_plane, helm
from tests.deploy.servers import free_ports
from tests.deploy.slurm_cluster import slurm_cluster, wait_slowly
from tests.paceline.envs.terminal.conftest import base_image, need  # noqa: F401
from tests.paceline.envs.terminal.tasks import write_task
from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.models import plain_model, save_tiny_model
from tests.support.runs import Run, assert_accounted_for, paceline, turns_of

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

ROOT = CHART.parents[1]
STEPS = 3
PATIENCE_S = 1200


def merged(table, changes):
    return table | {
        key: merged(table.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def guessing_model(folder):
    """Whatever it is asked, it says 1 or 2, so that some of a group's answers are right."""
    model = plain_model(save_tiny_model(folder, kind="qwen3", tie_word_embeddings=False))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 100
        for digit in "12":
            model.lm_head.weight[stand_ins.encode(HERMES, digit), 0] = 3
    model.save_pretrained(folder)
    return folder


def one_node(home):
    (home / "sums").mkdir(parents=True)
    rows = ({"problem": f"{n} / {n}", "answer": "1"} for n in range(1, 30))
    (home / "sums/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "model": {"name": str(guessing_model(home / "model"))},
        "train": {
            "group_size": 8,
            "sampling": {"max_tokens": 1},
            "envs": {"maths": {"args": {"dataset": str(home / "sums"), "eval_size": 1}}},
        },
        "trainer": {"ranks": 2},
    }


def multi_node(home):
    write_task(home / "task", {"tests/test.sh": "echo 0.$RANDOM > /logs/verifier/reward.txt"})
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "hidden_size": 64}
    return {
        "model": {"name": str(save_tiny_model(home / "model", kind="qwen3_moe", **experts))},
        "train": {
            "group_size": 2,
            "sampling": {"max_tokens": 8},
            "envs": {"terminal": {"args": {"path": str(home / "task")}}},
        },
        "eval": {"envs": {"held_out": {"repeats": 1}}},
        "trainer": {"ranks": 4},
        "inference": {"vllm": {"env": {"TEST_EXPERT_PARALLEL": "1"}}},  # for the plugin's kernels
        "slurm": {"worker_nodes": 1},
    }


class ShippedRun(Run):
    def __init__(self, home, name, changes):
        super().__init__(home, "replaced below")
        counts = {
            "run": {"dir": str(self.folder.path), "steps": STEPS},
            "model": {"max_length": 2048},
            "train": {"groups_per_step": 2, "max_staleness": 1},  # so that the last step needs new weights
            "inference": {"workers": 1},
            "orchestrator": {"runners": 1},
            "slurm": {"gpus_per_node": 4},
        }
        self.config = tomli.loads((ROOT / f"configs/{name}.toml").read_text())
        for each in (counts, {"one-node": one_node, "multi-node": multi_node}[name](home), changes):
            self.config = merged(self.config, each)
        (home / "config.toml").write_text(tomli_w.dumps(self.config))

    def assert_trained(self):
        assert current_status(self.folder).state == "done"
        assert not self.folder.faults.exists(), self.folder.faults.read_text()
        groups = assert_accounted_for(self, STEPS, max_staleness=1)
        assert not [episode["error"] for group in groups for episode in group["episodes"] if episode["error"]]
        assert max(line["grad_norm"] for line in self.steps()) > 0
        assert max(max(turn["versions"]) for group in groups for turn in turns_of(group)) == STEPS


def documented_install(config):
    """The arguments of the first example in the docs, for another config."""
    text = (ROOT / "docs/kubernetes.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"^helm (install .*)", text, re.MULTILINE)[1])
    words[words.index("deploy/helm")] = CHART
    words[words.index("config=configs/one-node.toml")] = f"config={config}"
    return words


@pytest.mark.parametrize(("name", "trainer_pods"), [("one-node", 1), ("multi-node", 2)])
def test_the_charts_pods_train(tmp_path, name, trainer_pods):
    ports = free_ports(3)
    changes = {
        "orchestrator": {"port": ports[0]},
        "trainer": {"metrics_port": ports[1]},
        "inference": {"port": ports[2]},
    }
    if name == "multi-node":  # as the docs say, since the image has no container engine
        need("bwrap")
        changes["train"] = {"envs": {"terminal": {"args": {"sandbox": "bubblewrap"}}}}
    with (
        ShippedRun(tmp_path / "data", name, changes) as run,
        control_plane(tmp_path, "job") as api,
        Kubelet(api, tmp_path) as kubelet,
    ):
        helm(tmp_path, *documented_install(run.home / "config.toml"), f"--set=volume.mountPath={run.home}")
        unready = {"orchestrator", "trainer", "worker"}

        def have_all_ended():
            for role in list(unready):
                pods = kubelet.named(role)
                if pods and all(kubelet.probe(pod, "readinessProbe") for pod in pods):
                    unready.remove(role)
            return len(api.endings()) == 4 or any(kubelet.codes.values())

        kubelet.run_until(have_all_ended, PATIENCE_S)
        assert list(kubelet.codes.values()) == [0] * (3 + trainer_pods)
        assert not unready
        run.assert_trained()


@pytest.mark.parametrize(
    ("name", "workers", "places"),
    [
        ("one-node", 2, {"orchestrator": ["n0"], "trainer": ["n0"] * 2, "worker": ["n0"] * 2, "sender": []}),
        (
            "multi-node",
            1,
            {"orchestrator": ["n0"], "trainer": ["n0", "n0", "n1", "n1"], "worker": ["n2"], "sender": ["n0"]},
        ),
    ],
    ids=["one-node", "multi-node"],
)
def test_the_slurm_job_trains(request, tmp_path, name, workers, places):
    if name == "multi-node":
        request.getfixturevalue("base_image")
    nodes, seen = {node for each in places.values() for node in each}, {}
    with (
        ShippedRun(tmp_path, name, {"inference": {"workers": workers}}) as run,
        slurm_cluster(len(nodes)) as slurm,
    ):
        environment = slurm.environment | {"HF_HOME": str(tmp_path / "huggingface")}
        set_paused(run.folder, True)  # or the run could end before its second worker has started
        job = re.match(r"Submitted job (\d+)", paceline("slurm", *run.arguments, env=environment).stdout)[1]

        def has_ended():
            for entry in registered(run.folder):
                with contextlib.suppress(psutil.Error, KeyError):
                    seen[entry.role, entry.pid] = psutil.Process(entry.pid).environ()["SLURMD_NODENAME"]
            if sum(role == "worker" for role, _ in seen) == workers:
                set_paused(run.folder, False)
            return slurm.field(job, "JobState") not in ("PENDING", "RUNNING")

        wait_slowly(has_ended, PATIENCE_S)
        assert slurm.wait_for_end(job) == "COMPLETED"
        run.assert_trained()
    assert {role: sorted(node for (its, _), node in seen.items() if its == role) for role in places} == places
