"""`nibble serve` with a real model."""

import json
import os

import jsonschema
import pytest

QUICK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
FOLLOW_UP = {"role": "user", "content": "And what is the capital of Italy?"}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def real(serve):
    with serve("--ctx-size", 1024) as server:
        yield server


def chat(server, history, stream):
    request = {"model": "m", "messages": history, "max_tokens": 12} | GREEDY
    if not stream:
        return server.openai.chat.completions.create(**request).choices[0].message.content
    chunks = server.openai.chat.completions.create(**request, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def responses(server, history, stream):
    request = {"model": "m", "input": history, "max_output_tokens": 12} | GREEDY
    if not stream:
        return server.openai.responses.create(**request).output_text
    events = server.openai.responses.create(**request, stream=True)
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def messages(server, history, stream):
    request = {"model": "m", "messages": history, "max_tokens": 12} | GREEDY
    if not stream:
        return server.anthropic.messages.create(**request).content[0].text
    with server.anthropic.messages.stream(**request) as events:
        return "".join(events.text_stream)


@pytest.mark.parametrize("api", [chat, responses, messages])
def test_the_sdks_hold_a_conversation(real, api):
    answer = api(real, [QUESTION], stream=False)
    assert "Paris" in answer and api(real, [QUESTION], stream=True) == answer
    assert "Rome" in api(real, [QUESTION, {"role": "assistant", "content": answer}, FOLLOW_UP], stream=True)


def test_the_answer_is_that_of_the_run_command(real, nibble):
    flags = ["--seed", 7, "--temperature", 1.5, "--max-tokens", 8, "--ctx-size", 256, "--json"]
    expected = json.loads(nibble("run", QUICK_MODEL, "-p", QUESTION["content"], *flags).stdout)
    reply = real.ok("/v1/chat/completions", {"messages": [QUESTION], "seed": 7, "temperature": 1.5, "max_tokens": 8})
    assert reply["choices"][0]["message"]["content"] == expected["text"]
    assert reply["usage"]["prompt_tokens"] == len(expected["prompt_ids"])


def test_the_model_is_held_to_a_schema(real):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = real.openai.chat.completions.create(
        model="m", messages=[QUESTION], response_format=response_format, **GREEDY
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY)


def test_the_model_can_be_forced_to_call_a_tool(real):
    tools = {"tools": [{"name": "visit", "input_schema": CITY}], "tool_choice": {"type": "tool", "name": "visit"}}
    reply = real.anthropic.messages.create(model="m", max_tokens=200, messages=[QUESTION], **tools, **GREEDY)
    assert reply.stop_reason == "tool_use"
    jsonschema.validate(reply.content[0].input, CITY)


def test_a_system_prompt_is_reused_despite_the_billing_header(real):
    def reused(nonce, question):
        system = f"x-anthropic-billing-header: cch={nonce};\n" + "Answer in a few plain words. " * 20
        request = {"system": system, "messages": [question], "max_tokens": 1}
        return real.ok("/v1/messages", request)["usage"]["cache_read_input_tokens"]

    assert reused(1, QUESTION) < 10
    assert reused(2, FOLLOW_UP) >= 128


def test_the_served_context_is_advertised_and_enforced(real):
    assert real.get("/v1/models").json["data"][0]["max_model_len"] == 1024
    error = real.post("/v1/completions", {"prompt": [100] * 1025}).json["error"]
    assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == ("context_length_exceeded", 1025, 1024)


def test_a_command_line_of_llama_cpp(serve, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst \r\n\r\nsecond\r\n")
    flags = "-ngl 99 -fa on --jinja --no-mmap -t 8 -np 2 -c 512 -ub 128 -ctk q8_0 -ctv q8_0 -a pasted --seed -1"
    flags += " --spec-type ngram-mod --draft-max 3"
    with serve(*flags.split(), "--temp=0.25", "--n-predict=2", "--api-key-file", tmp_path / "keys") as server:
        assert server.get("/props").status == 401
        props = server.get("/props", {"x-api-key": "first"}).json
        settings = props["default_generation_settings"]
        assert (props["model_alias"], props["total_slots"], props["speculative_mode"]) == ("pasted", 2, "ngram")
        assert (settings["n_ctx"], settings["params"]["temperature"]) == (512, 0.25)
        reply = server.post("/completion", {"prompt": "One, two,"}, {"x-api-key": "second"})
        assert reply.json["tokens_predicted"] == 2
        assert server.log.count("notice") == 1 and "--jinja" in server.log
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--api-key-file", os.devnull], "holds no key"),
        (["--port", "65536"], "port is 65536"),
        (["--draft-block-size", "99"], "block size is 99"),
        (["--reasoning-effort", "hard"], "one of none, minimal"),
        (["--queue", "-1"], "queue is -1"),
        (["--chat-template-file", os.devnull], "template is empty"),
        (["--mmproj", "x.gguf"], "only text"),
        (["--spec-type", "draft-dflash"], "--draft"),
        (["--chat-template-kwargs", "[1]"], "must be an object"),
    ],
)
def test_flags_are_checked_before_the_model_is_opened(nibble, tmp_path, flags, cause):
    result = nibble("serve", tmp_path / "absent.gguf", *flags, check=False, timeout=60)
    assert result.returncode != 0 and cause in result.stderr


def test_damaged_files_stop_the_start(nibble, tmp_path):
    (tmp_path / "damaged.gguf").write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 40)
    (tmp_path / "damaged.jinja").write_text("{% for %}")
    for arguments, named in [
        ([tmp_path / "damaged.gguf"], "damaged.gguf"),
        ([QUICK_MODEL, "-md", tmp_path / "damaged.gguf"], "damaged.gguf"),
        ([QUICK_MODEL, "--chat-template-file", tmp_path / "damaged.jinja"], "chat template"),
    ]:
        result = nibble("serve", *arguments, "--port", 0, check=False, timeout=60)
        assert result.returncode == 1 and named in result.stderr


def test_a_port_is_not_shared(nibble, real):
    result = nibble("serve", QUICK_MODEL, "--port", real.port, check=False, timeout=60)
    assert result.returncode == 1 and "already in use" in result.stderr
