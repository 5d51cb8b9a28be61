"""Import of the `MODULE:APP` argument, with validation so that common mistakes fail at startup."""

import inspect
import sys
from typing import Any

from starlette.types import ASGIApp
from uvicorn.importer import ImportFromStringError, import_from_string

from ...guard import Guard


def import_app(import_path: str, *, is_factory: bool) -> ASGIApp:
    """Return the app at `import_path`, or the result of calling that object if `is_factory` is true.

    Raises:
        ImportFromStringError: The object is missing, is not an ASGI app or a factory as declared, or is a `Guard`.
    """
    sys.path.insert(0, ".")
    imported = import_from_string(import_path)
    if is_factory and not _accepts_arguments(imported, 0):
        raise ImportFromStringError(f"{import_path} is not a function without parameters. Omit --factory.")
    app: ASGIApp = imported() if is_factory else imported
    if isinstance(app, Guard):
        raise ImportFromStringError(f"{import_path} is already a Guard. Pass its inner app, or run it with uvicorn.")
    if not _accepts_arguments(app, 3):
        if _accepts_arguments(app, 0):
            hint = "Add --factory."
        else:
            hint = "With the MCP SDK, pass the result of `server.streamable_http_app()`; with FastMCP, `http_app()`."
        raise ImportFromStringError(f"{import_path} is not an ASGI app. {hint}")
    return app


def _accepts_arguments(function: Any, argument_count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * argument_count)
    except TypeError:
        return False
    except ValueError:  # A callable from an extension module may have no signature.
        pass
    return True
