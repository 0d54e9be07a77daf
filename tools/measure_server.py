"""Times `nibble serve` from an HTTP client: throughput, cached follow-ups, JSON schemas and stalls by long prompts.

Starts the servers that it needs on loopback, one after another, and prints a row for each figure. Answers are sampled
at temperature 1, so that a model with random weights accepts next to no drafts. Needs only Python and the program.

A GPU at its power limit changes its clock by a quarter, about once a second. Rates over less time than that say little.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import itertools
import json
import math
import random
import re
import shlex
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
SAMPLING = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 0, "seed": 1}
TURNS = 6  # Follow-ups of each kind.
CHOICE = {"guided_choice": ["A"]}  # Left to themselves, random weights give no text that tokenises as it was generated.
# Random weights never leave the string of the first, whose masks are wide; those of the second are narrow.
SCHEMAS = {
    "a string": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    "enumerations": {"type": "array", "items": {"enum": ["red", "green", "blue", 7, None]}, "minItems": 1000},
}


@dataclass
class Answer:
    began: float = field(default_factory=time.perf_counter)
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # A time, and the tokens that came then.
    timings: Json = field(default_factory=dict)
    streaming: threading.Event = field(default_factory=threading.Event)
    abandoned: bool = False

    def seconds(self) -> float:
        """From the first token to the last, unless all came at once."""
        return self.arrivals[-1][0] - self.arrivals[0][0] or math.nan

    def rate(self) -> float:
        return float(self.timings["predicted_n"] - 1) / self.seconds()


class Client:
    def __init__(self, port: int) -> None:
        self.port = port
        self.random = random.Random(1)

    @contextlib.contextmanager
    def post(self, path: str, body: Json) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    sys.exit(response.read().decode())
                yield response

    def stream(self, path: str, body: Json, answer: Answer | None = None) -> Answer:
        answer = answer or Answer()
        with self.post(path, SAMPLING | body | {"stream": True}) as response:
            for line in response:
                if answer.abandoned:
                    break
                if not line.startswith(b"data: {"):
                    continue
                now, event = time.perf_counter(), json.loads(line[6:])
                delta = event["choices"][0]["delta"] if "choices" in event else {}
                if event.get("tokens") or delta.get("content") or delta.get("reasoning_content"):
                    answer.arrivals.append((now, len(event.get("tokens", [0]))))
                    answer.streaming.set()
                answer.timings = event.get("timings", answer.timings)
        return answer

    def completion(self, prompt_tokens: int, tokens: int) -> Json:
        prompt = [self.random.randrange(256, 1000) for _ in range(prompt_tokens)]
        return {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "seed": self.random.randrange(1 << 30)}

    def text(self, tokens: int) -> str:
        words = ("".join(self.random.choices("etaoinsrhl", k=self.random.randint(2, 7))) for _ in range(tokens))
        with self.post("/tokenize", {"content": " ".join(words)}) as response:
            ids = json.load(response)["tokens"][:tokens]
        with self.post("/detokenize", {"tokens": ids}) as response:
            return str(json.load(response)["content"])


class Measurement:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.plain_rates: dict[int, float] = {}

    def command(self, name: str, *flags: object) -> list[str]:
        return [self.options.program, name, self.options.model, *shlex.split(self.options.flags), *map(str, flags)]

    def bench(self, test: str, *flags: object) -> float:
        """Steps or rounds a second, from the depth at which a stream begins."""
        depth = self.options.prompt
        sampling = [
            "--temperature",
            SAMPLING["temperature"],
            "--top-k",
            SAMPLING["top_k"],
            "--top-p",
            SAMPLING["top_p"],
        ]
        result = subprocess.run(
            self.command("bench", "--json", "--depth", depth, *sampling, *flags), capture_output=True, text=True
        )
        if result.returncode != 0:
            sys.exit(result.stderr)
        return 1000 / float(next(row["ms"] for row in json.loads(result.stdout) if row["test"] == test))

    @contextlib.contextmanager
    def serve(self, *flags: object) -> Iterator[Client]:
        command = self.command("serve", "--port", 0, *shlex.split(self.options.serve_flags), *flags)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                log = "".join(itertools.takewhile(lambda line: not line.startswith("ready"), process.stderr))
                listening = re.search(r"listening on \S+:(\d+)", log)
                if not listening or process.poll() is not None:
                    sys.exit(log)
                print(log, end="", file=sys.stderr)
                threading.Thread(target=process.stderr.read, daemon=True).start()
                client = Client(int(listening[1]))
                while not healthy(client.port):
                    time.sleep(0.01)
                client.stream("/completion", client.completion(self.options.prompt, 52))  # Past a drafter's trial.
                yield client
            finally:
                process.kill()

    def alone(self, client: Client) -> Answer:
        return client.stream("/completion", client.completion(self.options.prompt, self.options.alone))

    def streams(self, client: Client, label: str) -> None:
        """Counts the tokens between the last stream's start and the first one's end."""
        for count in self.options.streams:
            bodies = [client.completion(self.options.prompt, self.options.tokens) for _ in range(count)]
            with ThreadPoolExecutor(count) as pool:
                answers = list(pool.map(lambda body: client.stream("/completion", body), bodies))
            begin, end = max(each.arrivals[0][0] for each in answers), min(each.arrivals[-1][0] for each in answers)
            if end <= begin:
                sys.exit(f"the {count} streams never ran all at once; raise --tokens, or --parallel in --serve-flags")
            rate = sum(tokens for each in answers for at, tokens in each.arrivals if begin < at <= end) / (end - begin)
            whole = max(each.arrivals[-1][0] for each in answers) - min(each.began for each in answers)
            accepted = sum(each.timings.get("draft_n_accepted", 0) for each in answers)
            share = rate / self.plain_rates.setdefault(count, rate)
            report(
                f"{count} streams, {label}",
                f"{rate:.0f} tok/s, {share:.1%} of plain; "
                f"{count * self.options.tokens / whole:.0f} with the prompts; {accepted} drafts accepted",
            )

    def beside_a_stream(self, client: Client, work: Callable[[], object]) -> float:
        """The longest that a stream waits for a token meanwhile, in ms."""
        running = Answer()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.stream, "/completion", client.completion(self.options.prompt, -1), running)
            running.streaming.wait()
            work()
            running.abandoned = True
        return 1000 * max(later[0] - earlier[0] for earlier, later in itertools.pairwise(running.arrivals))

    def conversation(self, client: Client, label: str) -> None:
        """A long first prompt beside a running stream, and then follow-ups."""
        messages = [{"role": "system", "content": client.text(self.options.cached)}]
        answers: list[Answer] = []

        def turn(remembered: str) -> None:
            messages.append({"role": "user", "content": client.text(100)})
            answers.append(client.stream(CHAT, {"messages": messages, "reasoning_effort": "none"} | CHOICE))
            messages.append({"role": "assistant", "content": remembered})

        gap = self.beside_a_stream(client, lambda: client.stream("/completion", client.completion(1, 1) | CHOICE))
        report(f"longest gap beside a new grammar, {label}", f"{gap:.0f} ms")
        gap = self.beside_a_stream(client, lambda: turn("B"))
        rate = answers[0].timings["prompt_per_second"]
        report(f"longest gap beside a long prompt, {label}", f"{gap:.0f} ms; the prompt ran at {rate:.0f} tok/s")
        for remembered in "B" * (TURNS - 1) + "A" * (TURNS + 1):
            turn(remembered)
        for name, turns in (("after an edit", answers[1 : 1 + TURNS]), ("as generated", answers[1 + TURNS :])):
            ms = [1000 * (each.arrivals[0][0] - each.began) for each in turns]
            details = " ".join(
                f"{one:.0f}({each.timings['prompt_n']} in {each.timings['prompt_ms']:.0f})"
                for one, each in zip(ms, turns, strict=True)
            )
            report(
                f"follow-up {name}, {label}",
                f"{statistics.mean(ms):.1f} ms; each, with its tokens computed and their ms: {details}",
            )

    def schemas(self, client: Client, label: str) -> None:
        body = client.completion(self.options.prompt, self.options.alone)
        client.stream("/completion", body | {"n_predict": 1})  # All three then find the prompt cached.
        free = client.stream("/completion", body).rate()
        for name, schema in SCHEMAS.items():
            bound = client.stream("/completion", body | {"json_schema": schema})
            report(
                f"schema of {name}, {label}",
                f"{1 - bound.rate() / free:.1%} slower over {bound.timings['predicted_n']} tokens; "
                f"{bound.timings.get('draft_n_accepted', 0)} of {bound.timings.get('draft_n', 0)} drafts accepted",
            )

    def single(self, client: Client, label: str, bench_rate: float) -> None:
        rate = self.alone(client).rate()
        report(f"one stream, {label}", f"{rate:.1f} tok/s, {rate / bench_rate:.1%} of bench")

    def run(self) -> None:
        parts, drafter = self.options.parts, self.options.draft
        bench_rate = self.bench("decode", "--decode", self.options.alone)
        for part, draft in (("plain", "none"), ("ngram", "ngram"), ("default", "auto"), ("drafter", drafter)):
            if part not in parts or not draft:
                continue
            with self.serve("--draft", draft) as client:
                self.single(client, part, bench_rate)
                if part in ("plain", "default"):
                    self.schemas(client, part)
                if part == "default":
                    self.conversation(client, part)
                self.streams(client, part)
        if "rounds" in parts and drafter:
            fixed = ["--draft", drafter, "--draft-block-size", self.options.block_size, "--draft-fixed"]
            bench_rate = self.bench("round", "--repetitions", 100, *fixed)
            with self.serve(*fixed) as client:
                answer = self.alone(client)
            rate = (answer.timings["predicted_n"] - 1 - answer.timings["draft_n_accepted"]) / answer.seconds()
            report("one stream, fixed rounds", f"{rate:.1f} rounds/s, {rate / bench_rate:.1%} of bench")


def healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


def report(name: str, figure: str) -> None:
    print(f"{name:<46}{figure}", flush=True)


def main() -> None:
    parts = ["plain", "ngram", "default", "drafter", "rounds"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("program", help="the nibble program")
    parser.add_argument("model")
    parser.add_argument("--draft", help="a drafter, or mtp; the parts `drafter` and `rounds` need one")
    parser.add_argument("--block-size", type=int, default=8, help="of the fixed rounds")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="each starts a server")
    parser.add_argument("--prompt", type=int, default=1000, help="tokens in each stream's prompt")
    parser.add_argument("--tokens", type=int, default=128, help="in each stream's answer")
    parser.add_argument("--alone", type=int, default=384, help="tokens in an answer that runs alone")
    parser.add_argument("--streams", type=int, nargs="*", default=[8, 32], help="how many run at once")
    parser.add_argument("--cached", type=int, default=25000, help="tokens before a follow-up, and in the long prompt")
    parser.add_argument("--flags", default="", help="for both `bench` and `serve`")
    parser.add_argument("--serve-flags", default="", help="for `serve` alone")
    Measurement(parser.parse_args()).run()


if __name__ == "__main__":
    main()
