"""The response store keeps finished responses in memory, so that later requests can go on."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from ntx_gds.sizes import MIB

MAX_BYTES = 128 * MIB
MAX_RESPONSES = 10_000


@dataclass(frozen=True, kw_only=True)
class StoredResponse:
    """Holds what one turn added to a conversation, as encoded JSON. Earlier turns are not in it.

    Attributes:
        previous_id: This names the turn before.
        input: This is a list of the request's own items.
        output: This maps the id of each item of the answer to the item, in order.
        fields: This is the response without its output.
    """

    id: str
    previous_id: str | None
    input: bytes
    output: Mapping[str, bytes]
    fields: bytes

    @property
    def num_bytes(self) -> int:
        return len(self.input) + len(self.fields) + sum(map(len, self.output.values()))


class ResponseStore:
    """Keeps responses up to a size and a count, and evicts the least recently used.

    A response is of little use without those before it, so using one counts as using them too, and
    later. A conversation that goes on therefore keeps its start. Threads may share a store.
    """

    def __init__(self, max_bytes: int = MAX_BYTES, max_responses: int = MAX_RESPONSES) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._max_responses = max_responses
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._response_id_by_item: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, response: StoredResponse) -> None:
        """Keeps a response, unless it alone is larger than the store."""
        if response.num_bytes > self._max_bytes:
            return
        with self._lock:
            self._responses[response.id] = response
            self._response_id_by_item.update(dict.fromkeys(response.output, response.id))
            self.num_bytes += response.num_bytes
            self._use_chain(response.id)
            while self.num_bytes > self._max_bytes or len(self._responses) > self._max_responses:
                self._remove(next(iter(self._responses)))

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            return self._responses.get(response_id)

    def chain(self, response_id: str) -> list[StoredResponse] | None:
        """Returns the turns that end with a response, oldest first, or None if any is gone."""
        with self._lock:
            newest_first = self._use_chain(response_id)
        if not newest_first or newest_first[-1].previous_id is not None:
            return None
        return newest_first[::-1]

    def output_item(self, item_id: str) -> bytes | None:
        """Returns an item of any stored answer."""
        with self._lock:
            response_id = self._response_id_by_item.get(item_id)
            if response_id is None:
                return None
            self._responses.move_to_end(response_id)
            return self._responses[response_id].output[item_id]

    def delete(self, response_id: str) -> bool:
        """Forgets a response. Tells whether it was there."""
        with self._lock:
            is_stored = response_id in self._responses
            if is_stored:
                self._remove(response_id)
            return is_stored

    def _use_chain(self, response_id: str | None) -> list[StoredResponse]:
        """Marks a response and those before it as used. Returns them, newest first."""
        chain = []
        while response_id is not None and response_id in self._responses:
            self._responses.move_to_end(response_id)
            response = self._responses[response_id]
            chain.append(response)
            response_id = response.previous_id
        return chain

    def _remove(self, response_id: str) -> None:
        response = self._responses.pop(response_id)
        self.num_bytes -= response.num_bytes
        for item_id in response.output:
            del self._response_id_by_item[item_id]
