import json
import random
import signal
import string
import subprocess
import time

import gguf
import pytest
from model_files import DENSE

SHORT = ["--calibration-tokens", 512]


@pytest.fixture
def text(tmp_path):
    letters = random.Random(1)
    words = ["".join(letters.choices(string.ascii_lowercase, k=4)) for _ in range(12)]
    path = tmp_path / "text.txt"
    path.write_text("\n".join(" ".join(letters.choices(words, k=10)) for _ in range(100)))
    return path


@pytest.fixture
def model(nibble, hybrid, tmp_path):
    """Four layers and an MTP block, or what `changes` make of it."""

    def make(changes=None, seed=0):
        config = json.loads(hybrid.read_text())
        config |= {"num_hidden_layers": 4, "layer_types": config["layer_types"][:4]}
        path = tmp_path / "small.json"
        path.write_text(json.dumps(config if changes is None else DENSE | {"vocab_size": 400} | changes))
        nibble("synth", path, tmp_path / "source.gguf", "--type", "bf16", "--seed", seed)
        return tmp_path / "source.gguf"

    return make


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def divergence(nibble, text):
    def measure(model, source):
        flags = ["--text", text, "--window", 128, "--windows", 2, "--activations", 16, "--json"]
        flags += ["--device", "cpu"]  # A GPU would round F32 weights to bfloat16.
        return json.loads(nibble("eval", model, "--reference", source, *flags).stdout)["mean_kl"]

    return measure


def keys_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if key.startswith("nibble.")}


@pytest.mark.parametrize(
    ("changes", "folded"),
    [
        (None, ["blk.0.ssm_norm.weight", "blk.0.post_attention_norm.weight", "blk.4.attn_norm.weight"]),
        ({"model_type": "qwen2"}, ["blk.0.attn_v.bias", "blk.0.ffn_up.weight"]),
        ({"model_type": "llama", "tie_word_embeddings": True, "intermediate_size": 96}, ["blk.0.ffn_norm.weight"]),
    ],
)
def test_folded_scales_change_no_output(nibble, model, text, out, dump, divergence, changes, folded):
    source = model(changes)
    nibble("quantize", source, out, "--type", "f32", "--calibration", text, *SHORT)
    for name in folded:
        assert dump(out, name) != pytest.approx(dump(source, name), rel=1e-3)
    assert divergence(out, source) < 1e-5


def test_calibration_lowers_the_divergence_and_says_what_it_used(nibble, model, text, out, divergence, tmp_path):
    source = model()
    nibble("quantize", source, out, "--type", "gqh4")
    plain = divergence(out, source)
    summary = nibble("quantize", source, out, "--type", "gqh4", "--calibration", text).stdout
    assert divergence(out, source) < 0.6 * plain
    assert "tokens of given text; a longer one would do better" in summary
    assert not (tmp_path / "out.gguf.work").exists()


def test_a_text_of_two_batches_lets_the_matrices_be_refitted(nibble, model, text, out, divergence):
    source = model()
    divergences = []
    for tokens in (2048, 4096):
        nibble("quantize", source, out, "--type", "gqh3", "--calibration", text, "--calibration-tokens", tokens)
        divergences.append(divergence(out, source))
    assert divergences[1] < 0.7 * divergences[0]


def test_a_block_that_is_lost_from_the_work_folder_is_made_again(nibble, model, text, out, tmp_path):
    source = model({"model_type": "llama", "num_hidden_layers": 2})
    command = [
        "quantize",
        source,
        out,
        "--type",
        "q4_0",
        "--calibration",
        text,
        *SHORT,
        "--work-dir",
        tmp_path / "work",
    ]
    nibble(*command)
    whole = out.read_bytes()
    next((tmp_path / "work").glob("*-block-0.gguf")).unlink()
    nibble(*command)
    assert out.read_bytes() == whole


def test_bits_fill_the_budget_from_generated_text(nibble, model, out, report, tmp_path):
    source = model()
    for bits in (3.2, 4.6):
        result = nibble("quantize", source, out, "--bits", bits, *SHORT, "--work-dir", tmp_path / "work")
        assert ("Measuring" in result.stderr) == (bits == 3.2)  # The second size reuses the measurements.
        total = next(line for line in result.stdout.splitlines() if line.startswith("total"))
        assert bits - 0.03 <= float(total.split()[-1]) <= bits
        types = {tensor["name"]: tensor["type"] for tensor in report(out)["tensors"]}
        assert len({kind for name, kind in types.items() if ".ffn_" in name and "blk.4" not in name}) > 1
        assert (types["output.weight"], types["blk.4.nextn.eh_proj.weight"]) == ("q6_k", "gqh4")
    assert nibble("run", out, "-p", "hello", "--max-tokens", 4, "--draft", "mtp", text=False).stdout


