"""The Python module in the build folder, against the commands."""

import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine import oracle


@pytest.fixture(scope="module")
def module(build):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(build / "python")
        yield importlib.import_module("nibble")


@pytest.fixture
def session(module, tiny):
    return module.Session(tiny, device="cpu", chunk_size=64, all_logits=True)


@pytest.fixture
def slow_session(module, tiny):
    return module.Session(tiny, device="reference", chunk_size=64)


@pytest.fixture
def command_answer(nibble, tiny):
    return lambda *flags: json.loads(nibble("run", tiny, "--json", "--device", "cpu", "-n", 12, *flags).stdout)


def test_answers_are_those_of_the_command(session, command_answer):
    expected = command_answer("-p", "Héllo", "--system", "Be brief.", "--seed", 5, "--temperature", 1.2, "--top-k", 9)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
    stream = session.chat(messages, max_tokens=12, seed=5, temperature=1.2, top_k=9)
    assert "".join(stream) == stream.result().text == expected["text"]
    assert (stream.result().tokens, stream.result().stop) == (expected["token_ids"], expected["stop"])
    assert session.model.chat_prompt(messages) == expected["prompt_ids"]

    flags = [
        "--top-p",
        0.8,
        "--min-p",
        0.01,
        "--repeat-penalty",
        1.5,
        "--presence-penalty",
        -1,
        "--frequency-penalty",
        2,
    ]
    options = {"top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2}
    answer = session.generate("Héllo", max_tokens=12, **options).result()
    expected = command_answer("-p", "Héllo", "--raw", "--seed", answer.seed, *flags)
    assert answer.tokens == expected["token_ids"]
    assert session.model.tokenize("Héllo") == expected["prompt_ids"]
    assert session.model.detokenize(np.array(expected["prompt_ids"])) == "Héllo"


def test_a_longer_prompt_costs_only_what_is_new(session):
    first = session.generate([1, 2, 3], max_tokens=4, ignore_eos=True).result()
    with pytest.raises(ValueError):
        session.generate([9], max_tokens=0).result()
    assert session.generate([1, 2, 3, *first.tokens, 4], max_tokens=1).result().reused_tokens == 6
    assert session.generate([2, 2, 3], max_tokens=1).result().reused_tokens == 0
    for held, reused in [(10, 0), (64, 64)]:  # Of a prompt alone, only whole pages.
        session.logits([5] * held)
        assert session.generate([5] * 70, max_tokens=1).result().reused_tokens == reused


def test_logits_are_those_of_the_command(session, nibble, tiny, tmp_path):
    ids = np.random.default_rng(2).integers(1000, size=151).tolist()
    oracle.evaluate(nibble, tiny, ids, "--logits", tmp_path / "logits", "--device", "cpu")
    expected = np.fromfile(tmp_path / "logits", "<f4").reshape(150, session.model.vocabulary_size)
    for count, rows in [(150, 150), (64, 1), (150, 70), (10, 1), (150, 1)]:  # The third continues the second.
        np.testing.assert_array_equal(session.logits(ids[:count], rows), expected[count - rows : count])
    said = ids[:60] + session.generate(ids[:60], max_tokens=5, ignore_eos=True).result().tokens
    np.testing.assert_array_equal(session.logits(said), session.logits(said))


def test_threads_may_share_a_session(session):
    def answer(seed):
        return session.generate([seed], max_tokens=20, seed=seed, ignore_eos=True).result().tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == [answer(seed) for seed in range(8)]


def test_a_stream_is_cancelled_by_leaving_it(slow_session):
    with slow_session.generate([1], ignore_eos=True) as stream:
        next(stream)
        waiting = slow_session.generate([2])
        waiting.cancel()
        assert waiting.result().tokens == []
    assert stream.result().stop == "cancelled"
    for _ in slow_session.generate([1], ignore_eos=True):
        break
    assert slow_session.generate([1], max_tokens=1).result().stop == "max_tokens"


WORK = {
    "result": lambda session: session.generate([1], ignore_eos=True).result(),
    "list": lambda session: list(session.generate([1], ignore_eos=True)),
    "prompt": lambda session: next(session.generate([1] * 1000, ignore_eos=True)),
    "logits": lambda session: session.logits([1] * 1000),
}


@pytest.mark.parametrize("work", WORK)
def test_another_thread_runs_meanwhile_and_ctrl_c_works(slow_session, work):
    """The signal is sent by Python code, which could not run if the lock were held."""
    expected = slow_session.generate([1], max_tokens=2, seed=1).result().tokens
    finished = []

    def interrupt(start):
        while time.process_time() < start + 0.05:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, args=[time.process_time()], daemon=True).start()
        finished.extend(map(WORK[work], [slow_session]))
    assert not finished
    assert slow_session.generate([1], max_tokens=2, seed=1).result().tokens == expected


