"""What the model says, as each official SDK receives it, streamed and whole."""

import json
from dataclasses import dataclass, field

import jsonschema
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says that of Completions.

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "force": {"type": "boolean"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "lines": {"$ref": "#/$defs/lines"},
    },
    "$defs": {"lines": {"type": "array", "items": {"type": "integer"}}},
    "required": ["path"],
}
QUESTION = [{"role": "user", "content": "Hi"}]


def call(name="edit", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    cut_off: bool = False
    tokens: int = 0


def chat(server, stream, limit, extra):
    tools = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}]
    request = {"model": "m", "messages": QUESTION, "tools": tools, "max_tokens": limit, "extra_body": extra}
    completions = server.openai.chat.completions
    if stream:
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = completions.create(**request)
    message, finish = reply.choices[0].message, reply.choices[0].finish_reason
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    assert message.role == "assistant" and finish in ("length", "tool_calls" if calls else "stop")
    reasoning = getattr(message, "reasoning_content", "")
    return Answer(reasoning, message.content or "", calls, finish == "length", reply.usage.completion_tokens)


def responses(server, stream, limit, extra):
    tools = [{"type": "function", "name": "edit", "parameters": SCHEMA}]
    request = {"model": "m", "input": "Hi", "tools": tools, "max_output_tokens": limit, "extra_body": extra}
    if stream:
        with server.openai.responses.stream(**request) as events:
            events = list(events)
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in reply.output]
    else:
        reply = server.openai.responses.create(**request)
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return Answer(reasoning, reply.output_text, calls, reply.status == "incomplete", reply.usage.output_tokens)


def messages(server, stream, limit, extra):
    request = {"model": "m", "messages": QUESTION, "tools": [{"name": "edit", "input_schema": SCHEMA}]}
    request |= {"max_tokens": limit, "thinking": {"type": "adaptive"}, "extra_body": extra}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**request)
    reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking" and block.signature)
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason in (("max_tokens", "tool_use") if calls else ("max_tokens", "end_turn", "stop_sequence"))
    return Answer(reasoning, text, calls, reply.stop_reason == "max_tokens", reply.usage.output_tokens)


@pytest.fixture
def hear(server):
    """The answer to a script, on which the three APIs must agree, streamed or not, and in blocks of any size."""

    def hear(*parts, limit=1000, **extra):
        answers = []
        for api, block in [(chat, 1), (responses, 3), (messages, 8)]:
            server.say(*parts, block=block, step_ms=1 if block > 1 else 0)
            answers += [api(server, stream, limit, extra) for stream in (False, True)]
        assert all(answer == answers[0] for answer in answers), answers
        return answers[0]

    return hear


def test_streamed_and_whole_replies_agree(hear):
    script = "Let me see.\n</think>\n\nTwo edits.\n\n" + call(path="a") + "\n" + call(path="b")
    answer = hear(script)
    assert (answer.reasoning, answer.text, answer.cut_off) == ("Let me see.", "Two edits.", False)
    assert answer.calls == [("edit", {"path": "a"}), ("edit", {"path": "b"})]


def test_arguments_take_their_schema_type(hear):
    answer = hear("</think>" + call(path=123, force=True, count=7, lines="[1, 2]"))
    assert json.dumps(answer.calls[0][1]) == '{"path": "123", "force": true, "count": 7, "lines": [1, 2]}'


def test_json_calls_take_their_schema_type_too(hear):
    answer = hear('</think><tool_call>\n{"name": "edit", "arguments": {"path": 123, "force": "True"}}\n</tool_call>')
    assert json.dumps(answer.calls) == '[["edit", {"path": "123", "force": true}]]'


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        ("</think>" + call(path="a", count="many"), {"path": "a", "count": "many"}),
        ("</think>" + call(path="a").removesuffix("</tool_call>"), {"path": "a"}),
        ("I never close this.\n" + call(path="a"), {"path": "a"}),
    ],
    ids=["bad value", "no closing tag", "unclosed reasoning"],
)
def test_a_recognisable_call_survives(hear, script, arguments):
    answer = hear(script)
    assert (answer.text, answer.calls) == ("", [("edit", arguments)])


def test_a_call_that_is_cut_off_is_not_reported(hear):
    assert hear("</think>Now " + call(path="a" * 100), limit=60) == Answer(text="Now", cut_off=True, tokens=60)


def test_only_declared_tools_become_calls(hear):
    answer = hear("</think>" + call("launch"))
    assert (answer.text, answer.calls) == (call("launch"), [])


def test_without_parallel_calls_the_first_ends_the_turn(server):
    server.say("</think>" + call(path="a") + "\n" + call(path="b"))
    assert chat(server, False, 1000, {"parallel_tool_calls": False}).calls == [("edit", {"path": "a"})]


def test_every_chunk_is_valid_utf8(hear):
    assert hear("</think>é😀", 0xFF, "x", 0xF0, 0x9F).text == "é😀\ufffdx\ufffd"


