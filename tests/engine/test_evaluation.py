"""The intervals of `nibble eval`, and its stored references."""

import json

import numpy as np
import pytest

WINDOW, FIRST = 40, 5
STUDENT = {6: 2.4469, 19: 2.0930}


@pytest.fixture
def scores(nibble):
    return lambda *arguments: json.loads(nibble("eval", *arguments, "--json", "--device", "cpu").stdout)


@pytest.fixture
def text(tmp_path):
    """The flags that score so many windows of random ids."""

    def make(windows):
        (tmp_path / "ids").write_text(
            json.dumps(np.random.default_rng(1).integers(256, size=windows * WINDOW).tolist())
        )
        return ["--ids", tmp_path / "ids", "--window", WINDOW, "--score-from", FIRST]

    return make


@pytest.fixture
def pair(random_model):
    return random_model("qwen2").folder, random_model("qwen3").folder


@pytest.mark.parametrize(("windows", "batches"), [(7, 7), (40, 20)])
def test_intervals_come_from_batches_of_windows(scores, pair, text, tmp_path, windows, batches):
    flags = [*text(windows), "--activations", 16]
    result = scores(pair[0], *flags, "--reference", pair[1])

    def log_probabilities(model):
        scores(model, *flags, "--logits", tmp_path / "logits")
        rows = np.fromfile(tmp_path / "logits", "<f4").reshape(result["tokens"], -1).astype(np.float64)
        return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))

    def reach(rows):
        return STUDENT[batches - 1] * rows.reshape(batches, -1).mean(axis=1).std(ddof=1) / batches**0.5

    ours, truth = map(log_probabilities, pair)
    targets = np.array(json.loads((tmp_path / "ids").read_text())).reshape(windows, WINDOW)[:, FIRST + 1 :].ravel()
    picked = np.arange(len(targets)), targets
    sides = np.array([-1, 1])
    for name, rows in [("perplexity", -ours[picked]), ("perplexity_ratio", truth[picked] - ours[picked])]:
        assert result[f"{name}_interval"] == pytest.approx(np.exp(rows.mean() + sides * reach(rows)), rel=1e-4)
    kl = (np.exp(truth) * (truth - ours)).sum(axis=1)
    assert result["mean_kl_interval"] == pytest.approx(kl.mean() * np.exp(sides * reach(kl) / kl.mean()), rel=1e-4)
    assert result["window_kl"] == pytest.approx(kl.reshape(windows, -1).mean(axis=1))
    assert result["p99_kl"] == pytest.approx(np.quantile(kl, 0.99, method="higher"), rel=1e-2)


def test_full_agreement_is_not_certain_and_one_window_has_no_interval(scores, pair, text):
    flags = [pair[0], *text(7), "--reference", pair[0], "--activations", 16]
    same = scores(*flags)
    assert (same["mean_kl"], same["top1_agreement"]) == (0, 1)
    assert same["top1_agreement_interval"] == pytest.approx([1 / (1 + STUDENT[6] ** 2 / same["tokens"]), 1], rel=1e-4)
    assert not [name for name in scores(*flags, "--windows", 1) if name.endswith("_interval")]


def test_a_stored_reference_scores_as_the_model_does(scores, pair, text, tmp_path):
    stored = tmp_path / "reference"
    scores(pair[1], *text(5), "--save-reference", stored)
    for flags in [[], ["--windows", 2], ["--decode"]]:
        live = scores(pair[0], *text(5), "--reference", pair[1], *flags)
        replayed = scores(pair[0], "--reference", stored, *flags)
        assert live.keys() == replayed.keys()
        assert all(replayed[name] == live[name] for name in ["tokens", "perplexity", "top1_agreement"])
        assert all(replayed[name] == pytest.approx(live[name], rel=1e-3) for name in live)
    assert scores(pair[1], "--reference", stored, "--activations", 16)["mean_kl"] < 1e-7


def test_a_stored_reference_is_checked(nibble, refuses, scores, pair, text, tiny, tmp_path):
    stored = tmp_path / "reference"
    scores(pair[1], *text(2), "--save-reference", stored)
    refuses("holds its own text", "eval", pair[0], "--reference", stored, "--window", 8)
    assert "share a vocabulary" in nibble("eval", tiny, "--reference", stored, check=False).stderr
    whole = stored.read_bytes()
    fields = [whole[:at] + value + whole[at + 4 :] for at in range(19, 35, 4) for value in [bytes(4), b"\xff" * 4]]
    for damaged in [whole[:-2], whole[:30], whole + b"\0", *fields]:
        stored.write_bytes(damaged)
        refuses(str(stored), "eval", pair[0], "--reference", stored)


def test_the_ratio_of_two_divergences_is_paired(nibble, refuses, tmp_path):
    def write(name, windows, reference=9.0):
        (tmp_path / name).write_text(json.dumps({"window_kl": list(windows), "reference_perplexity": reference}))
        return tmp_path / name

    def ratio(*paths):
        return json.loads(nibble("eval", "ratio", *paths, "--json").stdout)

    below, noise = np.random.default_rng(3).lognormal(size=(2, 7))
    above = below * noise**0.1 / 2
    exact = ratio(write("a", below / 2), write("b", below))
    assert exact["kl_ratio_interval"] == pytest.approx([0.5, 0.5])
    value = above.mean() / below.mean()
    reach = STUDENT[6] * (above - value * below).std(ddof=1) / 7**0.5 / above.mean()
    expected = value * np.exp([-reach, reach])
    assert ratio(write("a", above), tmp_path / "b")["kl_ratio_interval"] == pytest.approx(expected, rel=1e-4)
    assert "No result" not in nibble("eval", "ratio", tmp_path / "a", tmp_path / "b").stdout
    assert "No result" in nibble("eval", "ratio", write("a", below[::-1]), tmp_path / "b").stdout
    refuses("same windows", "eval", "ratio", write("a", above[1:]), tmp_path / "b")
    refuses("same reference", "eval", "ratio", write("a", above, 9.1), tmp_path / "b")
    refuses("no divergence", "eval", "ratio", write("a", []), tmp_path / "b")


def test_no_output_replaces_an_input(refuses, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ["model", "text", "folder/config.json"]:
        (tmp_path / name).write_text("precious")
    (tmp_path / "link").symlink_to("model")
    for arguments in [
        ["link", "--save-reference", "model"],
        ["model", "--logits", "./text"],
        ["folder", "--logits", "folder/config.json"],
        ["model", "--logits", "new", "--save-reference", "new"],
    ]:
        refuses("would destroy", "eval", *arguments, "--text", "text", cwd=tmp_path)
