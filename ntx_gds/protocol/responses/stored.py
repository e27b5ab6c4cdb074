"""This module puts responses in the store, and reads them and their items back."""

import json

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.formatting.sse import encode_json
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.response_store import ResponseStore, StoredResponse
from ntx_gds.sizes import MIB
from ntx_gds.yield_points import yield_point

# A reference is a few bytes, and a request may repeat one that stands for a large item.
MAX_REFERENCED_BYTES = 32 * MIB
_WHY_GONE = "The server keeps only recent responses, until it stops, and none with store: false."


def save_response(store: ResponseStore, response: Json, encoded_input: bytes) -> None:
    """Keeps a finished response, with the items that its request added."""
    stored = StoredResponse(
        id=response["id"],
        previous_id=response["previous_response_id"],
        input=encoded_input,
        output={item["id"]: encode_json(item) for item in response["output"]},
        fields=encode_json(response | {"output": []}),
    )
    store.add(stored)


def get_response(store: ResponseStore, response_id: str) -> Json:
    """Answers GET /v1/responses/ID."""
    stored = store.get(response_id)
    if stored is None:
        raise _not_found_error(response_id)
    fields: Json = json.loads(stored.fields)
    return fields | {"output": _output_of(stored)}


def delete_response(store: ResponseStore, response_id: str) -> Json:
    """Answers DELETE /v1/responses/ID."""
    if not store.delete(response_id):
        raise _not_found_error(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def earlier_items(store: ResponseStore, previous_id: str | None) -> list[Json]:
    """Returns the input and output of every turn up to `previous_response_id`."""
    if previous_id is None:
        return []
    chain = store.chain(previous_id)
    if chain is None:
        raise RequestError(
            f"Previous response with id {previous_id!r:.100} not found. {_WHY_GONE} "
            "Send the whole conversation in input.",
            param="previous_response_id",
            code="previous_response_not_found",
        )
    items = []
    for stored in chain:
        yield_point()
        items += json.loads(stored.input)
        items += _output_of(stored)
    return items


def resolve_references(store: ResponseStore, items: list[Json]) -> list[Json]:
    """Returns the items, with stored ones in the place of those that are only an id."""
    resolved = []
    referenced_bytes = 0
    for index, item in enumerate(items):
        item_id = item.get("id")
        is_reference = _is_reference(item)
        encoded = None
        if isinstance(item_id, str) and (is_reference or _is_emptied_reasoning(item)):
            encoded = store.output_item(item_id)
        if encoded is None and is_reference:
            message = (
                f"Item with id {item_id!r:.100} not found. {_WHY_GONE} "
                "Send the item itself, or set store to false."
            )
            raise RequestError(message, status=404, param=f"input[{index}].id")

        referenced_bytes += len(encoded or b"")
        if referenced_bytes > MAX_REFERENCED_BYTES:
            message = f"input refers to over {MAX_REFERENCED_BYTES // MIB} MiB. Shorten it."
            raise RequestError(message, param="input")
        resolved.append(json.loads(encoded) if encoded else item)
    return resolved


def _is_reference(item: Json) -> bool:
    """Both a message and a reference may leave out their type."""
    if item.get("type") is None:
        return "id" in item and "role" not in item
    return bool(item["type"] == "item_reference")


def _is_emptied_reasoning(item: Json) -> bool:
    has_text = any(item.get(field) for field in ("content", "summary", "encrypted_content"))
    return item.get("type") == "reasoning" and not has_text


def _output_of(stored: StoredResponse) -> list[Json]:
    return [json.loads(item) for item in stored.output.values()]


def _not_found_error(response_id: str) -> RequestError:
    return RequestError(f"Response with id {response_id!r:.100} not found. {_WHY_GONE}", status=404)
