"""The command and environment of each role."""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from orchestrator.supervisor.child import ProcessSpec
from paceline._core.addresses import is_loopback, own_address
from paceline._core.config.schema import Config
from paceline._core.process.children import CORES_VARIABLE, python_command
from paceline._core.process.gpus import TRAINER_SHARE_VARIABLE, GpuPlan, engine_count, visible_gpus
from paceline._core.process.machine import usable_cores
from paceline._core.runfolder.registry import Role

_EVERYWHERE = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK, "VLLM_HOST_IP": "127.0.0.1"}
# Or glibc hands each large tensor back to the kernel, and the next step pays for its page faults again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(256 << 20), "MALLOC_TRIM_THRESHOLD_": str(2 << 30)}
# Fewer page faults, and fewer TLB misses as weights stream through a pass.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# About 1 ms. With OpenMP's default, a thread on a borrowed core holds up its owner for whole time slices.
_SHORT_SPINS = {"GOMP_SPINCOUNT": "20000"}
_PRELOADING = "paceline._core.models.preloading"

FOR_ENVS = _EVERYWHERE | {"OMP_NUM_THREADS": "1"}
"""The environment of the orchestrator and of runners."""
FOR_MODELS = _EVERYWHERE | _KEEP_FREED_MEMORY | _HUGE_PAGES
"""What a process that loads a model must have in its environment from its start."""


def orchestrator(config_file: Path) -> ProcessSpec:
    command = python_command("orchestrator.daemon", config_file)
    return ProcessSpec("orchestrator", "orchestrator", command, FOR_ENVS)


def gateway(config_file: Path, model_name: str) -> ProcessSpec:
    """Takes the orchestrator's place under `paceline serve`."""
    command = python_command("orchestrator.daemon.serve", config_file, model_name)
    return replace(orchestrator(config_file), name="gateway", command=command)


def worker(config: Config, config_file: Path, index: int, *, with_trainer: bool) -> ProcessSpec:
    return _engine(config, config_file, "worker", index, with_trainer)


def teachers(config: Config, config_file: Path) -> list[ProcessSpec]:
    """An engine for each `teacher.model`."""
    indices = range(len(config.train.teacher_models))
    return [_engine(config, config_file, "teacher", index, with_trainer=True) for index in indices]


def _engine(config: Config, config_file: Path, role: Role, index: int, with_trainer: bool) -> ProcessSpec:
    plan, name = GpuPlan(config, visible_gpus(), with_trainer), f"{role}-{index}"
    place = index if role == "worker" else config.inference.workers + index  # among all engines
    which = index if role == "worker" else name
    if config.inference.engine == "vllm":
        share = plan.memory_share(place)
        command = python_command("inference.vllm", config_file, which, *([share] if share else []))
        patience_s = config.orchestrator.stall_s  # vLLM's engine answers nothing while it loads weights
        imports = []
    else:
        command = python_command("inference.engine", config_file, which)
        patience_s = config.orchestrator.silence_s
        imports = ["inference.engine.__main__", _PRELOADING]
    defaults, gpus = _for_weights(config), plan.worker(place)
    return ProcessSpec(name, role, command, defaults, gpus, patience_s, imports=imports)


def sender(config: Config, config_file: Path) -> list[ProcessSpec]:
    """One if the config needs it."""
    if config.inference.weights != "broadcast":
        return []
    gpus = GpuPlan(config, visible_gpus(), with_trainer=True).trainer[:1]
    command = python_command("inference.sender", config_file)
    spec = ProcessSpec("sender", "sender", command, _for_weights(config), gpus, imports=["inference.sender"])
    return [spec]


def trainer(config: Config, config_file: Path, node: int = 0, *, with_workers: bool = False) -> ProcessSpec:
    settings, first_node = config.trainer, urlsplit(f"//{config.trainer.address}")
    launcher, network = [], _ON_LOOPBACK
    if settings.nodes > 1:
        launcher = python_command(
            "trainer.launcher",
            *(f"--nnodes={settings.nodes}", f"--node-rank={node}"),
            *(f"--master-addr={first_node.hostname}", f"--master-port={first_node.port}"),
            f"--nproc-per-node={settings.ranks_per_node}",
            "--no-python",  # torchrun's own way to start Python has no -P
        )
        if not is_loopback(host := first_node.hostname or ""):
            network = _interface_toward(host, "GLOO_SOCKET_IFNAME")  # NCCL finds the fastest for itself
    elif settings.ranks > 1:
        launcher = python_command("orchestrator.supervisor.ranks", settings.ranks)
    time_to_save = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(config.orchestrator.grace_s))}
    gpus = GpuPlan(config, visible_gpus(), with_trainer=True)
    share = {TRAINER_SHARE_VARIABLE: str(gpus.trainer_share)} if with_workers else {}
    return ProcessSpec(
        "trainer",
        "trainer",
        launcher + python_command("trainer", config_file),
        _for_models(config) | time_to_save | network | share,
        gpus.trainer,
        # The first rank sends heartbeats between passes, and a pass or a save can be long.
        beat_patience_s=None if node else config.orchestrator.stall_s,
        meets_in_file=settings.nodes == 1 and settings.ranks > 1,
        # torchrun starts its ranks itself, so they start cold.
        imports=["trainer.__main__", _PRELOADING] if settings.nodes == 1 else [],
    )


def _for_weights(config: Config) -> dict[str, str]:
    """Collectives open ports of their own, which must stay as private as the workers' routes."""
    if is_loopback(host := config.inference.host):
        return _for_models(config) | _ON_LOOPBACK
    return _for_models(config) | _interface_toward(host, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def _interface_toward(host: str, *variables: str) -> dict[str, str]:
    """Sets the variables to the interface that leads to `host`, unless that is a wildcard or loopback."""
    address = own_address(host)
    if address and not is_loopback(address):
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                return dict.fromkeys(variables, name)
    return {}


def _for_models(config: Config) -> dict[str, str]:
    # More threads than cores is far worse than too few: they spin while they wait for each other.
    computing = engine_count(config) + (config.trainer.ranks_per_node if config.train.envs else 0)
    cores = usable_cores()
    threads = {"OMP_NUM_THREADS": str(max(1, cores // max(1, computing)))}
    if "OMP_NUM_THREADS" not in os.environ:  # a user's count is a limit too
        threads[CORES_VARIABLE] = str(cores)
        if computing > 1:
            threads |= _SHORT_SPINS
    return FOR_MODELS | threads
