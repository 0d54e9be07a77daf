"""The C++ interface, on which `run`, `serve` and `quantize` are built."""

import json
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_program_serves_the_commands_answer_and_stops_when_it_asks(build, nibble, tiny, tmp_path):
    library = [f"-I{ROOT / 'include'}", build / "libnibble.so", f"-Wl,-rpath,{build}"]
    subprocess.run(["c++", "-std=c++20", ROOT / "examples/serve.cpp", *library, "-o", tmp_path / "serve"], check=True)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([tmp_path / "serve", tiny], text=True, **pipes) as server:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
        url = server.stdout.readline().strip() + "/v1/chat/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        reply = json.load(urllib.request.urlopen(request, timeout=60))
        log = server.communicate(timeout=60)[1]
    assert server.returncode == 0
    assert all(start in log for start in ("listening on", "device:", "memory:"))
    expected = json.loads(nibble("run", tiny, "-p", "Hello", "-n", 8, "--temperature", 0, "--json").stdout)
    assert reply["choices"][0]["message"]["content"] == re.sub(r"<\|\w+\|>", "", expected["text"])  # No control tokens.
    assert reply["model"] == tiny.stem


@pytest.mark.parametrize("name", ["run.cpp", "serve.cpp", "serve_flags.cpp", "serve_flags.h", "flags.cpp", "flags.h"])
def test_run_and_serve_reach_the_engine_only_through_the_public_headers(name):
    folders = set(re.findall(r'#include "(\w+)/', (ROOT / "apps" / name).read_text()))
    assert folders <= {"nibble", "core"}


def test_auto_says_why_it_takes_the_cpu(nibble, tiny):
    log = nibble("run", tiny, "-p", "Hello", "-n", 1).stderr
    assert ("using the CPU: " in log) == ("device: cpu" in log)
    assert "using the CPU" not in nibble("run", tiny, "-p", "Hello", "-n", 1, "--device", "cpu").stderr
