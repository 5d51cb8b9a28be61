"""The stdio connection to the host."""

import contextlib
import os
import queue
import threading
from pathlib import Path
from typing import BinaryIO

import msgspec

from .messages import MAX_MESSAGE_SIZE, JSONObject, build_message, decode_message
from .snapshot import Snapshot

MAX_QUEUED_MESSAGES = 256


class Host:
    """Read the host's messages on a thread. `snapshot` serves what it can, and the rest goes to `inbox`.

    Attributes:
        inbox: Messages for the bridge. A line that is not a message arrives as bytes, and the end of input as None.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.inbox = queue.Queue[JSONObject | bytes | None](MAX_QUEUED_MESSAGES)
        self._output: BinaryIO | None = None
        self._output_lock = threading.RLock()

    def start(self) -> None:
        """Take over stdin and stdout, so that nothing else, such as a browser process, can use them."""
        if self._output is not None:
            return
        input_file, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        with Path(os.devnull).open("rb") as null_file:
            os.dup2(null_file.fileno(), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._read_messages, args=[input_file], daemon=True).start()

    def send_message(self, message: JSONObject) -> None:
        """Write `message`. If the host has closed its end, the message is discarded."""
        assert self._output is not None
        with self._output_lock, contextlib.suppress(OSError):
            self._output.write(msgspec.json.encode(message) + b"\n")
            self._output.flush()

    def _read_messages(self, input_file: BinaryIO) -> None:
        try:
            while line := input_file.readline(MAX_MESSAGE_SIZE):
                if len(line) == MAX_MESSAGE_SIZE and not line.endswith(b"\n"):
                    while line and not line.endswith(b"\n"):
                        line = input_file.readline(MAX_MESSAGE_SIZE)
                    self.inbox.put(b"")
                elif not line.isspace():
                    self._dispatch_line(line)
        finally:
            self.inbox.put(None)

    def _dispatch_line(self, line: bytes) -> None:
        message = decode_message(line)
        if message is None:
            self.inbox.put(line)
            return
        with self._output_lock:  # A change notification must not overtake the result that it invalidates.
            result = self.snapshot.find_result(message)
            if result is not None:
                self.send_message(build_message(id=message["id"], result=result))
        # The bridge must still open the session of an `initialize` request that has a response.
        if result is None or message["method"] == "initialize":
            self.inbox.put(message)
