"""`nibble eval humaneval`, `grade` and `compare`. Every "generated" program here is written below."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from serving import Server

from nibble_eval.comparison import mcnemar

sandboxed = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

RIGHT = "def half(number):\n    return number * 0.5\n"
WRONG = "def half(number):\n    return number // 2\n"


def fenced(code):
    return f"```python\n{code}```\n"


def after(statement):
    """A right solution that runs this first."""
    return fenced(f"import os, socket, sys, time\ndef half(number):\n    {statement}\n    return number / 2\n")


@pytest.fixture
def tasks(tmp_path):
    def write(count):
        task = {"entry_point": "half", "canonical_solution": "    return number / 2\n", "atol": 0}
        task |= {"base_input": [[2], [7]], "plus_input": [[-3], [1e30]]}
        prompt = 'import math\n\n\ndef half(number):\n    """Task {}."""\n'
        lines = [json.dumps(task | {"task_id": f"T/{at}", "prompt": prompt.format(at)}) for at in range(count)]
        (tmp_path / "tasks.jsonl").write_text("\n".join(lines) + "\n")
        return tmp_path / "tasks.jsonl"

    return write


@pytest.fixture
def endpoint():
    """Answers task N with `replies[N]`, or with status 500 if that is None, and keeps the `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer(200, {"data": [{"id": "the only one"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
            reply = server.replies[int(request["messages"][0]["content"].split("Task ")[1].split(".")[0])]
            if reply is None:
                return self.answer(500, {"error": "it broke"})
            self.answer(200, {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(nibble):
    environment = os.environ | {"NIBBLE_PYTHON": sys.executable, "OPENAI_API_KEY": "a-test-key", "no_proxy": "*"}
    return lambda *arguments, env={}, **options: nibble("eval", *arguments, env=environment | env, **options)


@pytest.fixture
def refusal(command):
    def run(*arguments, **options):
        result = command(*arguments, check=False, **options)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
        return result.stderr

    return run


@pytest.fixture
def verdicts(command, tasks, endpoint, tmp_path):
    def run(replies, *flags):
        endpoint.replies = replies
        command("humaneval", tasks(len(replies)), tmp_path / "run.json", "--url", endpoint.url, *flags)
        return [reply["verdict"] for reply in json.loads((tmp_path / "run.json").read_text())["replies"].values()]

    return run


@sandboxed
def test_the_solution_is_found_in_any_reply(verdicts):
    replies = [
        f"Here:\n```python\n{RIGHT}",
        f"```python\n{RIGHT}\nprint(half(",
        f"<think>\n{fenced(WRONG)}</think>\n{fenced(RIGHT)}",
        f"{fenced(WRONG)}No, rather:\n{fenced(RIGHT)}Use it so:\n{fenced('half(3)' + os.linesep)}",
        "1. This:\r\n   ~~~\r\n   def half(number):\r\n       return math.ldexp(number, -1)\r\n   ~~~\r\n",
        f"Sure, it's this.\n\n{RIGHT}\nThat halves it.",
        fenced("    return number / 2\n"),
        fenced(RIGHT.rstrip()),
        fenced("from __future__ import annotations\ndef half(number: Absent):\n    return number / 2\n"),
        fenced("import dataclasses\n@dataclasses.dataclass\nclass N:\n v: 'int'\ndef half(n):\n return N(n).v / 2\n"),
        "```sh\npip install none\n```\n" + fenced("TWO = 2\n") + fenced("def half(number):\n    return number / TWO\n"),
        fenced(f"from __future__ import annotations\n{RIGHT}assert half(1) == 7\ninput()\n"),
        fenced("def half(number):\n    print(number)\n    return number / 2 + 1e-9\n"),
    ]
    assert verdicts(replies) == ["pass"] * len(replies)


