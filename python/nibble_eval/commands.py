"""The command line. The `nibble` program hands these three subcommands of `eval` over."""

import argparse
import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from nibble_eval import Refusal
from nibble_eval.comparison import conclude, measure_floor, pair
from nibble_eval.endpoint import GREEDY, UNOFFICIAL_GREEDY, Endpoint
from nibble_eval.extract import extract_code
from nibble_eval.files import Reply, Run, Task, digest, read_tasks
from nibble_eval.sandbox import Sandbox

Result = TypeVar("Result")


def each(label: str, names: list[str], work: Callable[[str], Result], threads: int) -> Iterator[tuple[str, Result]]:
    """Yields results as they come. The threads are daemons, so a failure or Ctrl-C does not wait for the rest."""
    with ThreadPool(threads) as pool:
        for done, result in enumerate(pool.imap_unordered(lambda name: (name, work(name)), names), 1):
            yield result
            if done == len(names) or sys.stderr.isatty():
                print(f"{label} {done} of {len(names)}", end="\n" if done == len(names) else "\r", file=sys.stderr)


def open_sandbox(options: argparse.Namespace) -> Sandbox:
    sandbox = Sandbox(options.cpu_seconds, options.memory_mb, not options.no_sandbox)
    sandbox.check()
    return sandbox


def grade_run(run: Run, tasks: dict[str, Task], sandbox: Sandbox) -> None:
    def judge(name: str) -> tuple[str, bool]:
        task = tasks[name]
        return sandbox.judge(task, extract_code(run.replies[name].text, task["prompt"], task["entry_point"]))

    run.replies = {name: run.replies[name] for name in tasks if name in run.replies}
    for name, verdict in each("graded", list(run.replies), judge, len(os.sched_getaffinity(0))):
        run.replies[name].verdict, run.replies[name].passes_base = verdict
    run.grading = {"tasks": digest(tasks), "cpu_seconds": sandbox.seconds, "memory_mb": sandbox.megabytes}


def print_grades(run: Run, tasks: dict[str, Task], as_json: bool) -> None:
    replies = run.replies.values()
    counts = {"tasks": len(replies), "passed": sum(reply.passes for reply in replies)}
    if all("plus_input" in task for task in tasks.values()):
        counts["passed_base"] = sum(reply.passes_base for reply in replies)
    counts["cut_off"] = sum(reply.finish_reason == "length" for reply in replies)
    counts["unanswered"] = len(tasks) - len(replies)
    failures = {name: reply.verdict for name, reply in run.replies.items() if not reply.passes}
    if as_json:
        print(json.dumps(counts | {"failures": failures}))
        return
    for name, count in counts.items():
        share = f"  {count / len(replies):.1%}" if name.startswith("passed") else ""
        print(f"{name:<14}{count:>4}{share}")
    for verdict, count in Counter(failures.values()).most_common():
        names = [name for name in failures if failures[name] == verdict]
        print(f"{count} x {verdict!r}: {', '.join(names[:5])}{', ...' * (count > 5)}")


def build_request(options: argparse.Namespace, endpoint: Endpoint) -> dict[str, Any]:
    if fixed := options.extra.keys() & {*GREEDY, *UNOFFICIAL_GREEDY, "messages", "n"}:
        raise Refusal(f"--extra may not set {min(fixed)}: every task gets one greedy answer")
    request = {"model": options.model or endpoint.only_model(), "max_tokens": options.max_tokens} | GREEDY
    if options.no_thinking:
        request["chat_template_kwargs"] = {"enable_thinking": False}
    return request | ({} if options.official_fields else UNOFFICIAL_GREEDY) | dict(options.extra)


def humaneval(options: argparse.Namespace) -> None:
    tasks = read_tasks(options.tasks)
    sandbox = None if options.no_grade else open_sandbox(options)
    endpoint = Endpoint(options.url, options.timeout)
    request = build_request(options, endpoint)
    run = Run.load(options.run) if options.run.exists() else Run(endpoint.url, request)
    if (run.url, run.request) != (endpoint.url, request):
        raise Refusal(f"{options.run} holds a run with another address or other settings; choose another name")
    run.check_prompts(tasks)
    run.save(options.run)
    if run.replies:
        print(f"keeping the {len(run.replies)} replies that {options.run} has already", file=sys.stderr)

    missing = [name for name in list(tasks)[: options.limit] if name not in run.replies]
    for name, reply in each("answered", missing, lambda name: endpoint.solve(tasks[name], request), options.parallel):
        run.replies[name] = reply
        run.save(options.run)
    if sandbox:
        grade_run(run, tasks, sandbox)
        run.save(options.run)
        print_grades(run, tasks, options.json)


