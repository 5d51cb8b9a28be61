import itertools
import json
import re

from hypothesis import given
from hypothesis import strategies as st

from mcpguard.wire.sse import EventSplitter

PIECES = [b"data: a", b"data:b", b"data", b"id: 1", b": note", b"event: x", b"\n", b"\r", b"\r\n", b"\n\n", b"\r\n\r\n"]
streams = st.lists(st.sampled_from(PIECES), max_size=25).map(b"".join)


def split_stream(stream, offsets):
    splitter = EventSplitter()
    bounds = [0, *sorted(cut % (len(stream) + 1) for cut in offsets), len(stream)]
    events = [event for start, end in itertools.pairwise(bounds) for event in splitter.feed(stream[start:end])]
    return events, splitter.flush()


def parse_data_per_standard(stream):
    found, data = [], []
    for line in re.split(rb"\r\n|\n|\r", stream)[:-1]:
        field, _, value = line.partition(b":")
        if not line:
            found.append(b"\n".join(data))
            data = []
        elif field == b"data":
            data.append(value.removeprefix(b" "))
    return [data for data in found if data]


@given(streams, st.lists(st.integers(0, 200), max_size=30))
def test_splitter_output_is_independent_of_chunking(stream, offsets):
    events, rest = split_stream(stream, offsets)
    assert [event.data for event in events if event.data] == parse_data_per_standard(stream)
    assert b"".join(event.encode() for event in (*events, rest)) == stream


@given(streams, st.lists(st.integers(0, 200), max_size=30))
def test_rewritten_events_stay_separate(stream, offsets):
    events, _ = split_stream(stream, offsets)
    rewritten = [
        event.replace_data(json.dumps(event.data.decode()).encode()) if event.data else event for event in events
    ]
    received = parse_data_per_standard(b"".join(event.encode() for event in rewritten))
    assert [json.loads(data).encode() for data in received] == parse_data_per_standard(stream)


def test_keep_alive_comment_is_not_buffered():
    assert [event.encode() for event in EventSplitter().feed(b":\r\n")] == [b":\r\n"]


def test_byte_order_mark_does_not_hide_first_event():
    assert [event.data for event in EventSplitter().feed(b"\xef\xbb\xbfdata: a\n\n")] == [b"a"]


def test_replace_data_with_none_keeps_id():
    [event] = EventSplitter().feed(b"id: 7\ndata: a\n\n")
    assert event.replace_data(None).encode() == b"id: 7\n\n"
