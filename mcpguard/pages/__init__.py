"""The HTML pages of a login, for the broker and the client. They contain no scripts and load no other resources."""

from .rendering import PRIVATE_HEADERS, Button, Link, get_page_headers, render_message_page, render_template

__all__ = ["PRIVATE_HEADERS", "Button", "Link", "get_page_headers", "render_message_page", "render_template"]
