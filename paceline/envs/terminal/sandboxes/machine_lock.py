"""A lock that a user's runners on one machine share. The kernel frees it when its holder dies."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from paceline import FatalError

_POLL_S = 0.1


@asynccontextmanager
async def machine_lock(name: str) -> AsyncIterator[None]:
    # Not TMPDIR, which schedulers set for each job, nor the home folder, which machines share.
    folder = Path(f"/tmp/paceline-locks-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise FatalError(f"{folder} belongs to another user; remove it")
    with (folder / hashlib.sha256(name.encode()).hexdigest()[:32]).open("a") as file:
        while not _try_lock(file.fileno()):  # a thread that waited could not be cancelled
            await asyncio.sleep(_POLL_S)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
