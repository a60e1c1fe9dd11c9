"""The Helm chart: as it renders, at a real API server, and with its pods run as plain processes."""

import re

import pytest
import tomli
import tomli_w
import yaml

from orchestrator.cli.config_checks import checked_config
from orchestrator.daemon.metrics.targets import target_groups
from orchestrator.results.status import current_status
from paceline._core.config.schema import OrchestratorConfig
from paceline._core.runfolder.versions import newest_checkpoint
from tests.deploy.kubernetes import CHART, JOBS, PODS, Kubelet, control_plane, helm
from tests.deploy.servers import free_ports
from tests.support.runs import Run, assert_accounted_for, wait_until

ROOT = CHART.parents[1]
SEVERAL_NODES = f"config={ROOT / 'configs/multi-node.toml'}"
SMALLEST = '[model]\nname = "org/model"\n[train.envs.lookup]\nenv = "lookup"\n'

# Not the Prometheus Operator's own definition: it checks the kind, and none of the fields.
POD_MONITORS = {
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


def render(home, config, *flags, code=0):
    (home / "given.toml").write_text(config)
    text = helm(
        home, "template", "demo", CHART, f"--set-file=config={home / 'given.toml'}", *flags, code=code
    )
    if code:
        return text
    objects = list(yaml.safe_load_all(text))
    return {
        each["metadata"]["labels"].get("app.kubernetes.io/component", each["kind"]): each for each in objects
    }


def container_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.system
def test_the_chart_passes_lint(tmp_path):
    helm(tmp_path, "lint", CHART)
    helm(tmp_path, "lint", "--strict", CHART, "--set-file", SEVERAL_NODES, "--set=podMonitor.enabled=true")


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "pods_and_gpus"),
    [
        ("quickstart", {"orchestrator": (1, None), "trainer": (1, 1), "worker": (1, 1)}),
        ("multi-node", {"orchestrator": (1, None), "trainer": (2, 8), "worker": (8, 2)}),
    ],
)
def test_each_pod_gets_a_valid_config_and_the_gpus_that_it_needs(tmp_path, name, pods_and_gpus):
    text, tasks = (ROOT / f"configs/{name}.toml").read_text(), ROOT / "configs/terminal-tasks"
    objects = render(tmp_path, text.replace('"terminal-tasks"', f'"{tasks}"'))  # as if on the volume
    for file, text in objects["config"]["stringData"].items():
        (tmp_path / file).write_text(text)
    for role, (pods, gpus) in pods_and_gpus.items():
        job, container = objects[role], container_of(objects[role])
        assert job["spec"]["parallelism"] == job["spec"]["completions"] == pods
        assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
        variables = {each["name"]: each.get("value") for each in container["env"]}
        assert variables.get("PACELINE_GPUS") == (gpus and str(gpus))
        words = [word.replace("$(POD_IP)", "10.0.0.7") for word in container["args"]]
        files = [word.replace("/etc/paceline", str(tmp_path)) for word in words if word.endswith(".toml")]
        changes = [word.removeprefix("--set=") for word in words if word.startswith("--set=")]
        config = checked_config(files, changes, fetch_model=False)
        assert config.run.dir == "/data/runs/demo"
        assert config.trainer.address == f"{objects['trainer']['metadata']['name']}-0.demo:29500"
        assert job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > OrchestratorConfig().grace_s


@pytest.mark.system
def test_runner_pods_come_by_their_count_with_their_own_limits_and_no_gpu(tmp_path):
    assert "runner" not in render(tmp_path, SMALLEST)
    job = render(tmp_path, SMALLEST, "--set=runners.count=3,runners.resources.limits.cpu=32")["runner"]
    container = container_of(job)
    assert job["spec"]["parallelism"] == 3
    assert (container["args"][0], container["resources"]) == ("runner", {"limits": {"cpu": 32}})
    assert not container.keys() & {"ports", "startupProbe", "livenessProbe", "readinessProbe"}


@pytest.mark.system
@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        ("", [], "--set-file config=run.toml"),
        ("[model", [], "not valid TOML"),
        ('[model]\nname = "a/b"', [], "at least one [train.envs.NAME]"),
        (SMALLEST + '[run]\ndir = "../elsewhere"', [], "must be on the shared volume"),
        (SMALLEST + "[trainer]\nnodes = 2", [], "must divide trainer.ranks"),
        (SMALLEST, ["--set=workers.replicas=3"], "replicas"),
    ],
)
def test_bad_values_are_named(tmp_path, config, flags, complaint):
    assert complaint in render(tmp_path, config, *flags, code=1)


