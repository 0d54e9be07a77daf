"""Compares nibble's files with llama.cpp's at equal size, by KL divergence from the original on held-out text.

Prints a table and writes a plot. Every step leaves a file in the work folder, and is skipped if that file is there.
"""

import argparse
import json
import math
import re
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

PEER_TYPES = ["IQ2_S", "IQ3_XS", "IQ4_XS"]
WINDOW = 512
CALIBRATION_WINDOWS = 128
HELD_OUT_WINDOWS = 8  # Of prose, and as many of code.
KEY_BYTES = 16384  # Room for GQH's headers and nibble's provenance, so that its whole file is no larger.


def excerpts(documents: list[str], tokenizer: Tokenizer, count: int) -> list[str]:
    """Windows of text: each document's second, then each one's third, and so on. The first is mostly boilerplate."""
    encoded = [tokenizer.encode(document[:20_000]).ids for document in documents]

    def windows() -> Iterator[str]:
        for start in range(WINDOW, max(map(len, encoded)), WINDOW):
            yield from (tokenizer.decode(ids[start : start + WINDOW]) for ids in encoded if len(ids) >= start + WINDOW)

    return list(islice(windows(), count))


def write_texts(wikitext: Path, tokenizer: Tokenizer, work: Path) -> None:
    """Every fourth article, and every fourth module of Python's standard library, is held out."""
    articles = re.split(r"\n(?= = [^=])", wikitext.read_text())
    modules = [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))]
    held_out, calibration = [], []
    for documents in (articles, modules):
        held_out += excerpts(documents[::4], tokenizer, HELD_OUT_WINDOWS)
        rest = [document for index, document in enumerate(documents) if index % 4]
        calibration += excerpts(rest, tokenizer, CALIBRATION_WINDOWS // 2)
    for name, windows in (("held-out", held_out), ("calibration", calibration)):
        # Joined windows may come to a few tokens less, which would lose the last one.
        path, text = work / f"{name}.txt", "".join(windows) + windows[0][:1000]
        if path.exists() and path.read_text() != text:
            raise SystemExit(f"{work} holds the results for another text or tokenizer; choose another folder")
        path.write_text(text)


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def make(target: Path, *command: object) -> Path:
    """Runs a command in which `target` is the output, unless that is there. An interrupted one leaves no such file."""
    if not target.exists():
        partial = target.with_stem(target.stem + "-partial")
        run(*(partial if word == target else word for word in command))
        partial.rename(target)
    return target


@dataclass
class Point:
    name: str
    megabytes: float
    scores: dict[str, Any]

    @property
    def divergence(self) -> float:
        return float(self.scores["mean_kl"])


@dataclass
class Comparison:
    model: Path
    nibble: Path
    llama: Path
    work: Path

    def original(self) -> Path:
        path = self.work / "bf16.gguf"
        return make(path, self.nibble, "quantize", self.model, path, "--type", "bf16")

    def peer_file(self, kind: str) -> Path:
        matrix, path = self.work / "imatrix.gguf", self.work / f"{kind}.gguf"
        text = ["-f", self.work / "calibration.txt", "-c", WINDOW, "--chunks", CALIBRATION_WINDOWS, "--no-ppl"]
        make(matrix, self.llama / "llama-imatrix", "-m", self.original(), *text, "-o", matrix)
        types = ["--token-embedding-type", "q6_k", "--output-tensor-type", "q6_k"]
        return make(path, self.llama / "llama-quantize", "--imatrix", matrix, *types, self.original(), path, kind)

    def tensors(self, path: Path) -> Any:
        return json.loads(run(self.nibble, "inspect", path, "--json"))["tensors"]

    def ratio(self, kind: str) -> str:
        """Of nibble's divergence to the peer's, with its paired 95% interval, once both files are scored."""
        files = self.own_file(kind), self.peer_file(kind)
        ends = [{t["name"]: t["type"] for t in self.tensors(path) if "blk." not in t["name"]} for path in files]
        if ends[0] != ends[1] or files[0].stat().st_size > files[1].stat().st_size:
            raise SystemExit(f"{files[0]} is larger than {files[1]}, or differs in its embedding's or head's type")
        result = json.loads(run(self.nibble, "eval", "ratio", *(path.with_suffix(".json") for path in files), "--json"))
        return "**{:.2f}** ({:.2f} to {:.2f})".format(result["kl_ratio"], *result["kl_ratio_interval"])

    def own_file(self, kind: str) -> Path:
        tensors = self.tensors(self.peer_file(kind))
        weights = sum(math.prod(tensor["shape"]) for tensor in tensors)
        bits = math.floor(8000 * (sum(tensor["bytes"] for tensor in tensors) - KEY_BYTES) / weights) / 1000
        path = self.work / f"{bits}.gguf"
        flags = ["--calibration", self.work / "calibration.txt", "--work-dir", self.work / "work"]
        return make(path, self.nibble, "quantize", self.original(), path, "--bits", bits, *flags)

    def reference(self) -> Path:
        path = self.work / "held-out.ref"
        text = ["--text", self.work / "held-out.txt", "--window", WINDOW, "--score-from", 64]
        return make(path, self.nibble, "eval", self.original(), *text, "--save-reference", path)

    def score(self, path: Path) -> Point:
        scores = path.with_suffix(".json")
        if not scores.exists():
            scores.write_text(run(self.nibble, "eval", path, "--reference", self.reference(), "--json"))
        return Point(path.stem, path.stat().st_size / 1e6, json.loads(scores.read_text()))


def table(peers: list[Point], own: list[Point], ratios: list[str]) -> str:
    lines = ["| File | MB | KL | Prose | Code | Top-1 | KL ratio |", "|---|--:|--:|--:|--:|--:|--:|"]
    for peer, ours, ratio in zip(peers, own, ratios, strict=True):
        for label, point, last in ((f"llama.cpp {peer.name}", peer, ""), (f"nibble `--bits {ours.name}`", ours, ratio)):
            windows = point.scores["window_kl"]
            parts = [sum(part) / len(part) for part in (windows[:HELD_OUT_WINDOWS], windows[HELD_OUT_WINDOWS:])]
            divergences = " | ".join(f"{value:.4f}" for value in (point.divergence, *parts))
            agreement = point.scores["top1_agreement"]
            lines.append(f"| {label} | {point.megabytes:.1f} | {divergences} | {agreement:.1%} | {last} |")
    return "\n".join(lines)


def equal_size(own: list[Point], divergence: float) -> float:
    """Where the line through nibble's points, with divergence on a logarithmic axis, has this divergence."""
    for small, large in pairwise(own):
        if large.divergence <= divergence <= small.divergence:
            share = math.log(divergence / small.divergence) / math.log(large.divergence / small.divergence)
            return small.megabytes + share * (large.megabytes - small.megabytes)
    raise SystemExit(f"a divergence of {divergence:.4f} lies outside those of nibble's files")


def plot(peers: list[Point], own: list[Point]) -> str:
    sizes = [point.megabytes for point in peers + own]
    logs = [math.log10(point.divergence) for point in peers + own]

    def x(megabytes: float) -> float:
        return round(100 + 480 * (megabytes - min(sizes)) / (max(sizes) - min(sizes)), 1)

    def y(divergence: float) -> float:
        return round(260 - 210 * (math.log10(divergence) - min(logs)) / (max(logs) - min(logs)), 1)

    def text(left: float, top: float, words: object, anchor: str = "middle", colour: str = "black") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="660" height="330" fill="white"/>', text(350, 320, "File size in MB")]
    parts.append(text(10, 18, "Mean KL divergence from the original", "start"))
    for tick in (digit / 10**power for power in range(-1, 5) for digit in (1, 2, 5)):
        if 30 <= y(tick) <= 280:
            parts += [f'<path d="M60 {y(tick)}H640" stroke="#ddd"/>', text(52, y(tick) + 4, f"{tick:g}", "end")]
    parts += [text(x(point.megabytes), 298, round(point.megabytes)) for point in peers]
    for row, (name, points, colour) in enumerate([("llama.cpp", peers, "#b45309"), ("nibble", own, "#1d4ed8")]):
        places = [(x(point.megabytes), y(point.divergence)) for point in points]
        line = " ".join(f"{left},{top}" for left, top in places)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{left}" cy="{top}" r="4" fill="{colour}"/>' for left, top in places]
        parts.append(text(640, 50 + 18 * row, name, "end", colour))
    parts += [text(x(point.megabytes) + 8, y(point.divergence) - 8, point.name, "start") for point in peers]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 330" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder, whose embedding is also its head")
    parser.add_argument("wikitext", type=Path, help="WikiText-2's raw test set")
    parser.add_argument("llama", type=Path, help="the folder with llama-imatrix and llama-quantize")
    parser.add_argument("work", type=Path)
    parser.add_argument("--nibble", type=Path, default="build/nibble")
    parser.add_argument("--plot", type=Path, default="docs/divergence.svg")
    flags = parser.parse_args()

    flags.work.mkdir(exist_ok=True)
    write_texts(flags.wikitext, Tokenizer.from_file(str(flags.model / "tokenizer.json")), flags.work)
    comparison = Comparison(flags.model, flags.nibble, flags.llama, flags.work)
    peers = [comparison.score(comparison.peer_file(kind)) for kind in PEER_TYPES]
    own = [comparison.score(comparison.own_file(kind)) for kind in PEER_TYPES]
    flags.plot.write_text(plot(peers, own))
    print(table(peers, own, [comparison.ratio(kind) for kind in PEER_TYPES]))
    print(f"nibble equals {peers[-1].name} at {equal_size(own, peers[-1].divergence):.0f} MB")


if __name__ == "__main__":
    main()
