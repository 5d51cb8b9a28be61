"""Splitting a server-sent event stream into events while preserving every byte."""

import io
import re

import msgspec

# A byte order mark may come first. The greedy dot skips to the end, so a long line is not scanned.
_match_data_line = re.compile(rb"(?:\xef\xbb\xbf)?data(?:: ?(.*[^\r\n])?)?[\r\n]*", re.DOTALL).fullmatch


def is_event_stream(content_type: bytes) -> bool:
    """Return True if `content_type` starts with the SSE media type, which is all that lenient clients check."""
    return content_type.lower().startswith(b"text/event-stream")


class Event(msgspec.Struct, frozen=True):
    """The lines of one event, with line endings. A comment between events is an event without data."""

    lines: list[bytes]

    @property
    def data(self) -> bytes:
        return b"\n".join([match[1] or b"" for match in map(_match_data_line, self.lines) if match])

    def encode(self) -> bytes:
        return b"".join(self.lines)

    def replace_data(self, data: bytes | None) -> Event:
        """Return a copy with `data`, or without data for None. The `id` is kept, so that a client can resume."""
        lines = [line for line in self.lines if not _match_data_line(line)]
        if data is not None:
            # Before the blank line; CRLF, so that the line before or after cannot merge with its ending.
            end = len(lines) - 1 if lines and lines[-1].isspace() else len(lines)
            lines[end:end] = [b"data: %b\r\n" % line for line in data.splitlines()]
        return Event(lines)


def build_message_event(data: bytes) -> Event:
    """Return a `message` event that carries `data`."""
    return Event([b"event: message\r\n", b"\r\n"]).replace_data(data)


class EventSplitter:
    """An incremental parser that accepts chunks split at any byte."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._partial_line = io.BytesIO()
        self._after_cr = False
        self.pending_size = 0
        """The number of bytes buffered for the incomplete event."""

    def feed(self, chunk: bytes) -> list[Event]:
        """Add `chunk`, and return the events that it completes."""
        events = []
        for segment in chunk.splitlines(keepends=True):
            completes_crlf, self._after_cr = self._after_cr and segment == b"\n", segment.endswith(b"\r")
            if completes_crlf and self._lines:
                self._lines[-1] += segment
                continue
            self.pending_size += len(segment)
            if not segment.endswith((b"\n", b"\r")):
                self._partial_line.write(segment)
                continue
            line = self._finish_line(segment)
            is_lone_comment = not self._lines and line.startswith(b":")
            self._lines.append(line)
            if is_lone_comment or line[0] in b"\r\n":
                events.append(self.flush())
        return events

    def get_pending_data(self) -> bytes:
        """Return the data of the incomplete event so far."""
        return Event([*self._lines, self._partial_line.getvalue()]).data

    def flush(self) -> Event:
        """Return and clear the buffered event, even if it is incomplete."""
        lines, self._lines, self.pending_size = self._lines, [], 0
        if unfinished := self._finish_line(b""):
            lines.append(unfinished)
        return Event(lines)

    def _finish_line(self, end: bytes) -> bytes:
        if not self._partial_line.tell():
            return end
        line, self._partial_line = self._partial_line, io.BytesIO()
        line.write(end)
        return line.getvalue()  # `BytesIO.getvalue` does not copy.
