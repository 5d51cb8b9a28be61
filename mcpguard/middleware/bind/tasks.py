"""Binding of task IDs to their principal, in every message and protocol version that carries them.

A sealed ID grants access to its task, so a new one is created only in a response or a request to the principal.
An app may put every user's tasks in lists and notifications, so those get only sealed IDs that the principal has.
"""

import copy
import logging
from typing import Any

from ...crypto import Secret
from ...oauth.principal import Principal
from ...stores import Store, StoreError
from ...wire.constants import LISTEN, RELATED_TASK_KEY, SUBSCRIPTION_ACKNOWLEDGED
from ...wire.errors import INVALID_PARAMS, BadRequest, InBandError, Reason, ServiceUnavailable
from ...wire.messages import JSONRPCMessage, Result
from ...wire.raw_json import (
    RawObject,
    decode_items,
    decode_member,
    decode_object_member,
    decode_raw_object,
    rebuild_request,
)
from ...wire.requests import META_KEYS, JSONRPCRequest, KnownKeys
from .sealer import PrincipalSealer
from .task_registry import TaskRegistry

logger = logging.getLogger("mcpguard")

MAX_SUBSCRIBED_TASKS = 1000

_TASK_KEYS = KnownKeys("taskId", "taskIds")
_STATUS_NOTIFICATIONS = ("notifications/tasks", "notifications/tasks/status")

SealedTaskIds = dict[str, str]
"""Sealed task IDs, by the app's task ID."""


def may_contain_task_ids(request: JSONRPCRequest) -> bool:
    """Return True if `request` must go through `TaskBinder.unseal_request`."""
    method = request.method
    return method is None or method == LISTEN or method.startswith("tasks/") or RELATED_TASK_KEY in request.meta


class TaskBinder:
    """Unseal the task IDs in requests, and hold the sealer and registry that `TaskResponseSealer` uses."""

    def __init__(self, secret: Secret, resource: str, store: Store) -> None:
        self.sealer = PrincipalSealer(secret, "tasks", resource)
        self.registry = TaskRegistry(store)

    def unseal_request(self, request: JSONRPCRequest, owner: Principal | None) -> tuple[JSONRPCRequest, SealedTaskIds]:
        """Return `request` with the app's task IDs, and the sealed IDs that it presented.

        Raises:
            InBandError: A task ID was not sealed for `owner`.
            BadRequest: `taskIds` is malformed or too long, or a key is ambiguous.
        """
        presented_ids: SealedTaskIds = {}

        def unseal_id(sealed_id: Any) -> str:
            task_id = self.sealer.unseal_with_anonymous_fallback(sealed_id, owner)
            if task_id is None:
                raise InBandError(Reason.UNKNOWN_TASK, "Task not found.", code=INVALID_PARAMS)
            presented_ids[task_id] = sealed_id
            return task_id

        members = decode_raw_object(request)
        body = decode_object_member(members, "result" if request.method is None else "params")
        if "taskId" in body and (request.method or "").startswith("tasks/"):
            body["taskId"] = unseal_id(decode_member(body, "taskId"))
        if request.method == LISTEN and (task_ids := _decode_subscribed_ids(body)):
            task_ids[:] = map(unseal_id, decode_items(task_ids))
        meta = META_KEYS.validate_object(decode_object_member(body, "_meta"))
        if decode_member(meta, RELATED_TASK_KEY) is None:
            return (rebuild_request(request, members) if presented_ids else request), presented_ids
        related = _TASK_KEYS.validate_object(decode_object_member(meta, RELATED_TASK_KEY))
        try:
            related["taskId"] = unseal_id(decode_member(related, "taskId"))
        except InBandError:
            if request.id is not None:
                raise
            del meta[RELATED_TASK_KEY]  # A legacy client may refer to a task that it runs itself.
        return rebuild_request(request, members), presented_ids


def _decode_subscribed_ids(params: RawObject) -> list[Any] | None:
    notifications = decode_object_member(params, "notifications")
    task_ids = decode_member(_TASK_KEYS.validate_object(notifications), "taskIds")
    if task_ids is None or (isinstance(task_ids, list) and len(task_ids) <= MAX_SUBSCRIBED_TASKS):
        return task_ids
    message = f"`taskIds` must be a list of at most {MAX_SUBSCRIBED_TASKS} task IDs."
    raise BadRequest(Reason.INVALID_PARAMS, message, code=INVALID_PARAMS)


