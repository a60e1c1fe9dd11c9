"""A scheduler takes one of the trainer's nodes away, and gives it back."""

import psutil
import pytest

from inference.vllm.server import reserved_port
from orchestrator.results.status import current_status
from paceline._core.runfolder.requests import set_paused
from paceline._core.runfolder.versions import newest_checkpoint
from tests.support.runs import Run, is_alive, paceline, wait_until


def torchrun_of(supervisor):
    children = psutil.Process(supervisor.pid).children()
    return next(each for each in children if "--nnodes=2" in each.cmdline())


@pytest.mark.slow
@pytest.mark.parametrize("signals_torchrun", [False, True], ids=["supervisor", "torchrun too"])
def test_an_evicted_second_node_saves_even_while_idle_and_the_run_goes_on_at_its_return(
    tmp_path, tiny_model, signals_torchrun
):
    with reserved_port("127.0.0.1", 0) as port:
        settings = ["trainer.ranks=2", "trainer.nodes=2", f"trainer.address=127.0.0.1:{port}"]
        settings += ["run.steps=999", "trainer.checkpoint_every=999", "eval.every=0"]
        with Run(tmp_path, tiny_model, *settings, "train.envs.low.args.think_s=0.3") as run:
            second, first = run.start("--node=1", command="trainer"), run.start()
            run.reach_step(2)
            paceline("pause", run.folder.path)
            step = current_status(run.folder).step
            own_launcher, other_launcher = torchrun_of(second), torchrun_of(first)
            second.terminate()
            if signals_torchrun:  # it then never reaches an exit barrier
                own_launcher.terminate()
            assert second.wait(60) == 0  # a tenth of its grace period
            assert newest_checkpoint(run.folder) == step
            wait_until(lambda: not is_alive(other_launcher), seconds=60)

            set_paused(run.folder, False)
            second = run.start("--node=1", command="trainer")
            wait_until(lambda: current_status(run.folder).step > step, seconds=240)
            assert f"loaded the checkpoint of step {step}" in run.output("trainer")
            paceline("stop", run.folder.path)
            assert (first.wait(), second.wait()) == (0, 0)
            assert newest_checkpoint(run.folder) > step
