import json
import shutil

import gguf
import numpy as np
import pytest
from model_files import write_folder

GATE = "model.layers.0.mlp.gate_proj.weight"

# Relative RMS error on Gaussian weights. For the stock types but IQ2 it is what llama.cpp's encoders reach without an
# importance matrix.
BOUNDS = {"gqh4": 0.073, "gqh3": 0.149, "gqh2_h": 0.312, "gqh2_c": 0.34, "nvfp4": 0.085, "fp8": 0.027}
BOUNDS |= {"q2_k": 0.297, "q3_k": 0.151, "q4_k": 0.0715, "q5_k": 0.0362, "q6_k": 0.0178, "q8_0": 0.0053}
BOUNDS |= {"q4_0": 0.086, "q5_0": 0.0427, "iq4_nl": 0.0765, "iq4_xs": 0.0771}
BOUNDS |= {"iq2_xxs": 0.333, "iq2_xs": 0.289, "iq2_s": 0.243}


def write_llama(folder, gate, tied=False, layers=1, others=None):
    """Layers around the given gate matrix, which is the first one's. `others` replaces further tensors."""
    inner, hidden = gate.shape
    config = {"model_type": "llama", "vocab_size": 32, "hidden_size": hidden, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 1, "head_dim": 32, "max_position_embeddings": 64}
    layer = {f"self_attn.{name}_proj": [32, hidden] for name in "qkv"} | {"self_attn.o_proj": [hidden, 32]}
    layer |= {"mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden], "mlp.down_proj": [hidden, inner]}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": [32, hidden], "model.norm": [hidden]} | ({} if tied else {"lm_head": [32, hidden]})
    weights = {f"{name}.weight": gaussian(*shape) for name, shape in shapes.items()} | {GATE: gate}
    return write_folder(folder, config | {"tie_word_embeddings": tied}, weights | (others or {}))


def gaussian(*shape):
    return np.random.default_rng(1).normal(0, 0.02, shape).astype(np.float32)


def types_of(report):
    return {tensor["name"]: tensor["type"] for tensor in report["tensors"]}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source", gaussian(256, 256))


@pytest.fixture
def recoded(nibble, dump, report, tmp_path, out):
    def run(gate, name):
        nibble("quantize", write_llama(tmp_path / "source", gate), out, "--type", name)
        assert types_of(report(out))["blk.0.ffn_gate.weight"] == name
        return dump(out, "blk.0.ffn_gate.weight").reshape(gate.shape)

    return run


@pytest.mark.parametrize("name", BOUNDS)
def test_error_on_gaussian_weights(recoded, name):
    gate = gaussian(512, 512)
    assert np.linalg.norm(recoded(gate, name) - gate) / np.linalg.norm(gate) <= BOUNDS[name]


