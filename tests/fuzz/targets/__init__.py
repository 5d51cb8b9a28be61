"""Invariants that each parser must satisfy for any input. Only the exceptions that a target catches are allowed.

Each module's `CORPUS` has the seed inputs of its targets, and every input with which a fuzzer has found a bug.
"""

from tests.fuzz.targets import policies, requests, transports

CORPUS = requests.CORPUS | policies.CORPUS | transports.CORPUS
TARGETS = {target.__name__.removeprefix("check_"): target for target in CORPUS}
