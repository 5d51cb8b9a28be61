"""JSON objects, as text, that are expensive to process and just within the default limits of a request body."""

from mcpguard.middleware.protocol import MAX_JSON_VALUES
from mcpguard.policy.policy import DEFAULT_MAX_BODY

_SIZE = DEFAULT_MAX_BODY - 4096
_VALUE_COUNT = MAX_JSON_VALUES - 200


def _create_member(value):
    return b'{"a":%b}' % value


def _create_array(item, values_per_item=1):
    count = min(_SIZE // (len(item) + 1), _VALUE_COUNT // values_per_item)
    return _create_member(b"[%b]" % b",".join([item] * count))


def _create_string(fragment):
    return _create_member(b'"%b"' % (fragment * (_SIZE // len(fragment))))


def _create_unique_keys(filler):
    count = _VALUE_COUNT // 2
    suffix = filler * ((_SIZE // count - 13) // len(filler))
    return b"{%b}" % b",".join(b'"%08x%b":0' % (index * 2654435761 % 2**32, suffix) for index in range(count))


LARGE_OBJECTS = {
    "unique-keys": lambda: _create_unique_keys(b"k"),
    "nested-unique-keys": lambda: _create_member(_create_unique_keys(b"k")),
    "escaped-keys": lambda: _create_member(_create_unique_keys(b"\\n")),
    "long-key": lambda: b'{"a":0,"%b":0}' % (b"_-" * (_SIZE // 2)),
    "nested-arrays": lambda: _create_array(b"[" * 150 + b"]" * 150, 453),
    "nested-objects": lambda: _create_array(b'{"a":' * 150 + b"0" + b"}" * 150, 453),
    "pairs": lambda: _create_array(b'["a,b,c","d,e,f"]', 3),
    "rows": lambda: _create_array(b'{"id":1,"text":"%b"}' % (b"x" * 100), 5),
    "short-strings": lambda: _create_array(b'"a,b,c,d,e,f,g,h,i,j,k,\\"l"'),
    "long-integers": lambda: _create_array(b"9" * 4299),
    "wide-integers": lambda: _create_array(b"9" * 26),
    "floats": lambda: _create_array(b"2.2250738585072011e-308"),
    "text": lambda: _create_string(b"words "),
    "non-ascii-text": lambda: _create_string("\ufdfa\U0001f600".encode()),
    "backslashes": lambda: _create_string(b"\\\\" * 10 + b'\\",'),
    "quotes": lambda: _create_string(b'\\",'),
    "unicode-escapes": lambda: _create_string(b"\\ud83d\\ude00"),
    "over-value-limit": lambda: _create_member(b"[%b0]" % (b"[]," * (_SIZE // 3))),
    "syntax-error": lambda: _create_unique_keys(b"k")[:-1] + b",}",
}
