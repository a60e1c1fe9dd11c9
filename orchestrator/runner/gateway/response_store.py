"""Keeps the items of earlier responses, for requests that name one in place of sending its history."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from orchestrator.runner.gateway.errors import ApiError
from orchestrator.runner.gateway.fields import Json

_MAX_RESPONSES = 1024


class _Item(dict[str, Any]):
    """A dict that can be held weakly."""


class ResponseStore:
    """The newest responses under one key. An item that many histories repeat is held once."""

    def __init__(self) -> None:
        self._histories: OrderedDict[str, list[Json]] = OrderedDict()
        self._by_digest: WeakValueDictionary[bytes, _Item] = WeakValueDictionary()
        self._by_id: WeakValueDictionary[str, _Item] = WeakValueDictionary()

    def add(self, response_id: str, inputs: list[Json], outputs: Sequence[Json] = ()) -> None:
        """`outputs` can also be found by their own ids."""
        held = [self._shared(item) for item in outputs]
        self._by_id.update({item["id"]: item for item in held})
        self._histories[response_id] = [*map(self._shared, inputs), *held]
        if len(self._histories) > _MAX_RESPONSES:
            self._histories.popitem(last=False)

    def history(self, response_id: str) -> list[Json] | None:
        """Return the input and output items of that response, and of those before it."""
        if response_id not in self._histories:
            return None
        self._histories.move_to_end(response_id)
        return self._histories[response_id]

    def item(self, item_id: str) -> Json:
        if (item := self._by_id.get(item_id)) is None:
            raise ApiError(f"Item with id {item_id!r:.100} not found.", status=404, param="input")
        return item

    def _shared(self, item: Json) -> _Item:
        if isinstance(item, _Item):
            return item
        return self._by_digest.setdefault(hashlib.sha256(json.dumps(item).encode()).digest(), _Item(item))
