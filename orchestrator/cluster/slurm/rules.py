"""Checks `[slurm]`, and that the roles fit the nodes that it asks for. Commands that ignore it skip this."""

import math
import re
from collections.abc import Iterator

from orchestrator.cluster.slurm.tools import SIGNAL_LEEWAY_S, seconds
from paceline._core.config.rules import Problem
from paceline._core.config.schema import Config, SlurmConfig
from paceline._core.config.secrets import MASK, masked

_FLAGS_WITH_KEYS = {
    "--nodes": "trainer.nodes, slurm.worker_nodes and slurm.runner_nodes",
    "--ntasks": "trainer.ranks and inference.workers",
    "--ntasks-per-node": "trainer.ranks and inference.workers",
    "--time": "slurm.time",
    "--signal": "slurm.save_s",
    "--cpus-per-task": "slurm.cpus_per_node",
}
_LITERAL_VARIABLE = re.compile(r"""(?<![\w-])(\w+)=["']?([^\s"'$`;,]+)""")


def slurm_problems(config: Config) -> list[Problem]:
    if not config.slurm:
        return []
    found = [*_values(config.slurm), *_secrets(config.slurm), *_fit(config, config.slurm)]
    return [(("slurm", key), text) for key, text in found]


def _values(slurm: SlurmConfig) -> Iterator[tuple[str, str]]:
    limit_s = seconds(slurm.time)
    if limit_s is None:
        yield "time", f'{slurm.time!r} is not a time such as "4:00:00" or "2-00:00:00"'
    elif limit_s <= slurm.save_s + SIGNAL_LEEWAY_S:
        yield "time", f"must be over a minute longer than slurm.save_s = {slurm.save_s}"
    if slurm.save_s > 65535:
        yield "save_s", "must be at most 65535, which is Slurm's limit"
    if slurm.memory and not re.fullmatch(r"[0-9]+[KMGT]?B?", slurm.memory, re.IGNORECASE):
        yield "memory", f'{slurm.memory!r} is not a size such as "200G"'
    for key, name in (("partition", slurm.partition), ("account", slurm.account)):
        if name and re.search(r"\s", name):
            yield key, f"{name!r} cannot hold white space"
    for argument in slurm.args:
        if (flag := argument.partition("=")[0]) in _FLAGS_WITH_KEYS:
            yield "args", f"cannot hold {flag}; set {_FLAGS_WITH_KEYS[flag]} instead"
        elif not re.fullmatch(r"--[\w-]+(=.*)?", argument):
            yield "args", f'{argument!r} is not a long flag of sbatch, such as "--qos=high"'


def _secrets(slurm: SlurmConfig) -> Iterator[tuple[str, str]]:
    """The mask goes by a config's keys, so it would miss these, and the run folder would get them."""
    for key, text in (("setup", slurm.setup), ("args", " ".join(slurm.args))):
        for name, value in _LITERAL_VARIABLE.findall(text):
            if masked({name: value})[name] == MASK:
                yield key, f"spells out {name}. Export it before you submit: the job inherits your variables"


def _fit(config: Config, slurm: SlurmConfig) -> Iterator[tuple[str, str]]:
    trainer, inference = config.trainer, config.inference
    if slurm.worker_nodes > inference.workers:
        yield "worker_nodes", f"is more than inference.workers = {inference.workers}"
    if trainer.nodes > 1 and inference.workers and not slurm.worker_nodes:
        yield "worker_nodes", "must be at least 1: workers share a node only with a one-node trainer"
    if slurm.worker_nodes and config.train.teacher_models:
        yield "worker_nodes", "leaves no GPU for a teacher.model; serve it apart, and give its teacher.url"
    needs = {f"the trainer's {trainer.ranks_per_node} ranks": trainer.ranks_per_node}
    if inference.workers:
        workers = math.ceil(inference.workers / slurm.worker_nodes) if slurm.worker_nodes else 1
        size = inference.ranks_per_worker
        needs[f"{workers} x {size} GPUs of workers"] = workers * size
    for what, gpus in needs.items():
        if 0 < slurm.gpus_per_node < gpus:
            yield "gpus_per_node", f"{slurm.gpus_per_node} is too few for {what} on one node"
