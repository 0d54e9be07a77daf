"""Refusals, limits, access, and the life of a server."""

import contextlib
import copy
import random
import socket

import pytest
from serving import Reply, wait_until

CONTEXT = 20000
QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "prompt": "Hi"}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
APIS = [CHAT, RESPONSES, MESSAGES, "/v1/completions", "/completion"]


def wait_for_jobs(server, count):
    wait_until(lambda: server.metric("requests_processing") == count, 10)


def test_the_advertised_context_is_the_served_one(server):
    models = server.get("/v1/models?client_version=1").json
    assert [models["data"][0][key] for key in ["max_model_len", "context_length", "max_context_length"]] == [
        CONTEXT
    ] * 3
    assert models["models"][0]["context_window"] == CONTEXT
    assert server.get("/props").json["default_generation_settings"]["n_ctx"] == CONTEXT
    assert server.post("/completion", {"prompt": [1] * CONTEXT, "n_predict": 10**12}).json["truncated"]
    assert server.post("/completion", {"prompt": [1] * (CONTEXT + 1)}).status == 400


def test_overflow_is_reported_as_each_client_recognises_it(server):
    long = {"messages": [{"role": "user", "content": "x" * CONTEXT}], "input": "x" * CONTEXT}
    for path, stream in [(CHAT, False), (CHAT, True), (RESPONSES, False)]:
        reply = server.post(path, long | {"stream": stream})
        error = reply.json["error"]
        assert (reply.status, error["type"], error["code"]) == (400, "invalid_request_error", "context_length_exceeded")
        assert error["n_prompt_tokens"] > error["n_ctx"] == CONTEXT
        assert f"maximum context length is {CONTEXT} tokens" in error["message"]

    tokens = server.ok(MESSAGES + "/count_tokens", long)["input_tokens"]
    reply = server.post(MESSAGES, long | {"stream": True})
    message = f"prompt is too long: {tokens} tokens > {CONTEXT} maximum"
    assert (reply.status, reply.json["error"]) == (400, {"type": "invalid_request_error", "message": message})

    reply = server.post(RESPONSES, long | {"stream": True})
    assert (reply.status, [event["type"] for event in reply.events]) == (200, ["response.created", "response.failed"])
    assert reply.events[1]["response"]["error"]["code"] == "context_length_exceeded"

    server.say("y" * 200)
    nearly = {"messages": [{"role": "user", "content": "x" * (CONTEXT - 100)}], "max_tokens": 64000}
    assert server.ok(MESSAGES, nearly)["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"seed": 1.5}, "seed"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "king"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"tools": [{"type": "function", "function": {"name": "a>b"}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"json_schema": {"type": "colour"}}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema"),
        ({"json_schema": {"type": "number", "multipleOf": 0.3}}, "json_schema"),
        ({"json_schema": {"const": "x" * 300_000}}, "json_schema"),
        ({"json_schema": {"$ref": "#"}}, "json_schema"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "grammar"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    for _ in range(2):  # A cache must not change the verdict.
        reply = server.post(CHAT, QUESTION | fields)
        assert (reply.status, reply.json["error"]["param"]) == (400, named), reply.text
        assert f"`{named}`" in reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b"{}", "is required"),
        (b"[" * 100_000, "nested more than 64"),
        (b"[" + b"[]," * 1_000_000 + b"0]", "more than 2000000 values"),
        ({str(key): 0 for key in range(1025)}, "more than 1024 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_bodies(server, body, cause):
    for path in APIS:
        reply = server.post(path, body)
        assert reply.status == 400 and cause in reply.json["error"]["message"]


def places(value):
    for key, item in enumerate(value) if isinstance(value, list) else value.items():
        yield value, key
        if isinstance(item, list | dict):
            yield from places(item)


def test_no_value_in_any_place_is_an_internal_error(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1], "$ref": "#/b"}}, "required": ["a"]}
    tool = {"type": "function", "name": "f", "parameters": schema, "input_schema": schema, "strict": False}
    use = {"id": "1", "name": "f", "arguments": "{}", "input": {}, "call_id": "1", "tool_use_id": "1"}
    parts = [{"type": "text", "text": "a"}, use | {"type": "tool_use"}, use | {"type": "tool_result", "content": "a"}]
    history = [
        {"role": "assistant", "content": parts, "tool_calls": [{"id": "1", "function": use}]},
        use | {"role": "assistant", "type": "function_call"},
        {"role": "user", "content": "Hi"},
    ]
    body = {"messages": history, "input": history, "prompt": [[1]], "system": "a", "stop": ["zz"], "stream": False}
    body |= {"tools": [tool | {"function": tool}], "tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}}
    body |= {"chat_template_kwargs": {"a": 1}, "reasoning": {"effort": "low"}, "response_format": {"type": "text"}}
    body |= {"model": "m", "max_tokens": 99, "top_k": 1, "seed": 1, "stream_options": {"include_usage": True}}
    server.say("</think><function=f><parameter=a>1</parameter></function>")
    assert all(server.post(path, body).status == 200 for path in APIS)
    values = [None, False, -1, 0.5, 2**64 - 1, 1e308, "", "x", [], [None], [[]], {}, {"type": 1}, {"type": "custom"}]
    chance = random.Random(1)
    for _ in range(500):
        mutant = copy.deepcopy(body)
        holder, key = chance.choice(list(places(mutant)))
        holder[key] = chance.choice(values)
        reply = server.post(chance.choice(APIS), mutant)
        assert reply.status in (200, 400), (key, holder[key], reply.text)


def test_the_size_of_a_body_is_limited_and_its_content_type_is_not(server):
    assert server.post(CHAT, b" " * ((32 << 20) + 1)).status == 413
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.post(CHAT, QUESTION | {"padding": "x" * 20_000}, as_curl_sends_it).status == 200


def test_a_grammar_that_would_compile_for_long_is_refused(server):
    """Each bound is unrolled. These would take xgrammar many minutes."""
    bounded = {str(at): {"type": "string", "maxLength": 200 + at} for at in range(1000)}
    reply = server.post(CHAT, QUESTION | {"json_schema": {"type": "object", "properties": bounded}})
    assert reply.status == 400 and "too long to compile" in reply.text
    server.say('</think>"abcdef"')
    assert server.chat(json_schema={"type": "string", "maxLength": 3})["choices"][0]["message"]["content"] == '"abc"'


@pytest.mark.slow
def test_a_grammar_that_gets_ever_slower_ends_its_request(server):
    server.say("</think>" + "a" * 5000)
    reply = server.post(CHAT, QUESTION | {"grammar": 'root ::= x\nx ::= x x | x x x | x x x x | "a"'})
    assert reply.status == 500 and "too slow to follow" in reply.text


def test_one_failure_touches_no_other_request(server):
    release = server.say_later("</think>abc")
    other = server.begin(CHAT, QUESTION)
    wait_for_jobs(server, 1)
    server.say("</think>a")  # It ends where this grammar does not, which fails the job.
    failing = QUESTION | {"guided_regex": "ab", "thinking": {"type": "adaptive"}}
    assert server.post(CHAT, failing).status == 500
    last = {path: server.post(path, failing | {"stream": True}).events[-1] for path in [CHAT, RESPONSES, MESSAGES]}
    assert last[CHAT]["error"]["type"] == "server_error"
    assert (last[RESPONSES]["type"], last[MESSAGES]["type"]) == ("response.failed", "error")
    release()
    assert Reply(other.getresponse()).json["choices"][0]["message"]["content"] == "abc"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queue_ms", "prompt_ms", "step_ms"])
def test_a_disconnect_frees_that_request_alone(server, stage, stream):
    server.say("</think>abc", **{stage: 60_000})
    connections = [server.begin(CHAT, QUESTION | {"stream": stream}) for _ in range(2)]
    for left in [2, 1]:
        wait_for_jobs(server, left)
        connections.pop().close()
    wait_for_jobs(server, 0)


def test_a_full_queue_is_refused_but_healthy(server):
    server.say(queue_ms=60_000)
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.callback(server.begin(CHAT, QUESTION).close)
        wait_for_jobs(server, 3)
        assert [server.post(path, QUESTION).status for path in [CHAT, MESSAGES]] == [429, 529]
        assert server.get("/health").json == {"status": "ok"}
        assert [slot["is_processing"] for slot in server.get("/slots").json] == [True] * 3
        assert server.get("/slots?fail_on_no_slot=1").status == 503
    wait_for_jobs(server, 0)


def test_streams_are_kept_alive(start):
    server = start(keep_alive_ms=20)
    server.say("</think>a", queue_ms=300, prompt_ms=300)
    chat, responses, messages = (server.post(path, QUESTION | {"stream": True}) for path in APIS[:3])
    assert chat.text.startswith(": keep-alive\n\n") and messages.text.startswith(": keep-alive\n\n")
    assert [event["type"] for event in responses.events[:3]] == ["response.created"] + ["response.in_progress"] * 2
    assert [event["type"] for event in messages.events[:2]] == ["message_start", "ping"]


def test_stored_responses(server):
    responses = server.openai.responses
    created = responses.create(model="m", input="Hi")
    assert responses.retrieve(created.id) == created
    responses.delete(created.id)
    unstored = responses.create(model="m", input="Hi", store=False)
    for id in [created.id, unstored.id]:
        assert server.get(f"{RESPONSES}/{id}").status == 404
        assert server.post(RESPONSES, QUESTION | {"previous_response_id": id}).status == 404


def test_metrics_and_probes(server):
    assert server.metric("spec_decode_num_accepted_tokens_total") == 7
    assert server.metric('spec_decode_num_accepted_tokens_per_pos_total{position="1"}') == 2
    assert [server.request("HEAD", path).status for path in ["/", "/api/hello"]] == [200, 404]
    assert server.post(CHAT, QUESTION).headers["x-request-id"] and server.post(MESSAGES, QUESTION).headers["request-id"]


def test_foreign_hosts_and_origins_are_refused_by_default(server):
    for host in ["localhost", f"LOCALHOST:{server.port}", f"[::1]:{server.port}"]:
        assert server.get("/props", {"Host": host}).status == 200
    for host in ["elsewhere.example", "localhost.example", "127.0.0.1.example"]:
        assert server.get("/props", {"Host": host}).status == 403
    assert server.post(CHAT, QUESTION, {"Origin": server.url}).status == 200
    for method in ["POST", "OPTIONS"]:
        reply = server.request(method, CHAT, QUESTION, {"Origin": "https://elsewhere.example"})
        assert reply.status == 403 and "Access-Control-Allow-Origin" not in reply.headers


def test_keys_origins_and_names(start):
    server = start(keys=["first", "second"], origins=["https://app.example"], names=["proxy.example"])
    assert [server.get(path).status for path in ["/health", "/", "/props", "/metrics"]] == [200, 200, 401, 401]
    for path in [CHAT, MESSAGES]:
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer firs"}, 401),
            ({"Authorization": "Bearer first"}, 200),
            ({"Authorization": "Bearer wrong", "x-api-key": "second", "Host": "proxy.example"}, 200),
        ]:
            assert server.post(path, QUESTION, headers).status == status
    asked = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    preflight = server.request("OPTIONS", CHAT, None, asked)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, "https://app.example")
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"


