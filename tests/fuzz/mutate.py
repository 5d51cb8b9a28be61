"""`python -m tests.fuzz.mutate TARGET SECONDS` fuzzes one of the targets.

It mutates the target's corpus, and adds each input that takes a new branch in mcpguard. SECONDS is CPU time.
"""

import os
import random
import re
import sys
import time
import traceback
from pathlib import Path

import mcpguard
from tests.fuzz.targets import CORPUS, TARGETS

MAX_INPUT_SIZE = 4096
MAX_SECONDS_PER_INPUT = 2
DICTIONARY = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"#$%&'()*+,-./:;=?@[\\]{}\xff"),
    *(b"..", b"//", b"\r\n", b"%2e", b"%2f", b"%25", b"\\\\", b'\\"', b"\\u0000", b"\\ud83d", b"\\uDE00", b"\\u0061"),
    *(b"null", b"true", b"0", b"-1", b"1.0", b"1e999", b"9" * 30, b'""', b"[]", b"{}", b"[" * 300),
    *(character.encode() for character in "\x85\xdf\u0130\u0661\u2028\u2100\ufeff\uff0e\uff0f\U0001f600"),
]
_TOKEN = re.compile(rb'"[^"]*"|\w+|\W')


def mutate_input(data, corpus):
    """Return `data` after a few insertions, deletions and replacements of bytes or tokens."""
    for _ in range(random.choice((1, 1, 1, 2, 2, 3, 6))):
        parts = _TOKEN.findall(data) if random.random() < 0.6 else [bytes([byte]) for byte in data]
        start = random.randint(0, len(parts))
        other_tokens = _TOKEN.findall(random.choice(corpus))
        offset = random.randint(0, len(other_tokens))
        fragment = b"".join(other_tokens[offset : offset + random.choice((1, 1, 2, 4, 8, 30))])
        replacement = random.choice((b"", random.randbytes(1), fragment, fragment, *random.sample(DICTIONARY, 2)))
        parts[start : start + random.choice((0, 0, 1, 1, 1, 3))] = [replacement]
        data = b"".join(parts)
    return data[:MAX_INPUT_SIZE]


def monitor_branches():
    """Return a list that grows whenever mcpguard takes a branch for the first time."""
    branches, package_directory = [], f"{Path(mcpguard.__file__).parent}{os.sep}"

    def record_branch(code, source_offset, destination_offset):
        if code.co_filename.startswith(package_directory):
            branches.append((code, source_offset, destination_offset))
        return sys.monitoring.DISABLE

    tool_id, events = sys.monitoring.COVERAGE_ID, sys.monitoring.events
    sys.monitoring.use_tool_id(tool_id, "fuzz")
    for event in events.BRANCH_LEFT, events.BRANCH_RIGHT:
        sys.monitoring.register_callback(tool_id, event, record_branch)
    sys.monitoring.set_events(tool_id, events.BRANCH_LEFT | events.BRANCH_RIGHT)
    return branches


def fuzz_target(target, seconds):
    """Return the execution count, and the shortest failing input and its error for each failing call stack."""
    corpus, branches, failures = list(CORPUS[target]), monitor_branches(), {}
    for seed in corpus:
        target(seed)
    execution_count, deadline = 0, time.process_time() + seconds
    while (started_at := time.process_time()) < deadline:
        data, branch_count = mutate_input(random.choice(corpus), corpus), len(branches)
        execution_count += 1
        try:
            target(data)
            assert time.process_time() - started_at < MAX_SECONDS_PER_INPUT, "the input is too slow"
        except Exception as error:
            stack = tuple(line_number for _, line_number in traceback.walk_tb(error.__traceback__))[:10]
            if stack not in failures or len(data) < len(failures[stack][0]):
                failures[stack] = data, error
        else:
            if len(branches) > branch_count:
                corpus.append(data)
    return execution_count, list(failures.values())


if __name__ == "__main__":
    name, seconds = sys.argv[1:]
    execution_count, failures = fuzz_target(TARGETS[name], float(seconds))
    for data, error in failures:
        print(repr(data), "".join(traceback.format_exception(error, limit=-2, chain=False)), sep="\n")
    print(f"{name}: {execution_count} executions, {len(failures)} failures")
    sys.exit(bool(failures))
