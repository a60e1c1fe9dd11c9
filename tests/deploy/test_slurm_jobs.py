"""Whole runs under a real Slurm."""

import re
import signal

import psutil
import pytest

from orchestrator.results.status import current_status
from orchestrator.supervisor.forking.launcher import SERVER_VARIABLE
from paceline._core.runfolder.versions import newest_checkpoint
from tests.deploy.slurm_cluster import slurm_cluster, wait_slowly
from tests.support.runs import ENVS, Run, assert_accounted_for, paceline, wait_until

GATED = f"train.envs.low.env={ENVS.parent.parent / 'deploy' / 'envs.py'}:Gated"
THREE_NODES = ("trainer.nodes=2", "trainer.ranks=2", "slurm.worker_nodes=1")
STEPS = 4
# A user's defaults, and what a shell inside another job has. Each would change the job, or end it.
OTHER_SETTINGS = {
    "SBATCH_TIMELIMIT": "7",
    "SBATCH_PARTITION": "urgent",
    "SBATCH_NO_REQUEUE": "1",
    "SBATCH_GPUS": "9",
    "SBATCH_MEM_PER_CPU": "1T",
    "SBATCH_OUTPUT": "/dev/null",
    "SBATCH_EXPORT": "NONE",
    "SBATCH_ARRAY_INX": "0-1",
    "SBATCH_WAIT": "1",
    "SLURM_MEM_PER_CPU": "100",
    "SLURM_GPUS": "9",
    "SLURM_STDOUTMODE": "/dev/null",
    "SLURM_RESTART_COUNT": "5",
}


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster(nodes=3) as cluster:
        yield cluster


class Job(Run):
    """Its env plays two steps' worth of groups, and holds the rest until the gate is opened."""

    def __init__(self, slurm, home, model, *assignments):
        self.slurm, self.gate = slurm, home / "gate"
        settings = [f"run.steps={STEPS}", "train.max_staleness=0", "slurm.gpus_per_node=2"]
        super().__init__(
            home, model, GATED, f"train.envs.low.args.gate_path={self.gate}", *settings, *assignments
        )

    def submit(self, code=0, **variables):
        ended = paceline("slurm", *self.arguments, code=code, env=self.slurm.environment | variables)
        if not code:
            self.id = re.match(r"Submitted job (\d+)", ended.stdout)[1]
        return ended

    def __exit__(self, *error):
        self.slurm.call("scancel", self.id)
        super().__exit__(*error)

    def log(self):
        return (self.folder.logs / f"slurm-{self.id}.log").read_text()

    def reach_gate(self):
        def has_ended():
            return self.slurm.field(self.id, "JobState") not in ("PENDING", "RUNNING")

        wait_slowly(lambda: current_status(self.folder).step >= 2 or has_ended())
        assert current_status(self.folder).step == 2

    def resume_to_the_end(self):
        self.slurm.wait_for_requeue(self.id)
        assert newest_checkpoint(self.folder) == 2  # so it was saved on the way out
        self.gate.touch()
        self.slurm.release(self.id)
        assert self.slurm.wait_for_end(self.id) == "COMPLETED"
        assert self.slurm.field(self.id, "Restarts") == "1"
        assert f"The run is done, after step {STEPS}." in self.log()
        assert_accounted_for(self, STEPS, max_staleness=0)


@pytest.mark.system
def test_a_job_saves_at_a_requeue_and_goes_on_to_the_end(slurm, tmp_path, tiny_model):
    settings = ("slurm.setup=echo 'set up'", "slurm.partition=main", "slurm.time=5:00:00")
    with Job(slurm, tmp_path / "it's 100% odd", tiny_model, *settings) as job:
        assert "SBATCH_TIMELIMIT" in job.submit(SBATCH_ACCOUNT="lab", **OTHER_SETTINGS).stdout
        fields = [slurm.field(job.id, name) for name in ("TimeLimit", "Partition", "Account")]
        assert fields == ["05:00:00", "main", "lab"]
        assert f"its job {job.id} is" in job.submit(code=1).stderr
        (job.home / "config.toml").write_text("edited while the job waits")
        job.reach_gate()
        slurm.call("scontrol", "requeue", job.id)
        job.resume_to_the_end()
        assert job.log().count("set up\n") == 2
        assert "start 1," in job.log() and job.log().count("n0: run\n") == 2
        assert not job.folder.faults.exists()