def test_stop_strings_apply_to_the_answer_only(hear):
    answer = hear("an END! here</think>one END two", stop=["END", "!"])  # The second comes whole, in one token.
    assert (answer.reasoning, answer.text) == ("an END! here", "one ")


def test_output_ends_at_the_earliest_stop_inside_a_block(hear):
    assert hear("</think>abcdefghijk", stop=["efg", "cd"]) == Answer(text="ab", tokens=5)
    assert hear("</think>abc<|im_end|>def") == Answer(text="abc", tokens=5)
    assert hear("</think>abcdefghijk", limit=3, stop=["cd"]) == Answer(text="ab", cut_off=True, tokens=3)


def test_held_back_text_stays_where_it_was_written(hear):
    answer = hear("so EN </thi", "x <tool</think>D and <tool_ca EN", stop=["END"])
    assert (answer.reasoning, answer.text) == ("so EN </thix <tool", "D and <tool_ca EN")
    answer = hear("so </thi", "nk>Yes")  # The tag, a byte at a time.
    assert (answer.reasoning, answer.text) == ("so", "Yes")
    drafted = "I might say " + call(path="a")
    answer = hear(drafted + "\n</think>No.")
    assert (answer.reasoning, answer.text, answer.calls) == (drafted, "No.", [])


def test_a_grammar_binds_from_the_first_answer_token(hear):
    # The model would begin with "Sure"; the mask must forbid that even inside the block that ends the reasoning.
    answer = hear('hm</think>Sure{"path": "a"}', json_schema=SCHEMA)
    assert (answer.reasoning, answer.text) == ("hm", '{"path": "a"}')


def test_the_budget_closes_the_reasoning(hear):
    answer = hear("12345Done", thinking_budget_tokens=5)
    assert answer.reasoning.startswith("12345\n\n") and answer.text == "Done"
    assert answer.tokens == len(answer.reasoning) + len("\n#\n\nDone#")
    assert hear("123</think>Done, and at length", thinking_budget_tokens=5).reasoning == "123"


def test_a_budget_and_a_grammar_together(hear):
    assert hear("123no: yes", thinking_budget_tokens=3, guided_regex="y[a-z]+").text == "yes"


@pytest.mark.parametrize(
    ("fields", "script", "text"),
    [
        ({"response_format": {"type": "json_object"}}, 'x{"a": [1, {"b": null}]}x', '{"a": [1, {"b": null}]}'),
        ({"guided_json": {"type": "object"}}, 'x{"a": 1}x', '{"a": 1}'),
        ({"guided_choice": ["red", "green"]}, "a green one", "green"),
        ({"structured_outputs": {"regex": r"\d+"}}, "it is 42.", "42"),
        ({"grammar": 'root ::= "a"+ "b"'}, "caabb", "aab"),
    ],
)
def test_constraints_in_every_spelling(server, fields, script, text):
    server.say(script, block=4)
    assert server.chat(enable_thinking=False, **fields)["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (chat, "required"),
        (chat, {"type": "function", "function": {"name": "edit"}}),
        (responses, {"type": "function", "name": "edit"}),
        (messages, {"type": "any"}),
        (messages, {"type": "tool", "name": "edit"}),
    ],
)
def test_a_forced_call(server, api, choice):
    server.say("</think>I would rather talk. " + call(path="a", force="Xtrue"), block=5)
    answer = api(server, True, 1000, {"tool_choice": choice})
    assert (answer.text, answer.calls) == ("", [("edit", {"path": "a", "force": True})])


def test_tools_can_be_withheld(server):
    server.say("</think>" + call(path="a"))
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "another"}]}
    for api, choice in [(chat, "none"), (messages, {"type": "none"}), (responses, allowed)]:
        assert api(server, False, 1000, {"tool_choice": choice}).calls == [] and "edit" not in server.prompt


def test_a_strict_tool_is_held_to_its_schema_but_not_forced(server):
    tools = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA, "strict": True}}]
    server.say("</think>Well. " + call(path="a", count="about7"))
    message = server.chat(tools=tools)["choices"][0]["message"]
    arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
    jsonschema.validate(arguments, SCHEMA)
    assert (message["content"], arguments["count"]) == ("Well.", 7)


