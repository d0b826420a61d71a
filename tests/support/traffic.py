"""Requests to a running Roost in each dialect, and ways to disturb it."""

import contextlib
import json
import os
import signal
import socket
from http.client import HTTPConnection

import anthropic
import openai

from placement.config.catalogue import load_catalogue
from roost.client import Client
from tests.support.running import eventually

CHAT = "/v1/chat/completions"
DIALECTS = ("chat", "completions", "responses", "messages")
CANARY = "canary-7f3a9c"
"""Part of every prompt that these helpers send. No file of Roost's may hold it."""
PROMPT = f"Tell a story about {CANARY}."


def chat_body(model, content=PROMPT, **more):
    return {"model": model, "messages": [{"role": "user", "content": content}], **more}


def anthropic_client(roost):
    return anthropic.Anthropic(base_url=roost.url, api_key="-", max_retries=0)


def open_stream(roost, dialect, model, max_tokens=1500, **extra):
    """Through the official client of that dialect."""
    asked = {"model": model, "stream": True, "extra_body": extra}
    messages = chat_body(model)["messages"]
    if dialect == "chat":
        create = roost.openai.chat.completions.create
        return create(messages=messages, max_tokens=max_tokens, **asked)
    if dialect == "completions":
        return roost.openai.completions.create(prompt=PROMPT, max_tokens=max_tokens, **asked)
    if dialect == "responses":
        return roost.openai.responses.create(input=PROMPT, max_output_tokens=max_tokens, **asked)
    create = anthropic_client(roost).messages.create
    return create(messages=messages, max_tokens=max_tokens, **asked)


def error_ending(stream):
    """The error that the client raises while it reads the rest of a stream."""
    try:
        for _ in stream:
            pass
    except openai.APIError as error:
        return error.body
    except anthropic.APIStatusError as error:
        assert error.body["type"] == "error"
        return error.body["error"]
    raise AssertionError("the stream ended as if it were complete")


def send(roost, body, path=CHAT, headers=None, method="POST", receive_buffer=None):
    """A connection on which the request has been sent. Closing it is a client that leaves."""
    connection = HTTPConnection("127.0.0.1", roost.port, timeout=120)
    connection.sock = socket.socket()
    connection.sock.settimeout(120)
    if receive_buffer:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.sock.connect(("127.0.0.1", roost.port))
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, headers or {})
    return connection


def post(roost, body, path=CHAT, **options):
    """The response, with its body decoded as `.json`."""
    with contextlib.closing(send(roost, body, path, **options)) as connection:
        response = connection.getresponse()
        content = response.read()
    is_json = response.getheader("Content-Type", "").startswith("application/json")
    response.json = json.loads(content) if is_json else None
    return response


def apply(roost, catalogue):
    """Returns once the gateway has the new catalogue, whose models may be broken on purpose."""
    roost.write(catalogue)
    key = (roost.home / "keys" / f"admin-{roost.port}").read_text()
    Client(roost.url, key).apply(load_catalogue(roost.config).model_dump(mode="json"), force=True)
    names = {*catalogue["models"], *catalogue.get("profiles", ())}
    eventually(lambda: {model.id for model in roost.openai.models.list()} == names)


def ready(roost, model):
    """Its one instance, loaded if need be."""
    roost.chat(model, PROMPT, max_tokens=1)
    (instance,) = eventually(lambda: [i for i in roost.instances(model, "ready") if i["pid"]])
    return instance


def await_instance(roost, model, **expected):
    def matching():
        return [i for i in roost.instances(model) if expected.items() <= i.items()]

    return eventually(matching, 60)[0]


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)


def files_with_canary(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".gguf"]
    assert any(path.name.startswith("engine-") for path in files)
    assert any(path.name.startswith("worker-") for path in files)
    return [path for path in files if CANARY.encode() in path.read_bytes()]
