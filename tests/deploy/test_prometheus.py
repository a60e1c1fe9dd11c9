"""Debian's Prometheus and promtool against a real run and the files in deploy/monitoring."""

import contextlib
import json
import math
import re
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from orchestrator.results.status import current_status
from tests.support.runs import Run, wait_until

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus package"),
]

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy" / "monitoring"
UNKNOWN_ON_A_CPU = "paceline_step_mfu"


def get(url):
    with urllib.request.urlopen(url) as reply:
        return reply.read().decode()


def dashboard_queries():
    values = {"$run": "run", "$window": "10m", "$__rate_interval": "1m"}
    for path in (DEPLOY / "grafana" / "dashboards").glob("*.json"):
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel["targets"]:
                yield re.sub(r"\$\w+", lambda name: values[name[0]], target["expr"]), target["legendFormat"]


@contextlib.contextmanager
def prometheus(home, orchestrator_url):
    """With the shipped config and rules, but for the address and the pace."""
    shutil.copytree(DEPLOY / "prometheus", home)
    config = home / "prometheus.yml"
    config.write_text(
        config.read_text().replace("http://127.0.0.1:8080", orchestrator_url).replace("15s", "1s")
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={home}/data", f"--web.listen-address={address}"]

    def ask(route, **query):
        return json.loads(get(f"http://{address}/api/v1/{route}?{urllib.parse.urlencode(query)}"))["data"]

    def is_ready():
        with contextlib.suppress(OSError):
            return get(f"http://{address}/-/ready")

    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"]) as process:
        try:
            wait_until(is_ready)
            yield ask
        finally:
            process.kill()


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes_the_rules(arguments):
    subprocess.run(["promtool", *arguments.split()], cwd=DEPLOY / "prometheus", check=True)


def test_prometheus_finds_every_role_and_every_query_has_data(tmp_path, tiny_model):
    settings = ("run.steps=100000", "inference.weights=broadcast", "train.envs.low.args.think_s=0.3")
    gives_a_metric = "train.advantage.length_penalty={free_tokens=1, full_tokens=100}"
    with Run(tmp_path, tiny_model, *settings, gives_a_metric) as run:
        run.start()
        url = wait_until(lambda: current_status(run.folder).url)
        with prometheus(tmp_path / "prometheus", url) as ask:

            def has_data(query, legend):
                found = ask("query", query=query)["result"]
                assert all(set(re.findall(r"{{(\w+)}}", legend)) <= each["metric"].keys() for each in found)
                return any(
                    math.isfinite(float(each["value"][1])) or UNKNOWN_ON_A_CPU in query for each in found
                )

            run.reach_step(2)
            empty = list(dashboard_queries())

            def all_have_data():
                empty[:] = [each for each in empty if not has_data(*each)]
                return not empty

            try:
                wait_until(all_have_data, 90)
            finally:
                print("Without data:", *empty, sep="\n")
            wait_until(lambda: has_data('paceline_sender_sent_bytes_total{component="sender"} > 0', ""))
            targets = ask("targets")["activeTargets"]
            assert sorted((each["labels"]["component"], each["health"]) for each in targets) == [
                (role, "up") for role in ("orchestrator", "sender", "trainer", "worker")
            ]
            (rules,), names = ask("rules")["groups"], set(ask("label/__name__/values"))
            for rule in rules["rules"]:
                assert rule["health"] == "ok" and rule["annotations"]["action"]
                assert rule["name"] in (ROOT / "docs" / "monitoring.md").read_text()
                assert rule["name"] in (DEPLOY / "prometheus" / "alerts_test.yml").read_text()
                assert set(re.findall(r"paceline_\w+", rule["query"])) <= names
            assert ask("label/run/values") == ["run"]
            assert not [label for label in ask("labels") if label.startswith("exported_")]
        for target in targets:
            text = get(target["scrapeUrl"])
            lint = subprocess.run(
                ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
            )
            assert (lint.returncode, lint.stderr) == (0, "")
        for line in run.steps():
            wall = line["wall"]
            assert wall.pop("total_s") == pytest.approx(sum(wall.values()))
            assert line["timing"]["env_s"] > 0.25 and 0 <= line["policy_age"] <= line["staleness_max"]
