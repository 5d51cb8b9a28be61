"""Method names, `_meta` keys and protocol versions from the MCP specification."""

from typing import Literal

STATELESS_VERSION = "2026-07-28"
LATEST_LEGACY_VERSION = "2025-11-25"
LEGACY_VERSIONS = "2024-11-05", "2025-03-26", "2025-06-18", LATEST_LEGACY_VERSION

SESSION_HEADER = b"mcp-session-id"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
TRACE_KEYS = ("traceparent", "tracestate", "baggage")
TRACKING_KEYS = frozenset({"progressToken", *TRACE_KEYS})
"""The `_meta` keys that only track a request, and must not affect its result."""
CLIENT_INFO = {"name": "mcpguard", "version": "1"}
OWN_REQUEST_META = frozendict({VERSION_KEY: STATELESS_VERSION, CAPABILITIES_KEY: {}, CLIENT_INFO_KEY: CLIENT_INFO})
"""The `_meta` of the stateless requests that the cache and the stdio proxy send themselves."""

COMPLETE = "completion/complete"
LISTEN = "subscriptions/listen"
SUBSCRIBE = "resources/subscribe"
LIST_SKILLS = "skills/list"
GET_SKILL = "skills/get"
READ_DIRECTORY = "resources/directory/read"
NOTIFICATION_PREFIX = "notifications/"
CANCELLED = "notifications/cancelled"
INITIALIZED = "notifications/initialized"
RESOURCE_UPDATED = "notifications/resources/updated"
SUBSCRIPTION_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"

TargetType = Literal["tools", "prompts", "resources", "methods"]
"""What a rule or a rate limit selects."""

INVOCATION_METHODS: dict[TargetType, str] = {
    "tools": "tools/call",
    "prompts": "prompts/get",
    "resources": "resources/read",
}
"""The method that uses a target of each type."""
TARGET_TYPE_BY_METHOD: dict[str | None, TargetType] = {method: key for key, method in INVOCATION_METHODS.items()}

LIST_METHODS = frozenset({"tools/list", "prompts/list", "resources/list", "resources/templates/list"})
SKILL_METHODS = frozenset({LIST_SKILLS, GET_SKILL, READ_DIRECTORY})
"""The methods of the Skills extension (SEP-2640). Their results describe resources."""
CACHEABLE_METHODS = LIST_METHODS | SKILL_METHODS | {"server/discover", "resources/read"}
INDIRECT_ACCESS_METHODS = frozenset({COMPLETE, LISTEN, SUBSCRIBE, "resources/unsubscribe", GET_SKILL, READ_DIRECTORY})
"""Methods that reveal information about a prompt or a resource without using it."""
EXEMPT_METHODS = LIST_METHODS | {
    *("server/discover", "initialize", "ping", "logging/setLevel", LISTEN, LIST_SKILLS),
    *("tasks/get", "tasks/update", "tasks/cancel", "tasks/result", "tasks/list"),
}
"""Methods that are allowed without a rule, even with `unmatched = "deny"`."""
KNOWN_METHODS = EXEMPT_METHODS | INDIRECT_ACCESS_METHODS | set(INVOCATION_METHODS.values())

NAME_PARAMS = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "resources/subscribe": "uri",
    "resources/unsubscribe": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
    "tasks/result": "taskId",
}
"""For each method, the parameter that names its target. The `Mcp-Name` header mirrors it."""

UNKNOWN_METHOD_STATUSES = 200, 400, 404, 405
"""The HTTP statuses with which a server says that it lacks a method, as opposed to denying the request."""
