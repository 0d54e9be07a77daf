"""The KL divergence that each of the GPU's activation policies adds on a llama model, computed on the CPU.

The matrix products round their operands as the kernels do, but for the 16-bit rounding of a group's scale. Everything
else is float32 in `transformers`. The model passes through memory one layer at a time.
"""

import argparse
import copy
import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

RUN, GROUP = 16, 512  # Columns that are turned together, and that share a multiplier.
WEIGHT_OFFSET = 0.5 / RUN
HADAMARD = torch.tensor(
    [[(-1.0) ** ((col & index) ^ (col & col >> 1 & 5)).bit_count() for index in range(RUN)] for col in range(RUN)]
)
MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

Product = Callable[[Tensor], Tensor]


@dataclass
class Matrix:
    weights: Tensor
    codes: Tensor | None = None  # In GQH4, with the level of each code.
    levels: Tensor | None = None


class File:
    def __init__(self, program: str, path: Path) -> None:
        self.command, self.path = [program, "inspect", str(path)], path
        tensors = json.loads(subprocess.check_output([*self.command, "--json"]))["tensors"]
        self.tensors, end = {}, path.stat().st_size
        for tensor in reversed(tensors):  # `quantize` writes them in order, each padded to 32 bytes.
            end -= tensor["bytes"] + -tensor["bytes"] % 32
            self.tensors[tensor["name"]] = tensor | {"offset": end}

    def matrix(self, name: str) -> Matrix:
        tensor = self.tensors[name]
        dump = bytearray(subprocess.check_output([*self.command, "--dump", name]))
        weights = torch.frombuffer(dump, dtype=torch.float32).view(tensor["shape"])
        if tensor["type"] != "gqh4":
            return Matrix(weights)
        with self.path.open("rb") as file:
            file.seek(tensor["offset"])
            packed = torch.frombuffer(bytearray(file.read(tensor["bytes"])), dtype=torch.uint8).view(-1, 137)[:, 9:]
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(weights.shape).int()
        # The runs that hold the top level show the others as shares of it.
        runs, run_codes = weights.view(-1, RUN)[:65536], codes.view(-1, RUN)[:65536]
        top = (runs * (run_codes == 15)).sum(1, keepdim=True) / (run_codes == 15).sum(1, keepdim=True)
        levels = torch.stack([(runs / top)[run_codes == code].nanmedian() for code in range(16)])
        return Matrix(weights, codes, levels)


def turn(values: Tensor) -> Tensor:
    return (values.reshape(-1, RUN) @ HADAMARD).view(values.shape)


def bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def exact(matrix: Matrix) -> Product:
    return lambda x: x @ matrix.weights.T


def in_bfloat16(matrix: Matrix) -> Product:
    weights = bfloat16(matrix.weights)
    return lambda x: bfloat16(x) @ weights.T


def in_int8(matrix: Matrix, denominators: range = range(127, 0, -1)) -> Product:
    weights, levels = matrix.weights, matrix.levels
    if levels is not None:
        rounded = min(((levels * n).round() / n for n in denominators), key=lambda each: float((each - levels).norm()))
        weights = weights * (rounded / levels)[matrix.codes]
    inverses = 126.5 / turn(weights).abs().amax(dim=1, keepdim=True).clamp(min=2**-70)
    inverses = (inverses.view(torch.int32) & -65536).view(torch.float32)
    narrow = torch.bfloat16 if levels is None else torch.float16
    integers = turn((weights * inverses - WEIGHT_OFFSET).to(narrow).float()).round()

    def product(x: Tensor) -> Tensor:
        cols = x.shape[-1]
        unit = (x.norm(dim=-1, keepdim=True) * (RUN * cols) ** 0.5 * 2**-24 / 0.9).clamp(min=2**-70)
        groups = [part / unit for part in torch.split(turn(x), GROUP, dim=-1)]
        multipliers = [(part.abs().amax(dim=-1, keepdim=True) / 127).ceil().int() | 1 for part in groups]
        turned = torch.cat([(part / m).round() * m for part, m in zip(groups, multipliers, strict=True)], dim=-1)
        sums: Tensor = turned @ integers.T * unit / RUN + x.sum(dim=-1, keepdim=True) * WEIGHT_OFFSET
        return sums / inverses.T

    return product