def test_progress_is_reported_and_may_cancel(module, tiny):
    reports = []
    module.Session(module.Model(tiny), device="cpu", progress=lambda *report: reports.append(report))
    assert reports[-1] == ("loading", reports[-1][2], reports[-1][2])
    with pytest.raises(ZeroDivisionError):
        module.Session(tiny, device="cpu", progress=lambda *_: 1 / 0)


def test_quantize_can_be_interrupted_and_writes_the_commands_file(module, nibble, tiny, tmp_path):
    text = "Some text to calibrate on. " * 40
    options = {"type": "q4_k", "calibration_text": text, "calibration_tokens": 64, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        module.quantize(
            tiny, tmp_path / "module.gguf", **options, progress=lambda *_: signal.raise_signal(signal.SIGINT)
        )
    assert not (tmp_path / "module.gguf").exists()
    report = module.quantize(tiny, tmp_path / "module.gguf", **options)

    flags = ["--type", "q4_k", "--calibration", "/dev/stdin", "--calibration-tokens", 64, "--device", "cpu"]
    assert nibble("quantize", tiny, tmp_path / "command.gguf", *flags, input=text).stdout == report
    assert (tmp_path / "module.gguf").read_bytes() == (tmp_path / "command.gguf").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["command.gguf", "module.gguf"]


def test_wrong_input_raises_with_the_cause(module, session, tiny, tmp_path):
    plain = module.Session(tiny, device="cpu", context=64)
    for cause, call in {
        "absent": lambda: module.Model(tmp_path / "absent\udcff"),
        'device is "gpu"': lambda: module.Session(tiny, device="gpu"),
        "threads is -1": lambda: module.Session(tiny, threads=-1),
        'kv_bits is "3"': lambda: module.Session(tiny, kv_bits=3),
        "draft takes": lambda: module.Session(tiny, draft="ngrams"),
        "beyond the 1024": lambda: module.Session(tiny, context=5000),
        "is the source": lambda: module.quantize(tiny, tiny, type="gqh4"),
        "the prompt is empty": lambda: session.generate([]).result(),
        "no token 5000": lambda: next(session.generate([5000])),
        "top-p is 2": lambda: session.chat("Hi", top_p=2).result(),
        "token limit is 0": lambda: session.chat("Hi", max_tokens=0).result(),
        'role is "robot"': lambda: session.chat([{"role": "robot", "content": "Hi"}]),
        "a role and a content": lambda: session.chat([{"role": "user"}]),
        "no message": lambda: session.chat([]),
        "rows is 3": lambda: session.logits([1, 2], 3),
        "all_logits": lambda: plain.logits([1, 2], 2),
        "the context holds 64": lambda: plain.logits([1] * 65),
        "-1": lambda: session.model.detokenize([-1]),
    }.items():
        with pytest.raises(module.InvalidInput, match=cause):
            call()
    assert issubclass(module.InvalidInput, ValueError)


@pytest.mark.parametrize(
    "reader", ["next(stream)", "threading.Thread(target=list, args=[stream], daemon=True).start()"]
)
def test_a_running_stream_does_not_hold_up_the_exit(build, tiny, reader):
    script = (
        f"import nibble, threading; stream = nibble.Session({str(tiny)!r}).generate([1], ignore_eos=True); {reader}"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=build / "python", capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.slow
@pytest.mark.ci
def test_the_module_is_typed(build, tmp_path):
    (tmp_path / "use.py").write_text(
        "import nibble\n"
        "session = nibble.Session('model.gguf', progress=lambda task, done, total: None)\n"
        "text: str = ''.join(session.chat([{'role': 'user', 'content': 'Hi'}], temperature=0))\n"
        "tokens: list[int] = session.generate('Hi').result().tokens\n"
        "session.logits(tokens).argmax()\n"
        "session.chat('Hi', temperature='low')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "use.py"]
    environment = os.environ | {"PYTHONPATH": str(build / "python")}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert report.startswith('use.py:6: error: Argument "temperature"') and "Found 1 error" in report, report
