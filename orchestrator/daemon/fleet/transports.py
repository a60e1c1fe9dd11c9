"""The two ways for weights to reach one worker. What can be done before the pause is done before it."""

import asyncio
import functools
import uuid
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from inference.client import RequestRefused, SenderClient, WorkerClient, WorkerUnavailable
from inference.protocol import OpenChannel, PatchOrder, PatchSource, RankFacts, SendVersion
from paceline._core.hub import model_folder
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import registered
from paceline._core.runfolder.token import token_for
from paceline._core.runfolder.versions import Manifest

_SENDER_POLL_S = 0.1

Load = Callable[[], Awaitable[None]]
"""What to call once the worker is paused."""


class NoSender(Exception):
    """The weight sender failed, which is not the worker's fault."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"the weight sender failed: {cause}")


class FileTransport:
    """The worker reads versions and patches from the run folder."""

    def __init__(self, folder: RunFolder, model_name: str) -> None:
        self._folder, self._model_name = folder, model_name

    async def prepare_whole(
        self, client: WorkerClient, ranks: list[RankFacts], version: int, is_fresh: bool
    ) -> Load:
        if version:
            path = self._folder.version(version)
        else:
            path = await asyncio.to_thread(model_folder, self._model_name)
        if not ranks:
            return functools.partial(client.load_weights, path)
        await client.stage(path)
        return functools.partial(client.load_staged, path)

    async def prepare_patches(self, client: WorkerClient, patches: list[Manifest]) -> Load:
        return await _stage_patches(client, self._folder, patches)


class BroadcastTransport:
    """The sender pushes a whole version to the worker through a collective, and serves patches over HTTP."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._joined: dict[str, str] = {}
        """For each worker with an open channel, its sender's URL."""

    async def prepare_whole(
        self, client: WorkerClient, ranks: list[RankFacts], version: int, is_fresh: bool
    ) -> Load:
        """`is_fresh` says that the worker's past is unknown."""
        sender = await self._sender(client)
        must_join = self._joined.pop(client.url, None) != sender.url or is_fresh
        wanted = OpenChannel(client.url, [rank["gpu"] for rank in ranks], ranks[0].get("nccl"))
        as_stored, is_current = ranks[0].get("is_quantized", False), "takes_patches" in ranks[0]
        order = SendVersion(client.url, version, as_stored, in_pieces=is_current)
        try:
            await sender.prepare(order)
            rendezvous = await sender.open(wanted) if must_join else None
        except (WorkerUnavailable, RequestRefused) as error:
            raise NoSender(error) from None
        if rendezvous:
            await client.join_channel(rendezvous)

        async def load() -> None:
            await client.start_update()
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(sender.send(order))
                    group.create_task(client.receive_update())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            await client.finish_update()
            self._joined[client.url] = sender.url

        return load

    async def prepare_patches(self, client: WorkerClient, patches: list[Manifest]) -> Load:
        sender = await self._sender(client)
        try:
            link = await sender.offer([each.version for each in patches])
        except (WorkerUnavailable, RequestRefused) as error:
            raise NoSender(error) from None
        return await _stage_patches(client, self._folder, patches, link)

    async def _sender(self, client: WorkerClient) -> SenderClient:
        while not (found := await asyncio.to_thread(registered, self._folder, "sender")):
            await asyncio.sleep(_SENDER_POLL_S)
        url = found[-1].url
        assert url
        token = await asyncio.to_thread(token_for, self._folder, urlsplit(url).hostname or "")
        return SenderClient(client.session, url, token)


Transport = FileTransport | BroadcastTransport


async def _stage_patches(
    client: WorkerClient, folder: RunFolder, manifests: list[Manifest], sender: str | None = None
) -> Load:
    patches = {each.version: each.patch for each in manifests if each.patch}
    first = patches[manifests[0].version]
    order = PatchOrder(
        id=uuid.uuid4().hex,
        base_digest=first.base_digest,
        digest=manifests[-1].digest,
        patches=[PatchSource(at, str(folder.patch(at)), patch.files) for at, patch in patches.items()],
        sender=sender,
        base_model=first.base_model.folder if first.base_model else None,
        # The patch of a step that changed nothing has none.
        checksums=next((each.checksums for each in reversed(patches.values()) if each.checksums), ""),
        base_dtype=first.base_model.dtype if first.base_model else None,
    )
    await client.stage_patches(order)
    return functools.partial(client.apply_patches, order)