def test_the_log_holds_no_text_of_a_request(server):
    server.say("</think>SECRET")
    server.chat("SECRET", model="SECRET")
    assert server.post(CHAT, QUESTION | {"grammar": "root ::= SECRET"}).status == 400
    assert server.post(CHAT, QUESTION | {"guided_regex": r"\QSECRET"}).status == 400
    server.get("/SECRET")
    assert f"{CHAT}: prompt of" in server.log and "SECRET" not in server.log


def test_health_while_loading(start):
    server = start(loading=True)
    assert server.get("/health").json == {
        "error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}
    }
    assert server.post(CHAT, QUESTION).status == 503
    (server.folder / "loading").unlink()
    wait_until(lambda: server.get("/health").status == 200)


def test_sigterm_lets_running_requests_finish(start):
    server = start()
    release = server.say_later("</think>abc")
    running = [server.begin(CHAT, QUESTION | {"stream": stream}) for stream in (False, True)]
    wait_for_jobs(server, 2)
    with socket.create_connection(("127.0.0.1", server.port)):  # An idle client must not hold up the exit.
        server.process.terminate()
        wait_until(lambda: server.get("/health").status == 503)
        assert server.post(CHAT, QUESTION).status == 503
        release()
        assert all('"finish_reason":"stop"' in Reply(connection.getresponse()).text for connection in running)
        assert server.process.wait(10) == 0


def test_draining_has_a_deadline(start):
    server = start(drain_seconds=0)
    server.say(prompt_ms=60_000)
    running = server.begin(CHAT, QUESTION | {"stream": True})
    wait_for_jobs(server, 1)
    server.process.terminate()
    assert "shutting down" in Reply(running.getresponse()).events[-1]["error"]["message"]
    assert server.process.wait(10) == 0


def test_after_a_device_fault_health_fails_and_the_process_exits(start):
    server = start()
    server.say("a", fault=True)
    assert server.post(CHAT, QUESTION).status == 500
    health = server.get("/health")
    assert (health.status, health.json) == (503, {"status": "unavailable"})
    assert server.process.wait(10) == 1 and "device failed" in server.log
