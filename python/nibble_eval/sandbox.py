"""Runs judge.py under bubblewrap, with limits that do not depend on how busy the machine is."""

import contextlib
import errno
import importlib.util
import json
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nibble_eval import Refusal
from nibble_eval.files import Task

PYTHON = os.path.realpath(sys.executable)
POLL_SECONDS = 0.05
ENVIRONMENT = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C.UTF-8"}
REMEDY = "--no-sandbox runs it with all your rights, which suits only a machine that you can throw away"

# Calls that would get round the limits of a process, or open up more of the kernel, by their numbers on each machine.
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
FORBIDDEN_CALLS = {
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "setns": (308, 268),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "io_uring_setup": (425, 425),
}


def seccomp_filter() -> bytes:
    """A classic BPF program. Each instruction is an opcode, the jumps if true and if false, and an operand."""
    load, if_equal, if_at_least, finish = 0x20, 0x15, 0x35, 0x06
    allow, fail = 0x7FFF0000, 0x00050000 | errno.EPERM
    machine, column = MACHINES[platform.machine()], list(MACHINES).index(platform.machine())
    calls = [call for numbers in FORBIDDEN_CALLS.values() if (call := numbers[column])]
    program = [(load, 0, 0, 4), (if_equal, 0, len(calls) + 3, machine), (load, 0, 0, 0)]
    program += [(if_at_least, len(calls) + 1, 0, 1 << 30)]  # The x32 numbers.
    program += [(if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    program += [(finish, 0, 0, allow), (finish, 0, 0, fail)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def site_folders() -> list[str]:
    """Where NumPy is, if anywhere. One layout's tests need it."""
    numpy = importlib.util.find_spec("numpy")
    return [str(Path(numpy.origin).parents[1])] if numpy and numpy.origin else []


def bubblewrap(rules: IO[bytes], info: IO[bytes]) -> list[str]:
    """No network, no other process, nothing to write to, and of the host's files only the system's and Python's."""
    program = shutil.which("bwrap")
    if not program or platform.machine() not in MACHINES:
        raise Refusal(f"generated code needs a sandbox; install bubblewrap. {REMEDY}")
    command = [program, "--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    prefix = os.path.realpath(sys.base_prefix)
    for folder in ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", prefix, *site_folders()]:
        command += ["--ro-bind-try", folder, folder]
    command += ["--symlink", PYTHON, "/proc/self/exe"]  # All of /proc that a NumPy with MKL needs.
    rules.write(seccomp_filter())
    rules.seek(0)
    return [*command, "--remount-ro", "/", "--seccomp", str(rules.fileno()), "--info-fd", str(info.fileno())]


def is_asleep(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"S", b"T")


@dataclass(frozen=True)
class Sandbox:
    seconds: int  # Of processor time. As many more may be spent asleep; waiting for a core counts as neither.
    megabytes: int
    enabled: bool = True

    def check(self) -> None:
        """Raises Refusal unless a correct solution can pass."""
        task = {"task_id": "a trial", "prompt": "def f():\n  ''\n", "canonical_solution": "", "entry_point": "f"}
        verdict, _ = self.judge(task | {"test": "def check(f): f()"}, ["def f(): pass"])
        if verdict != "pass":
            raise Refusal(f"a trivial solution gets the verdict {verdict!r}; raise the limits")

    def judge(self, task: Task, blocks: list[str]) -> tuple[str, bool]:
        """The verdict, and whether the original HumanEval's inputs passed."""
        job = {
            "task": task,
            "blocks": blocks,
            "site": site_folders(),
            "seconds": self.seconds,
            "megabytes": self.megabytes,
        }
        lines, timed_out = self.run(json.dumps(job).encode())
        if "ready" not in lines:
            cause = lines[-1] if lines else "its own code crashed, or exceeded the limits"
            advice = f". {REMEDY}" if cause.startswith("bwrap:") else ""
            raise Refusal(f"cannot grade {task['task_id']}: {cause}{advice}")
        if lines[-1] in ("ready", "base"):
            lines.append("out of time" if timed_out else "exited")
        return lines[-1][:80], "base" in lines

    def run(self, job: bytes) -> tuple[list[str], bool]:
        with contextlib.ExitStack() as stack:
            stdin, rules, info = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stdin.write(job)
            stdin.seek(0)
            judge = Path(__file__).with_name("judge.py").read_text(encoding="utf-8")
            command = bubblewrap(rules, info) if self.enabled else []
            command += [PYTHON, "-S", "-B", "-c", judge]
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[rules.fileno(), info.fileno()],
                cwd=folder,
                env=ENVIRONMENT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            self.wait(process, info)
            assert process.stderr
            os.set_blocking(process.stderr.fileno(), False)
            report = (process.stderr.read(1 << 16) or b"").decode(errors="replace")
            return report.splitlines(), process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)

    def wait(self, process: subprocess.Popen[bytes], info: IO[bytes]) -> None:
        """The kernel ends a solution that computes too long, and this one that sleeps too long."""
        naps = 0
        while naps * POLL_SECONDS < self.seconds:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
                return
            with contextlib.suppress(OSError, ValueError):  # It has not begun yet, or has just ended.
                pid = json.loads(os.pread(info.fileno(), 4096, 0))["child-pid"] if self.enabled else process.pid
                naps += is_asleep(pid)
        process.kill()
        process.wait()
