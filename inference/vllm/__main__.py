"""A vLLM worker's or teacher's process: `python -m inference.vllm CONFIG ASSIGNMENT [MEMORY_SHARE]`."""

import sys

import uvloop

from inference.assignment import Assignment
from inference.vllm.server import serve
from paceline._core.process.role import run_role

if __name__ == "__main__":
    share = float(sys.argv[3]) if sys.argv[3:] else None
    run_role(lambda config: uvloop.run(serve(*Assignment.read(config, sys.argv[2]), share)))
