"""Whether two graded runs differ by more than chance."""

import math
from dataclasses import dataclass
from pathlib import Path

from nibble_eval import Refusal
from nibble_eval.files import Run

SIGNIFICANCE = 0.05


def mcnemar(first: int, second: int) -> float:
    """The exact two-sided p, for so many tasks that only the first run passes, and only the second."""
    tail = sum(math.comb(first + second, count) for count in range(min(first, second) + 1))
    return min(1.0, 2 * tail / (1 << (first + second)))


@dataclass
class Pairing:
    tasks: int
    passed: tuple[int, int]
    identical_replies: int
    only_first: list[str]
    only_second: list[str]
    p: float

    @property
    def discordant(self) -> int:
        return len(self.only_first) + len(self.only_second)


def pair(first: Path, second: Path) -> Pairing:
    runs = Run.load(first), Run.load(second)
    for path, run in zip((first, second), runs, strict=True):
        if not run.replies or not all(reply.verdict for reply in run.replies.values()):
            raise Refusal(f"{path} is not graded; run `nibble eval grade` on it")
    if first.samefile(second):
        raise Refusal(f"{first} and {second} are one file; a comparison needs two runs")
    ours, theirs = (run.replies for run in runs)
    if unpaired := ours.keys() ^ theirs.keys():
        raise Refusal(f"only one of {first} and {second} answered {min(unpaired)!r}; they need the same tasks")
    if runs[0].grading != runs[1].grading:
        raise Refusal(f"{first} and {second} were graded with other tests or limits; grade them alike")
    identical = sum(
        (ours[name].text, ours[name].reasoning) == (theirs[name].text, theirs[name].reasoning) for name in ours
    )
    only_first = [name for name in ours if ours[name].passes and not theirs[name].passes]
    only_second = [name for name in ours if theirs[name].passes and not ours[name].passes]
    passed = sum(reply.passes for reply in ours.values()), sum(reply.passes for reply in theirs.values())
    return Pairing(len(ours), passed, identical, only_first, only_second, mcnemar(len(only_first), len(only_second)))


def measure_floor(first: Path, second: Path, repeat: Path) -> Pairing:
    floor = pair(first, repeat)
    if repeat.samefile(second) or Run.load(first).request != Run.load(repeat).request:
        raise Refusal(f"{repeat} must be a third run, with the model and the settings of {first}")
    return floor


def conclude(pairing: Pairing, floor: Pairing | None) -> tuple[str | None, str]:
    """The better run, "first" or "second", if there is one, and a sentence that says why."""
    lead = pairing.passed[0] - pairing.passed[1]
    if pairing.p >= SIGNIFICANCE:
        return None, "No result: chance explains a difference of this size. That does not show the runs to be equal."
    if floor and abs(lead) <= floor.discordant:
        return (
            None,
            f"No result: the lead is {abs(lead)}, and merely repeating the first run changed {floor.discordant}.",
        )
    better = "first" if lead > 0 else "second"
    caveat = "" if floor else " If the server is not deterministic, check the floor with --repeat."
    return better, f"The {better} run is better.{caveat}"
