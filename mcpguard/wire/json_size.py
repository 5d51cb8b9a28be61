"""Measuring JSON text and decoded JSON values. The time and memory to process them grow with their number of values."""

import itertools
from collections.abc import Iterator
from typing import Any

_OTHER_BYTES = bytes(set(range(256)) - set(b'",:[{'))
_CHUNK_SIZE = 64 * 1024
_BATCH_SIZE = 1000
_BITS_PER_VALUE = 64


def iter_delimiters(text: bytes, chunk_size: int = _CHUNK_SIZE) -> Iterator[bytes]:
    """Yield the bytes `,:[{` that are outside strings, for each `chunk_size` bytes of the JSON `text`.

    One of them precedes each key, and each value except the root. An empty container has one that precedes nothing.
    """
    is_in_string, partial_escape = False, b""
    for start in range(0, len(text), chunk_size):
        chunk = partial_escape + text[start : start + chunk_size]
        if chunk.find(b"\\") >= 0:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        partial_escape = b"\\" if chunk.endswith(b"\\") else b""
        # Removing adjacent quotes moves no other byte into or out of a string, and leaves few parts to split.
        parts = chunk.translate(None, _OTHER_BYTES).replace(b'""', b"").split(b'"')
        yield b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0


def iter_key_counts(value: Any) -> Iterator[int]:
    """Yield numbers whose sum is the number of keys in the JSON value `value`, each after a bounded amount of work."""
    unvisited = [value]
    while unvisited:
        batch = unvisited[-_BATCH_SIZE:]
        del unvisited[-_BATCH_SIZE:]
        objects = [item.values() for item in batch if type(item) is dict]
        arrays = [item for item in batch if type(item) is list]
        unvisited += itertools.chain.from_iterable(objects + arrays)
        yield sum(map(len, objects))


def count_values(value: Any, max_count: int, characters_per_value: int = 1000) -> int:
    """Return the number of values in the JSON value `value`. Counting stops once it exceeds `max_count`.

    Strings and keys add one value for each `characters_per_value` characters, and integers one for each 64 bits.
    """
    count, unvisited = 1, [value]
    while unvisited and count <= max_count:
        value = unvisited.pop()
        if type(value) is str:
            count += len(value) // characters_per_value
        elif type(value) is dict:
            count += len(value) + sum(map(len, value)) // characters_per_value
            unvisited += value.values()
        elif type(value) is list:
            count += len(value)
            unvisited += value
        elif type(value) is int:
            count += value.bit_length() // _BITS_PER_VALUE
    return count


def iter_nested_values(value: Any) -> Iterator[Any]:
    """Yield the JSON value `value` and every value nested in it, without recursion."""
    unvisited = [value]
    while unvisited:
        value = unvisited.pop()
        yield value
        if type(value) is dict:
            unvisited += value.values()
        elif type(value) is list:
            unvisited += value
