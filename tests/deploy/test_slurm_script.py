"""What `paceline slurm` works out before Slurm has any part in it."""

import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.cli.config_checks import checked_config
from orchestrator.cluster.slurm.layout import commands, node_count
from orchestrator.cluster.slurm.script import batch_script, sbatch_flags
from orchestrator.cluster.slurm.tools import seconds
from orchestrator.cluster.slurm.variables import overriding_variables
from paceline._core.config.loading import load_config
from paceline._core.config.resolved import from_toml, to_toml
from paceline._core.config.tree import ConfigError
from tests.support.runs import paceline

FOUR_NODES = ["trainer.nodes=2", "trainer.ranks=4", "inference.workers=3", "slurm.worker_nodes=2"]


def flags_of(*assignments):
    script = batch_script(load_config(["quickstart"], assignments))
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        *[
            ("90", 5400),
            ("1:30", 90),
            ("1:02:03", 3723),
            ("2-3", 183600),
            ("1-0:30", 88200),
            ("1-1:1:1", 90061),
        ],
        *[("4h", None), ("1:2:3:4", None), ("UNLIMITED", None), ("", None)],
    ],
)
def test_times_are_read_as_slurm_reads_them(time, expected):
    assert seconds(time) == expected


@pytest.mark.parametrize(
    ("assignments", "complaint"),
    [
        (["slurm.time=4h"], "slurm.time: '4h' is not a time"),
        (["slurm.time=5:00"], "slurm.time: must be over a minute longer than slurm.save_s"),
        (["slurm.memory=200 GB"], "slurm.memory"),
        (['slurm.partition="a\\nb"'], "slurm.partition"),
        (['slurm.args=["--nodes=4"]'], "cannot hold --nodes; set trainer.nodes"),
        (['slurm.args=["--qos high"]'], "is not a long flag"),
        (['slurm.args=["--comment=a\\nb"]'], "is not a long flag"),
        (["slurm.setup=module load cuda; export HF_TOKEN='hf_x'"], "slurm.setup: spells out HF_TOKEN"),
        (['slurm.args=["--export=ALL,WANDB_API_KEY=abc"]'], "slurm.args: spells out WANDB_API_KEY"),
        (["slurm.worker_nodes=2"], "slurm.worker_nodes: is more than inference.workers"),
        (["slurm.time=1-0", "trainer.nodes=2", "trainer.ranks=2"], "slurm.worker_nodes: must be at least 1"),
        ([*FOUR_NODES, "slurm.gpus_per_node=1"], "too few for the trainer's 2 ranks"),
        (["inference.workers=3", "slurm.worker_nodes=1", "slurm.gpus_per_node=2"], "too few for 3 x 1 GPUs"),
    ],
)
def test_a_job_that_cannot_work_is_refused_by_check(assignments, complaint):
    with pytest.raises(ConfigError, match=complaint):
        checked_config(["quickstart"], assignments, fetch_model=False, for_slurm=True)
    load_config(["quickstart"], assignments)  # the table does not stand in the way of other commands


def test_outside_slurm_the_trainers_nodes_still_need_an_address():
    with pytest.raises(ConfigError, match=r"trainer\.address"):
        checked_config(["quickstart"], FOUR_NODES, fetch_model=False, starts=["trainer"])


def test_a_job_takes_whole_nodes_unless_it_names_its_cores():
    whole = flags_of(*FOUR_NODES, "slurm.gpus_per_node=2", 'slurm.args=["--comment=two words"]')
    assert {"--nodes=4", "--gpus-per-node=2", "--exclusive", "--mem=0", "--requeue"} <= set(whole)
    assert whole[-1] == "--comment='two words'"
    part = flags_of("slurm.cpus_per_node=8", "slurm.time=12:00:00")  # which TOML would take for noon
    assert {"--cpus-per-task=8", "--time=12:00:00"} <= set(part)
    assert not [flag for flag in part if flag.startswith(("--exclusive", "--mem", "--gpus"))]


def test_a_sites_defaults_hold_only_where_the_config_says_nothing():
    def ignored(*assignments):
        return set(overriding_variables(names, sbatch_flags(load_config(["quickstart"], assignments))))

    always = {"SBATCH_TIMELIMIT", "SBATCH_MEM_PER_CPU", "SBATCH_EXPORT", "SLURM_NTASKS", "SRUN_CPUS_PER_TASK"}
    defaults = {"SBATCH_PARTITION", "SBATCH_GRES", "SBATCH_QOS"}
    names = {*always, *defaults, "SBATCH_ACCOUNT", "SLURM_CONF", "SLURM_JWT", "HF_TOKEN"}
    assert ignored() == always
    assert (
        ignored("slurm.partition=a", "slurm.gpus_per_node=1", 'slurm.args=["--qos=b"]') == always | defaults
    )


