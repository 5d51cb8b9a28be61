"""Validating a tool call against the `inputSchema` that the app lists for the same principal."""

from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache
from starlette.types import ASGIApp, Scope

from ..._utils.offload import run_inline_or_in_worker
from ...asgi.context import RequestContext
from ...authorization.json_schema import InvalidArguments, ToolSchema
from ...authorization.targets import get_arguments
from ...policy.conditions import Condition, build_worker_error
from ...wire.errors import RequestError, ServiceUnavailable
from ...wire.headers import Headers
from ...wire.requests import JSONRPCRequest
from ...wire.tools import ListedTool
from .tool_catalog import ToolCatalog
lazy from ..._utils.worker_pool import WorkerTimeout, WorkerUnavailable

MAX_CACHE_BYTES = 16 * 2**20

_ENTRY_OVERHEAD = 1000


class ArgumentValidator:
    """Validate tool calls against the schemas that `app` lists.

    Args:
        app: The app that receives the `tools/list` requests.
        catalog: Supplies the schemas. By default, the validator has its own.
        validates_all: Whether the arguments that no condition reads are validated too.
    """

    def __init__(self, app: ASGIApp, catalog: ToolCatalog | None = None, *, validates_all: bool = True) -> None:
        self._catalog = catalog or ToolCatalog(app)
        self._validates_all = validates_all
        self._schemas_by_text = LRUCache[bytes, ToolSchema](MAX_CACHE_BYTES, _get_size)

    async def validate_call(
        self, scope: Scope, context: RequestContext, request: JSONRPCRequest, conditions: Sequence[Condition]
    ) -> None:
        """Raise `RequestError` unless the arguments and `Mcp-Param-*` headers match the tool's schema.

        `conditions` are those that read the arguments: the tool must receive exactly the values that they saw.
        """
        arguments, headers = get_arguments(request), context.get_headers(scope)
        requires_headers = request.is_stateless and request.id is not None
        options = arguments, conditions, self._validates_all, headers, requires_headers

        async def validate_with(tool: ListedTool) -> None:
            schema, owner = self._get_schema(tool), context.principal and context.principal.subject
            try:
                await run_inline_or_in_worker(_validate_call, schema, *options, owner=owner)
            except WorkerTimeout:
                raise InvalidArguments("The arguments could not be checked within the time limit.") from None
            except WorkerUnavailable as error:
                raise build_worker_error(error) from None

        cached_tool = self._catalog.get_cached_tool(scope, context, request)
        if cached_tool is None:
            return await validate_with(await self._catalog.get_tool(scope, context, request, refresh=True))
        try:
            await validate_with(cached_tool)
        except ServiceUnavailable:
            raise
        except RequestError:
            # A schema that rejects a call is fetched again, so that a new parameter works immediately.
            tool = await self._catalog.get_tool(scope, context, request, refresh=True)
            if tool.input_schema == cached_tool.input_schema:
                raise
            await validate_with(tool)

    def _get_schema(self, tool: ListedTool) -> ToolSchema:
        text = bytes(tool.input_schema)
        try:
            return self._schemas_by_text[text]
        except KeyError:
            schema = ToolSchema(text)
            if _get_size(schema) <= MAX_CACHE_BYTES:
                self._schemas_by_text[text] = schema
            return schema


def _validate_call(
    schema: ToolSchema,
    arguments: dict[str, Any],
    conditions: Sequence[Condition],
    validates_all: bool,
    headers: Headers,
    requires_headers: bool,
) -> None:
    schema.validate_arguments(arguments, conditions, validates_all=validates_all)
    schema.validate_param_headers(arguments, headers, required=requires_headers)


def _get_size(schema: ToolSchema) -> int:
    return schema.size + _ENTRY_OVERHEAD