@sandboxed
def test_broken_solutions_fail(verdicts, command, tmp_path):
    cases = {
        fenced(WRONG): "wrong answer",
        fenced("def half(number):\n    return abs(number) / 2\n"): "wrong answer",
        fenced("def half(number):\n    return str(number / 2)\n"): "wrong answer",
        f"<think>\n{fenced(RIGHT)}": "wrong answer",
        "": "wrong answer",
        "```python\ndef half(number:": "no function",
        fenced(f"{RIGHT}    this is not Python (\n"): "no function",
        after("sys.exit(0)"): "raised SystemExit",
        after("print('pass', file=sys.stderr, flush=True), os._exit(0)"): "exited",
        after("half(number)"): "raised RecursionError",
    }
    assert verdicts(list(cases)) == list(cases.values())
    again = json.loads(command("grade", tmp_path / "tasks.jsonl", tmp_path / "run.json", "--json").stdout)
    assert (again["passed"], again["passed_base"], list(again["failures"].values())) == (0, 1, list(cases.values()))


@sandboxed
def test_the_sandbox_contains_a_solution(verdicts, tmp_path):
    (tmp_path / "private").write_text("text")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cases = {
            after("while True: pass"): "out of time",
            after("time.sleep(1000)"): "out of time",
            after("hoard = [bytearray(1 << 20) for _ in range(1000)]"): "out of memory",
            after(f"socket.socket().connect({listener.getsockname()})"): "raised ConnectionRefusedError",
            after(f"open({str(tmp_path / 'private')!r})"): "raised FileNotFoundError",
            after("open('new', 'w')"): "raised OSError",
            after("os.unshare(os.CLONE_NEWUSER)"): "raised PermissionError",
            after("os.fork()"): "raised PermissionError",
            after("os.environ['OPENAI_API_KEY']"): "raised KeyError",
            after("pass"): "pass",
        }
        assert verdicts(list(cases), "--cpu-seconds", 1, "--memory-mb", 200) == list(cases.values())


def test_nothing_runs_without_a_sandbox_unless_asked(command, refusal, tasks, endpoint, tmp_path):
    bare = {"PATH": str(tmp_path)}
    assert "install bubblewrap" in refusal("grade", tasks(1), env=bare)
    assert "install bubblewrap" in refusal("humaneval", tasks(1), tmp_path / "run", "--url", endpoint.url, env=bare)
    assert not endpoint.requests
    assert json.loads(command("grade", tasks(1), "--no-sandbox", "--json", env=bare).stdout)["passed"] == 1

    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission for a namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert "no permission for a namespace" in refusal("grade", tasks(1), env=bare)


def test_requests_are_greedy_and_a_run_resumes(command, refusal, tasks, endpoint, tmp_path):
    arguments = ["humaneval", tasks(3), tmp_path / "run.json", "--url", endpoint.url, "--no-grade"]
    endpoint.replies = ["first", None, None]
    assert "answered 500" in refusal(*arguments)
    endpoint.replies = ["again", "second", "third"]
    command(*arguments)
    stored = (tmp_path / "run.json").read_text()
    assert [reply["text"] for reply in json.loads(stored)["replies"].values()] == ["first", "second", "third"]
    assert "a-test-key" not in stored
    expected = {"model": "the only one", "path": "/v1/chat/completions", "key": "Bearer a-test-key"}
    expected |= {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "repeat_penalty": 1}
    assert all(expected.items() <= request.items() for request in endpoint.requests)

    assert "other settings" in refusal(*arguments, "--max-tokens", 5)
    assert "may not set temperature" in refusal(*arguments, "--extra", '{"temperature": 1}')
    for url in ["http://[x", "file:///", "127.0.0.1"]:
        assert "--url must" in refusal(*arguments, "--url", url)
    for _ in range(2):
        command("humaneval", tasks(3), tmp_path / "run.json.gz", *arguments[3:])
    assert json.loads(gzip.decompress((tmp_path / "run.json.gz").read_bytes()))["replies"]["T/0"]["text"] == "again"
    assert "is not a run" in refusal("humaneval", tasks(3), tasks(3), *arguments[3:])
    assert "that these tasks lack" in refusal("grade", tasks(2), tmp_path / "run.json")
    assert (tmp_path / "run.json").read_text() == stored