def grade(options: argparse.Namespace) -> None:
    tasks = read_tasks(options.tasks)
    if options.run:
        run = Run.load(options.run)
        run.check_prompts(tasks)
        if not run.replies:
            raise Refusal(f"{options.run} has no replies yet")
    else:
        texts = {name: f"```python\n{task['prompt']}{task['canonical_solution']}\n```" for name, task in tasks.items()}
        run = Run("", {}, replies={name: Reply("", text) for name, text in texts.items()})
    grade_run(run, tasks, open_sandbox(options))
    if options.run:
        run.save(options.run)
    print_grades(run, tasks, options.json)


def compare(options: argparse.Namespace) -> None:
    pairing = pair(options.first, options.second)
    floor = measure_floor(options.first, options.second, options.repeat) if options.repeat else None
    better, conclusion = conclude(pairing, floor)
    if options.json:
        print(json.dumps(asdict(pairing) | {"floor": floor and asdict(floor), "better": better}))
        return
    print(f"passed             {pairing.passed[0]} and {pairing.passed[1]} of {pairing.tasks}")
    print(f"identical replies  {pairing.identical_replies}")
    print(f"only the first     {len(pairing.only_first)}", *pairing.only_first)
    print(f"only the second    {len(pairing.only_second)}", *pairing.only_second)
    print(f"exact McNemar p    {pairing.p:.3g}")
    if floor:
        print(f"floor              {floor.discordant} discordant, {floor.identical_replies} identical replies")
    print(conclusion)


def positive(text: str) -> int:
    if not 0 < int(text) <= 1 << 24:
        raise ValueError(text)
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nibble eval")
    commands = parser.add_subparsers(required=True)
    asking = commands.add_parser("humaneval", description="Ask an OpenAI endpoint for solutions, and grade them.")
    grading = commands.add_parser("grade", description="Grade a run's replies again.")
    comparing = commands.add_parser("compare", description="Compare two graded runs, task by task.")
    for command, function in [(asking, humaneval), (grading, grade), (comparing, compare)]:
        command.set_defaults(function=function)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    for command in (asking, grading):
        add = command.add_argument
        add("tasks", type=Path, help="HumanEvalPlus.jsonl or .jsonl.gz")
        add("--cpu-seconds", type=positive, default=30, help="processor time for a task's tests (%(default)s)")
        add("--memory-mb", type=positive, default=2048, help="memory for a task's tests (%(default)s)")
        add("--no-sandbox", action="store_true", help="run generated code with all your rights")

    add = asking.add_argument
    add("run", type=Path, help="the JSON file for replies and verdicts; an unfinished one is continued")
    add("--url", required=True, help="such as http://127.0.0.1:8080/v1; a key comes from OPENAI_API_KEY")
    add("--model", help="by default the only one that the endpoint lists")
    add("--max-tokens", type=positive, default=8192, help="the longest reply, reasoning included (%(default)s)")
    add("--no-thinking", action="store_true", help="ask a reasoning model to answer at once")
    add("--official-fields", action="store_true", help="leave out the repetition penalty, which OpenAI refuses")
    add("--extra", type=json_object, default={}, help="a JSON object of further fields for each request")
    add("--parallel", type=int, choices=range(1, 257), default=1, metavar="N", help="requests at once (%(default)s)")
    add("--timeout", type=positive, default=3600, help="seconds to wait for a reply (%(default)s)")
    add("--limit", type=positive, help="take only the first so many tasks")
    add("--no-grade", action="store_true", help="only store the replies")
    grading.add_argument("run", type=Path, nargs="?", help="without it, the tasks' own solutions are graded")
    comparing.add_argument("first", type=Path)
    comparing.add_argument("second", type=Path)
    comparing.add_argument("--repeat", type=Path, help="another run with the first one's model, to show the floor")
    return parser


def main() -> None:
    options = make_parser().parse_args()
    try:
        options.function(options)
    except (Refusal, OSError) as error:
        sys.exit(f"nibble: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
