import contextlib
import json
from pathlib import Path

import pytest
from serving import Server

TEMPLATE = (Path(__file__).parent / "template.jinja").read_text()
QUICK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Scripted(Server):
    """See scripted_server.cpp."""

    def __init__(self, build, folder, template=TEMPLATE, loading=False, **settings):
        self.folder = folder
        (folder / "template.jinja").write_text(template)
        (folder / "settings.json").write_text(json.dumps(settings))
        if loading:
            (folder / "loading").write_text("yes")
        self.say("</think>Hello")
        super().__init__(build / "tests/scripted_server", folder, ready=not loading)

    def say(self, *parts, **script):
        """What the model says from now on: texts and token ids."""
        (self.folder / "script.json").write_text(json.dumps({"say": parts} | script))

    def say_later(self, *parts):
        """Returns a function, until whose call the jobs with this script stay in their prompts."""
        gate = self.folder / "gate"
        gate.write_text("closed")
        self.say(*parts, gate=str(gate))
        return gate.unlink

    @property
    def jobs(self):
        return (self.folder / "jobs.jsonl").read_text().splitlines()

    @property
    def job(self):
        return json.loads(self.jobs[-1])

    @property
    def prompt(self):
        return self.ok("/detokenize", {"tokens": self.job["prompt"]})["content"]

    def chat(self, messages="Hi", **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.ok("/v1/chat/completions", {"messages": messages} | fields)


@pytest.fixture(scope="session")
def session_server(build, tmp_path_factory):
    with Scripted(build, tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture
def server(session_server):
    session_server.say("</think>Hello")
    return session_server


@pytest.fixture
def start(build, tmp_path_factory):
    """Starts a scripted server with a template or settings of its own."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Scripted(build, tmp_path_factory.mktemp("own"), **settings))


@pytest.fixture(scope="session")
def serve(build):
    """Starts `nibble serve` on the quick real model."""
    return lambda *flags: Server(build / "nibble", "serve", QUICK_MODEL, "--port", 0, *flags)
