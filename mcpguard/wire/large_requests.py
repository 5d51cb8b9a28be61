"""Parsing a large request body in steps, between which other requests run."""

import asyncio

from .._utils.time_slice import TimeSlice
from .errors import ContentTooLarge, Reason
from .json_size import iter_delimiters, iter_key_counts
from .requests import JSONRPCRequest, build_json_error, build_request, decode_body

_MIN_VALUES_PER_CONTAINER = 3
"""Arrays and objects have their own limit, because the garbage collector traverses them all after the parser."""


async def parse_large_request(body: bytes, version_header: bytes, max_values: int) -> JSONRPCRequest:
    """Like `parse_request`, for a body over `LARGE_REQUEST_SIZE`.

    Raises:
        ContentTooLarge: `body` has over `max_values` values and keys, or over a third as many containers.
        BadRequest: `body` is not one JSON-RPC message, or another parser could read it differently.
    """
    max_containers, time_slice = max_values // _MIN_VALUES_PER_CONTAINER, TimeSlice()
    value_count, key_count, container_count = 1, 0, 0
    for delimiters in iter_delimiters(body):
        value_count += len(delimiters)
        key_count += delimiters.count(b":")
        container_count += delimiters.count(b"[") + delimiters.count(b"{")
        if value_count > max_values or container_count > max_containers:
            message = f"The body has over {max_values} JSON values and keys, or {max_containers} arrays and objects."
            raise ContentTooLarge(Reason.BODY_TOO_LARGE, message)
        await time_slice.yield_if_expired()
    await asyncio.sleep(0)
    try:
        # The parser's own check for repeated keys would triple the time of this step for a large object.
        envelope = decode_body(body, rejects_repeated_keys=False)
    except ValueError as error:
        raise build_json_error(str(error)) from None
    await asyncio.sleep(0)
    for decoded_key_count in iter_key_counts(envelope):
        key_count -= decoded_key_count
        await time_slice.yield_if_expired()
    if key_count:
        raise build_json_error("An object has a repeated key.")
    await asyncio.sleep(0)
    return build_request(body, envelope, version_header)
