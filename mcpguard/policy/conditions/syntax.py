"""Static analysis of the tokens of a CEL expression. The library does not expose its syntax tree."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..base import format_suggestion

MAX_LOOP_DEPTH = 2

_LOOP_MACROS = ("all", "exists", "exists_one", "existsOne", "filter", "map")
_TOKEN = re.compile(
    r"""//[^\n]* | [bB]?[rR](?P<raw>'''|\"\"\"|'|").*?(?P=raw)
    | [bB]?(?P<quote>'''|\"\"\"|'|")(?:\\.|[^\\])*?(?P=quote) | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_UNESCAPED_STRING = re.compile(r"""(['"])([^'"\\]*)\1""")


class Signature(NamedTuple):
    """One form in which a function can be called."""

    has_receiver: bool
    argument_count: int

    def format_call(self, name: str) -> str:
        return f"{'value.' if self.has_receiver else ''}{name}({', '.join(['argument'] * self.argument_count)})"


def tokenize(source: str) -> list[re.Match[str]]:
    """Return the tokens of `source`, without comments."""
    return [match for match in _TOKEN.finditer(source) if not match[0].startswith("//")]


def find_closing_parenthesis(tokens: list[str], opening_index: int) -> int:
    """Return the index of the parenthesis that closes the one at `opening_index`."""
    depth = 0
    for index in range(opening_index, len(tokens)):
        depth += (tokens[index] == "(") - (tokens[index] == ")")
        if depth == 0:
            return index
    raise ValueError("a parenthesis is not closed")


def validate_calls(tokens: list[str], signatures: Mapping[str, tuple[Signature, ...]]) -> None:
    """Raise ValueError if a call matches none of its function's `signatures`. The library checks only at run time."""
    for index, name in enumerate(tokens):
        if name not in signatures or tokens[index + 1 : index + 2] != ["("]:
            continue
        argument_tokens = tokens[index + 2 : find_closing_parenthesis(tokens, index + 1)]
        argument_count, depth = int(bool(argument_tokens)), 0
        for token in argument_tokens:
            depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            argument_count += token == "," and depth == 0
        if Signature(tokens[index - 1] == ".", argument_count) not in signatures[name]:
            usages = " or ".join(signature.format_call(name) for signature in signatures[name])
            raise ValueError(f"{name} has the wrong receiver or number of arguments; write {usages}")


def validate_names(
    category: str, names: Iterable[str], known_names: tuple[str, ...], unsuggested_names: tuple[str, ...] = ()
) -> None:
    """Raise ValueError, with a suggestion from `known_names`, if any of `names` is unknown."""
    for name in names:
        if name not in known_names and name not in unsuggested_names:
            raise ValueError(f"unknown {category} {name!r}. {format_suggestion(name, known_names)}")


def analyze_loops(tokens: list[str], variables: tuple[str, ...]) -> tuple[list[str], int]:
    """Return the loop variables and the maximum loop nesting depth."""
    loop_variables: list[str] = []
    depth = 0
    is_loop_stack: list[bool] = []  # One item for each open parenthesis.
    for index, token in enumerate(tokens):
        if token == ")":
            is_loop_stack.pop()
        elif token == "(":
            is_loop = index > 1 and tokens[index - 2] == "." and tokens[index - 1] in _LOOP_MACROS
            is_loop_stack.append(is_loop)
            if is_loop:
                loop_variables += tokens[index + 1 : index + 2]
            depth = max(depth, sum(is_loop_stack))
    if depth > MAX_LOOP_DEPTH:
        raise ValueError(f"loops may be nested at most {MAX_LOOP_DEPTH} deep, got {depth}")
    if shadowed := set(loop_variables) & set(variables):
        raise ValueError(f"a loop variable shadows {min(shadowed)!r}; rename it")
    return loop_variables, depth


def find_fields(tokens: list[str], variable: str) -> frozenset[str] | None:
    """Return the fields in `variable.field` and `variable['field']`, or None if `variable` has any other use."""
    fields = set()
    for index, token in enumerate(tokens):
        if token != variable or tokens[index - 1 : index] == ["."]:
            continue
        operator, key, next_token = [*tokens[index + 1 : index + 4], "", "", ""][:3]
        is_field = (operator == "." and next_token != "(") or (operator == "[" and next_token == "]")
        field = parse_key(key, operator) if is_field else None
        if field is None:
            return None
        fields.add(field)
    return frozenset(fields)


def parse_key(token: str, previous_token: str) -> str | None:
    """Return the key that `token` denotes, if it follows a dot or is a string literal without escapes."""
    if previous_token == ".":
        return token
    string = _UNESCAPED_STRING.fullmatch(token)
    return string[2] if string else None
