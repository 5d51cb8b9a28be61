"""Parsing of `WWW-Authenticate` (RFC 9110 §11.6.1), which may contain several challenges."""

import re

type ParsedChallenges = dict[str, dict[str, str]]

MAX_HEADER_SIZE = 16 * 1024

# A scheme, or a parameter with a quoted or unquoted value. Some servers do not quote URLs.
_ITEM_PATTERN = re.compile(r'([^\s,="]+)(?:\s*(=)\s*(?:"((?:[^"\\]|\\.)*+)"|([^\s,"]*)))?')


def parse_challenges(header: str) -> ParsedChallenges:
    """Return each scheme's parameters, with lower-case schemes and names. The first of any duplicates is used."""
    challenges: ParsedChallenges = {}
    parameters: dict[str, str] = {}
    for name, equals, quoted_value, unquoted_value in _ITEM_PATTERN.findall(header[:MAX_HEADER_SIZE]):
        if equals:
            parameters.setdefault(name.lower(), unquoted_value or re.sub(r"\\(.)", r"\1", quoted_value))
        else:
            parameters = {}
            challenges.setdefault(name.lower(), parameters)
    return challenges
