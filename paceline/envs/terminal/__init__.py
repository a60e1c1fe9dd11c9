"""Terminal tasks in Harbor's folder format. `Trial` is for a user's agent, and the rest for a sandbox."""

from paceline.envs.terminal.env import Terminal
from paceline.envs.terminal.sandboxes.provider import SandboxProvider, SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.sandboxes.shell import Result, SandboxLost
from paceline.envs.terminal.trial import Trial

__all__ = ["Result", "Sandbox", "SandboxLost", "SandboxProvider", "SandboxSpec", "Terminal", "Trial"]
