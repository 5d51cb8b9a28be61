"""Generate mutants that each remove one check from a source file."""

import ast
import collections
import re
from dataclasses import dataclass
from pathlib import Path

# The source is parsed, not imported: the process that forks the test runs must not import mcpguard.
_ERRORS_MODULE = ast.parse((Path(__file__).parents[2] / "mcpguard/wire/errors.py").read_text())
_ERROR_CLASSES = [node.name for node in _ERRORS_MODULE.body if isinstance(node, ast.ClassDef)]
_REJECTING_RETURN = re.compile(rf"return (False$|.*((?i:error|reject|deny|denial)|\b({'|'.join(_ERROR_CLASSES)})\())")


@dataclass
class Mutant:
    path: Path
    name: str
    source: str
    lines: list[int]  # Tests that cover these lines are run, starting with those of the first.


def iter_mutants(path):
    source, name_counts = path.read_text(), collections.Counter()

    def create_mutant(function, change, node, text, lines):
        source_lines = source.encode().splitlines(keepends=True)
        before = b"".join(source_lines[: node.lineno - 1]) + source_lines[node.lineno - 1][: node.col_offset]
        after = source_lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(source_lines[node.end_lineno :])
        name_counts[name := f"{path}:{function}: {change}"] += 1
        return Mutant(path, f"{name} #{name_counts[name]}", before.decode() + text + after.decode(), lines)

    for function, node in _iter_nodes(ast.parse(source)):
        if isinstance(node, ast.Raise):
            yield create_mutant(function, ast.unparse(node), node, "pass", [node.lineno])
        elif isinstance(node, ast.If) and _is_rejection(node.body[-1]):
            for bool_op, is_relaxation in _iter_bool_ops(node.test):
                # If the mutant rejects less, only a test that reaches the rejection can detect it.
                lines = [node.body[-1].lineno] if is_relaxation else [node.body[-1].lineno, node.lineno]
                for operand in bool_op.values:
                    rest = ast.BoolOp(bool_op.op, [value for value in bool_op.values if value is not operand])
                    change = f"`{ast.unparse(operand)}` in `{ast.unparse(node.test)}`"
                    yield create_mutant(function, change, bool_op, f"({ast.unparse(rest)})", lines)


def _iter_nodes(node, function=""):
    for child in ast.iter_child_nodes(node):
        yield function, child
        yield from _iter_nodes(
            child, child.name if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) else function
        )


def _is_rejection(statement):
    """Return whether `statement` raises, returns False, or returns an expression that names an error."""
    return isinstance(statement, ast.Raise) or bool(_REJECTING_RETURN.match(ast.unparse(statement)))


def _iter_bool_ops(test, positive=True):
    """Yield each `and` or `or` in `test`, and whether removing an operand makes `test` true less often."""
    if isinstance(test, ast.BoolOp):
        yield test, isinstance(test.op, ast.Or) == positive
    negates = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
    for child in ast.iter_child_nodes(test):
        yield from _iter_bool_ops(child, positive != negates)