def test_a_model_that_opens_its_own_reasoning(start):
    server = start(template="{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    for script, reasoning in [("<think>\nhm\n</think>\n\nx12", "hm"), ("x12", None)]:
        for fields, text in [({}, "x12"), ({"guided_regex": r"\d+"}, "12")]:
            server.say(script, block=3)
            message = server.chat(**fields)["choices"][0]["message"]
            assert (message.get("reasoning_content"), message["content"]) == (reasoning, text)


def test_a_model_that_answers_with_a_bare_call(start):
    server = start(template="{{ tools | tojson }}{{ messages[-1].content }}")
    script = '{"name": "edit", "parameters": {"path": "a"}}'
    for prefix, fields in [("", {}), ("Hm ", {"tool_choice": "required"})]:
        server.say(prefix + script)
        assert chat(server, True, 1000, fields).calls == [("edit", {"path": "a"})]
    server.say('{"name": "Ada"} is a person')
    assert chat(server, True, 1000, {}).text == '{"name": "Ada"} is a person'


def test_both_families_of_timings(server):
    server.say("ab</think>cd", cached=7, block=2)
    reply = server.chat()
    prompt = len(server.job["prompt"])
    assert reply["timings"] == pytest.approx(
        {"cache_n": 7, "prompt_n": prompt - 7, "prompt_ms": 50, "prompt_per_token_ms": 50 / (prompt - 7)}
        | {"prompt_per_second": 20 * (prompt - 7), "predicted_n": 6, "predicted_ms": 50, "predicted_per_token_ms": 10}
        | {"predicted_per_second": 100, "draft_n": 6, "draft_n_accepted": 3}
    )
    assert reply["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 6,
        "total_tokens": prompt + 6,
        "prompt_tokens_details": {"cached_tokens": 7},
        "completion_tokens_details": {"reasoning_tokens": 3},
        "accept_rate": 6 / 9,
        "timings": {"cached_prefix_tokens": 7, "cache_hit": True, "prefilled_tokens": prompt - 7}
        | {"effective_prompt_tokens": prompt, "agent_turn_cache_hit": False}
        | {"prefill_ms": 50, "decode_ms": 50, "decode_tokens_per_sec": 120},
    }
    assert "[spec-decode] tokens=6 time=0.050 s speed=120.00 tok/s steps=3 accepted=6/9 (66.7%)" in server.log

    for options in [{}, {"stream_options": {"include_usage": True}}]:
        stream = server.post("/v1/chat/completions", {"messages": QUESTION, "stream": True} | options)
        last = stream.events[-1]
        assert (last["timings"], last["usage"]) == (reply["timings"], reply["usage"])
        assert bool(last["choices"]) != bool(options) and stream.text.endswith("data: [DONE]\n\n")


def test_reuse_shows_in_every_api(server):
    server.say("</think>a", cached=7)
    assert server.ok("/v1/responses", {"input": "Hi"})["usage"]["input_tokens_details"] == {"cached_tokens": 7}
    usage = server.post("/v1/messages", {"messages": QUESTION, "stream": True}).events[0]["message"]["usage"]
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (7, len(server.job["prompt"]) - 7)
    server.chat(history := [*QUESTION, {"role": "assistant", "content": "Hello"}, *QUESTION])
    server.say("</think>a", cached=server.job["turn_ends"][2] - 2)
    assert server.chat(history)["usage"]["timings"]["agent_turn_cache_hit"]


def test_running_timings_and_prompt_progress(server):
    server.say("</think>abc", cached=7, prompt_ms=200)
    request = {"messages": QUESTION, "stream": True, "timings_per_token": True, "return_progress": True}
    events = server.post("/v1/chat/completions", request).events
    assert all("timings" in event for event in events)
    assert events[0]["prompt_progress"] == {
        "total": len(server.job["prompt"]),
        "cache": 7,
        "processed": 7,
        "time_ms": 0,
    }


def test_logprobs(server):
    server.say("aé")
    chat = server.openai.chat.completions.create(
        model="m", messages=QUESTION, logprobs=True, top_logprobs=2, reasoning_effort="none"
    )
    tokens = chat.choices[0].logprobs.content
    assert [token.bytes for token in tokens] == [[byte] for byte in "aé".encode()]
    assert [(other.token, other.logprob) for other in tokens[0].top_logprobs] == [("a", -0.5), ("b", -1.5)]
    server.say("éa")
    logprobs = server.openai.completions.create(model="m", prompt="x", logprobs=2).choices[0].logprobs
    assert (logprobs.text_offset, logprobs.top_logprobs[2]) == ([0, 1, 1], {"a": -0.5, "b": -1.5})


def test_raw_completions(server):
    server.say("<think>a", "<|im_end|>", "b STOP c")
    request = {"model": "m", "prompt": [1, 2, 3], "stop": "STOP", "extra_body": {"ignore_eos": True}}
    assert server.openai.completions.create(**request).choices[0].text == "<think>ab "
    chunks = server.openai.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "<think>ab "
    assert server.job["prompt"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [({}, "abcd", "eos", ""), ({"n_predict": 2}, "ab", "limit", ""), ({"stop": ["c"]}, "ab", "word", "c")],
)
def test_llama_cpp_completion(server, fields, content, stop_type, word):
    server.say("abcd", cached=1)
    request = {"prompt": "xyz", "return_tokens": True} | fields
    reply = server.ok("/completion", request)
    expected = {"content": content, "tokens": list((content + word).encode()), "stop": True, "stop_type": stop_type}
    expected |= {"stopping_word": word, "tokens_cached": 1, "tokens_evaluated": 3, "truncated": False}
    assert {key: reply[key] for key in expected} == expected
    events = server.post("/completion", request | {"stream": True}).events
    assert ("".join(event["content"] for event in events), events[-1]["stop_type"]) == (content, stop_type)
