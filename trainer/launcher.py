"""torchrun without its exit barrier, for a trainer on several nodes: `python -m trainer.launcher ARGS...`.

In that barrier, a node whose ranks have ended waits 300 s for the launchers of the others, which an eviction
or a stop may have ended. The ranks have a last barrier of their own.
"""

from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

if __name__ == "__main__":
    LocalElasticAgent._exit_barrier = lambda self: None  # type: ignore[method-assign]  # it has no option
    run.main()
