"""Task folders, Dockerfiles and arguments. No sandbox is started."""

import os

import pytest

from orchestrator.cli.config_checks import checked_config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline.envs.terminal import Terminal
from paceline.envs.terminal.sandboxes.dockerignore import not_ignored
from paceline.envs.terminal.sandboxes.images import with_registry
from paceline.envs.terminal.tasks.dockerfile import read_dockerfile
from paceline.envs.terminal.tasks.folder import read_task
from tests.paceline.envs.terminal.tasks import write_task


def ids(path, **args):
    return [task.id for task in Terminal(str(path), **args).tasks("eval")]


def test_a_path_is_one_task_or_a_tree_of_them(tmp_path):
    for name in ("b", "a", "more/a", ".git/hidden"):
        write_task(tmp_path / name)
    assert ids(tmp_path) == ["a", "b", "more/a"] and ids(tmp_path / "b") == ["b"]
    assert ids(tmp_path, include=["*a"], exclude=["more/*"]) == ["a"]


def test_stray_files_and_links_neither_hide_tasks_nor_repeat_them(tmp_path):
    write_task(tmp_path / "a")
    (tmp_path / "instruction.md").write_text("How to use these tasks")
    (tmp_path / "again").symlink_to(".")
    assert ids(tmp_path) == ["a"]
    write_task(tmp_path / "b", {"task.toml": None, "instruction.md": None})
    with pytest.raises(FatalError, match=r"b/task\.toml: No such file"):
        ids(tmp_path)


@pytest.mark.parametrize("folder", ["tests", "solution"])
def test_a_link_that_would_lead_nowhere_in_a_sandbox_is_refused(tmp_path, folder):
    write_task(tmp_path, {f"{folder}/deep/file": ""})
    (tmp_path / folder / "inside").symlink_to("deep/file")
    (tmp_path / folder / "for-the-sandbox").symlink_to(tmp_path / "made-by-the-agent")
    assert ids(tmp_path)
    (tmp_path / folder / "outside").symlink_to("../instruction.md")
    with pytest.raises(FatalError, match=f"{folder}/outside links to this machine's"):
        ids(tmp_path)


@pytest.mark.parametrize("changed", ["tests/test.sh", "solution/solve.sh", "environment/data", "task.toml"])
def test_eval_tasks_change_with_their_files_and_no_task_with_its_place(tmp_path, changed):
    def both_splits(name):
        env = Terminal(str(tmp_path / name))
        return env.tasks("train"), env.tasks("eval")

    write_task(tmp_path / "here/a", {"environment/data": ""})
    write_task(tmp_path / "there/a", {"environment/data": "", "tests/__pycache__/x": "", "README.md": ""})
    train, evaluated = both_splits("here")
    assert both_splits("there") == (train, evaluated)
    with (tmp_path / "here/a" / changed).open("a") as file:
        file.write("# mended")
    assert both_splits("here")[0] == train and both_splits("here")[1] != evaluated


def test_the_canary_is_hidden_from_the_agent_and_warned_of(tmp_path, caplog):
    text = "<!-- CANARY 123 -->\n# a canary too\n\n# Title\nFeed the canary.\n"
    env = Terminal(str(write_task(tmp_path, {"instruction.md": text}, "[metadata]\nlevel = 'easy'")))
    (task,) = env.tasks("eval")
    assert (task.prompt, task.info, caplog.text) == ("# Title\nFeed the canary.", {"level": "easy"}, "")
    env.tasks("train")
    assert "not to be trained on" in caplog.text


def test_old_spellings_and_unknown_keys(tmp_path):
    toml = "memory = '2G'\nstorage = '512M'\nallow_internet = false\nfuture = 1"
    toml += "\n[agent]\nnetwork_mode = 'public'"
    task = read_task("t", write_task(tmp_path, toml=toml), [])
    assert (task.settings.environment.memory_mb, task.settings.environment.storage_mb) == (2048, 512)
    assert task.wants_network(task.steps[0].agent) and not task.wants_network(task.steps[0].verifier)


def test_a_task_gets_only_the_variables_that_are_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("KEPT_BACK", "secret")
    write_task(tmp_path, toml="env = { A = '${PASSED}', B = '${KEPT_BACK:-default}', C = 3 }")
    assert read_task("t", tmp_path, ["PASSED"]).settings.environment.env == {
        "A": "yes",
        "B": "default",
        "C": "3",
    }
    with pytest.raises(FatalError, match=r'args.pass_env = \["PASSED"\]'):
        read_task("t", tmp_path, [])


