"""Real coding agents, each of which reads a file through a scripted call. Those that are not on the PATH are skipped.

They get a home and an environment of their own, with the settings of docs/server.md and their reporting turned off.
"""

import json
import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow

NOTE = "The lantern is golden."
ANSWER = "It is about a lantern."


@pytest.fixture
def model(start, shared):
    return start(template=(shared / "data/models/Qwen3.8-27B/chat_template.jinja").read_text(), context=1 << 20)


@pytest.fixture
def agent(tmp_path):
    def run(program, *arguments, **variables):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        (tmp_path / "note.txt").write_text(NOTE + "\n")
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | variables
        command = [program, *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def call_once(model, tool, parameter, value):
    """Returns what the model says first."""
    call = f"<tool_call>\n<function={tool}>\n<parameter={parameter}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    first = f"I should look.\n</think>\n\n{call}"
    model.say(first, after=NOTE, then=[f"Now I know.\n</think>\n\n{ANSWER}"])
    return first


def assert_continues(model, said):
    """The turn with the result extends an earlier prompt and its answer, so the prefix cache holds all of that."""
    prompts = [model.ok("/detokenize", {"tokens": json.loads(job)["prompt"]})["content"] for job in model.jobs]
    second = next(prompt for prompt in prompts if NOTE in prompt)
    assert any(second.startswith(prompt + said) for prompt in prompts)
    assert ": status" not in model.log


def test_claude_code(model, agent, tmp_path):
    said = call_once(model, "Read", "file_path", tmp_path / "note.txt")
    settings = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_AUTH_TOKEN": "none"}
    assert ANSWER in agent(
        "claude", "-p", "What is in note.txt?", **settings, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1"
    )
    assert_continues(model, said)


def test_codex(model, agent, tmp_path):
    said = call_once(model, "exec_command", "cmd", "cat note.txt")
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(f"""
        model = "nibble"
        model_provider = "nibble"
        model_context_window = 1000000
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false

        [model_providers.nibble]
        name = "nibble"
        base_url = "{model.url}/v1"
        wire_api = "responses"
    """)
    assert ANSWER in agent("codex", "exec", "--skip-git-repo-check", "What is in note.txt?")
    assert_continues(model, said)


def test_aider(model, agent, tmp_path):
    model.say(f"It should change.\n</think>\n\nnote.txt\n```\n{ANSWER}\n```\n")
    settings = ["--model", "openai/nibble", "--openai-api-base", model.url + "/v1", "--openai-api-key", "none"]
    (tmp_path / "models.json").write_text(json.dumps({"openai/nibble": {"max_input_tokens": 0}}))
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings", "--no-git"]
    task = ["--model-metadata-file", "models.json", "--message", "Rewrite it.", "note.txt"]
    agent("aider", *settings, *quiet, *task, LITELLM_LOCAL_MODEL_COST_MAP="True")
    assert NOTE in model.prompt and (tmp_path / "note.txt").read_text() == ANSWER + "\n"
