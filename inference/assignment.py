"""What an engine's process serves: the policy as a worker, or a teacher."""

from typing import NamedTuple

from msgspec.structs import replace

from paceline._core.config.schema import Config
from paceline._core.runfolder.registry import Role


class Assignment(NamedTuple):
    """An engine's role and number, and the config in which its model is `model.name`."""

    config: Config
    role: Role
    number: int

    @classmethod
    def read(cls, config: Config, argument: str) -> "Assignment":
        """`argument` is a worker's number, or "teacher-N"."""
        if argument.isdecimal():
            return cls(config, "worker", int(argument))
        number = int(argument.removeprefix("teacher-"))
        fixed = replace(
            config,
            model=replace(config.model, name=config.train.teacher_models[number]),
            train=replace(config.train, envs={}),
            trainer=replace(config.trainer, router_replay=False),
            inference=replace(config.inference, port=0),
        )
        return cls(fixed, "teacher", number)
