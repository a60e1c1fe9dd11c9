"""The page, and the JSON behind it. The JSON is private to the page, and may change."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator.viewer.access import add_headers, guard
from orchestrator.viewer.comparison import differing_keys, newest_config, run_names
from orchestrator.viewer.episodes import Episodes
from orchestrator.viewer.figures import figure_curves
from orchestrator.viewer.overview import overview
from orchestrator.viewer.search import Query, Search, visits
from orchestrator.viewer.watcher import Row, Watcher
from paceline._core.errors import FatalError
from paceline._core.runfolder.layout import RunFolder

_STATIC = Path(__file__).with_name("static")
_NUMBER = "[0-9]{1,18}"


class _Run:
    """One of the runs that the page shows."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.watcher, self.search, self.episodes = Watcher(folder), Search(folder), Episodes(folder)


class _Api:
    """The answers. Each but `runs` is of the run whose index is the query's `run`, or else of the first."""

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        self._runs = {
            str(at): _Run(*each) for at, each in enumerate(zip(folders, run_names(folders), strict=True))
        }

    async def watching(self, app: web.Application) -> AsyncIterator[None]:
        for run in self._runs.values():
            run.watcher.start()
        yield
        for run in self._runs.values():
            run.watcher.stop()

    def runs(self, request: web.Request) -> object:
        runs = self._runs.values()
        configs = [newest_config(run.folder) for run in runs] if len(runs) > 1 else []
        return {"names": [run.name for run in runs], "differences": differing_keys(configs)}

    def run(self, request: web.Request) -> object:
        run = self._run(request)
        return {"name": run.name} | overview(run.folder, run.watcher.snapshot(), request.query.get("known"))

    def figure(self, request: web.Request) -> object:
        return figure_curves(self._run(request).watcher.snapshot(), request.query.get("name", ""))

    def groups(self, request: web.Request) -> object:
        run = self._run(request)
        return run.search.page(run.watcher.snapshot(), _query(request))

    def visits(self, request: web.Request) -> object:
        return visits(self._run(request).watcher.snapshot(), _query(request))

    def group(self, request: web.Request) -> object:
        return self._run(request).episodes.group(*self._row(request))

    def turns(self, request: web.Request) -> object:
        episode, start = (int(request.match_info[name]) for name in ("episode", "start"))
        return self._run(request).episodes.turns(*self._row(request), episode, start)

    def _run(self, request: web.Request) -> _Run:
        if (index := request.query.get("run") or "0") not in self._runs:
            raise web.HTTPNotFound(text=f"The viewer has no run {index}.")
        return self._runs[index]

    def _row(self, request: web.Request) -> tuple[str, Row]:
        snapshot, wanted = self._run(request).watcher.snapshot(), int(request.match_info["group"])
        if wanted not in snapshot.rows:
            raise web.HTTPNotFound(text=f"This run has no group {wanted}.")
        return snapshot.run_id, snapshot.rows[wanted]


def application(folders: Sequence[RunFolder], token: str = "") -> web.Application:
    api = _Api(folders)
    app = web.Application(middlewares=[guard(token)])
    app.on_response_prepare.append(add_headers)
    app.cleanup_ctx.append(api.watching)
    one_group = f"groups/{{group:{_NUMBER}}}"
    answers = {
        "runs": api.runs,
        "run": api.run,
        "figure": api.figure,
        "groups": api.groups,
        "visits": api.visits,
        one_group: api.group,
        f"{one_group}/episodes/{{episode:{_NUMBER}}}/turns/{{start:{_NUMBER}}}": api.turns,
    }
    app.add_routes([web.get("/", _page), web.static("/static", _STATIC)])
    app.add_routes([web.get(f"/api/{path}", _as_json(answer)) for path, answer in answers.items()])
    return app


async def _page(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC / "index.html")


def _query(request: web.Request) -> Query:
    given = {name: value for name, value in request.query.items() if value and name != "run"}
    try:
        return msgspec.convert(given, Query, strict=False)
    except msgspec.ValidationError as error:
        raise web.HTTPBadRequest(text=f"Bad filter: {error}") from None


def _as_json(answer: Callable[[web.Request], Any]) -> Handler:
    """A handler that runs `answer` on a thread, since the folder may be on a slow network file system."""

    async def handle(request: web.Request) -> web.Response:
        try:
            body = await asyncio.to_thread(lambda: msgspec.json.encode(answer(request)))
        except (FatalError, OSError) as error:
            raise web.HTTPNotFound(text=str(error)) from None
        return web.Response(body=body, content_type="application/json", headers={"Cache-Control": "no-store"})

    return handle