@pytest.mark.system
def test_a_configs_key_is_only_in_a_secret_and_its_grace_period_is_the_pods(tmp_path):
    objects = render(
        tmp_path, SMALLEST + 'args = { api_key = "sk-123456789" }\n[orchestrator]\ngrace_s = 899.5'
    )
    assert [each["kind"] for each in objects.values() if "sk-123456789" in str(each)] == ["Secret"]
    assert objects["trainer"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 930


@pytest.mark.system
def test_only_the_runs_own_pods_and_named_scrapers_may_reach_it(tmp_path):
    def rules(*flags):
        objects = render(tmp_path, SMALLEST, *flags)
        policy, labels = (
            objects["NetworkPolicy"]["spec"],
            objects["worker"]["spec"]["template"]["metadata"]["labels"],
        )
        assert policy["podSelector"]["matchLabels"].items() <= labels.items()
        assert policy["ingress"][0] == {"from": [{"podSelector": policy["podSelector"]}]}
        return policy["ingress"][1:]

    assert not rules()
    assert not rules("--set=podMonitor.enabled=true", "--set-json=networkPolicy.scrapers=[]")
    (scraping,) = rules("--set=podMonitor.enabled=true")
    assert scraping["from"] and scraping["ports"] == [{"port": "http"}]


@pytest.mark.system
def test_the_pod_monitor_scrapes_and_labels_as_the_targets_route_does(tmp_path):
    monitor = render(tmp_path, SMALLEST, "--set=podMonitor.enabled=true")["PodMonitor"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = target_groups("demo", "host:1", [], [])[0]["labels"]
    assert {rule["targetLabel"] for rule in endpoint["relabelings"]} == {
        name for name in labels if not name.startswith("__")
    }
    assert endpoint["params"] == {"names": [labels["__param_names"]]}


@pytest.mark.system
def test_a_roles_own_values_win_and_a_fixed_launch_renders_the_same(tmp_path):
    flags = ["--set=launch=1,secrets.existingSecret=mine,pods.env.A=1,pods.env.B=x,trainer.env.B=y"]
    flags += ["--set=trainer.resources.limits.memory=1Ti,orchestrator.podSecurityContext.runAsNonRoot=false"]
    objects = render(tmp_path, SMALLEST, *flags)
    assert objects == render(tmp_path, SMALLEST, *flags)
    assert "Secret" not in objects
    assert objects["orchestrator"]["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"] is False
    assert container_of(objects["trainer"])["resources"] == {"limits": {"memory": "1Ti", "nvidia.com/gpu": 1}}
    for role, expected in (("trainer", ["1", "y"]), ("worker", ["1", "x"])):
        assert [
            each["value"] for each in container_of(objects[role])["env"] if each["name"] in "AB"
        ] == expected


@pytest.mark.system
def test_the_documented_rdma_values_reach_the_pods_with_gpus(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    (tmp_path / "rdma.yaml").write_text(example)
    objects = render(
        tmp_path, SMALLEST, f"--values={tmp_path / 'rdma.yaml'}", "--set=rdmaResources.rdma/ib=1"
    )
    assert not container_of(objects["orchestrator"])["resources"]
    for role in ("trainer", "worker"):
        container = container_of(objects[role])
        assert container["resources"] == {"limits": {"nvidia.com/gpu": 1, "rdma/ib": 1}}
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
        assert objects[role]["spec"]["template"]["spec"]["securityContext"]["runAsUser"] == 0


@pytest.mark.system
def test_only_the_janitor_has_rights_and_only_on_request(tmp_path):
    objects = render(tmp_path, SMALLEST, "--set=janitor.enabled=true,pods.annotations.mesh=off")
    assert objects["janitor"]["spec"]["template"]["metadata"]["annotations"] == {"mesh": "off"}
    for role in ("orchestrator", "trainer", "worker"):
        assert objects[role]["spec"]["template"]["spec"]["automountServiceAccountToken"] is False
    left_out = objects.keys() - render(tmp_path, SMALLEST).keys()
    assert left_out == {"janitor", "ServiceAccount", "Role", "RoleBinding"}


@pytest.mark.system
def test_an_api_server_accepts_an_install_an_upgrade_and_the_pods(tmp_path):
    with control_plane(tmp_path) as api:
        api.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "POST", POD_MONITORS)
        strictest = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
        wait_until(
            lambda: any(
                each["metadata"]["name"] == "default" for each in api.call("/api/v1/namespaces")["items"]
            )
        )
        api.call("/api/v1/namespaces/default", "PATCH", strictest)
        flags = [
            "demo",
            CHART,
            "--set-file",
            SEVERAL_NODES,
            "--set=podMonitor.enabled=true,secrets.hfToken=hf_x,janitor.enabled=true",
        ]
        helm(tmp_path, "install", *flags)
        first_jobs = {job["metadata"]["name"] for job in api.call(JOBS)["items"]}
        secret = api.secret("demo")
        assert secret.keys() == {"PACELINE_TOKEN", "VLLM_API_KEY", "HF_TOKEN"}

        for _ in range(2):  # the second changes nothing, which the immutable objects must bear
            helm(tmp_path, "upgrade", *flags, "--set=launch=2")
        jobs = api.call(JOBS)["items"]
        assert (
            len(first_jobs) == len({job["metadata"]["name"] for job in jobs} - first_jobs) == len(jobs) == 4
        )
        assert api.secret("demo") == secret
        for job in jobs:
            pod = {"metadata": {"name": job["metadata"]["name"]}, "spec": job["spec"]["template"]["spec"]}
            api.call(f"{PODS}?dryRun=All&fieldValidation=Strict", "POST", pod)
            if "janitor" not in job["metadata"]["name"]:
                config = next(each["secret"] for each in pod["spec"]["volumes"] if each["name"] == "config")
                given = (ROOT / "configs/multi-node.toml").read_text()
                assert api.secret(config["secretName"])["run.toml"] == given

        helm(tmp_path, "uninstall", "demo")
        assert not api.call(JOBS)["items"]
        assert (
            "deletionTimestamp"
            not in api.call("/api/v1/namespaces/default/persistentvolumeclaims/demo")["metadata"]
        )


def install(api, run, *flags, **tables):
    config = tomli.loads((run.home / "config.toml").read_text())
    ports = dict(zip(("orchestrator", "trainer", "inference"), free_ports(3), strict=True))
    for table, port in ports.items():
        config[table] = config.get(table, {}) | {"metrics_port" if table == "trainer" else "port": port}
    config["run"]["steps"], config["train"]["max_staleness"] = 6, 0
    config["train"]["envs"]["low"] = {"env": "envs.py:Gated", "args": {"gate_path": str(run.home / "gate")}}
    for table, changes in tables.items():
        config[table] |= changes
    (run.home / "given.toml").write_text(tomli_w.dumps(config))
    files = f"config={run.home / 'given.toml'},files.envs\\.py={ROOT / 'tests/deploy/envs.py'}"
    values = f"volume.mountPath={run.home},gpuResource=,janitor.enabled=true"
    helm(api.home, "upgrade", "--install", "demo", CHART, "--set-file", files, "--set", values, *flags)


@pytest.mark.system
@pytest.mark.timeout(900)
def test_the_pods_survive_an_eviction_a_lost_node_and_an_upgrade_and_stay_done(tmp_path, tiny_model):
    run, two_nodes = Run(tmp_path / "data", tiny_model), {"ranks": 2, "nodes": 2}
    with control_plane(tmp_path, "job,garbagecollector") as api, Kubelet(api, tmp_path) as kubelet:
        install(api, run, "--set=backoffLimit=0", trainer=two_nodes)
        kubelet.run_until(lambda: current_status(run.folder).step == 2 or kubelet.codes)
        assert len(kubelet.running) == 5
        for name in kubelet.running.keys() - kubelet.named("janitor"):
            assert all(kubelet.probe(name, f"{kind}Probe") for kind in ("startup", "liveness", "readiness"))

        (evicted,) = kubelet.named("orchestrator")
        kubelet.running[evicted].terminate()
        kubelet.run_until(lambda: len(kubelet.pods) == 6 and current_status(run.folder).state == "running")
        assert kubelet.codes == {evicted: 75}

        (lost,) = kubelet.named("worker")
        kubelet.lose(lost)
        api.call(f"{PODS}/{lost}?gracePeriodSeconds=1", "DELETE")  # as the cluster does after five minutes
        kubelet.run_until(lambda: kubelet.named("worker"))
        assert f"Removing {lost}" in (tmp_path / f"{kubelet.named('janitor')[0]}.log").read_text()
        kubelet.run_until(lambda: kubelet.probe(*kubelet.named("worker"), "readinessProbe"))

        install(api, run, "--set=backoffLimit=0", inference={"workers": 2})
        kubelet.run_until(lambda: len(kubelet.codes) == 6)
        assert {code for name, code in kubelet.codes.items() if "janitor" not in name} == {75}
        assert newest_checkpoint(run.folder) == 2

        (run.home / "gate").touch()
        kubelet.run_until(lambda: len(api.endings()) == 4)
        assert set(api.endings().values()) == {"Complete"}  # and a complete Job never starts a pod
        assert (len(kubelet.pods), kubelet.running) == (12, {})
    assert current_status(run.folder).state == "done"
    assert_accounted_for(run, 6, max_staleness=0)


@pytest.mark.system
def test_a_run_that_cannot_start_fails_every_roles_job_at_once(tmp_path, tiny_model):
    run = Run(tmp_path / "data", tiny_model)
    with control_plane(tmp_path, "job") as api, Kubelet(api, tmp_path) as kubelet:
        install(api, run, train={"envs": {"low": {"env": "envs.py:NoSuchEnv"}}})
        kubelet.run_until(lambda: len(api.endings()) == 4)
        failed = dict.fromkeys(("orchestrator", "trainer", "worker"), "Failed")
        assert api.endings() == failed | {"janitor": "Complete"}
        assert list(kubelet.codes.values()) == [3, 3, 3, 0]
