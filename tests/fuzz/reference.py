"""The JSON parser that targets compare mcpguard's parsers with."""

import json


def load_json(data, **options):
    """Parse the UTF-8 bytes `data` as RFC 8259 defines it. Floats keep their text, so that rounding is detected."""

    def reject_constant(name):
        raise ValueError(f"{name} is not JSON")

    return json.loads(data.decode(), parse_float=str.encode, parse_constant=reject_constant, **options)
