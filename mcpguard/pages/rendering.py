"""Rendering of `templates/`. Every value is HTML-escaped."""

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

lazy import jinja2

# With `no-referrer`, a browser would post a form with `Origin: null`.
PRIVATE_HEADERS = frozendict({"cache-control": "no-store", "referrer-policy": "same-origin"})
"""The headers of every page and redirect of a login."""


class Link(NamedTuple):
    """A link that is styled as a button. The caller must have validated `url`."""

    label: str
    url: str


class Button(NamedTuple):
    """A button that posts `fields` as a form to `url`."""

    label: str
    url: str
    fields: Mapping[str, str]


def render_message_page(
    title: str,
    message: str,
    *,
    outcome: Literal["success", "notice", "error"],
    next_step: str | None = None,
    details: Mapping[str, str | None] = frozendict(),
    actions: Sequence[Link | Button] = (),
    error_code: str | None = None,
) -> str:
    """Return the HTML of a page that reports the outcome of a login. Send it with `get_page_headers()`.

    Args:
        title: The heading.
        message: What happened.
        outcome: Selects the icon.
        next_step: What the user should do next.
        details: Labelled values, such as the account and the server. Empty values are omitted.
        actions: The links and buttons. The first one is emphasized.
        error_code: A code that the user can quote to the operator.
    """
    return render_template(
        "message.html",
        title=title,
        message=message,
        outcome=outcome,
        next_step=next_step,
        details={label: value for label, value in details.items() if value},
        actions=actions,
        error_code=error_code,
    )


def render_template(template_name: str, **variables: object) -> str:
    """Return the HTML of the template `template_name` with `variables`."""
    return _get_environment().get_template(template_name).render(variables)


@functools.cache
def get_page_headers() -> frozendict[str, str]:
    """Return the response headers of a page, including `Content-Type` and `Content-Security-Policy`."""
    stylesheet_hash = base64.b64encode(hashlib.sha256(render_template("style.css").encode()).digest()).decode()
    # `form-action` is omitted: browsers also apply it to redirects, and a provider's redirect targets are unknown.
    policy = f"default-src 'none'; style-src 'sha256-{stylesheet_hash}'; base-uri 'none'; frame-ancestors 'none'"
    return PRIVATE_HEADERS | {
        "content-type": "text/html; charset=utf-8",
        "content-security-policy": policy,
        "x-frame-options": "DENY",
        "x-content-type-options": "nosniff",
    }


@functools.cache
def _get_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("mcpguard.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
