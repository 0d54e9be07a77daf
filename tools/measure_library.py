"""Times one chat through `nibble run`, examples/chat.c and examples/chat.py, which take turns answering each message.

A time runs from sending a message to the end of its streamed answer. A second `nibble run` shows the noise.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUESTION = "Why is the sky blue? "


class Chat:
    def __init__(self, command: list[str]) -> None:
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=self.output, stderr=subprocess.PIPE)

    def ask(self, message: str) -> float:
        assert self.process.stdin and self.process.stderr
        start = time.perf_counter()
        self.process.stdin.write(message.encode() + b"\n")
        self.process.stdin.flush()
        while b"answer: " not in (line := self.process.stderr.readline()):
            if not line:
                sys.exit(f"{self.process.args!r} ended")
        return 1000 * (time.perf_counter() - start)

    def finish(self) -> bytes:
        self.process.communicate()
        self.output.seek(0)
        return self.output.read()


def measure(chats: dict[str, Chat], message: str, turns: int) -> None:
    names = list(chats)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(turns):
        names.append(names.pop(0))
        for name in names:
            times[name].append(chats[name].ask(message))
    for name, ms in times.items():
        change = statistics.median(ours / theirs for ours, theirs in zip(ms, times["command"], strict=True)) - 1
        print(f"{len(message):>8} bytes  {name:<14}{statistics.median(ms):>10.2f} ms{change:>+9.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("nibble", help="the program")
    parser.add_argument("chat_c", help="the C example, built")
    parser.add_argument("--max-tokens", default="64")
    parser.add_argument("--turns", type=int, default=8, help="of each size")
    parser.add_argument("--repeats", type=int, default=400, help="of the question, in a large message")
    options = parser.parse_args()

    arguments = [options.model, options.max_tokens, "1"]
    command = [options.nibble, "run", options.model, "--max-tokens", options.max_tokens, "--seed", "1"]
    python = [sys.executable, str(Path(__file__).parents[1] / "examples/chat.py"), *arguments]
    commands = {"command": command, "command again": command, "C": [options.chat_c, *arguments], "Python": python}
    chats = {name: Chat(words) for name, words in commands.items()}
    for chat in chats.values():
        chat.ask(QUESTION)  # Waits for the weights, and warms up.
    for message in (QUESTION, QUESTION * options.repeats):
        measure(chats, message, options.turns)
    if len({chat.finish() for chat in chats.values()}) > 1:
        sys.exit("the answers differ, so the times do not compare")


if __name__ == "__main__":
    main()
