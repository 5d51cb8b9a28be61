"""A browser for tests that completes logins over HTTP."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html.parser import HTMLParser

import httpx2

from ..oauth.http import get_ssl_context

MAX_FORMS = 10

_TEXT_INPUT_TYPES = ("text", "email")
_AFFIRMATIVE_LABELS = ("allow", "authorize", "accept", "approve", "continue", "log in", "sign in")


class ScriptedBrowser:
    """Follow a login URL and submit each page's first form, as in `Browser(ScriptedBrowser(user="alice"))`.

    Cookies last between logins. Scripts are not run.

    Args:
        user: The text for a form's first text input, such as the name on the development issuer's page.
        fields: Values for other inputs by name, such as `{"password": "..."}`.
        buttons: The labels of buttons to prefer, such as `["Deny"]`. Otherwise a button such as Allow or Continue is
            used, or else the first one.

    Attributes:
        urls: The login URLs that were opened.
        last_page: The response on which the last login ended, or None.
    """

    def __init__(
        self, user: str | None = None, *, fields: Mapping[str, str] = frozendict(), buttons: Iterable[str] = ()
    ) -> None:
        self.urls: list[str] = []
        self.last_page: httpx2.Response | None = None
        self._user = user
        self._fields = fields
        labels = [buttons] if isinstance(buttons, str) else buttons
        self._labels = [*map(str.casefold, labels), *_AFFIRMATIVE_LABELS]
        self._cookies = httpx2.Cookies().jar

    async def __call__(self, url: str) -> httpx2.Response:
        """Open `url`, and return the first page that has no form.

        Raises:
            RuntimeError: The login has more than `MAX_FORMS` forms, or ended on an error page of the issuer.
            httpx2.HTTPError: A request failed.
        """
        self.urls.append(url)
        redirect_uri = httpx2.URL(url).params.get("redirect_uri")
        async with httpx2.AsyncClient(
            cookies=self._cookies, follow_redirects=True, verify=get_ssl_context(), timeout=30
        ) as http:
            page = await http.get(url, headers={"accept": "text/html"})
            for _ in range(MAX_FORMS):
                self.last_page = page
                if page.is_error and not (redirect_uri and str(page.url).startswith(redirect_uri)):
                    raise RuntimeError(f"The login ended with HTTP {page.status_code} at {page.url.path!r}.")
                form = None if page.is_error else _FormParser.parse_first_form(page.text)
                if form is None:
                    return page
                action, values = page.url.join(form.action), self._fill_form(form)
                page = await (http.post(action, data=values) if form.is_post else http.get(action, params=values))
        raise RuntimeError(f"The login still shows a form at {page.url.path!r} after {MAX_FORMS} submissions.")

    def _fill_form(self, form: _Form) -> dict[str, str]:
        values = dict(form.values)
        if self._user is not None and form.text_inputs:
            values[form.text_inputs[0]] = self._user
        values |= {name: value for name, value in self._fields.items() if name in values}
        preferred = (
            button for label in self._labels for button in form.buttons if button.label.strip().casefold() == label
        )
        button = next(preferred, form.buttons[0] if form.buttons else None)
        return values | ({button.name: button.value} if button and button.name else {})


@dataclass
class _Button:
    name: str
    value: str
    label: str


@dataclass
class _Form:
    action: str
    is_post: bool
    values: dict[str, str] = field(default_factory=dict)
    text_inputs: list[str] = field(default_factory=list)
    buttons: list[_Button] = field(default_factory=list)


class _FormParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self._forms: list[_Form] = []
        self._open_form: _Form | None = None
        self._open_button: _Button | None = None

    @classmethod
    def parse_first_form(cls, html: str) -> _Form | None:
        parser = cls()
        parser.feed(html)
        return next(iter(parser._forms), None)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        if tag == "form":
            self._open_form = _Form(attributes.get("action", ""), attributes.get("method", "").lower() == "post")
            self._forms.append(self._open_form)
        elif self._open_form and tag in ("input", "button"):
            self._add_control(self._open_form, tag, attributes)

    def handle_endtag(self, tag: str) -> None:
        if tag == "form":
            self._open_form = None
        elif tag == "button":
            self._open_button = None

    def handle_data(self, data: str) -> None:
        if self._open_button:
            self._open_button.label += data

    def _add_control(self, form: _Form, tag: str, attributes: dict[str, str]) -> None:
        name, value = attributes.get("name", ""), attributes.get("value", "")
        control_type = attributes.get("type", "submit" if tag == "button" else "text").lower()
        if control_type == "submit":
            form.buttons.append(_Button(name, value, value if tag == "input" else ""))
            self._open_button = form.buttons[-1] if tag == "button" else None
        elif name and (control_type not in ("checkbox", "radio") or "checked" in attributes):
            form.values[name] = value
            if control_type in _TEXT_INPUT_TYPES:
                form.text_inputs.append(name)
