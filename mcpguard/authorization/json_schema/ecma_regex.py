"""Translation of JavaScript regular expressions (ECMA-262 §22.2 and Annex B.1.2) to the syntax of `Regex`."""

import re

_WORD = "0-9A-Za-z_"
_SPACE = r"\t-\r\p{Zs}\x{2028}\x{2029}\x{feff}"
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": f"[{_WORD}]", "W": f"[^{_WORD}]", "s": f"[{_SPACE}]", "S": f"[^{_SPACE}]"}
_CONTROL_ESCAPES = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_ASSERTIONS = {"b": r"(?-u:\b)", "B": r"(?-u:\B)"}
# The backtracking engine has no ASCII word boundaries.
_LOOKAROUND_ASSERTIONS = {
    "b": f"(?:(?<=[{_WORD}])(?![{_WORD}])|(?<![{_WORD}])(?=[{_WORD}]))",
    "B": f"(?:(?<=[{_WORD}])(?=[{_WORD}])|(?<![{_WORD}])(?![{_WORD}]))",
}
_ANY_CHARACTER = r"\x{0}-\x{10ffff}"
_SURROGATE_OFFSET = 0x10F800 - 0xD800
"""The engine has no surrogate code points, so the last 2,048 private-use characters represent them."""

_ESCAPE = r"""\\(?: [pP]\{[\w=]+\} | u\{[0-9A-Fa-f]{1,6}\} | u[0-9A-Fa-f]{4} | x[0-9A-Fa-f]{2} | c[A-Za-z]
    | 0[0-7]{0,2} | k<\w+> | . )"""
_CLASS_TOKEN = re.compile(rf"{_ESCAPE} | .", re.VERBOSE | re.DOTALL)
_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*+\] | \{{[0-9]+(?:,[0-9]*)?\}} | {_ESCAPE} | .", re.VERBOSE | re.DOTALL)
_ESCAPED_PAIR = re.compile(r"\\(?:\\|u([dD][89abAB][0-9A-Fa-f]{2})\\u([dD][c-fC-F][0-9A-Fa-f]{2}))")
_ASTRAL_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
BACKTRACKING_SYNTAX = re.compile(r"\(\?<?[=!]|\\[1-9k]")


def translate_pattern(pattern: str, *, uses_code_units: bool = False) -> str:
    """Translate `pattern`. With `uses_code_units`, it has no `u` flag and applies to `convert_to_code_units(text)`."""
    pattern = convert_to_code_units(pattern) if uses_code_units else _ESCAPED_PAIR.sub(_join_surrogates, pattern)
    assertions = _LOOKAROUND_ASSERTIONS if BACKTRACKING_SYNTAX.search(pattern) else _ASSERTIONS
    parts = []
    for token in _TOKEN.findall(pattern):
        if token[0] == "[" and len(token) > 1:
            parts.append(_translate_class(token[1:-1]))
        elif token[0] == "\\" and token[1:] in assertions:
            parts.append(assertions[token[1:]])
        elif token in ("{", "}", "]") or (token[0] == "\\" and not BACKTRACKING_SYNTAX.match(token)):
            parts.append(_translate_atom(token))
        else:
            parts.append(token)
    return "".join(parts)


def convert_to_code_units(text: str) -> str:
    """Replace each character above U+FFFF with two characters that represent its UTF-16 surrogates."""

    def split_character(match: re.Match[str]) -> str:
        high, low = divmod(ord(match[0]) - 0x10000, 0x400)
        return chr(0xD800 + high + _SURROGATE_OFFSET) + chr(0xDC00 + low + _SURROGATE_OFFSET)

    return _ASTRAL_CHARACTER.sub(split_character, text)


def _join_surrogates(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[0]


def _translate_class(body: str) -> str:
    is_negated = body.startswith("^")
    tokens = _CLASS_TOKEN.findall(body.removeprefix("^"))
    if not tokens:
        return f"[{_ANY_CHARACTER}]" if is_negated else f"[^{_ANY_CHARACTER}]"
    atoms = list(map(_translate_atom, tokens))
    parts: list[str] = []
    index = 0
    while index < len(atoms):
        if index + 2 < len(atoms) and tokens[index + 1] == "-":
            start, hyphen, end = atoms[index : index + 3]
            # Next to a class such as `\w`, the hyphen is a literal character.
            is_range = start.startswith(r"\x") and end.startswith(r"\x")
            parts += start, "-" if is_range else hyphen, end
            index += 3
        else:
            parts.append(atoms[index])
            index += 1
    return f"[{'^' * is_negated}{''.join(parts)}]"


def _translate_atom(token: str) -> str:
    r"""Translate a character or an escape. A single character always becomes `\x{...}`."""
    letter, operand = token[1:2], token[2:]
    if not letter:
        code_point = ord(token)
    elif letter in _CLASSES:
        return _CLASSES[letter]
    elif letter in "pP" and operand:
        return token
    elif letter in "ux" and operand:
        code_point = int(operand.strip("{}"), 16)
    elif letter == "c" and operand:
        code_point = ord(operand) % 32
    elif letter == "0":
        code_point = int(token[1:], 8)
    else:
        code_point = _CONTROL_ESCAPES.get(letter, ord(letter))
    return rf"\x{{{code_point + _SURROGATE_OFFSET * (0xD800 <= code_point <= 0xDFFF):x}}}"
