"""Classify a browser's requests, and determine the page to return to after a login."""

from urllib.parse import quote

from starlette.requests import Request

from ...oauth.urls import get_origin

MAX_RETURN_PATH_LENGTH = 1500
"""The limit keeps the sealed login cookie below the 4096 bytes that browsers accept."""


def is_navigation(request: Request) -> bool:
    """Return False if a script sent `request`, so that the browser would not show a redirect's target."""
    headers = request.headers
    if "sec-fetch-mode" in headers:
        return headers["sec-fetch-mode"] == "navigate"
    accept = headers.get("accept", "")
    return "x-requested-with" not in headers and ("text/html" in accept or "application/json" not in accept)


def is_return_path(path: str) -> bool:
    """Return whether `path` is an absolute path with an optional query, which no browser resolves to another host."""
    is_plain = path.isascii() and path.isprintable() and "\\" not in path and len(path) <= MAX_RETURN_PATH_LENGTH
    return is_plain and path.startswith("/") and not path.startswith("//")


def get_return_path(request: Request, app_url: str, *, is_repeatable: bool) -> str | None:
    """Return the path of the page that the user requested, or that sent `request` from the origin of `app_url`.

    `is_repeatable` is false if `request` would start another login when it is repeated.
    """
    if is_repeatable and request.method == "GET" and is_navigation(request):
        root_path, path = request.scope.get("root_path", ""), request.scope["path"]
        path = quote(path if path.startswith(root_path) else root_path + path, "/:@!$&'()*+,;=", errors="replace")
        if query := request.scope["query_string"].decode("latin-1"):
            path += f"?{query}"
    else:
        path = request.headers.get("referer", "").removeprefix(get_origin(app_url))
    return path if is_return_path(path) else None


def get_root_path(request: Request) -> str:
    """Return the path of the app's root."""
    path = f"{quote(request.scope.get('root_path', '').rstrip('/'))}/"
    return path if is_return_path(path) else "/"
