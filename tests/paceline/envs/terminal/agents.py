"""Agents as a user would write them."""

import contextlib
import json
import urllib.request
from pathlib import Path

from paceline import EpisodeLimit


async def commands(trial, commands, results):
    for command in commands:
        results.append(await trial.run(command))


async def meet(trial, everyone, results):
    """Two episodes each leave a file and a process, and then look for the other's."""
    me = trial.session_id
    await trial.run(f"touch /app/own-{me} /tmp/own-{me} /logs/agent/own-{me} /dev/shm/own-{me}; sleep 77 &")
    await everyone.wait()
    found = await trial.run("find /app /tmp /logs /dev/shm /var /run -name 'own-*' 2>/dev/null")
    sleepers = await trial.run("cat /proc/[0-9]*/comm | grep -c sleep")
    results.append((me, found.output.split(), int(sleepers.output)))
    await everyone.wait()


def through_the_gateway(trial):
    body = {"messages": [{"role": "user", "content": trial.instruction}], "session_id": trial.session_id}
    headers = {"Authorization": f"Bearer {trial.episode.api_key}", "Content-Type": "application/json"}
    url = f"{trial.episode.base_url}/chat/completions"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        trial.run_blocking(json.load(response)["choices"][0]["message"]["content"])


async def with_sdk_env(trial):
    check = (
        f'test "$ANTHROPIC_BASE_URL/v1 $OPENAI_API_KEY" = "{trial.episode.base_url} {trial.episode.api_key}"'
    )
    await trial.run(f"{check} && touch a", env=trial.episode.sdk_env)
    await trial.run(f"{check} || touch b")


async def hang(trial, ready_path):
    await trial.run("setsid sleep 86399 & sleep 86399 &")
    Path(ready_path).touch()
    await trial.run("sleep 86399")


async def overflow(trial):
    with contextlib.suppress(EpisodeLimit):
        await trial.episode.chat([{"role": "user", "content": "long " * 20_000}])


async def write_reply(trial):
    """Lets a model of random weights earn rewards that differ."""
    reply = await trial.episode.chat([{"role": "user", "content": trial.instruction}])
    await trial.run(f"echo {sum(map(ord, reply.content)) % 10} > reply.txt")


async def run_out_of_time(trial, ending):
    try:
        await trial.run("touch done; sleep 500")
    except Exception as error:
        if ending == "wraps":
            raise RuntimeError("the agent gave up") from error
        if ending == "quotes":
            raise RuntimeError(f"the agent gave up: {error}") from None
        raise ConnectionError("the agent's database is down") from None


async def swallow_errors(trial, command):
    """As frameworks do that show a tool's exception to the model."""
    with contextlib.suppress(Exception):
        await trial.run(command)