def test_the_script_hands_on_its_config_untouched_by_the_shell(monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.slurm.script.python_command", lambda module: ["cat"])
    odd = '''"$HOME `id` \\\\ é\\nEND_OF_CONFIG\\n#SBATCH --nodes=9"'''
    arguments = f"train.envs.lookup.args={{a={odd}, api_key='sk-123456789'}}"
    config = load_config(["quickstart"], [arguments, "orchestrator.grace_s=100"])
    handed_on = subprocess.check_output(["bash"], input=batch_script(config, with_secrets=True).encode())
    assert from_toml(handed_on) == config
    assert "sk-123456789" not in batch_script(config)


def test_a_printed_script_has_no_secret_in_its_flags_or_its_setup():
    setup = 'export HF_TOKEN="$(cat ~/key)" https_proxy=http://me:hunter22@proxy TOKENIZERS_PARALLELISM=0'
    assignments = [f"slurm.setup={setup}", 'slurm.args=["--site-token=hunter22"]']
    config = checked_config(["quickstart"], assignments, fetch_model=False, for_slurm=True)
    assert "hunter22" not in batch_script(config)
    assert f"--site-token=hunter22\n\nset -e\n{setup}\n" in batch_script(config, with_secrets=True)


@pytest.mark.parametrize(("save_s", "grace_s"), [(300, 240), (3000, 600)])
def test_stopping_ends_before_the_time_limit(save_s, grace_s):
    script = batch_script(load_config(["quickstart"], [f"slurm.save_s={save_s}"]))
    assert f"--signal=TERM@{save_s}\n" in script
    assert f"\ngrace_s = {grace_s}.0\n" in script


def test_every_role_has_one_node_and_listens_at_its_address(tmp_path):
    config, file = load_config(["quickstart"], FOUR_NODES), tmp_path / "job.toml"
    file.write_text(to_toml(config))
    addresses = [f"10.0.0.{node}" for node in range(node_count(config))]
    found = {}
    for node, address in enumerate(addresses):
        for command in commands(config, file, node, addresses, 4000):
            changes = [word.removeprefix("--set=") for word in command.arguments if word.startswith("--set=")]
            own = load_config([str(file)], changes)
            assert {own.orchestrator.host, own.inference.host, own.trainer.metrics_host} == {address}
            assert own.trainer.address == "10.0.0.0:4000"
            place = [word for word in command.arguments if word.startswith(("--node", "--index"))]
            found[command.name] = (node, *place, own.inference.workers)
    assert found == {
        "orchestrator": (0, 3),
        "trainer": (0, 3),
        "trainer-1": (1, "--node=1", 3),
        "worker-0": (2, "--index=0", 2),
        "worker-2": (2, "--index=1", 2),
        "worker-1": (3, "--index=0", 1),
    }


@pytest.mark.parametrize(
    ("others", "first_node"), [([], ["run"]), (["slurm.worker_nodes=1"], ["orchestrator", "trainer"])]
)
def test_runner_nodes_come_last_and_the_first_node_listens_for_them(others, first_node):
    config = load_config(["quickstart"], ["slurm.runner_nodes=2", *others])
    addresses = [f"10.0.0.{node}" for node in range(node_count(config))]
    nodes = [commands(config, Path("job.toml"), node, addresses, 4000) for node in range(len(addresses))]
    assert f"--nodes={3 + len(others)}" in sbatch_flags(config)
    assert [[each.name for each in node] for node in (nodes[0], *nodes[-2:])] == [
        first_node,
        ["runner-0"],
        ["runner-1"],
    ]
    assert {'--set=orchestrator.host="10.0.0.0"', '--set=inference.host="10.0.0.0"'} <= {
        *nodes[0][0].arguments
    }


def test_one_node_is_a_plain_run_and_a_chosen_host_is_kept():
    (only,) = commands(load_config(["quickstart"]), Path("job.toml"), 0, ["10.0.0.1"], 4000)
    assert only.arguments == ["run", "job.toml"]
    config = load_config(["quickstart"], ["slurm.worker_nodes=1", "inference.host=0.0.0.0"])
    (worker,) = commands(config, Path("job.toml"), 1, ["10.0.0.1", "10.0.0.2"], 4000)
    assert not [word for word in worker.arguments if "inference.host" in word]


def test_a_dry_run_needs_no_slurm_and_writes_nothing(tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": str(tmp_path)}}
    nodes = [f"--set={each}" for each in FOUR_NODES]
    assert "#SBATCH --nodes=4\n" in paceline("slurm", "quickstart", *nodes, "--dry-run", **options).stdout
    assert "sbatch is not on PATH" in paceline("slurm", "quickstart", code=2, **options).stderr
    assert not list(tmp_path.iterdir())
