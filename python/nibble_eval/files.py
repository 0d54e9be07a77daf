"""The tasks, and the file in which a run keeps its replies and verdicts."""

import gzip
import hashlib
import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nibble_eval import Refusal

MAX_BYTES = 256 << 20  # HumanEval+ has 11 MB.

Task = dict[str, Any]


def read_text(path: Path) -> str:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Refusal(f"{path}: a file may have at most {MAX_BYTES} bytes")
        return data.decode("utf-8-sig")
    except UnicodeError:
        raise Refusal(f"{path}: this is not UTF-8 text; save it as UTF-8, or end its name in .gz if gzipped") from None
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def parse_task(line: bytes) -> Task:
    task = json.loads(line)
    if not isinstance(task, dict):
        raise ValueError("it is not a JSON object")
    kinds: dict[str, Any] = dict.fromkeys(["task_id", "prompt", "entry_point", "canonical_solution"], str)
    kinds |= {"base_input": list, "plus_input": list, "atol": (int, float)} if "plus_input" in task else {"test": str}
    for name, kind in kinds.items():
        if not isinstance(task.get(name), kind):
            raise ValueError(f"its {name} is missing or of the wrong type")
    return task


def read_tasks(path: Path) -> dict[str, Task]:
    """Either layout of EvalPlus's release: lists of inputs, or a `check` function as in the original HumanEval."""
    tasks: dict[str, Task] = {}
    for number, line in enumerate(read_text(path).encode().splitlines(), 1):  # Bytes split only at CR and LF.
        if not line.strip():
            continue
        try:
            task = parse_task(line)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{path}: line {number} is not a HumanEval task: {error}") from None
        if tasks.setdefault(task["task_id"], task) is not task:
            raise Refusal(f"{path}: line {number} repeats the task {task['task_id']!r}")
    if not tasks:
        raise Refusal(f"{path} has no tasks")
    return tasks


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class Reply:
    prompt_digest: str
    text: str
    reasoning: str = ""
    finish_reason: str = ""
    verdict: str = ""  # "pass", or why not. Empty until it is graded.
    passes_base: bool = False  # The original HumanEval's inputs, where the layout tells them apart.

    @property
    def passes(self) -> bool:
        return self.verdict == "pass"


@dataclass
class Run:
    url: str
    request: dict[str, Any]  # All but the messages.
    grading: dict[str, Any] = field(default_factory=dict)  # The tests and limits behind the verdicts.
    replies: dict[str, Reply] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Run":
        try:
            fields = json.loads(read_text(path))
            replies = {name: Reply(**reply) for name, reply in fields["replies"].items()}
            if all(isinstance(reply.text, str) and isinstance(reply.verdict, str) for reply in replies.values()):
                return Run(fields["url"], dict(fields["request"]), dict(fields["grading"]), replies)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            pass
        raise Refusal(f"{path} is not a run from `nibble eval humaneval`")

    def save(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            data = json.dumps(asdict(self), indent=1).encode() + b"\n"
            partial.write_bytes(gzip.compress(data) if path.suffix.lower() == ".gz" else data)
            partial.replace(path)
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)

    def check_prompts(self, tasks: dict[str, Task]) -> None:
        for name, reply in self.replies.items():
            if name not in tasks or reply.prompt_digest != digest(tasks[name]["prompt"]):
                raise Refusal(f"the run answered a task {name!r} that these tasks lack, or word differently")