def dockerfile(text):
    return {"environment/Dockerfile": f"FROM debian\n{text}\n", "environment/file": ""}


@pytest.mark.parametrize(
    ("files", "args", "message"),
    [
        ({"task.toml": None}, {}, "task.toml: No such file"),
        ({"task.toml": None, "task.yaml": ""}, {}, "Terminal-Bench 1"),
        ({"task.toml": "\n[oops\n"}, {}, "task.toml: .*line 2"),
        ({"task.toml": "[agent]\ntimeout_sec = 'long'"}, {}, "agent.timeout_sec"),
        ({"task.toml": "[environment]\nmemory = 'lots'"}, {}, "memory must be a size"),
        ({"task.toml": "[[steps]]\nname = 'a'"}, {}, "steps/a/instruction.md: No such file"),
        ({"task.toml": ""}, {"sandbox": "podman"}, "neither environment/Dockerfile nor a docker_image"),
        ({"instruction.md": b"one\ncaf\xe9"}, {}, "instruction.md, line 2: this is not UTF-8"),
        ({"instruction.md": "# canary\n"}, {}, "instruction.md is empty"),
        ({"tests/test.sh": None}, {}, "test.sh is missing"),
        ({"solution/solve.sh": None}, {"agent": "oracle"}, "lacks a solution"),
        ({"environment/docker-compose.yaml": ""}, {}, "needs Docker Compose"),
        ({"environment/Dockerfile": ""}, {}, "has no FROM"),
        (dockerfile("COPY --from=alpine /a /b"), {}, "line 2: bubblewrap cannot do COPY from the image"),
        (dockerfile("COPY <<END file /b/\nEND"), {}, "line 2: .* here-document together with other"),
        (dockerfile("COPY <<END /b\ntext"), {}, "line 2: the here-document has no line END"),
        (dockerfile("ADD http://localhost/a /b"), {}, "line 2: bubblewrap cannot do ADD of a URL"),
        (dockerfile("COPY --parents file /b"), {}, "line 2: bubblewrap cannot do COPY --parents"),
        (dockerfile("RUN --mount=target=/a ls"), {}, "line 2: bubblewrap cannot do RUN with a bind mount"),
        (dockerfile("ENV A=${PATH%bin}"), {}, "line 2: bubblewrap knows only"),
        ({"environment/Dockerfile": "# escape=`\nFROM a"}, {}, "another escape character"),
        (dockerfile("COPY file /etc/resolv.conf"), {}, "line 2: /etc/resolv.conf cannot be written"),
        (dockerfile("ENV A=a\n" + "ENV A=$A$A\n" * 99), {}, "line 20: its variables are too long"),
        (dockerfile("RUN a\n" * 2000), {}, "line 1001: too many instructions"),
        (dockerfile("FROM a\n" * 99), {}, "line 33: too many stages"),
        ({"task.toml": "x = " + "[" * 5000}, {}, "task.toml: a value is nested too deeply"),
        ({"task.toml": "metadata.x = " + "9" * 5000}, {}, "task.toml: a number is too long"),
        ({"task.toml": "environment.tpu.type = 'v6e'"}, {}, "needs a TPU"),
        ({"tests/" + "a/" * 200 + "b": ""}, {}, "folders are nested too deeply"),
        (dockerfile("WORKDIR /usr/lib"), {}, "working directory: /usr/lib cannot be written"),
        (dockerfile("COPY ../tests /app"), {}, "line 2: there is no ../tests"),
        (dockerfile("ENV A='open"), {}, "line 2: a quote is not closed"),
        ({}, {"sandbox": "bublewrap"}, "args.sandbox: .*bubblewrap"),
        ({}, {"sandbox": "nowhere.py:Mine"}, "args.sandbox: nowhere.py: no such file"),
        ({}, {"sandbox": "pathlib:Path"}, "args.sandbox: pathlib:Path is not a subclass"),
        ({}, {"sandbox": "paceline.envs.terminal:SandboxProvider"}, "args.sandbox: .* must define open"),
        ({}, {"sandbox_args": {"a": 1}}, "args.sandbox_args: .*bubblewrap takes none"),
        ({}, {"agent": "oracel"}, "args.agent: .*oracle"),
        ({}, {"agent_args": {"fence": True}}, "unexpected keyword argument 'fence'"),
        ({}, {"network": "false"}, "args.network: must be true, false or"),
        ({}, {"include": "a"}, "args.include: expected array"),
        ({}, {"include": ["other"]}, "args.include: no task"),
        ({}, {"command_timeout_s": 0}, "args.command_timeout_s"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, files, args, message):
    with pytest.raises(FatalError, match=message):
        Terminal(str(write_task(tmp_path, files)), **{"sandbox": "bubblewrap"} | args)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "podman"])