def test_nvfp4_gets_input_scales_and_provenance(nibble, model, text, out, dump, tmp_path):
    source = model({"model_type": "llama"})
    nibble("quantize", source, out, "--type", "nvfp4", "--calibration", text, *SHORT)
    scales = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors if "input_scale" in tensor.name}
    assert len(scales) == 7
    assert scales["blk.0.ffn_gate.input_scale"] == scales["blk.0.ffn_up.input_scale"]

    ids = json.loads(nibble("tokenize", source, "--file", text).stdout)
    rows = dump(out, "token_embd.weight").reshape(-1, 64)[ids]
    inputs = rows / (rows**2).mean(axis=1, keepdims=True) ** 0.5 * dump(out, "blk.0.attn_norm.weight")
    assert scales["blk.0.attn_q.input_scale"] == pytest.approx(abs(inputs).max() / (6 * 448), rel=0.01)

    keys = keys_of(out)
    assert (keys["nibble.calibration.text"], keys["nibble.calibration.tokens"]) == ("given", 512)
    nibble("quantize", out, tmp_path / "again.gguf", "--type", "q8_0")
    assert not any("calibration" in key for key in keys_of(tmp_path / "again.gguf"))


def kill_at(build, command, work, piece):
    with subprocess.Popen([build / "nibble", *map(str, command)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(work.glob(f"*-{piece}.gguf")):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def test_a_killed_run_goes_on_to_the_same_bytes(nibble, build, model, text, out, tmp_path):
    command = ["quantize", model(), out, "--bits", 4, "--calibration", text, "--calibration-tokens", 2560]
    nibble(*command)
    whole = out.read_bytes()
    out.unlink()
    work = tmp_path / "out.gguf.work"
    kept = {}
    for piece in ("probes", "streams", "block-2"):
        kill_at(build, command, work, piece)
        assert not out.exists()
        assert all(path.stat().st_mtime_ns == changed for path, changed in kept.items())
        kept |= {path: path.stat().st_mtime_ns for path in work.glob("*-block-0.gguf")}
    assert kept
    (work / "notes.txt").write_text("mine")
    assert "Measuring" not in nibble(*command).stderr
    assert out.read_bytes() == whole
    assert [path.name for path in work.iterdir()] == ["notes.txt"]


def test_text_that_was_written_before_a_kill_is_kept(nibble, build, model, out, tmp_path):
    source = model({"model_type": "llama", "max_position_embeddings": 64})
    work = tmp_path / "work"
    command = ["quantize", source, out, "--type", "q4_0", "--calibrate", "--device", "cpu", "--work-dir", work]
    nibble(*command[:-2])
    whole = out.read_bytes()

    def written():
        return gguf.GGUFReader(next(work.glob("*-text.gguf"))).fields["tokens"].contents()

    kill_at(build, command, work, "text")
    start = written()
    assert 0 < len(start) < 65536
    nibble(*command)
    assert written()[: len(start)] == start and len(written()) == 65536
    assert out.read_bytes() == whole


def test_the_work_of_another_model_or_text_is_not_reused(nibble, model, text, out, tmp_path):
    def measures(seed):
        flags = ["--type", "q4_0", "--calibration", text, *SHORT, "--work-dir", tmp_path / "work"]
        return "Quantising" in nibble("quantize", model({"model_type": "llama"}, seed), out, *flags).stderr

    assert [measures(0), measures(0), measures(1)] == [True, False, True]
    text.write_bytes(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n"))
    assert not measures(1)
    text.write_text(text.read_text().upper())
    assert measures(1)


def test_scales_beside_the_weights_count_as_another_model(nibble, model, text, out, dump, tmp_path):
    source = tmp_path / "fp8.gguf"
    nibble("quantize", model({"model_type": "llama"}), source, "--type", "fp8")
    flags = ["--type", "q4_0", "--calibration", text, *SHORT, "--work-dir", tmp_path / "work"]
    nibble("quantize", source, out, *flags)
    scales = dump(source, "blk.0.ffn_down.scale")
    source.write_bytes(source.read_bytes().replace(scales.tobytes(), (4 * scales).tobytes()))
    assert "Quantising" in nibble("quantize", source, out, *flags).stderr


def test_refusals_come_before_any_work(refuses, model, text, out, tmp_path):
    source = model()
    (tmp_path / "short.txt").write_text("too short")
    for cause, *flags in [
        ("either --type or --bits",),
        ("either --type or --bits", "--type", "gqh4", "--bits", 4),
        ("for this model the range is 2.92 to 8.5", "--bits", 2),
        ("cannot reach nan bits", "--bits", "nan"),
        ("cannot reach 16 bits", "--bits", 16),
        ("only apply to a calibration", "--type", "q4_0", "--work-dir", tmp_path / "work"),
        ("does not quantise to it", "--type", "iq3_s", "--calibrate"),
        ("less than one window", "--bits", 4, "--calibration", tmp_path / "short.txt"),
        ("No such file", "--bits", 4, "--calibration", tmp_path / "absent.txt"),
        ("cannot calibrate on 0 tokens", "--bits", 4, "--calibration-tokens", 0),
        ("cannot create the work folder", "--bits", 4, "--work-dir", text),
    ]:
        refuses(cause, "quantize", source, out, *flags)
    refuses("cannot write", "quantize", source, tmp_path / "absent" / "out.gguf", "--bits", 4)
    assert not list(tmp_path.glob("out.gguf*"))
