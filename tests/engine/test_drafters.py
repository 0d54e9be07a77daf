"""Drafters against the `dflash` package, in every spelling, and through the commands."""

import functools
import json
import re
import subprocess

import numpy as np
import pytest
from model_files import write_gguf
from safetensors.numpy import load_file, save_file

from engine import drafters, oracle

IDS = np.random.default_rng(5).integers(500, size=200).tolist()  # Nearly three windows.
# Relative RMS error of the hidden states. The cpu back end has a 16-bit cache, and a GPU 16-bit operands too.
TOLERANCES = {"reference": 2e-5, "cpu": 5e-3, "cuda": 5e-2}
on_every_device = pytest.mark.parametrize("device", TOLERANCES, indirect=True)


@pytest.fixture(scope="session")
def target(random_model):
    return random_model("qwen35").folder


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, drafters.random_drafter(folder, drafters.CONFIGS[name])

    return make


@pytest.fixture(scope="session")
def probe(build):
    def run(model, drafter, device="reference", block_size=8, ids=IDS):
        command = [build / "tests/draft_probe", model, drafter, device, block_size, *ids]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        return json.loads(result.stdout) if result.returncode == 0 else result.stderr

    return run


def assert_matches(ours, theirs, device):
    stream = np.reshape(ours["stream"], theirs.stream.shape)
    error = np.sqrt(np.mean((stream - theirs.stream) ** 2) / np.mean(theirs.stream**2))
    print(f"relative error {error:.2g}")
    assert error < TOLERANCES[device]
    candidates = np.reshape(ours["candidates"], (len(stream), 16)).astype(int)
    if device == "reference":
        assert candidates.tolist() == np.argsort(-theirs.logits)[:, :16].tolist()
    # Rounding may swap candidates whose logits are nearly equal.
    slack = 10 * TOLERANCES[device]
    assert np.abs(np.take_along_axis(theirs.logits, candidates, 1) + np.sort(-theirs.logits)[:, :16]).max() < slack
    assert device == "cuda" or ours["path"] == theirs.path


@on_every_device
@pytest.mark.parametrize(("name", "block_size"), [("dflash", 8), ("dflash2", 2), ("dflash2", 8), ("dflash2", 16)])
def test_dflash_matches_its_package(probe, target, drafter, device, name, block_size):
    folder, model = drafter(name)
    theirs = drafters.dflash_draft(drafters.load_target(target), model, IDS, block_size)
    assert theirs.largest > 10_000
    if name == "dflash2" and block_size > 2:
        assert theirs.path != theirs.logits[1:].argmax(1).tolist(), "the selector must matter"
    assert_matches(probe(target, folder, device, block_size), theirs, device)


@on_every_device
def test_mtp_matches_a_layer_of_transformers(probe, target, device, tmp_path):
    mtp = drafters.Mtp(target, tmp_path)
    for ids, block_size in [(IDS[:5], 2)] + [(IDS[:62], 6)] * (device != "cuda"):
        assert_matches(probe(mtp.folder, "mtp", device, block_size, ids), mtp.draft(ids, block_size), device)


LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w)_proj": r"attn_\1",
    r"self_attn.(\w_norm)": r"attn_\1",
    r"mlp.(gate|up|down)_proj": r"ffn_\1",
    "attention_conv": "attn_conv",
    "mlp_conv": "ffn_conv",
    "^layers": "blk",
    "^norm": "output_norm",
}
SPELLINGS = {
    "dflash": {
        "hidden_norm": "enc.output_norm",
        "candidate_selector.hidden_projection": "selector_hidden",
        r"candidate_selector.(\w+)_codebook": r"selector_\1.weight",
        ".base_kernel": "_base",
        ".kernel_projection": "_proj",
    },
    "qwen35-dflash-draft": {
        "^(fc|hidden_norm)": r"dflash.\1",
        "candidate_selector.hidden_projection": "dflash.selector.hproj",
        r"candidate_selector.(pred|succ)\w+": r"dflash.selector.\1_cb",
        "base_kernel": "base",
        "kernel_projection": "proj",
    },
    "dflash-draft": {"^(fc|hidden_norm)": r"dflash_\1", "ffn_norm": "post_attention_norm"},
}


