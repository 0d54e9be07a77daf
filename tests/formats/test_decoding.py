"""Every format decodes to the bits that an independent decoder gives, on random bytes."""

import gguf
import numpy as np
import pytest
from model_files import GQH_HEADERS, byte_list, gqh_entry, gqh_headers, raw_gguf

from formats import gqh_oracle

ROWS, COLS = 64, 1024
STOCK = ["Q4_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
STOCK += ["Q4_1", "Q5_0", "Q5_1", "MXFP4", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def random_bytes(*shape, below=256):
    return np.random.default_rng(1).integers(below, size=shape, dtype=np.uint8)


def assert_same_bits(actual, expected):
    """Signed zeros must agree. A NaN may carry any payload."""
    expected = np.asarray(expected).ravel()
    assert expected.dtype == np.float32 and np.isfinite(expected).mean() > 0.8
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(actual.view(np.uint32)[numbers], expected.view(np.uint32)[numbers])


@pytest.fixture
def decode(tmp_path, dump):
    def run(kind, data, shape=(ROWS, COLS), keys=()):
        path = tmp_path / "tensor.gguf"
        path.write_bytes(raw_gguf([("w", kind, shape, data.tobytes())], keys))
        return dump(path, "w")

    return run


@pytest.fixture(scope="module")
def tables(shared):
    return gqh_oracle.read_tables(shared / "data/gqh/tables.json")


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("name", ["F32", *STOCK, "NVFP4"])
def test_stock_formats_match_the_gguf_package(decode, name):
    kind = gguf.GGMLQuantizationType[name]
    shape = (4 * ROWS, COLS)  # Enough to meet each of IQ2_S's 1,024 vectors.
    data = random_bytes(*gguf.quant_shape_to_byte_shape(shape, kind))
    if name == "NVFP4":
        data.reshape(-1, 36)[:, :4] %= 0x7F
    assert_same_bits(decode(kind, data, shape), gguf.dequantize(data, kind))


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_every_16_bit_float_matches_the_gguf_package(decode, name):
    kind = gguf.GGMLQuantizationType[name]
    data = np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(ROWS, -1)
    assert_same_bits(decode(kind, data), gguf.dequantize(data, kind))


def test_every_fp8_matches_torch(tmp_path, dump):
    import safetensors.torch
    import torch

    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).reshape(4, 64)
    safetensors.torch.save_file({"w": values}, tmp_path / "w.safetensors")
    assert_same_bits(dump(tmp_path / "w.safetensors", "w"), values.float().numpy())


@pytest.mark.parametrize("name", ["gqh4", "gqh3", "gqh2_h"])
def test_gqh_matches_a_numpy_decoder_on_every_grid(decode, tables, name):
    kind, size = gqh_oracle.TYPES[name]
    blocks = random_bytes(ROWS * COLS // 256, size)
    blocks[:, 0] = np.arange(256)
    for grid in range(12):
        scale = 3e-38 if grid == 5 else 0.0137 * (grid + 1)  # The first gives subnormal weights.
        header = byte_list(GQH_HEADERS, gqh_headers(gqh_entry("w", kind, scale, grid)))
        expected = gqh_oracle.decode_with_header(tables, name, blocks, scale, grid)
        assert_same_bits(decode(kind, blocks, keys=[header]), expected)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_gqh2_c_matches_a_numpy_decoder(decode, tables):
    kind, size = gqh_oracle.TYPES["gqh2_c"]
    blocks = random_bytes(ROWS * COLS // 256, size)
    assert_same_bits(decode(kind, blocks), gqh_oracle.decode_codebook(tables, blocks))


def test_nvfp4_matches_compressed_tensors(tmp_path, dump):
    import safetensors.torch
    import torch
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    codes = torch.from_numpy(random_bytes(ROWS, COLS // 2))
    scales = torch.from_numpy(random_bytes(ROWS, COLS // 16, below=0x7F)).view(torch.float8_e4m3fn)
    divisor = torch.tensor([2688 / 0.731])
    module = {"m.weight_packed": codes, "m.weight_scale": scales, "m.weight_global_scale": divisor}
    safetensors.torch.save_file(module, tmp_path / "m.safetensors")

    # The library's own two steps, in float32 rather than its default of bfloat16.
    levels = unpack_fp4_from_uint8(codes, ROWS, COLS, dtype=torch.float32)
    arguments = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    expected = dequantize(levels, scales.float(), args=arguments, global_scale=divisor, dtype=torch.float32)
    assert_same_bits(dump(tmp_path / "m.safetensors", "m.weight"), expected.numpy())
