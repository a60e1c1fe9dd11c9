"""The process of `paceline plan`. It reads the config from its input, and exits as the command does."""

import argparse
import sys
import traceback
from pathlib import Path

import msgspec
from msgspec.structs import replace

from paceline._core.config.parallel import dividing_counts
from paceline._core.config.resolved import from_toml
from paceline._core.config.schema import Config, LossConfig
from paceline._core.errors import FatalError
from trainer.hardware import GPUS
from trainer.plan import report
from trainer.plan.advice import advise
from trainer.plan.dry_run import Trial, dry_runs
from trainer.plan.estimates import gpu_shares, make_plan


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("gpu")
    parser.add_argument("episode_tokens", type=int)
    parser.add_argument("format", choices=["text", "json"])
    args = parser.parse_args()
    names = {name.lower(): name for name in (*GPUS, "CPU")}
    if not (name := names.get(args.gpu.lower())):
        raise FatalError(f"--gpu {args.gpu} is not known; these are: {', '.join(names.values())}")
    gpu = GPUS.get(name)
    config = _for_a_dry_run(from_toml(sys.stdin.buffer.read()), on_gpu=gpu is not None)
    trial = Trial(config, args.folder, gpu, gpu_shares(config)[0])
    (sizes,) = dry_runs(trial)
    heads, ranks = sizes.heads, config.inference.ranks_per_worker
    if heads % ranks:
        key = "inference.vllm.tensor_parallel"
        raise FatalError(f"{key} must divide the model's {heads} heads; {dividing_counts(heads)}")
    plan = make_plan(trial, sizes, args.episode_tokens)
    if not plan.fits:
        advise(trial, sizes, plan)
    if args.format == "json":
        print(msgspec.json.encode(msgspec.to_builtins(plan) | {"checked": report.CHECKED}).decode())
    else:
        print("\n".join(report.lines(trial, plan, name)))
    return 0 if plan.fits else 1


def _for_a_dry_run(config: Config, on_gpu: bool) -> Config:
    """A compiler needs a real device, and a user's loss may need values. Neither would add memory."""
    model = config.model
    if model.dtype == "auto":
        model = replace(model, dtype="bfloat16" if on_gpu else "float32")
    trainer = replace(config.trainer, compile=False, loss=LossConfig(kl=config.trainer.loss.kl))
    return replace(config, model=model, trainer=trainer)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FatalError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # 1 would say that the run does not fit
