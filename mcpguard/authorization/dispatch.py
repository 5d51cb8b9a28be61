"""Resolution of a call to a dispatcher tool into the requests that the tool will make inside the app."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._utils.memoize import memoize_bounded
from ..policy.dispatchers import DispatchedType, Dispatcher
from ..policy.normalization import MAX_NAME_LENGTH, remove_separators
from ..wire.constants import INVOCATION_METHODS, NAME_PARAMS
from ..wire.errors import INVALID_PARAMS, BadRequest, Reason, ToolError
from ..wire.requests import JSONRPCRequest
from .targets import get_arguments
from .variants import remove_hashed_prefix

MAX_DISPATCHED_CALLS = 100
MAX_ARGUMENT_NAMES_LENGTH = 2000

_BULK_DISPATCHERS = (
    Dispatcher(tool="call_tool_bulk", calls="tools", name_argument="tool", arguments_argument="tool_arguments"),
    Dispatcher(tool="call_tools_bulk", calls="tools", name_argument="tool", batch_argument="tool_calls"),
)
_FASTMCP_DISPATCHERS = (
    Dispatcher(tool="call_tool", calls="tools"),
    Dispatcher(tool="get_prompt", calls="prompts"),
    Dispatcher(tool="read_resource", calls="resources"),
    Dispatcher(tool="list_prompts", lists="prompts"),
    Dispatcher(tool="list_resources", lists="resources"),
    Dispatcher(tool="search_tools", lists="tools"),
    *_BULK_DISPATCHERS,
)
_AFTER_SCHEME = re.compile(r"(?<=://)")


class DispatcherMatch(NamedTuple):
    """A dispatcher, with each namespace in which it may resolve a name. The empty string is no namespace."""

    dispatcher: Dispatcher
    namespaces: tuple[str, ...]
    is_declared: bool

    def get_public_names(self, target_type: DispatchedType, name: str) -> set[str]:
        """Return the names under which a client would address the target that the dispatcher knows as `name`."""
        return {_add_namespace(target_type, name, namespace) for namespace in self.namespaces}


class DispatcherSet:
    """The dispatchers that a policy declares, and those of FastMCP that it does not override."""

    def __init__(self, declared: Sequence[Dispatcher]) -> None:
        self._declared = {dispatcher.tool: dispatcher for dispatcher in declared}
        self._declared_variants = {remove_separators(dispatcher.tool): dispatcher for dispatcher in declared}
        self.find_dispatcher = memoize_bounded(self._find_dispatcher)

    def iter_dispatched_requests(self, request: JSONRPCRequest | None) -> Iterator[JSONRPCRequest]:
        """Yield a request without an ID for each target that `request` invokes through dispatchers, at any depth.

        Raises:
            RequestError: A target cannot be determined, or there are over `MAX_DISPATCHED_CALLS`.
        """
        if request is None or request.method != "tools/call" or not self.find_dispatcher(request.name or ""):
            return
        requests = [request]
        for parent in requests:  # The list grows during the iteration, which resolves nested dispatchers.
            for child in self._iter_children(parent):
                if len(requests) > MAX_DISPATCHED_CALLS:
                    raise _build_argument_error(f"A call may invoke at most {MAX_DISPATCHED_CALLS} other targets.")
                requests.append(child)
                yield child

    def find_list_tools(self, requests: Iterable[JSONRPCRequest]) -> list[DispatcherMatch]:
        """Return the dispatchers with `lists` that any of `requests` calls."""
        matches: list[DispatcherMatch] = []
        for request in requests:
            match = self.find_dispatcher(request.name or "") if request.method == "tools/call" else None
            if match and match.dispatcher.lists and match not in matches:
                matches.append(match)
        return matches

    def may_hide_tools(self, tool_name: str) -> bool:
        """Return whether `tool_name` searches for tools, in which case the server may not list all of its tools."""
        match = self.find_dispatcher(tool_name)
        return match is not None and match.dispatcher.lists == "tools"

    def _find_dispatcher(self, tool_name: str) -> DispatcherMatch | None:
        if len(tool_name) > MAX_NAME_LENGTH:
            return None
        name = remove_hashed_prefix(tool_name)
        folded_name = remove_separators(name)
        if dispatcher := self._declared.get(name):
            return _match_declared(dispatcher)
        # A variant of a name that is declared as an ordinary tool may still be one of FastMCP's dispatchers.
        if (dispatcher := self._declared_variants.get(folded_name)) and (match := _match_declared(dispatcher)):
            return match
        for dispatcher in _FASTMCP_DISPATCHERS:
            if folded_name == remove_separators(dispatcher.tool):
                return DispatcherMatch(dispatcher, ("",), is_declared=False)
            if name.endswith(f"_{dispatcher.tool}"):
                prefix = name.removesuffix(f"_{dispatcher.tool}")
                # `a_b` is one namespace or two nested ones. A bulk tool may also have a prefix of its own.
                namespaces = (prefix, prefix.replace("_", "/"), *([""] if dispatcher in _BULK_DISPATCHERS else []))
                return DispatcherMatch(dispatcher, namespaces, is_declared=False)
        return None

    def _iter_children(self, request: JSONRPCRequest) -> Iterator[JSONRPCRequest]:
        match = self.find_dispatcher(request.name or "") if request.method == "tools/call" else None
        if match is None or (target_type := match.dispatcher.calls) is None:
            return
        method = INVOCATION_METHODS[target_type]
        for name, arguments in _iter_calls(match, get_arguments(request)):
            for public_name in sorted(match.get_public_names(target_type, name)):
                params = {NAME_PARAMS[method]: public_name, "arguments": arguments}
                yield copy.replace(request, id=None, method=method, name=public_name, params=params)


def _match_declared(dispatcher: Dispatcher) -> DispatcherMatch | None:
    if not dispatcher.calls and not dispatcher.lists:
        return None
    return DispatcherMatch(dispatcher, (dispatcher.namespace or "",), is_declared=True)


def _add_namespace(target_type: DispatchedType, name: str, namespace: str) -> str:
    if not namespace:
        return name
    if target_type == "resources":
        return _AFTER_SCHEME.sub(lambda _: f"{namespace}/", name, count=1)
    return f"{namespace.replace('/', '_')}_{name}"


def _iter_calls(match: DispatcherMatch, arguments: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the arguments of each target in the dispatcher's `arguments`."""
    dispatcher = match.dispatcher
    name_key = dispatcher.name_argument or ("uri" if dispatcher.calls == "resources" else "name")
    # A tool that has only the name of one of FastMCP's dispatchers, and not its argument, is an ordinary tool.
    if not match.is_declared and _get_argument(arguments, dispatcher.batch_argument or name_key) is None:
        return
    for call in _get_objects(arguments, dispatcher.batch_argument) if dispatcher.batch_argument else [arguments]:
        name = _get_argument(call, name_key)
        if type(name) is not str:
            raise _build_argument_error(f"The argument {name_key!r} must be a string.")
        for target_arguments in _get_objects(call, dispatcher.arguments_argument):
            yield name, target_arguments


