"""Validation beyond types: keys that conflict, and files that must exist."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from paceline._core.adapter_folder import adapter_config, is_adapter
from paceline._core.addresses import endpoint_url_problem, is_http_url, is_loopback, is_loopback_url
from paceline._core.config.best import best_problems
from paceline._core.config.losses import PRESETS, unused_keys
from paceline._core.config.objectives import objective_problems
from paceline._core.config.parallel import parallel_problems
from paceline._core.config.schema import Config, EnvConfig, SamplingOverride
from paceline._core.config.tree import Key, hint
from paceline._core.hub import cached_files, cached_folder
from paceline._core.model_description import BadCheckpoint, read_object

Problem = tuple[Key, str]
Purpose = Literal["train", "eval", "serve"]

_VLLM_FLAGS_WITH_KEYS = {
    "--host": "inference.host",
    "--port": "inference.port",
    "--served-model-name": "model.name",
    "--tensor-parallel-size": "inference.vllm.tensor_parallel",
    "-tp": "inference.vllm.tensor_parallel",
    "--data-parallel-size": "inference.workers",
    "-dp": "inference.workers",
    "--api-key": "the environment variable VLLM_API_KEY",
}


def problems(config: Config, purpose: Purpose) -> list[Problem]:
    """Every problem with the config for this purpose, as a key and a message."""
    found = [
        *_model(config),
        *_lengths(config),
        *_inference(config),
        *_gpus(config),
        *_endpoints(config),
        *_judges(config),
        *_ports(config),
    ]
    if purpose == "train":
        found += [
            *_training(config),
            *_algorithm(config),
            *objective_problems(config),
            *best_problems(config),
            *trainer_problems(config),
            *_trainer_address(config),
        ]
    elif purpose == "eval" and not config.eval.envs:
        found.append((("eval", "envs"), "add at least one env, such as [eval.envs.mine]"))
    if Path(config.run.dir).is_file():
        found.append((("run", "dir"), f"{config.run.dir} is a file"))
    return list(dict.fromkeys(found))


def model_context(name: str) -> int | None:
    """The longest sequence that the model was built for, if its config is on this machine."""
    described = _described_model(name)
    scaling = described.get("rope_parameters") or described.get("rope_scaling") or {}
    longest = described.get("max_position_embeddings") or described.get("n_positions")
    if not (
        isinstance(longest, int) and isinstance(scaling, dict)
    ):  # transformers says what is wrong with it
        return None
    if scaling.get("rope_type", scaling.get("type")) == "yarn":
        original = scaling.get("original_max_position_embeddings", longest)
        return max(longest, int(original * scaling.get("factor", 1)))
    return longest


def _described_model(name: str) -> dict[str, Any]:
    """Its config.json, or nothing if that is not on this machine."""
    folder = cached_folder(name)
    try:
        return read_object(folder / "config.json") if folder else {}
    except (OSError, BadCheckpoint):
        return {}


def _model(config: Config) -> Iterator[Problem]:
    folder = cached_files(config.model.name) or Path(config.model.name)
    if is_adapter(folder):
        yield from _adapter(folder, config)
    elif folder.is_absolute() and not (folder / "config.json").is_file():
        yield ("model", "name"), f"{folder} is not a model folder: it has no config.json"


def _adapter(folder: Path, config: Config) -> Iterator[Problem]:
    try:
        settings = adapter_config(folder)
    except BadCheckpoint as error:
        yield ("model", "name"), str(error)
        return
    if lora := config.trainer.lora:
        for key, its in {"rank": settings["r"], "alpha": settings["lora_alpha"]}.items():
            if getattr(lora, key) not in (None, its):
                yield ("trainer", "lora", key), f"must be {its}, as in the adapter that training goes on with"


def _lengths(config: Config) -> Iterator[Problem]:
    max_length = config.model.max_length
    context = model_context(config.model.name)
    if context and max_length > context:
        yield ("model", "max_length"), f"{max_length} is more than the model's context of {context}"
    for (split, name), env in config.envs().items():
        max_tokens = config.sampling(env).max_tokens
        if max_tokens and max_tokens >= max_length:
            key = _sampling_key(split, name, env, "max_tokens")
            yield key, f"{max_tokens} leaves no room for a prompt within model.max_length = {max_length}"
    for key, tokens in (
        (("trainer", "micro_batch_tokens"), config.trainer.micro_batch_tokens),
        (("inference", "cache_tokens"), config.inference.cache_tokens),
    ):
        if tokens and tokens < max_length:
            yield key, f"{tokens} cannot hold one sequence of model.max_length = {max_length}"


def _training(config: Config) -> Iterator[Problem]:
    train = config.train
    if not train.envs:
        yield ("train", "envs"), "add at least one env, such as [train.envs.mine]"
    elif not any(env.weight for env in train.envs.values()):
        yield ("train", "envs"), "at least one env needs a weight above 0"
    if train.lookahead is not None and train.lookahead > train.max_staleness:
        yield ("train", "lookahead"), f"must be at most train.max_staleness = {train.max_staleness}"
    if train.concurrency < (size := max(map(train.group_size_of, train.envs), default=train.group_size)):
        yield ("train", "concurrency"), f"must be at least train.group_size = {size}"
    for name, env in train.envs.items():
        if env.objective == "sft":
            continue
        sampling = config.sampling(env)
        if sampling.temperature == 0:
            yield _sampling_key("train", name, env, "temperature"), "training needs a temperature above 0"
        if sampling.truncates:
            key = _sampling_key("train", name, env, "top_p" if sampling.top_p < 1 else "top_k")
            yield key, "is for eval envs only: the trainer's probabilities are over the whole vocabulary"


def _algorithm(config: Config) -> Iterator[Problem]:
    loss, advantage = config.trainer.loss, config.train.advantage
    if loss.name not in PRESETS and ":" not in loss.name:
        ending = hint(loss.name, PRESETS, "the built-in ones are")
        yield ("trainer", "loss", "name"), f'{loss.name} is not built in, nor "file.py:function"{ending}'
    else:
        for key in unused_keys(loss):
            yield ("trainer", "loss", key), f"has no effect on the loss {loss.name}"
    if advantage.function and ":" not in advantage.function:
        yield ("train", "advantage", "function"), 'must be "file.py:function" or "package.module:function"'
    if advantage.function and advantage.divide_by_std is not None:
        yield ("train", "advantage", "divide_by_std"), "has no effect on train.advantage.function"
    if (penalty := advantage.length_penalty) and penalty.full_tokens <= penalty.free_tokens:
        yield ("train", "advantage", "length_penalty", "full_tokens"), "must be more than free_tokens"


def trainer_problems(config: Config) -> Iterator[Problem]:
    return parallel_problems(config.trainer, _described_model(config.model.name))


def _trainer_address(config: Config) -> Iterator[Problem]:
    trainer = config.trainer
    address = f"http://{trainer.address}"
    slurm_fills_it = config.slurm and not trainer.address
    if trainer.nodes > 1 and not slurm_fills_it and not (is_http_url(address) and urlsplit(address).port):
        yield ("trainer", "address"), 'must be the first node\'s host and a free port, such as "gpu1:29500"'


def _inference(config: Config) -> Iterator[Problem]:
    inference = config.inference
    if not (inference.workers or inference.urls or inference.dns) and config.needs_workers:
        yield ("inference", "workers"), "is 0 and inference.urls is empty, so nothing could generate"
    broadcasts_on_loopback = inference.weights == "broadcast" and is_loopback(inference.host)
    for key, urls in (("urls", inference.urls), ("dns", inference.dns)):
        for url in urls:
            if not is_http_url(url):
                yield ("inference", key), f"{url!r} is not a URL such as http://host:8000"
            elif urlsplit(url).path.rstrip("/").endswith("/v1"):
                yield ("inference", key), f"{url!r} must be the server's root, without /v1"
            elif broadcasts_on_loopback and not is_loopback_url(url):
                yield ("inference", "host"), f"must be an address that {url} can reach, for the broadcast"
    for flag, key in _VLLM_FLAGS_WITH_KEYS.items():
        if any(word.partition("=")[0].replace("_", "-") == flag for word in inference.vllm.args):
            yield ("inference", "vllm", "args"), f"cannot hold {flag}; set {key} instead"


def _gpus(config: Config) -> Iterator[Problem]:
    inference, trainer = config.inference, config.trainer
    for table, gpus in (("trainer", trainer.gpus), ("inference", inference.gpus)):
        if len(set(gpus)) < len(gpus):
            yield (table, "gpus"), "names a GPU twice"
    if trainer.gpus and len(trainer.gpus) != trainer.ranks_per_node:
        yield ("trainer", "gpus"), f"must name one GPU for each of a node's {trainer.ranks_per_node} ranks"
    if inference.engine == "vllm" and len(inference.gpus) % (size := inference.vllm.tensor_parallel):
        yield ("inference", "gpus"), f"must name a multiple of inference.vllm.tensor_parallel = {size} GPUs"


def _endpoints(config: Config) -> Iterator[Problem]:
    for name, env in config.eval.envs.items():
        if env.endpoint and (problem := endpoint_url_problem(env.endpoint.url)):
            yield ("eval", "envs", name, "endpoint", "url"), problem


def _judges(config: Config) -> Iterator[Problem]:
    for (split, name), env in config.envs().items():
        if not (env.judge and env.is_judged):
            continue
        table = (split, "envs", name, "judge")
        for key, problem in env.judge.problems():
            yield (*table, key), problem
        if not (env.judge.url or getattr(env, "endpoint", None)):
            try:
                msgspec.convert(env.judge.request, SamplingOverride)
            except msgspec.ValidationError as error:
                known = ", ".join(SamplingOverride.__struct_fields__)
                yield (*table, "request"), f"the policy as a judge takes only {known}: {error}"


def missing_api_keys(config: Config) -> Iterator[Problem]:
    """The API keys that are not in the environment. Only a machine that plays envs needs them."""
    unset = "names an environment variable that is not set"
    for (split, name), env in config.envs().items():
        if env.judge and env.is_judged and env.judge.lacks_key:
            yield (split, "envs", name, "judge", "api_key_env"), unset
        for table in ("endpoint", "teacher"):
            variable = getattr(getattr(env, table, None), "api_key_env", None)
            if variable and not os.environ.get(variable):
                yield (split, "envs", name, table, "api_key_env"), unset


def _ports(config: Config) -> Iterator[Problem]:
    for table, port, count in (
        ("inference", config.inference.port, config.inference.workers),
        ("gateway", config.gateway.port, config.orchestrator.runners),
    ):
        if port and port + count > 65536:
            yield (table, "port"), f"leaves no room for {count} consecutive ports"


def _sampling_key(split: str, name: str, env: EnvConfig, setting: str) -> Key:
    if getattr(env.sampling, setting) is None:
        return ("train", "sampling", setting)
    return (split, "envs", name, "sampling", setting)
