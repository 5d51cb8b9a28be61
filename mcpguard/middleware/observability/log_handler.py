"""A log handler for stdout and stderr that never blocks the event loop."""

import logging
import os
import select
import threading
import time
from collections import deque
from typing import TextIO

logger = logging.getLogger("mcpguard")

MAX_QUEUE_SIZE = 8 * 2**20
"""Maximum total size, in bytes, of the lines that wait for one reader."""
FLUSH_TIMEOUT = 2.0
"""Seconds for which `flush`, and therefore the exit of the process, waits for the reader."""

_BATCH_DELAY = 0.005
# A larger write to a pipe is not atomic, so it could interleave with the lines of other workers.
_MAX_BATCH_SIZE = getattr(select, "PIPE_BUF", 512)
_STDERR_DESCRIPTOR = 2


class NonBlockingHandler(logging.Handler):
    """Write records to `stream` from a thread. If its reader falls too far behind, drop and count new records."""

    def __init__(self, stream: TextIO, level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._stream = stream
        try:
            self._descriptor: int | None = stream.fileno()
        except OSError, ValueError, AttributeError:
            self._descriptor = None
        self._reset_queue()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
            if self._descriptor is None:
                self._stream.write(line)  # An in-memory stream cannot block.
            else:
                self._enqueue_line(line.encode(errors="backslashreplace"), self._descriptor)
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Wait up to `FLUSH_TIMEOUT` seconds until every queued line is written."""
        if self._process_id != os.getpid():
            return
        with self._condition:
            if self._condition.wait_for(lambda: not self._queue_size, FLUSH_TIMEOUT):
                return
            unwritten_count = self._dropped_count + self._unwritten_count
        if self._descriptor != _STDERR_DESCRIPTOR:
            self._report_dropped_records(unwritten_count)

    def _reset_queue(self) -> None:
        self._process_id = os.getpid()
        self._condition = threading.Condition()
        self._lines = deque[bytes]()
        self._queue_size = self._unwritten_count = self._dropped_count = 0
        self._thread: threading.Thread | None = None

    def _enqueue_line(self, line: bytes, descriptor: int) -> None:
        if self._process_id != os.getpid():
            self._reset_queue()  # A fork copies neither the thread nor the responsibility for the queued lines.
        with self._condition:
            if self._queue_size and self._queue_size + len(line) > MAX_QUEUE_SIZE:
                self._dropped_count += 1
                if self._dropped_count == 1 and descriptor != _STDERR_DESCRIPTOR:
                    logger.error("Dropping log records, because file descriptor %d is not being read.", descriptor)
                return
            if self._thread is None:
                thread = threading.Thread(target=self._write_lines, args=[descriptor], name="mcpguard-log", daemon=True)
                thread.start()
                self._thread = thread
            self._lines.append(line)
            self._queue_size += len(line)
            self._unwritten_count += 1
            self._condition.notify_all()

    def _write_lines(self, descriptor: int) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._lines)
            time.sleep(_BATCH_DELAY)
            while self._lines:
                self._write_batch(descriptor)

    def _write_batch(self, descriptor: int) -> None:
        batch, line_count = self._lines.popleft(), 1
        while self._lines and len(batch) + len(self._lines[0]) <= _MAX_BATCH_SIZE:
            batch += self._lines.popleft()
            line_count += 1
        is_written = _write_bytes(descriptor, batch)
        with self._condition:
            self._queue_size -= len(batch)
            self._unwritten_count -= line_count
            dropped_count = 0
            if not is_written:
                self._dropped_count += line_count
            elif self._queue_size <= MAX_QUEUE_SIZE // 2:
                dropped_count, self._dropped_count = self._dropped_count, 0
            self._condition.notify_all()
        if dropped_count:
            self._report_dropped_records(dropped_count)

    def _report_dropped_records(self, count: int) -> None:
        logger.error("Dropped %d log records, because file descriptor %s was not being read.", count, self._descriptor)


def _write_bytes(descriptor: int, data: bytes) -> bool:
    """Write all of `data`, and return False on an error.

    The stream object is bypassed: a thread that blocks while it holds the stream's lock would hang the process's exit.
    """
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            time.sleep(_BATCH_DELAY)  # Another process made the shared descriptor non-blocking.
        except OSError:
            return False
    return True
