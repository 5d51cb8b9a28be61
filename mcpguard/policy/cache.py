"""The `[cache]` section: size and TTL limits, and cache hints for an app that sends none."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

from ..wire.constants import CACHEABLE_METHODS
from .base import ConfigSection, PolicyError, format_suggestion
from .field_types import HeaderName, Seconds, Size, Text
from .patterns import Patterns


class Hint(ConfigSection):
    """The cache directives for results of one method that have none."""

    ttl: Seconds
    scope: Literal["private", "public"] = "private"
    uris: tuple[Text, ...] = ()
    """The URI patterns that a `resources/read` hint is limited to."""

    def matches_uri(self, uri: str | None) -> bool:
        return not self.uris or (uri is not None and self._uri_patterns.match_unambiguous_path(uri))

    @cached_property
    def _uri_patterns(self) -> Patterns:
        return Patterns(self.uris)


class CacheSettings(ConfigSection):
    """The `[cache]` section."""

    max_size: Size = 64_000_000
    max_ttl: Seconds = 3600
    vary: tuple[HeaderName, ...] = ()
    ignore_headers: tuple[HeaderName, ...] = ()
    hints: Mapping[Text, Hint] = frozendict()

    @cached_property
    def vary_names(self) -> list[bytes]:
        return [name.encode() for name in self.vary]

    def validate_fields(self) -> None:
        if 0 < self.max_size < 10_000:
            raise PolicyError(f'{self.max_size} bytes is too small; give a unit, such as "64MB"', "max_size")
        for name in self.ignore_headers:
            if name == "authorization" or name in self.vary:
                raise PolicyError(f"{name!r} selects the response, so it cannot be ignored", "ignore_headers")
        for method, hint in self.hints.items():
            location = ("hints", repr(method))
            if method not in CACHEABLE_METHODS:
                raise PolicyError(
                    f"the method is not cacheable. {format_suggestion(method, CACHEABLE_METHODS)}", *location
                )
            if hint.uris and method != "resources/read":
                raise PolicyError("`uris` applies only to resources/read", *location)
            if hint.scope == "public" and method == "resources/read" and not hint.uris:
                raise PolicyError("scope = 'public' requires the shared resources to be listed in `uris`", *location)
