"""The CEL functions that mcpguard adds or replaces.

The library cannot override a built-in function, and logs every exception that a Python function raises. A call such as
`text.matches(pattern)` is therefore rewritten to `text._call_0(pattern)._matches`. The Python function returns a map,
and omits the key if it has no result. That causes an ordinary CEL error, which `!` cannot turn into `true`.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

lazy import cel

from ..._utils.offload import BudgetExceeded
from ..._utils.regex import Regex
from .predicates import (
    contains_directory,
    ends_with,
    has_absolute_directory,
    has_parent_segment,
    is_partial_domain,
    is_within,
    starts_with,
)
from .syntax import find_closing_parenthesis

FAILURE_REASONS = {
    "_contains": "passed contains a non-string, or a path with a `..` segment",
    "_endsWith": "passed endsWith a non-string, or an email address that matches only part of a domain label",
    "_matches": "passed matches a non-string, or a path with a `..` segment",
    "_startsWith": "passed startsWith a non-string, or an ambiguous path or URL, such as one with a `..` segment",
    "_within": "passed within a non-string, or an ambiguous path or URL, such as one with a `..` segment",
}
"""The failure reason for each result key."""

_Predicate = Callable[[str, str], bool | None]

_ASCII_CLASSES = {r"\w": "[[:word:]]", r"\W": "[[:^word:]]", r"\d": "[[:digit:]]", r"\D": "[[:^digit:]]"}
_PATH_PATTERN = re.compile(r"(?:\^|\\A).*(?:/|\\\\)", re.DOTALL)
_EMAIL_RECEIVER = re.compile(r"(?i)(?:e?mail|upn|preferred_username|unique_name)(?:['\"]\])?(?:\.lowerAscii\(\))?\.$")


def rewrite_calls(source: str, token_matches: list[re.Match[str]]) -> tuple[str, dict[str, Callable[..., Any]]]:
    """Return `source` with its calls redirected, and the Python functions that the result needs.

    Raises:
        ValueError: A call is malformed, or tests the domain of an email address without a delimiter.
    """
    tokens = [match[0] for match in token_matches]
    functions: dict[str, Callable[..., Any]] = {"lowerAscii": _lower_ascii} if "lowerAscii" in tokens else {}
    rewritten_tokens = tokens.copy()
    for index, name in enumerate(tokens):
        if name not in ("contains", "endsWith", "matches", "startsWith", "within") or tokens[index + 1 :][:1] != ["("]:
            continue
        closing_index = find_closing_parenthesis(tokens, index + 1)
        literal = _parse_string_literal(tokens[index + 2 : closing_index])
        if name == "matches" and (tokens[index - 1] != "." or literal is None):
            raise ValueError("write text.matches('pattern') with a literal pattern, so that no client can control it")
        if tokens[index - 1] != "." or closing_index == index + 2:
            raise ValueError(f"write text.{name}('value')")
        if literal is not None and _EMAIL_RECEIVER.search("".join(tokens[:index])):
            _validate_email_test(name, literal)
        if predicate := _choose_predicate(name, literal, reads_arguments="args" in tokens):
            rewritten_tokens[index] = f"_call_{index}"
            rewritten_tokens[closing_index] = f")._{name}"
            functions[f"_call_{index}"] = functools.partial(_call_predicate, predicate, f"_{name}")
    for match, token in reversed(list(zip(token_matches, rewritten_tokens, strict=True))):
        source = source[: match.start()] + token + source[match.end() :]
    return source, functions


def _parse_string_literal(tokens: list[str]) -> str | bytes | None:
    is_literal = len(tokens) == 1 and tokens[0].endswith(("'", '"'))
    return cel.evaluate(tokens[0]) if is_literal else None


def _validate_email_test(name: str, literal: str | bytes) -> None:
    if type(literal) is not str:
        return
    domain = literal.rpartition("@")[2].lstrip(".")
    if name == "endsWith" and is_partial_domain(literal):
        bypass = f"user@not{literal}"
    elif name == "contains" and "." in literal.rpartition("@")[2].strip("."):
        bypass = f"user@{literal.lstrip('@')}.example.org"
    elif name == "matches" and (match := _find_pattern_bypass(literal)):
        domain, bypass = match
    else:
        return
    raise ValueError(f"{name}({literal!r}) also matches other domains, as in {bypass}. Write endsWith('@{domain}')")


def _find_pattern_bypass(pattern: str) -> tuple[str, str] | None:
    """Return a domain that `pattern` names, and an address in another domain that it also matches."""
    is_match = _compile_matches(pattern, reads_arguments=False)
    for domain in re.findall(r"[\w-]+(?:\.[\w-]+)+", pattern.replace(r"\.", ".")):
        for address in f"user@not{domain}", f"user@{domain}.example.org":
            if is_match(f"user@{domain}", pattern) and is_match(address, pattern):
                return domain, address
    return None


def _choose_predicate(name: str, literal: str | bytes | None, *, reads_arguments: bool) -> _Predicate | None:
    """Return the replacement for a call of `name`, or None if the built-in function is sufficient."""
    match name:
        case "matches":
            return _compile_matches(literal, reads_arguments=reads_arguments)
        case "within":
            return is_within
        case "startsWith" if reads_arguments:
            return starts_with
        case "contains" if reads_arguments and type(literal) is str and has_absolute_directory(literal):
            return contains_directory
        case "endsWith" if type(literal) is not str or is_partial_domain(literal):
            return ends_with
    return None


def _compile_matches(pattern: Any, *, reads_arguments: bool) -> _Predicate:
    try:
        # CEL defines `\w` and `\d` as ASCII classes, whereas the engine's cover all of Unicode.
        regex = Regex(re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), pattern))
    except ValueError, TypeError:
        raise ValueError(f"{pattern!r} is not a valid regular expression") from None
    tests_path = reads_arguments and (_PATH_PATTERN.search(pattern) is not None or has_absolute_directory(pattern))
    return lambda text, _: None if tests_path and has_parent_segment(text) else regex.is_match(text)


def _call_predicate(predicate: _Predicate, result_key: str, *operands: Any) -> dict[str, bool]:
    if len(operands) != 2 or type(operands[0]) is not str or type(operands[1]) is not str:
        return {}
    try:
        result = predicate(*operands)
    except BudgetExceeded:
        return {}
    return {} if result is None else {result_key: result}


def _lower_ascii(text: str) -> str:
    return text.encode().lower().decode()