def _get_objects(arguments: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the object or objects in the argument `key`. A missing or empty argument counts as one empty object."""
    value = _get_argument(arguments, key)
    objects = [] if value is None else value if type(value) is list else [value]
    # An app may decode JSON inside a string, which would hide the arguments from conditions.
    if any(type(item) is not dict for item in objects[: MAX_DISPATCHED_CALLS + 1]):
        raise _build_argument_error(f"The argument {key!r} must be an object or an array of objects.")
    return objects or [{}]


def _get_argument(arguments: dict[str, Any], key: str) -> Any:
    """Return the argument `key` or None. Raise BadRequest if an app could take another argument for it."""
    if len(arguments) > MAX_DISPATCHED_CALLS or sum(map(len, arguments)) > MAX_ARGUMENT_NAMES_LENGTH:
        raise _build_argument_error(
            f"A dispatcher accepts at most {MAX_DISPATCHED_CALLS} arguments, "
            f"whose names have at most {MAX_ARGUMENT_NAMES_LENGTH} characters in total."
        )
    folded_key = remove_separators(key)
    if any(other != key and remove_separators(other) == folded_key for other in arguments):
        message = "An argument name is ambiguous; use the exact name from the schema."
        raise BadRequest(Reason.AMBIGUOUS_ARGUMENT, message, code=INVALID_PARAMS)
    return arguments.get(key)


def _build_argument_error(message: str) -> ToolError:
    return ToolError(Reason.INVALID_ARGUMENTS, message, code=INVALID_PARAMS)
