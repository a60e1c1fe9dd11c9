import json
import re
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.viewer import server
from orchestrator.viewer.access import TOKEN_VARIABLE
from paceline._core.process.listening import listen
from tests.support.runs import Run, paceline, wait_until
from tests.support.scripted_folders import ScriptedRun, varied_run
from tests.support.viewing import viewer


def fetch(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def test_it_serves_on_loopback_until_interrupted(tmp_path):
    with viewer(varied_run(tmp_path).close()) as url:
        assert wait_until(lambda: fetch(f"{url}api/groups")["total"]) == 10


def test_it_takes_several_runs_and_tells_those_of_one_name_apart(tmp_path):
    first, second = (varied_run(tmp_path / name / "run").close() for name in "ab")
    with viewer(first, second, first) as url:
        assert fetch(f"{url}api/runs") == {"names": ["a/run", "b/run"], "differences": []}
        assert fetch(f"{url}api/run?run=1")["id"] == second.identity().id


def test_it_refuses_what_is_not_a_run(tmp_path):
    assert "is not a run folder" in paceline("view", tmp_path, code=2).stderr


def test_it_refuses_more_runs_than_its_limit(tmp_path):
    folders = [ScriptedRun(tmp_path / str(number)).close().path for number in range(25)]
    assert "at most 24 runs" in paceline("view", *folders, code=2).stderr


def test_off_loopback_it_makes_a_token(tmp_path, monkeypatch, capsys):
    """The socket is bound to loopback all the same, so that the test opens no port to the network."""
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(server, "listen", lambda runner, _, *rest: listen(runner, "127.0.0.1", *rest))
    printed, folder = [], varied_run(tmp_path).close()

    def visit():
        try:
            wait_until(lambda: printed.append(capsys.readouterr().out) or "\n" in "".join(printed))
            url, token = re.search(r"(http\S+)#token=(\S{32})\n", "".join(printed)).groups()
            with pytest.raises(urllib.error.HTTPError, match="401"):
                fetch(f"{url}api/run")
            return fetch(f"{url}api/run", token)["state"]
        finally:
            signal.raise_signal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        visitor = pool.submit(visit)
        server.view_runs([folder], "0.0.0.0", 0)
    assert visitor.result() == "done"


@pytest.mark.slow
def test_it_follows_a_real_run_to_its_end(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, "run.steps=100000", "eval.every=0") as run:
        process = run.start()
        wait_until(run.folder.identity_file.exists)
        with viewer(run.folder) as url:
            wait_until(lambda: fetch(f"{url}api/groups?fate=trained")["total"], seconds=240)
            assert fetch(f"{url}api/run")["state"] == "running"
            paceline("stop", run.folder.path)
            assert process.wait() == 0
            trained = [group for group in run.groups() if group["status"] == "trained"]
            wait_until(lambda: fetch(f"{url}api/groups?fate=trained")["total"] == len(trained))
            (turn,) = fetch(f"{url}api/groups/{trained[-1]['id']}/episodes/0/turns/0")["turns"]
    assert turn["ids"] == trained[-1]["episodes"][0]["turns"][0]["token_ids"]
    assert turn["messages"][-1]["role"] == "user"
    assert not run.folder.faults.exists()
