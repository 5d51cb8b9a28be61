"""The record of who started each task, which legacy task lists and notifications do not state."""

import msgspec

from ...oauth.principal import Principal
from ...stores import Store
from ...stores.user_records import UserRecords

MAX_TASKS_PER_USER = 100
MAX_USERS = 10_000
RECORD_TTL = 24 * 3600


class _TaskRecord(msgspec.Struct, array_like=True):
    """The order of the fields is a stored format."""

    client: str | None
    task_id: str
    sealed_id: str


class TaskRegistry:
    """The most recent `MAX_TASKS_PER_USER` tasks of each user. Methods raise `StoreError` if the store fails."""

    def __init__(self, store: Store) -> None:
        self._user_records = UserRecords(store.get_record_table("tasks-v1", MAX_USERS), RECORD_TTL)

    async def add_task(self, owner: Principal, task_id: str, sealed_id: str) -> None:
        """Record that `owner` started `task_id` and received `sealed_id`, unless the task is already recorded."""

        def append_task(record: bytes) -> bytes:
            tasks = _decode_tasks(record)
            if not any((task.client, task.task_id) == (owner.client, task_id) for task in tasks):
                tasks.append(_TaskRecord(owner.client, task_id, sealed_id))
            return msgspec.msgpack.encode(tasks[-MAX_TASKS_PER_USER:])

        await self._user_records.update(owner, append_task)

    async def get_sealed_ids(self, owner: Principal) -> dict[str, str]:
        """Return the sealed ID that `owner` received for each task, by task ID."""
        tasks = _decode_tasks(await self._user_records.read(owner))
        return {task.task_id: task.sealed_id for task in tasks if task.client == owner.client}


def _decode_tasks(record: bytes) -> list[_TaskRecord]:
    return msgspec.msgpack.decode(record, type=list[_TaskRecord]) if record else []
