"""The program that tests one solution, inside the sandbox.

It reads a job from standard input, and reports on standard error, a line at a time: "ready" before any of the solution
runs, "base" once the original HumanEval's inputs have passed, and last the verdict.
"""

import __future__

import ast
import contextlib
import copy
import itertools
import json
import os
import random
import resource
import sys
import types
from collections.abc import Callable
from typing import Any


def statements(code: str) -> list[ast.stmt]:
    """Those before the first that has a syntax error, since a reply may be cut off or go on in prose."""
    lines = code.split("\n")
    while True:
        try:
            return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            starts = [at for at, line in enumerate(lines[: error.lineno or 1]) if line[:1].strip() not in ("", "#")]
            del lines[max(starts, default=0) :]


def define(task: dict[str, Any], blocks: list[str]) -> Callable[..., Any]:
    names = vars(sys.modules.setdefault("solution", types.ModuleType("solution")))  # Dataclasses look it up.
    flags = 0
    exec(task["prompt"], names)  # Its imports and helpers.
    del names[task["entry_point"]]
    for statement in itertools.chain(*map(statements, blocks)):
        with contextlib.suppress(Exception, SystemExit):  # An example that fails is not the function's fault.
            code = compile(ast.Module([statement], []), "solution", "exec", flags)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            exec(code, names)
    function: Callable[..., Any] = names[task["entry_point"]]
    return function


def close(got: Any, expected: Any, tolerance: float) -> bool:
    """EvalPlus's rule: equality, or for floats and sequences of them a distance of `tolerance`."""
    if got == expected:
        return True
    if isinstance(expected, list | tuple) and all(isinstance(item, float) for item in expected):
        alike = type(got) is type(expected) and len(got) == len(expected)
        return alike and all(close(one, other, tolerance) for one, other in zip(got, expected, strict=True))
    if not isinstance(got, int | float) or not (isinstance(expected, float) or tolerance > 0):
        return False
    return bool(abs(got - expected) <= (tolerance or 1e-6) + 1e-7 * abs(expected))


def test_inputs(task: dict[str, Any], solution: Callable[..., Any], truth: dict[str, Any], group: str) -> None:
    for arguments in task[group]:
        got = solution(*copy.deepcopy(arguments))
        expected = truth[task["entry_point"]](*copy.deepcopy(arguments))
        if task["entry_point"] != "find_zero":
            assert close(got, expected, task["atol"])
        elif abs(truth["poly"](*arguments, expected)) <= task["atol"]:  # Since Python 3.12's `sum`, it misses a few.
            assert abs(truth["poly"](*arguments, got)) <= task["atol"]  # Any root will do.


def judge(task: dict[str, Any], blocks: list[str], report: Callable[[str], object]) -> str:
    truth: dict[str, Any] = {}
    exec(task["prompt"] + task["canonical_solution"] + ("" if "plus_input" in task else "\n" + task["test"]), truth)
    report("ready")
    random.seed(0)
    try:
        solution = define(task, blocks)
    except (KeyError, ValueError, RecursionError, MemoryError):
        return "no function"
    try:
        if "plus_input" in task:
            test_inputs(task, solution, truth, "base_input")
            report("base")
            test_inputs(task, solution, truth, "plus_input")
        else:
            truth["check"](solution)
    except AssertionError:
        return "wrong answer"
    except MemoryError:
        return "out of memory"
    except BaseException as error:
        return f"raised {type(error).__name__}"
    return "pass"


def main() -> None:
    job = json.load(sys.stdin)
    sys.path += job["site"]
    limits = {resource.RLIMIT_CPU: job["seconds"], resource.RLIMIT_AS: job["megabytes"] << 20}
    limits |= {resource.RLIMIT_FSIZE: 0, resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 64}
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))
    channel = os.dup(2)
    os.dup2(1, 2)  # What the solution prints is discarded.

    def report(line: str) -> None:
        os.write(channel, line.encode(errors="replace") + b"\n")

    try:
        report(judge(job["task"], job["blocks"], report))
    except Exception as error:
        report(f"the task's own code raised {error!r}")
    os._exit(0)


if __name__ == "__main__":
    main()