@pytest.mark.system
@pytest.mark.timeout(900)
def test_three_nodes_save_at_a_preemption_and_go_on(slurm, tmp_path, tiny_model):
    with Job(slurm, tmp_path, tiny_model, *THREE_NODES) as job:
        job.submit()
        job.reach_gate()
        slurm.call("sbatch", "--partition=urgent", "--nodes=3", "--output=/dev/null", "--wrap=true")
        job.resume_to_the_end()


@pytest.mark.system
@pytest.mark.timeout(900)
def test_a_job_requeues_itself_before_its_time_limit_unless_it_gets_nowhere(slurm, tmp_path, tiny_model):
    def limit_to(minutes):
        """So that the time to save comes when the test is ready, however slow the machine."""
        slurm.call("scontrol", "update", f"JobId={job.id}", f"TimeLimit={minutes}")

    # An eval of step 2 that the first start left unfinished would count as the second one's progress.
    with Job(slurm, tmp_path, tiny_model, "slurm.time=1:00:00", "slurm.save_s=600", "eval.every=0") as job:
        job.submit()
        job.reach_gate()
        limit_to(minutes=10)
        slurm.wait_for_requeue(job.id)
        assert newest_checkpoint(job.folder) == 2
        limit_to(minutes=60)
        slurm.release(job.id)
        wait_slowly(lambda: job.log().count("n0: run\n") == 2)
        limit_to(minutes=10)
        assert slurm.wait_for_end(job.id) == "FAILED"
        assert job.log().count("Requeueing") == 1
        assert "no step or eval finished within slurm.time" in job.log()


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.cold
def test_a_job_is_requeued_for_a_killed_supervisor_but_not_once_stopped_or_cancelled(
    slurm, tmp_path, tiny_model
):
    with Job(slurm, tmp_path, tiny_model, "slurm.worker_nodes=1") as job:
        job.submit(**{SERVER_VARIABLE: "off"})  # so that the trainer's parent is its supervisor
        job.reach_gate()
        psutil.Process(*job.pids("trainer")).parent().send_signal(signal.SIGKILL)
        slurm.release(job.id)
        wait_until(lambda: current_status(job.folder).state == "running", 280)
        paceline("stop", job.folder.path)
        assert slurm.wait_for_end(job.id) == "COMPLETED"
        assert "the trainer was ended by signal 9" in job.log()
        assert "The run is stopped, after step 2." in job.log()

        job.arguments.append("--set=trainer.lr=0.002")
        assert "trainer.lr" in job.submit().stderr
        wait_until(lambda: current_status(job.folder).state == "running", 280)
        slurm.call("scancel", job.id)
        assert slurm.wait_for_end(job.id) == "CANCELLED"
        assert current_status(job.folder).state == "stopped"


@pytest.mark.system
def test_a_role_that_gives_up_fails_the_job_on_all_nodes(slurm, tmp_path, tiny_model):
    no_vllm = ("inference.engine=vllm", "inference.vllm.command=no-such-vllm")
    with Job(slurm, tmp_path, tiny_model, "slurm.worker_nodes=1", *no_vllm) as job:
        job.submit()
        assert slurm.wait_for_end(job.id) == "FAILED"
        assert f"the worker-0 exited with code 2 (see {job.folder.logs / 'worker-0.log'})" in job.log()
        assert "no-such-vllm is not a program" in (job.folder.logs / "worker-0.log").read_text()