@pytest.mark.parametrize("name", ["f16", "bf16", "fp8"])
def test_small_floats_round_as_torch_does_at_every_border(recoded, name):
    import torch

    kind = {"f16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}[name]
    patterns = torch.arange(128, dtype=torch.uint8) if name == "fp8" else torch.arange(1 << 15).to(torch.int16)
    values = patterns.view(kind).float().numpy()
    values = values[np.isfinite(values)]
    ties = values[:-1] + np.diff(values) / 2
    cases = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    gate = np.full((1024, 257), values[-1])  # With the largest value in each row, FP8's row scales are 1.
    gate[:, :-1] = np.resize(np.concatenate([cases, -cases]), (1024, 256))
    expected = torch.from_numpy(gate).to(kind).float().numpy()
    np.testing.assert_array_equal(recoded(gate, name).view(np.uint32), expected.view(np.uint32))


def test_the_gguf_package_decodes_a_stock_file_as_nibble_does(nibble, dump, source, out):
    nibble("quantize", source, out, "--type", "Q4_K")
    reader = gguf.GGUFReader(out)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_S
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q4_K", "Q6_K", "IQ4_NL"}
    for tensor in reader.tensors:
        np.testing.assert_array_equal(dump(out, tensor.name), gguf.dequantize(tensor.data, tensor.tensor_type).ravel())


@pytest.mark.parametrize(("tied", "embedding"), [(False, "q3_k"), (True, "q6_k")])
def test_an_embedding_that_is_also_the_head_gets_the_heads_type(nibble, report, tmp_path, out, tied, embedding):
    nibble("quantize", write_llama(tmp_path / "source", gaussian(256, 256), tied), out, "--type", "q3kxl")
    types = types_of(report(out))
    assert (types["token_embd.weight"], types.get("output.weight")) == (embedding, None if tied else "q6_k")


def test_rows_that_do_not_fit_get_a_stock_type_and_the_summary_says_so(nibble, report, tmp_path, out):
    summary = nibble("quantize", write_llama(tmp_path / "source", gaussian(40, 96)), out, "--type", "gqh4").stdout
    types = types_of(report(out))
    assert [types[f"{name}.weight"] for name in ["blk.0.ffn_up", "blk.0.ffn_down", "output"]] == [
        "iq4_nl",
        "f16",
        "q8_0",
    ]
    assert "5 tensors are iq4_nl instead of gqh4: a row of 96 weights is not a multiple of 256" in summary
    assert "1 tensor is f16 instead of gqh4: a row of 40 weights" in summary


def down_with_column(first, rest):
    down = gaussian(512, 256)
    down[:, 5] *= rest
    down[0, 5] = first
    return down


@pytest.fixture
def with_downs(tmp_path):
    """Eight layers, of which one may be protected."""

    def write(downs):
        others = {f"model.layers.{layer}.mlp.down_proj.weight": down for layer, down in downs.items()}
        return write_llama(tmp_path / "source", gaussian(256, 512), layers=8, others=others)

    return write


@pytest.mark.parametrize("name", ["gqh4", "q3kxl", "gqh2_c", "nvfp4", "q4_k"])
def test_the_column_of_a_super_weight_is_not_drowned(nibble, dump, report, with_downs, out, name):
    down = down_with_column(1.4, 0.02)  # SmolLM2-1.7B's proportions.
    summary = nibble("quantize", with_downs({2: down_with_column(1.4, 0.2), 6: down}), out, "--type", name).stdout
    column = dump(out, "blk.6.ffn_down.weight").reshape(down.shape)[:, 5]
    assert np.linalg.norm((column - down[:, 5])[1:]) < 0.5 * np.linalg.norm(down[1:, 5])
    assert [tensor for tensor, kind in types_of(report(out)).items() if kind == "q8_0"] == ["blk.6.ffn_down.weight"]
    assert "blk.6.ffn_down.weight is q8_0 instead of" in summary and "super weight" in summary


def test_a_plain_outlier_or_a_dead_column_is_no_super_weight(nibble, report, with_downs, out):
    nibble("quantize", with_downs({1: down_with_column(1.4, 1), 2: down_with_column(0.05, 0)}), out, "--type", "gqh4")
    assert {kind for name, kind in types_of(report(out)).items() if "ffn_down" in name} == {"gqh4"}


def test_a_super_weight_in_a_quantised_source_is_copied(nibble, dump, with_downs, tmp_path, out):
    source, name = tmp_path / "source.gguf", "blk.6.ffn_down.weight"
    nibble("quantize", with_downs({6: down_with_column(1.4, 0.02)}), source, "--type", "gqh4")
    nibble("quantize", source, out, "--type", "gqh3")
    assert dump(out, name).tobytes() == dump(source, name).tobytes()


def test_keeps_the_keys_and_mtp_block_and_copies_what_is_in_its_format(nibble, report, dump, hybrid, tmp_path, out):
    source = tmp_path / "source.gguf"
    nibble("synth", hybrid, source, "--type", "gqh4")
    nibble("quantize", source, out, "--type", "q3kxl")
    before, after = report(source), report(out)
    assert after["metadata"] == before["metadata"] | {"nibble.type": "q3kxl"}
    assert list(types_of(after)) == list(types_of(before))
    assert types_of(after)["blk.8.ffn_up.weight"] == "gqh3"
    for name in ["blk.8.nextn.eh_proj.weight", "blk.0.ssm_a", "output.weight"]:
        assert dump(out, name).tobytes() == dump(source, name).tobytes()


def test_names_the_tensor_with_a_nan_and_keeps_the_earlier_output(refuses, tmp_path, out):
    gate = gaussian(256, 256)
    gate[7, 3] = np.nan
    out.write_bytes(b"earlier")
    cause = "blk.0.ffn_gate.weight: row 7 holds a weight that is not finite"
    refuses(cause, "quantize", write_llama(tmp_path / "source", gate), out, "--type", "gqh4")
    assert out.read_bytes() == b"earlier"


def test_refuses_an_unknown_type_and_an_incomplete_model(refuses, source, out):
    refuses('unknown type "q4_k_m"; choose one of q3kxl, gqh4', "quantize", source, out, "--type", "q4_k_m")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    refuses("lacks the tensor", "quantize", source, out, "--type", "gqh4")
    assert not out.exists()


def test_refuses_to_overwrite_its_source(nibble, refuses, source, tmp_path, out):
    nibble("quantize", source, out, "--type", "f16")
    original = out.read_bytes()
    (tmp_path / "link.gguf").symlink_to(out)
    parts = [shutil.copy(out, tmp_path / f"m-0000{part}-of-00002.gguf") for part in (1, 2)]
    for paths in [(out, out), (tmp_path / "link.gguf", out), (out, f"{source}/../out.gguf"), parts]:
        refuses("is the source", "quantize", *paths, "--type", "gqh4")
    refuses("is not a GGUF file", "quantize", source, source / "model.safetensors", "--type", "gqh4")
    assert out.read_bytes() == original


@pytest.mark.parametrize("command", ["quantize", "synth"])
def test_split_files_hold_the_same_tensors(nibble, report, dump, source, hybrid, tmp_path, out, command):
    origin = source if command == "quantize" else hybrid
    nibble(command, origin, out, "--type", "gqh4")
    limit = 80_000 if command == "quantize" else 1_000_000
    summary = nibble(
        command, origin, tmp_path / "m.gguf", "--type", "gqh4", "--split-size", f"{limit // 1000}kB"
    ).stdout
    parts = sorted(tmp_path.glob("m*.gguf"))
    assert f"wrote {len(parts)} parts; open the model as {tmp_path}/m-00001-of-{len(parts):05}.gguf" in summary
    assert all(part.stat().st_size < 1.05 * limit for part in parts[1:])  # The first also holds the vocabulary.
    assert types_of(report(parts[0])) == types_of(report(out))
    for name in ["token_embd.weight", "blk.0.ffn_down.weight", "output.weight"]:
        assert dump(parts[0], name).tobytes() == dump(out, name).tobytes()


def test_parts_do_not_overwrite_their_source(nibble, refuses, source, tmp_path, out):
    flags = ["--type", "gqh4", "--split-size", "80kB"]
    nibble("quantize", source, out, *flags)
    refuses("is the source", "quantize", max(tmp_path.glob("out-*")), out, *flags)


@pytest.mark.parametrize("size", ["0", "-1", "big", "5 parsecs", "99999999999TB"])
def test_refuses_a_senseless_split_size(nibble, source, out, size):
    result = nibble("quantize", source, out, "--type", "gqh4", f"--split-size={size}", check=False)
    assert result.returncode > 0 and "--split-size" in result.stderr
