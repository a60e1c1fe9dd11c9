"""Which commands run on which node: first the trainer's nodes, then the workers', then the runners'."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.cluster.node_processes import Command
from paceline._core.addresses import is_loopback, reachable_host
from paceline._core.config.schema import Config, SlurmConfig
from paceline._core.runfolder.layout import RunFolder


def settings(config: Config) -> SlurmConfig:
    return config.slurm or SlurmConfig()


def node_count(config: Config) -> int:
    return config.trainer.nodes + settings(config).worker_nodes + settings(config).runner_nodes


def commands(config: Config, config_file: Path, node: int, addresses: list[str], port: int) -> list[Command]:
    """`addresses` has one for each node. The trainer's ranks meet at `port` on the first."""
    if node_count(config) == 1:
        return [Command("run", ["run", str(config_file)])]
    trainer, logs = config.trainer, RunFolder(config.run.dir).logs
    hosts = {
        "orchestrator.host": config.orchestrator.host,
        "inference.host": config.inference.host,
        "trainer.metrics_host": trainer.metrics_host,
    }
    changes = [f'{key}="{addresses[node]}"' for key, host in hosts.items() if is_loopback(host)]
    if trainer.nodes > 1:
        chosen_port = urlsplit(f"//{trainer.address}").port if trainer.address else None
        changes += [f'trainer.address="{reachable_host(addresses[0])}:{chosen_port or port}"']

    def command(name: str, role: str, *more: str) -> Command:
        arguments = [role, str(config_file), *(f"--set={change}" for change in changes), *more]
        return Command(name, arguments, logs / f"{name}.log")

    first_runner_node = trainer.nodes + settings(config).worker_nodes
    if node >= first_runner_node:
        return [command(f"runner-{node - first_runner_node}", "runner")]
    if first_runner_node == 1:
        return [replace(command("run", "run"), log=None)]  # it keeps a log for each of its roles
    if node == 0:
        return [command("orchestrator", "orchestrator"), command("trainer", "trainer")]
    if node < trainer.nodes:
        return [command(f"trainer-{node}", "trainer", f"--node={node}")]
    workers = range(config.inference.workers)[node - trainer.nodes :: settings(config).worker_nodes]
    # A worker shares out its node's GPUs and cores by the count, so it must see only that node's.
    count = f"--set=inference.workers={len(workers)}"
    return [
        command(f"worker-{worker}", "worker", f"--index={index}", count)
        for index, worker in enumerate(workers)
    ]
