"""Extraction of the targets and arguments of a request, including those of completions and subscriptions."""

from typing import Any, NamedTuple

from ..policy.normalization import MAX_NAME_LENGTH, decode_uri, normalize_name, validate_name_length
from ..wire.constants import (
    COMPLETE,
    EXEMPT_METHODS,
    KNOWN_METHODS,
    LISTEN,
    NOTIFICATION_PREFIX,
    READ_DIRECTORY,
    TargetType,
)
from ..wire.errors import INVALID_PARAMS, INVALID_REQUEST, BadRequest, Reason
from ..wire.json_size import count_values
from ..wire.requests import JSONRPCRequest, KnownKeys
from .variants import convert_template_to_uri

MAX_SUBSCRIPTIONS = 1000
MAX_SUBSCRIPTIONS_LENGTH = 200_000

_NORMALIZED_METHODS = frozenset(map(normalize_name, KNOWN_METHODS))
_TYPE_DESCRIPTIONS: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}
_KNOWN_KEYS = KnownKeys("argument", "arguments", "context", "name", "resourceSubscriptions", "type", "uri", "value")


class Target(NamedTuple):
    """A tool, prompt, resource or method that a request accesses."""

    type: TargetType
    name: str
    is_template: bool = False


def is_exempt_method(method: str, is_notification: bool) -> bool:
    """Return whether `method` is allowed without a rule. Raise BadRequest if it is a variant of a standard method."""
    if method not in KNOWN_METHODS and normalize_name(method) in _NORMALIZED_METHODS:
        message = "The method name is ambiguous; use the exact name from the specification."
        raise BadRequest(Reason.AMBIGUOUS_METHOD, message, code=INVALID_REQUEST, log_fields={"received": method})
    return method in EXEMPT_METHODS or (is_notification and method.startswith(NOTIFICATION_PREFIX))


def get_indirect_targets(request: JSONRPCRequest) -> list[Target]:
    """Return the targets of a completion, subscription or skill request. Raise RequestError if they are malformed."""
    if request.method == LISTEN:
        notifications = _get_member(request.params, "notifications", dict, {})
        uris = _get_member(notifications, "resourceSubscriptions", list, [])
        if len(uris) > MAX_SUBSCRIPTIONS or any(type(uri) is not str for uri in uris):
            raise _build_invalid_params_error(f"`resourceSubscriptions` must be at most {MAX_SUBSCRIPTIONS} strings.")
        if sum(map(len, uris)) > MAX_SUBSCRIPTIONS_LENGTH:
            raise _build_invalid_params_error(
                f"`resourceSubscriptions` must be at most {MAX_SUBSCRIPTIONS_LENGTH} characters in total."
            )
        return [Target("resources", uri) for uri in uris]
    if request.method == READ_DIRECTORY:
        # With the trailing slash, a rule on the contents of the directory also grants its listing.
        return [Target("resources", _get_member(request.params, "uri", str).removesuffix("/") + "/")]
    if request.method != COMPLETE:
        return [Target("resources", _get_member(request.params, "uri", str))]
    reference = _get_member(request.params, "ref", dict)
    match _get_member(reference, "type", str):
        case "ref/prompt":
            return [Target("prompts", _get_member(reference, "name", str))]
        case "ref/resource":
            partial_value = _get_member(_get_member(request.params, "argument", dict, {}), "value", str, "")
            # Rules are matched against the template, so reject values that would escape it with `..`.
            values = [*get_arguments(request).values(), partial_value]
            validate_name_length(count_values(values, MAX_NAME_LENGTH, characters_per_value=1))
            decode_uri("/".join(map(str, values)))
            return [Target("resources", convert_template_to_uri(_get_member(reference, "uri", str)), is_template=True)]
    raise _build_invalid_params_error("`ref.type` must be ref/prompt or ref/resource.")


def get_arguments(request: JSONRPCRequest) -> dict[str, Any]:
    """Return the condition variable `args`. For a completion, it holds the arguments that are already resolved."""
    parent = _get_member(request.params, "context", dict, {}) if request.method == COMPLETE else request.params
    arguments: dict[str, Any] = _get_member(parent, "arguments", dict, {})
    return arguments


def _get_member(parent: dict[str, Any], key: str, expected_type: type, default: Any = None) -> Any:
    value = _KNOWN_KEYS.validate_object(parent).get(key)
    if type(value) is expected_type:
        return value
    if value is None and default is not None:
        return default
    raise _build_invalid_params_error(f"`{key}` must be {_TYPE_DESCRIPTIONS[expected_type]}.")


def _build_invalid_params_error(message: str) -> BadRequest:
    return BadRequest(Reason.INVALID_PARAMS, message, code=INVALID_PARAMS)