def write_drafter(path, folder, architecture, without=None):
    """As the converters of each spelling write a drafter."""
    config = json.loads((folder / "config.json").read_text())
    own = config["dflash_config"]
    keys = {
        "block_count": 2,
        "embedding_length": 256,
        "feed_forward_length": 512,
        "context_length": 1024,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }
    window = {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
    }
    selector = {key: own[key] for key in drafters.SELECTOR if key in own}
    if architecture == "dflash":
        keys |= window | selector | {"block_size": 8, "target_layers": [layer + 1 for layer in own["target_layer_ids"]]}
        keys |= {"attention.causal": False} if "is_causal" in config else {}
        outer = {"tokenizer.ggml.mask_token_id": 500, "tokenizer.ggml.tokens": list(map(str, range(512)))}
    else:
        keys |= {"vocab_size": 512} | ({} if "is_causal" in config else window)
        keys |= {f"dflash.{'dflash2.' * (key in selector)}{key}": value for key, value in own.items()}
        outer = {}
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if not (without and re.search(without, name)):
            renamings = (LAYER_NAMES | SPELLINGS[architecture]).items()
            tensors[functools.reduce(lambda name, renaming: re.sub(*renaming, name), renamings, name)] = values
    write_gguf(path, tensors, {f"{architecture}.{key}": value for key, value in keys.items()} | outer, architecture)
    return path


def variant(folder, source, config, tensors=None):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(load_file(source / "model.safetensors") | (tensors or {}), folder / "model.safetensors")
    return folder


def speculators(config):
    own = dict(config["dflash_config"])
    layers = {key: value for key, value in config.items() if key not in ("dflash_config", "architectures", "is_causal")}
    return own | {
        "speculators_model_type": "dflash2" if "selector_rank" in own else "dflash",
        "transformer_layer_config": layers,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in own["target_layer_ids"]],
        "target_layer_ids": None,
        "sliding_window_non_causal": "is_causal" in config,
    }


@pytest.mark.parametrize("name", drafters.CONFIGS)
def test_every_spelling_gives_the_same_draft(nibble, probe, target, drafter, tmp_path, name):
    folder, config = drafter(name)[0], drafters.CONFIGS[name]
    draft = functools.partial(probe, target, device="cpu")
    expected = draft(folder)
    assert len(expected["path"]) == 7
    assert draft(variant(tmp_path / "speculators", folder, speculators(config))) == expected
    assert (
        draft(variant(tmp_path / "flat", folder, config | config["dflash_config"] | {"dflash_config": None}))
        == expected
    )
    assert draft(write_drafter(tmp_path / "a.gguf", folder, "dflash")) == expected
    nibble("quantize", folder, tmp_path / "ours.gguf", "--type", "f32")
    assert draft(tmp_path / "ours.gguf") == expected
    if name == "dflash":
        assert draft(write_drafter(tmp_path / "c.gguf", folder, "dflash-draft")) == expected
    else:  # This spelling loses the window, which is then the published one.
        expected = draft(variant(tmp_path / "wide", folder, config | {"sliding_window": 2048}))
    assert draft(write_drafter(tmp_path / "b.gguf", folder, "qwen35-dflash-draft")) == expected
    nibble("quantize", tmp_path / "b.gguf", tmp_path / "q8.gguf", "--type", "q8_0")
    assert np.corrcoef(draft(tmp_path / "q8.gguf")["stream"], expected["stream"])[0, 1] > 0.99


def test_wrong_drafters_are_refused(nibble, tiny, drafter, tmp_path):
    folder, config = drafter("dflash2")[0], drafters.DFLASH2
    extra = {"markov_head.weight": np.zeros((2, 2), "f4")}
    for source, message in [
        (
            write_drafter(tmp_path / "a.gguf", folder, "qwen35-dflash-draft", "conv|selector"),
            "lacks the tensor selector_",
        ),
        (write_drafter(tmp_path / "b.gguf", folder, "dflash", "1.mlp_conv"), "lacks the tensor blk.1.ffn_conv_base"),
        (variant(tmp_path / "first", folder, drafters.DFLASH), "unexpected tensor"),
        (variant(tmp_path / "dspark", folder, config, extra), 'unexpected tensor "markov_head.weight"'),
        (variant(tmp_path / "scaled", folder, config | {"output_multiplier": 0.5}), "output_multiplier is 0.5"),
        (
            variant(tmp_path / "anchor", folder, speculators(config) | {"sample_from_anchor": True}),
            "sample_from_anchor",
        ),
        (variant(tmp_path / "narrow", folder, config | {"intermediate_size": 256}), "has shape"),
        (folder, "512 tokens, but this one has 1024"),
        (tiny, "whole qwen35 model"),
        ("mtp", "no MTP block"),
        ("ngrams", "draft takes auto, none, ngram, mtp or a drafter"),
    ]:
        result = nibble("run", tiny, "-p", "Hi", "--draft", source, check=False)
        assert result.returncode == 1 and message in result.stderr and not result.stdout, result.stderr
    assert "this is a drafter" in nibble("run", folder, "-p", "Hi", check=False).stderr