def in_w4a4(matrix: Matrix) -> Product:
    """The input scale comes from the scored text itself, so nothing clips."""

    def product(x: Tensor) -> Tensor:
        runs = bfloat16(x).reshape(-1, 16)
        divisor = 2688 / runs.abs().max()
        scales = (divisor * runs.abs().amax(dim=1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
        values = (runs * divisor / scales).nan_to_num(0, 0, 0)
        spacing = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1, 2))
        rounded: Tensor = ((values / spacing).round() * spacing).clamp(-6, 6) * scales / divisor
        return rounded.view(x.shape) @ matrix.weights.T

    return product


# The first of each type is what the others are measured against.
POLICIES: dict[str, dict[str, Callable[[Matrix], Product]]] = {
    "gqh4": {
        "the weights alone": exact,
        "16": in_bfloat16,
        "8": in_int8,
        "8, denominator 127": lambda matrix: in_int8(matrix, range(127, 128)),
    },
    "nvfp4": {"the weights alone": exact, "8": in_int8, "4": in_w4a4},
}


def install(layer: Any, module: str, product: Product, head_size: int) -> None:
    def forward(x: Tensor) -> Tensor:
        y = product(x)
        if module.endswith(("q_proj", "k_proj")):  # GGUF interleaves the halves of each head.
            y = torch.unflatten(y, -1, (-1, head_size // 2, 2)).transpose(-1, -2).flatten(-3)
        return y

    layer.get_submodule(module).forward = forward


def divergences(truth: Tensor, other: Tensor) -> str:
    """For each window, and for all."""
    means = (truth.exp() * (truth - other)).sum(dim=-1).mean(dim=-1)
    return " ".join(f"{value:9.5f}" for value in [*means, means.mean()])


def measure(model: Any, ids: Tensor, files: dict[str, File]) -> None:
    body = model.model
    positions = body.rotary_emb(torch.zeros(1), torch.arange(ids.shape[1])[None])
    original = body.embed_tokens(ids).float()
    streams: dict[tuple[str, str], Tensor] = {}
    for kind, file in files.items():
        embedded = file.matrix("token_embd.weight").weights[ids]
        streams |= {(kind, policy): embedded for policy in POLICIES[kind]}
    for index, source in enumerate(body.layers):
        layer = copy.deepcopy(source).float()
        original = layer(original, position_embeddings=positions)
        for kind, file in files.items():
            matrices = {module: file.matrix(f"blk.{index}.{name}.weight") for module, name in MODULES.items()}
            for policy, prepare in POLICIES[kind].items():
                for module, matrix in matrices.items():
                    install(layer, module, prepare(matrix), layer.self_attn.head_dim)
                streams[kind, policy] = layer(streams[kind, policy], position_embeddings=positions)

    def log_probabilities(stream: Tensor, head: Tensor) -> Tensor:
        logits: Tensor = body.norm(stream) @ head.T
        return logits.log_softmax(dim=-1)

    truth = log_probabilities(original, model.lm_head.weight.float())
    for kind, file in files.items():
        head = file.matrix("output.weight" if "output.weight" in file.tensors else "token_embd.weight").weights
        against = truth
        for policy in POLICIES[kind]:
            ours = log_probabilities(streams[kind, policy], head)
            print(f"{kind:6}{policy:24}{divergences(against, ours)}")
            against = ours if against is truth else against


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face folder or hub name")
    parser.add_argument("texts", type=Path, nargs="+", help="each gives one window")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--type", action="append", choices=POLICIES, help="by default all")
    parser.add_argument("--nibble", default="build/nibble")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    windows = [tokenizer(text.read_text("utf-8-sig")[: 20 * options.window]).input_ids for text in options.texts]
    if min(map(len, windows)) < options.window:
        parser.error(f"each text needs {options.window} tokens")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        files = {}
        for kind in options.type or POLICIES:
            path = Path(folder) / f"{kind}.gguf"
            subprocess.run([options.nibble, "quantize", options.model, path, "--type", kind], check=True)
            files[kind] = File(options.nibble, path)
        ids = torch.tensor([window[: options.window] for window in windows])
        measure(AutoModelForCausalLM.from_pretrained(options.model), ids, files)


if __name__ == "__main__":
    main()
