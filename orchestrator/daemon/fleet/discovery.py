"""Finds the workers: those that registered in the run folder, are in the config, or are found by DNS."""

import asyncio
import logging
import socket
import time
from urllib.parse import urlsplit

from paceline._core.addresses import is_loopback_url
from paceline._core.config.schema import Config
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import registered
from paceline._core.runfolder.settings import live_config

log = logging.getLogger(__name__)

_RESOLVE_EVERY_S = 5.0
_READ_EVERY_S = 0.5
_EAGER_S = 15


class Discovery:
    """The set of worker URLs, kept up to date."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._resolved: dict[str, set[str]] = {}
        self._from_folder: set[str] = set()
        self._next_read = 0.0
        self._eager_until = time.monotonic() + _EAGER_S
        self.dns_fault: str | None = None
        self.expects_more = True
        self.out_of_reach: set[str] = set()

    async def urls(self) -> set[str]:
        """It reads the run folder only now and then, except while the first worker is about to start."""
        now = time.monotonic()
        is_eager = self._config.needs_workers and not self._from_folder and now < self._eager_until
        if is_eager or now > self._next_read:
            self._from_folder = await asyncio.to_thread(self._listed)
            self._next_read = time.monotonic() + _READ_EVERY_S
        return self._from_folder.union(*self._resolved.values())

    async def follow(self, service: str) -> None:
        """While lookups fail, the last answer stands: the workers may well be there."""
        while True:
            try:
                self._resolved[service], self.dns_fault = await _addresses(service), None
            except OSError as error:
                if not self.dns_fault:
                    log.warning("cannot look up %s: %s", service, error)
                self.dns_fault = f"cannot look up {service}: {error}"
            await asyncio.sleep(_RESOLVE_EVERY_S)

    def _listed(self) -> set[str]:
        inference, entries = live_config(self._config).inference, registered(self._folder, "worker")
        self.expects_more = bool(inference.dns) or len(entries) < inference.workers
        found = {entry.url: entry.host for entry in entries if entry.url}
        here = {url for url, host in found.items() if host == socket.gethostname()}
        self.out_of_reach = {url for url in found.keys() - here if is_loopback_url(url)}
        return {url.rstrip("/") for url in inference.urls} | found.keys()


async def _addresses(service: str) -> set[str]:
    parts = urlsplit(service.rstrip("/"))
    found = await asyncio.to_thread(socket.getaddrinfo, parts.hostname, None, type=socket.SOCK_STREAM)
    hosts = {str(address[0]) for *_, address in found}
    # A pod with both kinds of address must count once.
    hosts = {host for host in hosts if ":" not in host} or {f"[{host}]" for host in hosts}
    login = "".join(parts.netloc.rpartition("@")[:2])
    port = f":{parts.port}" if parts.port else ""
    return {parts._replace(netloc=login + host + port).geturl() for host in hosts}