@pytest.fixture(scope="session")
def synthetic(nibble, tmp_path_factory):
    """A model with an MTP block, and a drafter of each version, from `synth`."""
    folder = tmp_path_factory.mktemp("synthetic")
    small = {"vocab_size": 1024, "max_position_embeddings": 4096}
    for name, config in (drafters.CONFIGS | {"model": oracle.QWEN35 | {"mtp_num_hidden_layers": 1}}).items():
        (folder / "config.json").write_text(json.dumps(config | small))
        nibble("synth", folder / "config.json", folder / f"{name}.gguf", "--type", "q8_0")
    return folder


def test_run_reports_its_drafts_and_warns_of_a_useless_drafter(nibble, synthetic):
    def run(*flags):
        result = nibble("run", synthetic / "model.gguf", "-p", "Hi", "-n", 60, "--temperature", 0, "--json", *flags)
        return json.loads(result.stdout), result.stderr

    plain, quiet = run("--draft", "none")
    assert plain["speculation"]["rounds"] == 0 and "warning" not in quiet
    assert run()[0]["speculation"]["drafter"] == "mtp"
    answer, log = run("--draft", synthetic / "dflash2.gguf", "--draft-block-size", 4, "--draft-fixed")
    assert answer["token_ids"] == plain["token_ids"]
    drafts = answer["speculation"]
    assert drafts["block_size"] == 4 and len(drafts["drafted_by_position"]) == 3 and drafts["rounds"] > 50
    assert answer["timings"]["draft_n"] == sum(drafts["drafted_by_position"])
    assert log.count("warning: hardly any") == 1 and "at block size 4" in log


@pytest.mark.parametrize("name", ["ngram", "mtp", "dflash2.gguf"])
def test_bench_times_rounds(nibble, synthetic, name):
    flags = ["--draft", name, "--draft-block-size", 6, "--depth", "0,70", "--json"]
    rows = json.loads(nibble("bench", "model.gguf", *flags, cwd=synthetic).stdout)
    assert [(row["test"], row["tokens"], row["depth"]) for row in rows] == [("round", 6, 0), ("round", 6, 70)]
    assert rows[0]["tokens_per_second"] == pytest.approx(3000 / rows[0]["ms"])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("sampling", [[0], [1, "--repeat-penalty", 1.1, "--presence-penalty", 0.3]])
def test_long_answers_are_the_plain_ones(nibble, synthetic, device, sampling):
    def run(*flags):
        fixed = ["-p", "Hi", "-n", 2000, "--ignore-eos", "--seed", 1, "--json", "--threads", 1, "--device", device]
        answer = nibble("run", "model.gguf", *fixed, "--temperature", *sampling, "--draft", *flags, cwd=synthetic)
        return json.loads(answer.stdout)["token_ids"]

    expected = run("none")
    assert len(expected) == 2000
    for name in ["ngram", "mtp", "dflash.gguf", "dflash2.gguf"]:
        assert run(name) == expected
        assert run(name, "--draft-block-size", 3, "--draft-fixed") == expected


@pytest.mark.slow
def test_a_trained_drafter_is_accepted_as_often_as_in_its_package(nibble, tmp_path, monkeypatch):
    import dflash.model
    import torch

    from engine import tiny_training

    target, drafter = tiny_training.train(tmp_path)
    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0)
    tokens = 72

    def tokens_per_round(temperature, prompts):
        ours = theirs = 0
        for seed in range(prompts):
            prompt = ["--raw", "-p", tiny_training.text(-1 - seed)[:16], "-n", tokens, "--ignore-eos", "--seed", seed]
            flags = [*prompt, "--temperature", temperature, "--top-k", 0, "--top-p", 1, "--json", "--threads", 1]
            run = functools.partial(nibble, "run", tmp_path / "target", *flags, "--draft-fixed", "--draft")
            answer = json.loads(run(tmp_path / "drafter").stdout)
            assert answer["token_ids"] == json.loads(run("none").stdout)["token_ids"]
            ours += tokens - 1 - answer["timings"]["draft_n_accepted"]
            ids = torch.tensor([answer["prompt_ids"]])
            rounds = dflash.model.dflash_generate(drafter, target, ids, tokens, None, temperature, return_stats=True)
            theirs += len(rounds.acceptance_lengths)
        rates = [prompts * (tokens - 1) / rounds for rounds in (ours, theirs)]
        print(f"temperature {temperature}: {rates[0]:.3f} tokens a round, and {rates[1]:.3f} in the package")
        return rates

    ours, theirs = tokens_per_round(0, 20)
    assert ours > 3 and ours == pytest.approx(theirs, rel=0.02)
    # The package uses rejection sampling, which is the best that any rule can do. Each figure is good to about 2%.
    ours, theirs = tokens_per_round(1, 80)
    assert ours > 0.88 * theirs
