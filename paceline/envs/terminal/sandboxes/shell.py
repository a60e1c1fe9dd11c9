"""One long-lived bash inside a sandbox, which runs commands for us one at a time.

It ends when its input closes, so it cannot outlive this process. It needs only bash's builtins to stay in
control, and each command is a job in a subshell, so no command can change it.
"""

import asyncio
import contextlib
import shlex
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from paceline.envs._shared.core import usable_timeout

SERVER = ("bash", "-c", 'exec 2>/dev/null; set -m; while IFS= read -r -d "" _next; do eval "$_next"; done')
FLOOD_BYTES = 64 << 20
_PATIENCE_S = 30
_CODE_DIGITS = 3


class SandboxLost(Exception):
    """The sandbox has ended or no longer answers, as a command can bring about. Its step is still graded."""


@dataclass(frozen=True)
class Result:
    """How a command ended."""

    output: str
    """Standard output and error together. A long one loses its middle."""
    exit_code: int | None
    """None if the command was killed for its time or its output."""
    timed_out: bool = False

    @property
    def tail(self) -> str:
        return self.output.strip()[-1000:]


class _Output:
    def __init__(self, max_bytes: int) -> None:
        self.size, self._half = 0, max_bytes // 2
        self._head = self._tail = b""

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._half :]

    def text(self) -> str:
        lost = self.size - len(self._head) - len(self._tail)
        gap = b"\n[%d bytes left out]\n" % lost if lost else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def without_middle(text: str, max_bytes: int) -> str:
    output = _Output(max_bytes)
    output.add(text.encode(errors="replace"))
    return output.text()


class Shell:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.is_lost = False
        self._lock = asyncio.Lock()
        self._unread = b""

    def send(self, line: str, data: bytes = b"") -> None:
        """Has the shell itself run `line`, at once, even while a command runs."""
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(line.replace("\0", "").encode(errors="replace") + b"\0" + data)

    async def run(self, command: str, timeout_s: float | None, max_bytes: int = 10_000) -> Result:
        """Runs a command. What it starts in the background lives on, unless it has to be killed."""
        output, mark = _Output(max_bytes), uuid.uuid4().hex
        job = f"trap : HUP INT TERM; (eval {shlex.quote(command)}) </dev/null 2>&1; {_report(mark)}"
        async with self._lock:
            self.send(f"{{ {job}; }} & _job=$!; disown")
            code, timed_out = None, False
            try:
                async with usable_timeout(timeout_s):
                    code = await self._read(mark, output, FLOOD_BYTES)
            except TimeoutError:
                timed_out = True
            finally:
                if code is None:
                    self.send("kill -9 -- -$_job")
            if code is None:
                await self._catch_up(output)
        return Result(output.text(), code, timed_out)

    async def run_with_input(self, command: str, data: bytes) -> Result:
        """Runs a command of our own with `data` as its input. What it leaves unread is thrown away."""
        output, mark = _Output(2000), uuid.uuid4().hex
        reader = f"{{ ({command}) 2>&1; _code=$?; cat >/dev/null; exit $_code; }}"
        async with self._lock:
            self.send(f"head -c {len(data)} | {reader}; {_report(mark)}", data)
            code = await self._read(mark, output)
        return Result(output.text(), code)

    async def _catch_up(self, output: _Output) -> None:
        mark = uuid.uuid4().hex
        self.send(_report(mark))
        try:
            async with usable_timeout(_PATIENCE_S):
                await self._read(mark, output)
        except TimeoutError:
            self.is_lost = True
            raise SandboxLost("the sandbox no longer answers") from None

    async def _read(self, mark: str, output: _Output, give_up_at: int | None = None) -> int | None:
        """Reads up to `mark`, and gives the exit code that follows it."""
        assert self.process.stdout
        size = len(mark) + _CODE_DIGITS
        while not 0 <= (at := self._unread.find(mark.encode())) <= len(self._unread) - size:
            output.add(self._unread[:-size])
            self._unread = self._unread[-size:]
            if give_up_at and output.size > give_up_at:
                return None
            if self.is_lost or not (chunk := await self.process.stdout.read(1 << 18)):
                self.is_lost = True
                output.add(self._unread)
                raise SandboxLost(f"the sandbox has ended: {output.text().strip()[-1000:] or 'no message'}")
            self._unread += chunk
        output.add(self._unread[:at])
        code, self._unread = self._unread[at + len(mark) : at + size], self._unread[at + size :]
        return int(code) if code.isdigit() else 255

    async def close(self) -> None:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.close()
        try:
            with contextlib.suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(_PATIENCE_S / 3), self._lock:
                    while await self.process.stdout.read(1 << 18):
                        pass
                    await self.process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()


@contextlib.asynccontextmanager
async def open_shell(launcher: Sequence[str], env: Mapping[str, str]) -> AsyncIterator[Shell]:
    """`launcher` is a command line that takes the program to run at its end."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *launcher,
        *SERVER,
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.STDOUT,
        env=env,
        cwd="/proc",  # where nothing can be written: Podman leaves a file named oom in its directory
        start_new_session=True,
    )
    shell = Shell(process)
    try:
        if (tools := await shell.run("type cat head tail tar >/dev/null", None)).exit_code:
            raise SandboxLost(f"a sandbox needs bash, coreutils and tar: {tools.tail}")
        yield shell
    finally:
        await shell.close()


def _report(mark: str) -> str:
    return f"printf '{mark}%0{_CODE_DIGITS}d' $?"
