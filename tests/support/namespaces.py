"""Network namespaces that stand in for machines."""

import contextlib
import os
import subprocess
import uuid

import pytest


@contextlib.contextmanager
def bridged_namespaces(*hosts):
    """One for each host, from 192.0.2.1 up, each with one cable to a bridge. None reaches anything else.

    Yields the prefix of a command on each host, and a function that plugs or unplugs a host's cable.
    """

    def ip(namespace, command):
        subprocess.run(["ip", "-n", names[namespace], *command.split()], check=True)

    tag = uuid.uuid4().hex[:8]
    names = {name: f"paceline-{tag}-{name}" for name in (*hosts, "switch")}
    with contextlib.ExitStack() as stack:
        for name in names.values():
            if os.geteuid() or subprocess.run(f"ip netns add {name}", shell=True).returncode:
                pytest.skip("needs root, iproute2 and network namespaces")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        ip("switch", "link add bridge0 up type bridge")
        for number, host in enumerate(hosts, 1):
            ip("switch", f"link add {host} type veth peer name eth0 netns {names[host]}")
            ip("switch", f"link set {host} master bridge0 up")
            for command in (
                f"address add 192.0.2.{number}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(host, command)

        def connect(host, is_connected):
            ip("switch", f"link set {host} {'master bridge0' if is_connected else 'nomaster'}")

        yield {host: ["ip", "netns", "exec", names[host]] for host in hosts}, connect
