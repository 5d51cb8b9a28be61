"""Field types of config sections. Each parser accepts its own output, which `ConfigSection.replace` relies on."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from ..oauth.urls import get_origin, validate_secure_url

_BYTES_PER_UNIT = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*([a-z]+)\s*")


def parse_text(value: Any) -> str:
    """Return `value` if it is a non-empty string without invisible characters, which would silently match nothing."""
    string = msgspec.convert(value, str)
    if not string or string != string.strip() or not string.isprintable():
        raise ValueError(f"{string!r} is empty, or has spaces around it or invisible characters in it")
    return string


def _parse_prose(value: Any) -> str:
    """Parse text that is only displayed, and so may have several lines, emoji and non-breaking spaces."""
    text = msgspec.convert(value, str).strip()
    if not text or re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", text):
        raise ValueError(f"{value!r} is empty, or has a control character in it")
    return text


def parse_secure_url(value: Any) -> str:
    """Return `value` if it is an HTTPS or loopback URL. Raise ValueError otherwise."""
    url = parse_text(value)
    try:
        validate_secure_url(url)
    except ValueError as error:
        raise ValueError(f"invalid URL {url!r}: {error}") from None
    return url


def _parse_origin(value: Any) -> str:
    origin = parse_text(value)
    if "*" in origin or "://" not in origin:
        raise ValueError(f"{origin!r} is not an origin; list each in full, such as 'https://app.example.com'")
    scheme, _, rest = origin.lower().partition("://")
    host, _, path = rest.partition("/")
    if path:
        raise ValueError(f"{origin!r} has a path; an origin ends with the host or port")
    # Browser extensions and desktop apps use other schemes.
    return get_origin(origin) if scheme in ("http", "https") else f"{scheme}://{host}"


def _parse_scope(value: Any) -> str:
    scope = parse_text(value)
    if not re.fullmatch(r"[\x21\x23-\x2b\x2d-\x5b\x5d-\x7e]+", scope):
        raise ValueError(f"{scope!r} is not one scope: it has a space, comma, quote or non-ASCII character")
    return scope


def _parse_path(value: Any) -> str:
    path = parse_text(value)
    if not path.startswith("/"):
        raise ValueError(f"{path!r} is not a path: it must begin with a slash")
    return path


def _parse_header_name(value: Any) -> str:
    name = parse_text(value)
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'+.^_`|~-]+", name):
        raise ValueError(f"{name!r} is not the name of one header")
    return name.lower()


def _parse_env_var_name(value: Any) -> str:
    name = msgspec.convert(value, str)
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", name):  # The error omits the value, which may be the secret itself.
        raise ValueError("name an environment variable, in upper case; the policy must not contain the secret")
    return name


def read_secret_from_env(variable: str) -> str:
    """Return the value of the environment variable `variable`. Raise ValueError if it is unset or blank."""
    if (secret := os.environ.get(variable, "")).strip():
        return secret
    raise ValueError(f"the environment variable {variable} is not set, or is blank")


def _parse_quantity(value: Any, units: Mapping[str, float], example: str) -> float:
    if type(value) in (int, float) and 0 <= value < 10**15:
        return float(value)
    match = _QUANTITY.fullmatch(value.lower()) if isinstance(value, str) else None
    if match is None or match[2] not in units:
        raise ValueError(f"{value!r} is not a number with a unit ({', '.join(units)}), such as {example!r}")
    return float(match[1]) * units[match[2]]


Text = Annotated[str, parse_text]
Prose = Annotated[str, _parse_prose]
SecureURL = Annotated[str, parse_secure_url]
Origin = Annotated[str, _parse_origin]
Scope = Annotated[str, _parse_scope]
Path = Annotated[str, _parse_path]
HeaderName = Annotated[str, _parse_header_name]
EnvVarName = Annotated[str, _parse_env_var_name]
Size = Annotated[int, lambda value: int(_parse_quantity(value, _BYTES_PER_UNIT, "64MB"))]
Seconds = Annotated[float, lambda value: _parse_quantity(value, _SECONDS_PER_UNIT, "60s")]
