import weakref

import pytest

from mcpguard._utils.memoize import MAX_CACHE_BYTES, memoize_bounded


class Result:
    def __init__(self, target_type, name):
        self.name = name


def test_memoize_bounded_repeated_arguments_return_cached_result():
    get_result = memoize_bounded(Result)
    assert get_result("tools", "a") is get_result("tools", "a")
    assert get_result("tools", "a") is not get_result("prompts", "a")


def test_memoize_bounded_oversized_arguments_are_not_cached():
    get_result, name = memoize_bounded(Result), "a" * 100_000
    assert get_result("tools", name).name == name
    assert get_result("tools", name) is not get_result("tools", name)


def test_memoize_bounded_many_arguments_stay_within_byte_limit():
    get_result, retained = memoize_bounded(Result), weakref.WeakSet()
    for number in range(3000):
        result = get_result("tools", f"{number:8000}")
        assert result.name == f"{number:8000}"
        retained.add(result)
    del result
    assert 0 < len(retained) * 8000 <= MAX_CACHE_BYTES


def test_memoize_bounded_exception_is_not_cached():
    results = []
    get_result = memoize_bounded(lambda name: results[0])
    with pytest.raises(IndexError):
        get_result("a")
    results.append(1)
    assert get_result("a") == 1