class TaskResponseSealer:
    """Seal the task IDs in the response to `request`.

    `request` is None for a legacy GET stream, whose results belong to earlier requests. The IDs in `presented_ids` are
    returned as the client sent them, so they are stable across secret rotation.
    """

    def __init__(
        self, binder: TaskBinder, request: JSONRPCRequest | None, owner: Principal | None, presented_ids: SealedTaskIds
    ) -> None:
        self._sealer = binder.sealer
        self._registry = binder.registry
        self._owner = owner
        self._presented_ids = presented_ids
        self._method = None if request is None else request.method
        # Anonymous clients are indistinguishable, and stateless requests name their tasks: neither uses the registry.
        self._registry_owner = owner if request is None or not request.is_stateless else None

    async def seal_message(self, message: JSONRPCMessage) -> JSONRPCMessage | None:
        """Return `message` with its task IDs sealed, or None if it reports the status of another principal's task.

        Raises:
            ServiceUnavailable: `message` is a task list, and the store is unavailable.
        """
        if message.result is not None:
            return await self._seal_result(message, message.result)
        if not message.method or not message.params or message.method.startswith("tasks/"):
            return message  # A legacy server's `tasks/*` requests refer to the client's tasks.
        if message.method == SUBSCRIPTION_ACKNOWLEDGED:
            return self._seal_acknowledgement(message, decode_object_member(message.params, "notifications"))
        if message.method in _STATUS_NOTIFICATIONS:
            return await self._seal_status(message, message.params)
        is_changed = await self._seal_related_task(message.params, may_grant=message.id is not None)
        return copy.replace(message) if is_changed else message

    async def _seal_result(self, message: JSONRPCMessage, result: Result) -> JSONRPCMessage:
        members, method = result.get_members(), self._method
        references = [_decode_related_task(members), decode_object_member(members, "task")]
        if method is None or method.startswith("tasks/") or decode_member(members, "resultType") == "task":
            references += [members, _decode_related_task(decode_object_member(members, "result"))]
        if _has_task_id(created_task := decode_object_member(members, "task")):
            await self._register_task(created_task["taskId"])
        references = list(filter(_has_task_id, references))
        for reference in references:
            reference["taskId"] = await self._grant_sealed_id(reference["taskId"])
        listed_tasks = decode_member(members, "tasks") if method in (None, "tasks/list") else None
        if isinstance(listed_tasks, list) and (tasks := list(filter(_has_task_id, decode_items(listed_tasks)))):
            listed_tasks[:] = await self._filter_task_list(tasks)
        elif not references:
            return message
        return JSONRPCMessage(message.id, Result.from_members(members, result.ttl_ms))

    def _seal_acknowledgement(self, message: JSONRPCMessage, notifications: RawObject) -> JSONRPCMessage:
        if not isinstance(notifications.get("taskIds"), list):
            return message
        sealed_ids = (self._presented_ids.get(str(task_id)) for task_id in notifications["taskIds"])
        notifications["taskIds"] = [sealed_id for sealed_id in sealed_ids if sealed_id]
        return copy.replace(message)

    async def _seal_status(self, message: JSONRPCMessage, params: RawObject) -> JSONRPCMessage | None:
        if not _has_task_id(params) or (sealed_id := await self._find_sealed_id(params["taskId"])) is None:
            return None
        params["taskId"] = sealed_id
        for parent in params, decode_object_member(params, "result"):
            await self._seal_related_task(parent, may_grant=False)
        return copy.replace(message)

    async def _seal_related_task(self, parent: RawObject, *, may_grant: bool) -> bool:
        """Seal or remove the related task in the `_meta` of `parent`. Return True if there was one."""
        if not _has_task_id(related := _decode_related_task(parent)):
            return False
        get_sealed_id = self._grant_sealed_id if may_grant else self._find_sealed_id
        related["taskId"] = await get_sealed_id(related["taskId"])
        if related["taskId"] is None:
            del parent["_meta"][RELATED_TASK_KEY]
        return True

    async def _filter_task_list(self, tasks: list[RawObject]) -> list[RawObject]:
        try:
            registered_ids = await self._load_registered_ids()
        except StoreError as error:
            message = "Tasks cannot be listed, because the store is unavailable."
            log_fields = {"error": error}
            raise ServiceUnavailable(Reason.STORE_UNAVAILABLE, message, retry_after=5, log_fields=log_fields) from None
        return [
            task | {"taskId": self._renew_sealed_id(task["taskId"], registered_ids)}
            for task in tasks
            if task["taskId"] in registered_ids
        ]

    async def _grant_sealed_id(self, task_id: str) -> str:
        return await self._find_sealed_id(task_id) or self._sealer.seal(task_id, self._owner)

    async def _find_sealed_id(self, task_id: str) -> str | None:
        """Return the sealed ID that the principal already has for `task_id`, or None if none is known."""
        if task_id in self._presented_ids:
            return self._presented_ids[task_id]
        try:
            registered_ids = await self._load_registered_ids()
        except StoreError:
            return None
        return self._renew_sealed_id(task_id, registered_ids) if task_id in registered_ids else None

    def _renew_sealed_id(self, task_id: str, registered_ids: SealedTaskIds) -> str:
        """Return the registered sealed ID, or a new one if its secret has been retired."""
        is_valid = self._sealer.unseal(registered_ids[task_id], self._owner) is not None
        return registered_ids[task_id] if is_valid else self._sealer.seal(task_id, self._owner)

    async def _load_registered_ids(self) -> SealedTaskIds:
        return {} if self._registry_owner is None else await self._registry.get_sealed_ids(self._registry_owner)

    async def _register_task(self, task_id: str) -> None:
        if owner := self._registry_owner:
            try:
                await self._registry.add_task(owner, task_id, self._sealer.seal(task_id, owner))
            except StoreError as error:
                logger.warning("Failed to record a task. It can be polled, but tasks/list will omit it: %s", error)


def _has_task_id(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(decode_member(value, "taskId"), str)


def _decode_related_task(parent: RawObject) -> RawObject:
    return decode_object_member(decode_object_member(parent, "_meta"), RELATED_TASK_KEY)
