"""What the commands do before, or without, a running Roost."""

import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from roost.cli import main
from roost.client import Client
from roost.keys import make_admin_key
from roost.serving.listener import Listener
from tests import ROOT
from tests.support.running import free_port


@pytest.fixture
def server():
    """Healthy, on a loopback address other than the usual one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.authorization = self.headers.get("Authorization", "").encode("latin-1")
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n{}")

        def do_POST(self):
            self.server.admin_key = self.headers.get("x-api-key")
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

    with HTTPServer(("127.0.0.2", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_serve_finds_its_own_gateway_past_a_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    # Short for 127.0.0.2, in a spelling that the client does not know for this machine's.
    listener = Listener("127.2", server.server_port)
    assert listener.client().healthy()
    assert not Client(listener.url).healthy()


def test_apply_finds_the_stored_key_on_any_loopback_address(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))
    key = make_admin_key(server.server_port)
    Client(Listener(*server.server_address).url).apply({})
    assert server.admin_key == key


def test_a_key_is_sent_as_the_bytes_that_the_gateway_checks(server, monkeypatch):
    monkeypatch.setenv("ROOST_ADMIN_KEY", "clé-密")
    assert Listener(*server.server_address).client().healthy()
    assert server.authorization == "Bearer clé-密".encode()


def test_serve_with_no_file_says_how_to_begin(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["serve"]) == 2
    assert "roost serve hf://" in capsys.readouterr().err


def test_a_home_that_cannot_be_written_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "file"))
    assert main(["serve", "m.gguf", "--port", "0", "--detach"]) == 1
    assert str(tmp_path / "file") in capsys.readouterr().err


def test_an_old_python_leaves_no_environment_to_get_stuck_in(tmp_path):
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 0)")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([scripts / "install"], env=env, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / ".venv").exists()) == (1, False)
    assert "Python 3.11" in done.stderr
