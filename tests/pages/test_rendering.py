import pytest
from markupsafe import escape

from mcpguard.pages import Button, Link, render_message_page

MARKUP = '"><img src=x>{{ 7 * 7 }}'


@pytest.mark.parametrize(
    "options",
    [
        {"title": MARKUP},
        {"message": MARKUP},
        {"next_step": MARKUP},
        {"error_code": MARKUP},
        {"details": {MARKUP: MARKUP}},
        {"actions": [Link(MARKUP, MARKUP)]},
        {"actions": [Button(MARKUP, MARKUP, {MARKUP: MARKUP})]},
    ],
)
def test_message_page_markup_in_any_value_is_escaped(options):
    page = render_message_page(**{"title": "Title", "message": "Message", "outcome": "error"} | options)
    assert escape(MARKUP) in page and "<img" not in page


def test_message_page_empty_detail_is_omitted():
    page = render_message_page("Title", "Message", outcome="success", details={"Account": None, "Server": "orders"})
    assert "Account" not in page and "orders" in page
