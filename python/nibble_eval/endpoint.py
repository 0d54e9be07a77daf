"""Asks an OpenAI chat endpoint for solutions."""

import json
import os
import re
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from nibble_eval import Refusal
from nibble_eval.files import Reply, Task, digest

# A server fills in what a request leaves out, often with penalties, so all of it is spelled out.
GREEDY = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "seed": 0, "stream": False}
UNOFFICIAL_GREEDY = {"repetition_penalty": 1, "repeat_penalty": 1}

INSTRUCTION = "Complete this Python function. Reply with the whole function in one code block.\n\n```python\n{}\n```"
MAX_REPLY_BYTES = 16 << 20


class Endpoint:
    def __init__(self, url: str, timeout_seconds: float) -> None:
        parts = re.fullmatch(r"(https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?)(/[\w./%~-]*)?", url, re.ASCII | re.I)
        if not parts:
            raise Refusal("--url must look like http://HOST:PORT/v1; a key goes in OPENAI_API_KEY")
        self.url = parts[1] + ((parts[2] or "").rstrip("/").removesuffix("/chat/completions") or "/v1")
        self.timeout_seconds = timeout_seconds

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(self.url + route, data, {"Content-Type": "application/json"})
        except ValueError as error:
            raise Refusal(f"--url is not an address: {error}") from None
        if key := "".join(os.environ.get("OPENAI_API_KEY", "").split()):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=self.timeout_seconds) as response:
                return json.loads(response.read(MAX_REPLY_BYTES))
        except HTTPError as error:
            raise Refusal(
                f"{request.full_url} answered {error.code}: {error.read(500).decode(errors='replace')!r}"
            ) from None
        except (OSError, HTTPException) as error:
            raise Refusal(f"no answer from {request.full_url}: {getattr(error, 'reason', error)}") from None
        except (ValueError, RecursionError):
            raise Refusal(f"{request.full_url} did not answer in JSON; is it an OpenAI endpoint?") from None

    def only_model(self) -> str:
        match self.call("/models"):
            case {"data": [{"id": str(name)}]}:
                return name
        raise Refusal(f"{self.url} does not list exactly one model; name it with --model")

    def solve(self, task: Task, request: dict[str, Any]) -> Reply:
        messages = [{"role": "user", "content": INSTRUCTION.format(task["prompt"].strip())}]
        match self.call("/chat/completions", request | {"messages": messages}):
            case {"choices": [{"message": dict(message)} as choice]} if isinstance(message.get("content") or "", str):
                reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
                finish = choice.get("finish_reason") or ""
                return Reply(digest(task["prompt"]), message.get("content") or "", str(reasoning), str(finish))
        raise Refusal(f"{self.url} did not answer with one chat completion")
