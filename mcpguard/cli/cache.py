"""The `mcpguard cache` commands."""

import json
import time
from contextlib import aclosing

import click
import httpx2

from ..client import CachingTransport
from ..client.caching.transport import CachedResult
from ..client.persistent_cache import get_default_cache_path, get_default_cache_url
from ..stores import StoreError
from .client_options import run_coroutine, validate_url_parameter
from .connect.snapshot import delete_snapshots
from .terminal import escape_line

_url_argument = click.argument("url", required=False, callback=validate_url_parameter)


@click.group()
def cache() -> None:
    """List and erase the results that the client has cached."""


@cache.command("list")
@_url_argument
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def list_results(url: str | None, as_json: bool) -> None:
    """List the cached results from the host and port of URL, or all of them."""
    results = sorted(run_coroutine(_load_results(url)))
    if as_json:
        click.echo(json.dumps([result._asdict() for result in results], indent=2))
    else:
        click.echo("\n".join(map(_format_result, results)) or "The cache is empty.")


@cache.command("clear")
@_url_argument
def clear_results(url: str | None) -> None:
    """Erase the cached results from the host and port of URL, or all of them."""
    delete_snapshots(url)
    run_coroutine(_erase_results(url))
    click.echo("Erased the cached results.")


async def _load_results(url: str | None) -> list[CachedResult]:
    if not get_default_cache_path().exists():
        return []
    try:
        async with aclosing(CachingTransport(store=get_default_cache_url())) as transport:
            results = await transport.list_entries()
    except StoreError as error:
        raise click.ClickException(escape_line(f"Cannot read {get_default_cache_path()}: {error}")) from None
    return [result for result in results if url is None or httpx2.URL(result.url).netloc == httpx2.URL(url).netloc]


async def _erase_results(url: str | None) -> None:
    if not get_default_cache_path().exists():
        return
    try:
        async with aclosing(CachingTransport(store=get_default_cache_url())) as transport:
            await transport.clear(url)
    except StoreError as error:
        raise click.ClickException(escape_line(f"Cannot erase {get_default_cache_path()}: {error}")) from None


def _format_result(result: CachedResult) -> str:
    remaining_seconds = result.expires_at - time.time()
    freshness = f"expires in {remaining_seconds:.0f} s" if remaining_seconds > 0 else "expired"
    request = " ".join(filter(None, [result.url, result.method, result.uri])) or "Stored by an earlier version"
    return escape_line(f"{request} ({result.size} bytes, {freshness})")
