"""Iteration over the pages of a list result ("Pagination" in the MCP specification)."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any


class TooManyPages(Exception):
    """A list still had a `nextCursor` after the maximum number of pages."""


async def iter_pages[Page](
    fetch_page: Callable[[dict[str, Any]], Awaitable[Page]],
    params: dict[str, Any],
    get_cursor: Callable[[Page], object],
    max_pages: int,
) -> AsyncGenerator[Page]:
    """Yield the result of `fetch_page` for `params`, and then for each cursor until `get_cursor` returns None.

    An empty string is a valid cursor. Raise `TooManyPages` instead of fetching more than `max_pages` pages.
    """
    for _ in range(max_pages):
        page = await fetch_page(params)
        cursor = get_cursor(page)
        yield page
        if cursor is None:
            return
        params = params | {"cursor": cursor}
    raise TooManyPages(f"more than {max_pages} pages")
