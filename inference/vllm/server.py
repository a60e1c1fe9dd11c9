"""Runs `vllm serve` as a child process, and ends when it does."""

import asyncio
import contextlib
import logging
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inference.client import RequestRefused, WorkerClient, WorkerUnavailable
from inference.vllm.command import find_vllm, serve_arguments, serve_dtype, serve_environment
from paceline._core.addresses import cannot_listen, reachable_host
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.http_session import http_session
from paceline._core.hub import model_folder
from paceline._core.model_description import BadCheckpoint, quantization_of
from paceline._core.process.background import wait_at_most
from paceline._core.process.heartbeat import Heartbeat
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import Role, register, registered
from paceline._core.runfolder.versions import newest_version
from paceline._core.tokenizer_files import is_tiktoken, write_tokenizer

log = logging.getLogger(__name__)

# The last line of a traceback, or argparse's complaint. A harmless message may quote an error further on.
_ERROR_LINE = re.compile(
    rb"(?:\([^)]*\) )*(?P<logged>ERROR [^]]*\] )?"  # vLLM's prefixes: the process, and its log's
    rb"(?P<error>[\w.]*(?:Error|Exception): .*|[\w. ]+: error: .*)"
)
_BAD_ARGUMENTS = 2


class VllmServer:
    """One vLLM process. This relays its output, registers it once it answers, and sends its heartbeats."""

    def __init__(self, config: Config, index: int, client: WorkerClient, role: Role = "worker") -> None:
        self._role = role
        self._folder, self._index, self._client = RunFolder(config.run.dir), index, client
        self._has_served = False
        self._error, self._is_root_cause = "", False

    async def run(self, command: list[str], environment: dict[str, str]) -> None:
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
        )
        assert process.stdout
        relaying = asyncio.create_task(self._relay(process.stdout))
        announcing = asyncio.create_task(self._announce())
        while process.returncode is None and not stop.is_set():  # its children keep the pipe open
            await asyncio.sleep(0.1)
        announcing.cancel()
        if process.returncode is None:
            await self._hand_back_requests()
            process.terminate()
        await asyncio.wait([relaying], timeout=2)
        if not stop.is_set():
            raise self._failure(process.returncode or 0)

    async def _relay(self, output: asyncio.StreamReader) -> None:
        unfinished = b""
        while chunk := await output.read(1 << 16):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            if not (self._is_root_cause or self._has_served):
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                self._note_errors(lines)

    def _note_errors(self, lines: list[bytes]) -> None:
        """Keeps the first that vLLM logs, or else the last. Optional imports print harmless ones early on."""
        for found in filter(None, map(_ERROR_LINE.match, lines)):
            if not self._is_root_cause:
                self._error = found["error"].decode(errors="replace")
                self._is_root_cause = bool(found["logged"])

    async def _announce(self) -> None:
        while not await self._client.is_up():
            await asyncio.sleep(0.25)
        self._has_served = True
        register(self._folder, self._role, url=self._client.url, index=self._index)
        log.info("vLLM serves at %s", self._client.url)
        heartbeat = Heartbeat()
        while True:
            with contextlib.suppress(WorkerUnavailable, RequestRefused):
                await self._client.is_paused()  # its engine answers this, between two passes
                heartbeat.beat()
            await asyncio.sleep(1)

    async def _hand_back_requests(self) -> None:
        """An abort returns the tokens so far, and another worker goes on from them."""
        with contextlib.suppress(WorkerUnavailable, RequestRefused):
            await wait_at_most(2, self._client.pause("abort"))

    def _failure(self, code: int) -> Exception:
        if self._has_served or code < 0:
            return ChildProcessError(f"vLLM ended with code {code}")
        text = f"vLLM could not start: {self._error or f'it ended with code {code}'}"
        has_ever_worked = newest_version(self._folder) or registered(self._folder, self._role)
        return ChildProcessError(text) if has_ever_worked and code != _BAD_ARGUMENTS else FatalError(text)


@contextlib.contextmanager
def reserved_port(host: str, port: int) -> Iterator[int]:
    """Holds a port bound but not listening, so vLLM can take it while the system gives it to nobody else."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            raise cannot_listen(host, port, "inference.port", error) from None
        yield holder.getsockname()[1]


def _folder_to_serve(config: Config, scratch: Path) -> Path:
    """Without training, vLLM runs a quantized checkpoint in its own way."""
    folder = model_folder(config.model.name)
    try:
        if not config.train.envs:
            return folder
        if not quantization_of(folder):
            return _without_mistrals_format(folder, scratch / "model")
        from inference.vllm.dequantized import dequantized_copy  # only now, since it imports torch

        return dequantized_copy(folder, config, serve_dtype(config))
    except BadCheckpoint as error:
        raise FatalError(str(error)) from error


def _without_mistrals_format(folder: Path, links: Path) -> Path:
    """Mistral releases its weights twice. vLLM would prefer `consolidated*`, whose names no version has."""
    if not any(folder.glob("consolidated*.safetensors")):
        return folder
    links.mkdir()
    for path in folder.absolute().iterdir():
        if not path.name.startswith("consolidated"):
            (links / path.name).symlink_to(path)
    return links


def _tokenizer_flags(folder: Path, scratch: Path) -> list[str]:
    """vLLM would have to run the model's own code to read tiktoken's files."""
    if not is_tiktoken(folder):
        return []
    try:
        write_tokenizer(folder, scratch / "tokenizer")
    except BadCheckpoint as error:
        raise FatalError(str(error)) from error
    return ["--tokenizer", str(scratch / "tokenizer")]


async def serve(config: Config, role: Role, index: int, memory_share: float | None) -> None:
    host, first_port, vllm = config.inference.host, config.inference.port, find_vllm(config)
    if not vllm:
        raise FatalError("the vllm command has gone")
    with (
        reserved_port(host, first_port and first_port + index) as port,
        tempfile.TemporaryDirectory(dir=RunFolder(config.run.dir).live) as scratch,
    ):
        folder = _folder_to_serve(config, Path(scratch))
        subcommand, model, *flags = serve_arguments(config, port, memory_share, folder)
        command = [vllm, subcommand, model, *_tokenizer_flags(folder, Path(scratch)), *flags]
        async with http_session() as http:
            client = WorkerClient(http, f"http://{reachable_host(host)}:{port}")
            server = VllmServer(config, index, client, role)
            await server.run(command, serve_environment(config, Path(scratch)))