@pytest.mark.parametrize(
    "name", ["task.toml", "instruction.md", "environment/Dockerfile", "environment/data", "tests/data"]
)
def test_a_huge_file_is_refused_with_its_task(tmp_path, name, sandbox):
    os.truncate(write_task(tmp_path / "large", {name: ""} if "/" in name else {}) / name, 1 << 40)
    with pytest.raises(FatalError, match=r"large/.*: the limit is \d+ [MG]iB"):
        Terminal(str(tmp_path), sandbox=sandbox)


@pytest.mark.parametrize(
    ("rule", "is_kept"),
    [("a", False), ("**/c", False), ("a/**/a/c", False), ("c", True), ("**/a/" * 30 + "b", True)],
)
def test_dockerignore_rules(tmp_path, rule, is_kept):
    (tmp_path / ".dockerignore").write_text(rule)
    assert bool(not_ignored({"c": tmp_path / ("a/" * 60 + "c")}, tmp_path)) == is_kept


def test_check_reads_the_tasks_and_finds_an_agent_beside_the_config(tmp_path):
    write_task(tmp_path / "tasks/one")
    (tmp_path / "mine.py").write_text("def act(trial): ...")
    (config := tmp_path / "config.toml").write_text(
        '[train.envs.terminal.args]\npath = "tasks"\nagent = "mine.py:act"\nagent_args = { fenced = true }'
    )
    with pytest.raises(ConfigError, match=r"args\.agent.*unexpected keyword argument 'fenced'"):
        checked_config(["terminal", str(config)], [], fetch_model=False)
    with pytest.raises(ConfigError, match=r"args\.path.*no such folder"):
        checked_config(["terminal"], ["train.envs.terminal.args.path=nowhere"], fetch_model=False)


def test_a_dockerfile_is_read_as_docker_reads_it(tmp_path):
    (tmp_path / "Dockerfile").write_text(r"""# syntax=docker/dockerfile:1
from debian AS only
ARG DIR=/srv
env OLD the $DIR way
ENV A="x $DIR" \
  # a comment inside
    B='$DIR' C=${NONE:-else}\ y D=${DIR:+set} E="" F=${DIR-no}${NONE+no} PATH=/opt:$PATH
WORKDIR ${DIR}/work
RUN ["echo", "a b"]
RUN --mount=type=cache,target=/c cat <<END > file
# kept

END
RUN <<END
echo $((1<<2))
END
""")
    recipe = read_dockerfile(tmp_path / "Dockerfile", {"PATH": "/bin"})
    variables = {"OLD": "the /srv way", "A": "x /srv", "B": "$DIR", "C": "else y", "D": "set", "E": ""}
    variables["F"] = "/srv"
    assert (recipe.env, recipe.workdir) == (variables | {"PATH": "/opt:/bin"}, "/srv/work")
    commands = ["mkdir -p /srv/work", "echo 'a b'", "cat <<END > file\n# kept\n\nEND", "echo $((1<<2))"]
    assert [action.command for action in recipe.actions] == commands


def test_short_image_names_mean_what_they_do_to_docker():
    names = ["ubuntu:24.04", "someone/task:1", "localhost/own", "registry.example:5000/own"]
    assert [with_registry(name) != name for name in names] == [True, True, False, False]


@pytest.mark.parametrize("agent", ["oracle", "nop"])
def test_one_setting_swaps_in_an_agent_that_checks_the_tasks(agent):
    config = checked_config(["terminal"], [f"eval.envs.same_tasks.args.agent={agent}"], fetch_model=False)
    assert config.eval.envs["same_tasks"].args["agent_args"] == {"fenced": True}
