"""A fake `$BROWSER` that approves every client and logs in to the development issuer as alice."""

import re
import sys

import httpx2

FORM_VALUES = {"decision": "allow", "code": "alice"}


def browse(url):
    with httpx2.Client(follow_redirects=True, verify=False, trust_env=False, timeout=30) as browser:
        page = browser.get(url)
        while form := re.search(r'<form[^>]* action="([^"]+)"', page.text):
            fields = dict(re.findall(r'type="hidden" name="([^"]+)" value="([^"]+)"', page.text))
            fields |= {name: value for name, value in FORM_VALUES.items() if f'name="{name}"' in page.text}
            is_post = 'method="post"' in page.text
            page = browser.post(form[1], data=fields) if is_post else browser.get(form[1], params=fields)


if __name__ == "__main__":
    browse(sys.argv[1])
