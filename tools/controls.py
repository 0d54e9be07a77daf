"""The negative controls: injects each fault, and checks that exactly the cases it reaches fail.

Needs only Python and a program built with -DNIBBLE_FAULTS=ON.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]  # A case, or one of its uses of a route, as `nibble selftest --json` prints it.
Rule = Callable[[Json], bool]

SUPERBLOCK = 256
LARGEST_TILE_ROWS = 32  # The cases keep clear of the sizes at which back ends and vector targets would differ.
NARROWEST_KERNEL = 8
CHUNK_TOKENS = 64
FIRST_WIDE_GRID = 8
OPTIMAL_DENOMINATORS = {
    "gqh4": [120, 118, 114, 122, 110, 116, 86, 111, 121, 118, 112, 118],
    "gqh3": [124, 118, 126, 120, 120, 71, 124, 121, 93, 81, 99, 64],
    "gqh2_h": [120, 112, 89, 122, 81, 84, 98, 107, 105, 110, 94, 125],
}


def wrong_where(reaches: Rule) -> Rule:
    """A fault that is the same at every width passes the invariance cases."""
    return lambda case: case["judge"] != "invariance" and any(map(reaches, case["uses"]))


def has_three_superblocks(use: Json) -> bool:
    return any(matrix["cols"] >= 3 * SUPERBLOCK for matrix in use["matrices"])


def has_several_tiles(use: Json) -> bool:
    return any(matrix["rows"] > LARGEST_TILE_ROWS for matrix in use["matrices"])


def multiplies_two_superblocks(use: Json) -> bool:
    return bool(use["op"] == "linear" and use["matrices"][0]["cols"] >= 2 * SUPERBLOCK)


def shares_key_heads(use: Json) -> bool:
    return bool(use["op"] == "deltanet" and 1 < use["heads"][0] < use["heads"][1])


def in_decode(reaches: Rule) -> Rule:
    return lambda use: use["kind"] == "decode" and reaches(use)


def at_threshold(case: Json) -> bool:
    return any(use["at_threshold"] for use in case["uses"])


def sees_last_bit_of_wide_sums(case: Json) -> bool:
    """Apart from the invariance cases, only a one-hot sweep over weights that need no rounding is exact."""
    products = [use for use in case["uses"] if use["op"] == "linear" and use["kind"] == "decode"]
    if all(max(use["widths"]) <= NARROWEST_KERNEL for use in products):
        return False
    exact = case["judge"] == "one-hot" and products[0]["matrices"][0]["format"] == "bf16"
    return bool(exact or case["judge"] == "invariance")


def in_prompt_products(reaches: Rule) -> Rule:
    return lambda case: any(use["op"] == "linear" and use["kind"] == "prompt" and reaches(use) for use in case["uses"])


def has_partial_chunk_after_whole_ones(use: Json) -> bool:
    return any(width > CHUNK_TOKENS and width % CHUNK_TOKENS for width in use["widths"])


def pads_its_scale_planes(use: Json) -> bool:
    """The faulty stride is still a multiple of 16, which copies need."""
    return "int8" in use["route"] and any(0 < width % CHUNK_TOKENS <= CHUNK_TOKENS - 16 for width in use["widths"])


def shows_a_padding_row(use: Json) -> bool:
    """Padding rows are zeros, so adding their product changes nothing unless there is a bias."""
    changes_output = use["visible"] and (use["epilogue"] != "add" or use["bias"])
    return bool(changes_output and any(width % CHUNK_TOKENS for width in use["widths"]))


def has_wide_grid(use: Json) -> bool:
    return any(matrix["format"] == "gqh4" and matrix["grid"] >= FIRST_WIDE_GRID for matrix in use["matrices"])


def asks_for_int8_on_a_wide_grid(case: Json) -> bool:
    return bool(not case["variant"] and in_prompt_products(has_wide_grid)(case))


def gate_and_up_differ_in_denominator(use: Json) -> bool:
    if "int8" not in use["route"] or use["route"] == "linear.int8_127" or use["epilogue"] != "swiglu":
        return False
    gate, up = use["matrices"]
    denominators = OPTIMAL_DENOMINATORS.get(gate["format"])
    return bool(
        denominators and gate["format"] == up["format"] and denominators[gate["grid"]] != denominators[up["grid"]]
    )


@dataclass
class Control:
    fault: str
    check: str  # The one that must notice.
    must_fail: dict[str, Rule]  # By device.


def everywhere(rule: Rule) -> dict[str, Rule]:
    return {"cpu": rule, "cuda": rule}


CONTROLS = [
    Control("swapped_superblocks", "value", everywhere(wrong_where(has_three_superblocks))),
    Control(
        "shifted_activation_group",
        "value",
        {"cpu": wrong_where(multiplies_two_superblocks), "cuda": wrong_where(in_decode(multiplies_two_superblocks))},
    ),
    Control("tile_index_bit", "value", everywhere(wrong_where(has_several_tiles))),
    Control("threshold_off_by_one", "route", everywhere(at_threshold)),
    Control(
        "value_head_mapping",
        "value",
        {"cpu": wrong_where(shares_key_heads), "cuda": wrong_where(in_decode(shares_key_heads))},
    ),
    Control("width_dependent_sum", "value", {"cuda": sees_last_bit_of_wide_sums}),
    Control("grid_rounded_down", "value", {"cuda": in_prompt_products(has_partial_chunk_after_whole_ones)}),
    Control("unpadded_scale_plane", "value", {"cuda": in_prompt_products(pads_its_scale_planes)}),
    Control("unbounded_store", "guard", {"cuda": in_prompt_products(shows_a_padding_row)}),
    Control("range_guard_defeated", "route", {"cuda": asks_for_int8_on_a_wide_grid}),
    Control("denominator_of_other_matrix", "value", {"cuda": wrong_where(gate_and_up_differ_in_denominator)}),
]


def selftest(program: str, *arguments: str) -> list[Json]:
    result = subprocess.run([program, "selftest", "--json", *arguments], capture_output=True, text=True)
    if not result.stdout:
        sys.exit(f"selftest {' '.join(arguments)} ended with status {result.returncode}:\n{result.stderr}")
    return list(json.loads(result.stdout))


def surprises(results: list[Json], expected: set[str], check: str) -> list[str]:
    found = [f"{name} did not run" for name in sorted(expected - {case["name"] for case in results})]
    for case in results:
        if case["name"] == "coverage" and check == "route" and "threshold" in case["messages"][0]:
            continue  # The suite also notices that a moved threshold is not in its table.
        if case["name"] not in expected and not case["passed"]:
            found.append(f"{case['name']} failed: {case['messages'][0]}")
        elif case["name"] in expected and check not in case["failed"]:
            found.append(f"{case['name']} passed its {check} check")
    return found


def report(device: str, name: str, results: list[Json], expected: set[str], check: str) -> bool:
    found = surprises(results, expected, check)
    failed = sum(not case["passed"] for case in results)
    print(f"{'FAIL' if found else 'ok  '} {device} {name}: {failed} of {len(results)} failed, {len(expected)} should")
    for line in found[:20]:
        print("      ", line)
    sys.stdout.flush()
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the CPU, and the GPU if there is one")
    parser.add_argument("--fault", action="append", choices=[control.fault for control in CONTROLS])
    parser.add_argument("--quick", action="store_true", help="use the quick subset of the cases")
    parser.add_argument("--jobs", type=int, default=1, help="faults to run at once")
    parser.add_argument("filters", nargs="*", help="only the cases whose names contain one of these")
    options = parser.parse_args()
    subset = options.filters + (["--quick"] if options.quick else [])
    faults = options.fault or [control.fault for control in CONTROLS]
    usage = subprocess.run([options.program, "selftest", "--help"], capture_output=True, text=True, check=True).stdout
    if "--fault" not in usage:
        sys.exit(f"{options.program} has no faults to inject; `make controls` builds one that has")

    # A fault may change the routes, so what it should reach is derived from a run without one.
    clean = selftest(options.program, *subset, *(["--device", options.device] if options.device else []))
    devices = sorted({case["device"] for case in clean})
    if "cuda" not in devices and not options.device:
        print("skip cuda: no GPU, or a build without CUDA")
    held = []
    for device in devices:
        cases = [case for case in clean if case["device"] == device]
        held.append(report(device, "without a fault", cases, set(), ""))
        chosen = [each for each in CONTROLS if device in each.must_fail and each.fault in faults]
        with ThreadPoolExecutor(options.jobs) as pool:
            flags = [*subset, "--device", device, "--fault"]
            runs = [pool.submit(selftest, options.program, *flags, control.fault) for control in chosen]
            for control, run in zip(chosen, runs, strict=True):
                expected = {case["name"] for case in cases if "uses" in case and control.must_fail[device](case)}
                if not expected:
                    sys.exit(f"no {device} case reaches {control.fault}")
                held.append(report(device, control.fault, run.result(), expected, control.check))
    print(f"controls: {held.count(True)} passed, {held.count(False)} failed")
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