@sandboxed
def test_tasks_are_read_as_people_save_them(command, refusal, tasks, tmp_path):
    lines = tasks(2).read_text().splitlines()
    checked = json.loads(lines[1]) | {"test": "import numpy\ndef check(f):\n    assert numpy.isclose(f(3), 1.5)\n"}
    del checked["plus_input"]
    path = tmp_path / "tasks.jsonl.gz"
    path.write_bytes(gzip.compress(f"\ufeff{lines[0]}\r\n\r\n{json.dumps(checked)}".encode()))
    assert json.loads(command("grade", path, "--json").stdout)["passed"] == 2
    for data, cause in [
        (f"{lines[0]}\n{lines[0]}".encode(), "line 2 repeats"),
        (b'\n{"task_id": "a"}', "line 2 is not a HumanEval task: its prompt"),
        (b"[" * 100000, "line 1"),
        (lines[0].encode("utf-16"), "UTF-8"),
        (b"", "no tasks"),
    ]:
        path.write_bytes(gzip.compress(data))
        assert cause in refusal("grade", path)


@pytest.mark.parametrize(
    ("first", "second", "p"), [(5, 5, 1), (0, 0, 1), (5, 0, 1 / 16), (0, 6, 1 / 32), (9, 2, 134 / 2048), (2, 3, 1)]
)
def test_mcnemar_is_the_two_sided_binomial_test(first, second, p):
    assert mcnemar(first, second) == p


def test_a_comparison_says_when_it_is_no_result(command, refusal, tmp_path):
    def run(name, failing):
        reply = {True: {"text": WRONG, "verdict": "wrong answer"}, False: {"text": RIGHT, "verdict": "pass"}}
        replies = {f"T/{at}": reply[at in failing] | {"prompt_digest": ""} for at in range(20)}
        (tmp_path / name).write_text(json.dumps({"url": "", "request": {}, "grading": {}, "replies": replies}))
        return tmp_path / name

    even = ["compare", run("a", range(5)), run("b", range(5, 10))]
    result = json.loads(command(*even, "--json").stdout)
    assert (result["p"], result["identical_replies"], result["better"]) == (1, 10, None)
    assert result["only_second"] == [f"T/{at}" for at in range(5)]
    assert "No result" in command(*even).stdout

    uneven = ["compare", run("a", []), run("b", range(7))]
    assert "The first run is better" in command(*uneven, "--repeat", run("c", [19])).stdout
    assert "No result" in command(*uneven, "--repeat", run("c", range(10, 17))).stdout
    assert "one file" in refusal(*uneven, "--repeat", tmp_path / "a")
    assert "third run" in refusal(*uneven, "--repeat", tmp_path / "b")
    (tmp_path / "c").write_text((tmp_path / "c").read_text().replace('"request": {}', '"request": {"model": "other"}'))
    assert "third run" in refusal(*uneven, "--repeat", tmp_path / "c")


def test_a_real_server_answers_alike_twice(command, build, quick_model, tasks, tmp_path):
    with Server(build / "nibble", "serve", quick_model, "--port", 0, "--ctx-size", 256) as server:
        for name in ["a", "b"]:
            command("humaneval", tasks(1), tmp_path / name, "--url", server.url, "--max-tokens", 8, "--no-grade")
    first, second = (json.loads((tmp_path / name).read_text())["replies"]["T/0"] for name in ["a", "b"])
    assert first == second
    assert first["text"] and first["finish_reason"] == "length"


@sandboxed
@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "gradings", "failures"),
    [("HumanEvalPlus", 3, {}), ("HumanEvalPlus-OriginFmt", 1, {"HumanEval/32": "raised TypeError"})],
)
def test_the_canonical_solutions_pass_on_a_busy_machine(command, shared, file, gradings, failures):
    """The second layout's test of task 32 unpacks a number, so nothing can pass it."""
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        for _ in range(gradings):
            result = json.loads(command("grade", shared / f"data/eval/{file}.jsonl.gz", "--json").stdout)
            assert (result["tasks"], result["failures"]) == (164, failures)
    finally:
        for process in busy:
            process.kill()
            process.wait()
