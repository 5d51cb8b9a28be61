"""The interface through which middleware reads or rewrites a response."""

from enum import Enum, auto

import msgspec

from ..wire.headers import HeaderList
from ..wire.messages import JSONRPCMessage


class BodyFormat(Enum):
    """The format of a response body. A compressed body is `OTHER`, because it cannot be inspected."""

    JSON = auto()
    SSE = auto()
    OTHER = auto()


class Inspection(Enum):
    """What an interceptor needs from a response body."""

    SKIP = auto()
    """Nothing: `process_message` is not called."""
    INSPECT = auto()
    """Each message that can be parsed. The rest of the body is forwarded unchanged."""
    INSPECT_OR_BLOCK = auto()
    """Each message. A body or an event that cannot be parsed is not forwarded."""


class ResponseStart(msgspec.Struct):
    """The status and headers of a response. Interceptors may change `headers` until the body is sent."""

    status: int
    headers: HeaderList
    """With lowercase names."""
    body_format: BodyFormat
    is_cached: bool = False
    """The body is a complete result from the cache."""

    def get_header(self, name: bytes) -> bytes:
        """Return the header's value, or `b""` if it is absent. Repeated values are joined as in `index_headers`."""
        return b"\n".join([value for header_name, value in self.headers if header_name == name])

    def remove_header(self, name: bytes) -> None:
        """Remove every header with this name."""
        self.headers[:] = [header for header in self.headers if header[0] != name]


class ResponseInterceptor:
    """Base class for reading or rewriting one response, whether it is JSON or an SSE stream."""

    trigger_patterns: tuple[bytes, ...] = (b"",)
    """A message is parsed for this interceptor only if its bytes contain one of these. The default matches all.

    An interceptor that filters must therefore list a pattern for every JSON encoding of the messages that it filters.
    """

    def on_response_start(self, start: ResponseStart) -> Inspection:
        """Read or change `start`, and return whether `process_message` should get the body's messages."""
        return Inspection.SKIP

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage | None:
        """Return `message` to forward its original bytes, another message to replace it, or None to drop it.

        Raises:
            RequestError: The client gets this error instead of the message.
        """
        return message

    async def prepare_streaming(self, prefix: bytes) -> bool:
        """Return True if a large result that starts with `prefix` may be sent without `process_message`.

        If every interceptor agrees, the rest of the response is not buffered. Otherwise this is called again when
        `prefix` has doubled.
        """
        return False

    def process_endpoint_url(self, url: bytes) -> bytes:
        """Return the URL to send in the `endpoint` event of the HTTP+SSE transport (2024-11-05)."""
        return url
