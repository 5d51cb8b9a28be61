"""Dump a SQLite or Redis store as text, and restore it."""

import base64
import json
import sqlite3
from contextlib import closing

import redis

SNAPSHOT_NAMES = {
    ("sqlite", True): "sqlite.sql",
    ("sqlite", False): "sqlite-without-secret.sql",
    ("redis", True): "redis.json",
    ("redis", False): "redis-without-secret.json",
}
"""File names, by backend and by whether `MCPGUARD_SECRET` was set."""

_SQLITE_PREFIX = "sqlite:///"
# Stores record the run id of Redis to detect a restart. An upgrade of mcpguard does not restart Redis,
# so a restore substitutes the run id of the server that it writes to.
_RUN_ID_PLACEHOLDER = "<run_id>"


def format_json(value):
    return json.dumps(value, indent=1, sort_keys=True) + "\n"


def dump_store(url):
    """Return the contents of the store at `url`: SQL for SQLite, JSON for Redis."""
    return _dump_sqlite(url.removeprefix(_SQLITE_PREFIX)) if url.startswith(_SQLITE_PREFIX) else _dump_redis(url)


def restore_store(url, snapshot):
    """Load `snapshot`, a result of `dump_store`, into the empty store at `url`."""
    if url.startswith(_SQLITE_PREFIX):
        with closing(sqlite3.connect(url.removeprefix(_SQLITE_PREFIX))) as database:
            database.executescript(snapshot)
    else:
        _restore_redis(url, snapshot)


def _dump_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        pragmas = [
            f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("journal_mode", "application_id", "user_version")
        ]
        return "\n".join([*pragmas, *database.iterdump(), ""])


def _dump_redis(url):
    keys = {}
    with redis.Redis.from_url(url) as client:
        for key in sorted(set(client.scan_iter())):
            match client.type(key):
                case b"string":
                    value = {"base64": base64.b64encode(client.get(key)).decode()}
                case b"hash":
                    value = {"hash": {name.decode(): item.decode() for name, item in client.hgetall(key).items()}}
                case b"zset":
                    members = client.zrange(key, 0, -1, withscores=True)
                    value = {"zset": {member.decode(): int(score) for member, score in members}}
                case key_type:
                    raise ValueError(f"key {key!r} has the unsupported type {key_type!r}")
            keys[key.decode()] = value | {"ttl_ms": client.pttl(key)}
        return format_json(keys).replace(client.info("server")["run_id"], _RUN_ID_PLACEHOLDER)


def _restore_redis(url, snapshot):
    with redis.Redis.from_url(url) as client:
        keys = json.loads(snapshot.replace(_RUN_ID_PLACEHOLDER, client.info("server")["run_id"]))
        for key, value in keys.items():
            if "base64" in value:
                client.set(key, base64.b64decode(value["base64"]))
            elif "hash" in value:
                client.hset(key, mapping=value["hash"])
            else:
                client.zadd(key, value["zset"])
            if value["ttl_ms"] > 0:
                client.pexpire(key, value["ttl_ms"])
