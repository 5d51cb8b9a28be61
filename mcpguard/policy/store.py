"""The `store` key: the URL of the storage backend, whose password is read from the environment."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import msgspec

from .base import require_extra
from .field_types import read_secret_from_env

MEMORY_STORE = "memory"
SQLITE_PREFIX = "sqlite:///"
_REDIS_PREFIXES = tuple(
    f"{scheme}{suffix}://" for scheme in ("redis", "rediss") for suffix in ("", "+cluster", "+sentinel")
)

_USER_INFO = re.compile("://(?:([^/?#:]*)(?::[^/?#]*)?@(?![^/?#]*@))?")
_TLS_OPTIONS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
_REDIS_URL_FORMS = {
    "": (r"/?(?P<database>[0-9]*)", "redis://host:port/database, where the last two are numbers"),
    "cluster": (r"(?:/0?)?", "redis+cluster://host:port,host:port"),
    "sentinel": (
        r"/(?P<service>[^/]+)/?(?P<database>(?<=/)[0-9]+)?",
        "redis+sentinel://host:port,host:port/service/database",
    ),
}
"""The pattern of the path, and a description of the URL, for each topology."""


@dataclass(frozen=True)
class RedisAddress:
    """The parts of a Redis URL. `topology` is "cluster", "sentinel", or empty for a single endpoint."""

    topology: str
    nodes: list[tuple[str, int]]
    service_name: str
    database: int
    uses_tls: bool
    tls_options: dict[str, str]
    username: str | None
    password: str | None = field(repr=False)


def validate_store_url(url: str) -> None:
    """Raise ValueError if `url` is not a valid store URL. Messages omit the URL, which may contain a password."""
    if url == MEMORY_STORE:
        return
    if not isinstance(url, str) or not url.startswith((SQLITE_PREFIX, *_REDIS_PREFIXES)):
        schemes = "redis://, rediss://, redis+cluster://, redis+sentinel:// or sqlite:///"
        raise ValueError(f'a store URL begins with {schemes}, or is "memory"')
    if url.startswith(SQLITE_PREFIX):
        _validate_sqlite_path(url.removeprefix(SQLITE_PREFIX))
    else:
        parse_redis_url(url)
        require_extra("redis", "redis")


def _validate_sqlite_path(path: str) -> None:
    if path in ("", ":memory:") or path.endswith("/") or "\0" in path:
        raise ValueError("name a file, as in sqlite:///relative/cache.db or sqlite:////absolute/cache.db")
    if "?" in path:
        raise ValueError("a sqlite:/// URL takes no options")
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError("there is no home directory for the ~ in this URL") from None


def parse_redis_url(url: str) -> RedisAddress:
    """Return the parts of `url`, which has one of the Redis schemes. Raise ValueError if it is malformed."""
    scheme, _, remainder = url.partition("://")
    protocol, _, topology = scheme.partition("+")
    path_pattern, description = _REDIS_URL_FORMS[topology]
    try:
        # `urlsplit` rejects a list of hosts that includes an IPv6 address, so each host is split separately.
        authority, *tail = re.split("([/?#].*)", remainder, maxsplit=1)
        user_info, _, hosts = authority.rpartition("@")
        parts = urlsplit(f"//{user_info}@host{''.join(tail)}")
        nodes = [_parse_node(host, 26379 if topology == "sentinel" else 6379) for host in hosts.split(",")]
        path_match = re.fullmatch(path_pattern, parts.path)
        if path_match is None or (len(nodes) > 1 and not topology):
            raise ValueError
    except ValueError:
        raise ValueError(f"a Redis URL has the form {description}") from None
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if options.keys() - (_TLS_OPTIONS if protocol == "rediss" else ()):
        raise ValueError(f"only a rediss:// URL takes options, and only these: {', '.join(_TLS_OPTIONS)}")
    return RedisAddress(
        topology=topology,
        nodes=nodes,
        service_name=unquote(path_match.groupdict().get("service", "")),
        database=int(path_match.groupdict().get("database") or 0),
        uses_tls=protocol == "rediss",
        tls_options={name: value for name, value in options.items() if value},
        username=unquote(parts.username) if parts.username else None,
        password=unquote(parts.password) if parts.password else None,
    )


def _parse_node(text: str, default_port: int) -> tuple[str, int]:
    parts = urlsplit(f"//{text}")
    if not parts.hostname or parts.port == 0:
        raise ValueError
    return unquote(parts.hostname), parts.port or default_port


def add_store_password(url: str | None, variable: str | None) -> str | None:
    """Return `url` with the password from the environment variable `variable`, if one is named."""
    if variable is None:
        return url
    if url is None or not url.startswith(_REDIS_PREFIXES):
        raise ValueError("only a Redis store has a password")
    password = quote(read_secret_from_env(variable), safe="")
    return _USER_INFO.sub(lambda match: f"://{match[1] or ''}:{password}@", url, count=1)


def _parse_store_url(value: Any) -> str:
    url = msgspec.convert(value, str)
    validate_store_url(url)
    if url.startswith(_REDIS_PREFIXES) and parse_redis_url(url).password is not None:
        raise ValueError("keep the password out of the policy: name its environment variable in `store_password_env`")
    return url


StoreURL = Annotated[str, _parse_store_url]
