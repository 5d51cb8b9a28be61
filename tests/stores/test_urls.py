"""Validation of the `store` and `store_password_env` policy keys."""

import sys

import pytest

from mcpguard import PolicyError
from mcpguard.stores import open_store


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"store": "postgres://u:hunter2@127.0.0.1"}, "begins with redis://"),
        ({"store": "sqlite:///"}, "name a file"),
        ({"store": "sqlite:///directory/"}, "name a file"),
        ({"store": "sqlite:///cache\0.db"}, "name a file"),
        ({"store": "sqlite:///cache.db", "store_password_env": "HOME"}, "only a Redis store"),
        ({"store": "sqlite:///cache.db?mode=ro"}, "takes no options"),
        ({"store": "sqlite:///~no-such-user/cache.db"}, "no home directory"),
        ({"store": "redis://127.0.0.1:hunter2"}, "has the form"),
        ({"store": "redis://127.0.0.1/zero"}, "has the form"),
        ({"store": "redis://127.0.0.1:1,127.0.0.1:2"}, "has the form"),
        ({"store": "redis+cluster://127.0.0.1/1"}, "has the form redis.cluster"),
        ({"store": "redis+sentinel://127.0.0.1"}, "has the form redis.sentinel"),
        ({"store": "redis+sentinel://:hunter2@127.0.0.1,[::1]:1/main"}, "store_password_env"),
        ({"store": "redis://:hunter2@127.0.0.1"}, "store_password_env"),
        ({"store": "rediss://127.0.0.1?password=hunter2"}, "only these"),
        ({"store": "rediss://127.0.0.1?ssl_cert_reqs=none"}, "only these"),
        ({"store": "redis://127.0.0.1", "store_password_env": "NO_SUCH_PASSWORD"}, "is not set"),
        ({"store_password_env": "HOME"}, "only a Redis store"),
    ],
)
async def test_invalid_store_url_raises_without_revealing_password(new_guard, settings, message):
    with pytest.raises(PolicyError, match=message) as error:
        new_guard(**settings)
    assert "hunter2" not in str(error.value)


async def test_redis_store_without_extra_raises_policy_error(new_guard, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(PolicyError, match="store: this needs the 'redis' extra"):
        new_guard(store="redis://127.0.0.1")


def test_open_store_with_path_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="begins with redis://"):
        open_store(tmp_path / "cache.db")
