"""Watches the weights of a real run from outside: on its disk, and in the memory of its real workers."""

import contextlib
import http.client
import json
import os
import signal
import threading
from collections import defaultdict
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from paceline._core.models.checksums import weights_digest
from paceline._core.runfolder.registry import registered
from paceline._core.runfolder.versions import StoredVersions, manifest_in
from tests.support.runs import Run, is_alive, wait_until

STAGE, APPLY = "paceline_stage_patches", "paceline_apply_patches"
BROADCAST, LABEL = "/update_weights", "/update_weight_version"
_WHOLE_LOADS = {BROADCAST, "paceline_load"}


def kill(*pids):
    """Returns once all are dead."""
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
            processes[-1].kill()
    wait_until(lambda: not any(map(is_alive, processes)))


@contextlib.contextmanager
def frozen(pids):
    _signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal_all(pids, signal.SIGCONT)


def _signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Archive:
    """What has ever been in a run's weights/, and the most that was there at once."""

    def __init__(self, folder):
        self.digests = defaultdict(set)
        self.wholes, self.patches = set(), set()
        self.most_wholes = self.most_patches = self.most_unfinished = 0
        self._folder, self._seen = folder, set()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self):
        self._watcher.start()
        return self

    def __exit__(self, *error):
        self._ended.set()
        self._watcher.join()

    def look(self):
        folder = self._folder
        with self._lock:
            stored = StoredVersions(folder)
            self.wholes |= stored.wholes
            self.patches |= stored.patches
            self.most_wholes = max(self.most_wholes, len(stored.wholes))
            self.most_patches = max(self.most_patches, len(stored.patches))
            self.most_unfinished = max(self.most_unfinished, len(list(folder.weights.glob(".*"))))
            for path in (*map(folder.version, stored.wholes), *map(folder.patch, stored.patches)):
                with contextlib.suppress(FileNotFoundError):  # the run has just deleted it
                    self._read(path)

    def _read(self, path):
        written = path, path.stat().st_mtime_ns  # a version that is written twice is read twice
        if written not in self._seen:
            manifest = manifest_in(path)
            self.digests[manifest.version].add(manifest.digest)
            self._seen.add(written)

    def _watch(self):
        while not self._ended.wait(0.1):
            self.look()


class Accepted(NamedTuple):
    """A version that a worker was labelled with, the digest of its memory then, and the way there."""

    version: int
    digest: str
    by_whole: bool
    by_patches: bool


class Tap:
    """A real worker behind a proxy, which changes no call and no reply.

    Each time that the worker is labelled with a version, the proxy first takes the digest of its memory.
    It is also where faults are timed: see `before`. A supervisor of its own restarts the worker.
    """

    def __init__(self, home, model, archive):
        self.accepted = []
        self.is_cut_off = False
        self._archive, self._worker = archive, Run(home, model, "model.dtype=bfloat16")
        self._traps, self._calls, self._last_order = {}, set(), None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.tap = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        self._worker.start(command="worker")
        threading.Thread(target=self._server.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        self._worker.__exit__(*error)

    @property
    def version(self):
        return self.accepted[-1].version if self.accepted else -1

    def pids(self):
        return self._worker.pids("worker")

    def is_paused(self):
        return json.loads(_ask(self._address(), "GET", "/is_paused")[1])["is_paused"]

    def before(self, call, fault):
        """Holds each such call up while `fault(body)` runs, until that gives something other than None."""
        self._traps[call] = fault, (result := Future())
        return result

    def forward(self, method, route, data):
        address = self._address()
        body = json.loads(data) if route in ("/collective_rpc", LABEL) else {}
        call = body.get("method", route)
        is_a_poll = call == STAGE and body == self._last_order
        if call == STAGE:
            self._last_order = body
        if not is_a_poll:
            self._spring(call, body)
        self._calls.add(call)
        if call != LABEL:
            return _ask(address, method, route, data)
        checksums = json.loads(_ask(address, "POST", "/weight_checker", b"{}")[1])["checksums"]
        self._archive.look()  # the run keeps the version until this call returns
        reply = _ask(address, method, route, data)
        calls, self._calls = self._calls, set()
        if (version := body["new_version"].rpartition("-")[2]).isdecimal():
            way = bool(calls & _WHOLE_LOADS), APPLY in calls
            self.accepted.append(Accepted(int(version), weights_digest(checksums), *way))
        return reply

    def _spring(self, call, body):
        if not (trap := self._traps.pop(call, None)):
            return
        fault, result = trap
        try:
            found = fault(body)
        except Exception as error:
            result.set_exception(error)
            return
        if found is None:
            self._traps[call] = trap
        else:
            result.set_result(found)

    def _address(self):
        workers = registered(self._worker.folder, "worker")
        if self.is_cut_off or not workers:
            raise ConnectionRefusedError
        return urlsplit(workers[-1].url).netloc


def _ask(address, method, route, data=None):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request(method, route, data, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        return reply.status, reply.read(), reply.getheader("Content-Type", "text/plain")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def _relay(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # Without a worker the connection closes unanswered, as a dead worker's does.
        with contextlib.suppress(OSError, http.client.HTTPException):
            status, content, kind = self.server.tap.forward(self.command, self.path, data)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = _relay

    def log_message(self, *arguments):
        pass
