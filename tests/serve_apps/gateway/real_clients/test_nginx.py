"""A load that takes longer than nginx waits for a silent reply, which is 60 s by default."""

import re
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest

from tests.serve_apps.gateway.real_clients.test_agents import RECIPES
from tests.support.llama_server_shim import write_shim
from tests.support.models import smol_gguf
from tests.support.running import Roost, free_port

pytestmark = pytest.mark.optin
ASKED = [{"role": "user", "content": "Count to twenty."}]
KEY = "for-the-test"


def test_streams_outlast_a_long_load_behind_stock_nginx_and_the_recipe_covers_the_rest(
    tmp_path, program
):
    nginx, stock, advised = program("nginx"), free_port(), free_port()
    slow = write_shim(tmp_path, before='case "$*" in *.sock*) sleep 65;; esac')
    catalogue = {
        "models": {"m": {"source": str(smol_gguf()), "context": 2048, "max_tokens": 16}},
        "engines": {"llama.cpp": {"binary": str(slow)}},
    }
    with Roost(tmp_path / "roost", catalogue, env={"ROOST_API_KEY": KEY}) as roost:
        (recipe,) = re.findall(r"```nginx\n(.*?)```", RECIPES, re.DOTALL)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (nginx.home / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid pid; events {{}}
            http {{
                access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{ listen 127.0.0.1:{stock}; location / {{ proxy_pass {roost.url}; }} }}
                server {{
                    listen 127.0.0.1:{advised};
                    {recipe.replace("http://127.0.0.1:8000", roost.url)}
                }}
            }}
        """)

        def chat(port, model="m", **more):
            url = f"http://127.0.0.1:{port}/v1"
            client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
            return client.chat.completions.create(model=model, messages=ASKED, **more)

        def streamed():
            return "".join(c.choices[0].delta.content or "" for c in chat(stock, stream=True))

        def streamed_by_ollama():
            client = ollama.Client(f"127.0.0.1:{stock}", headers={"x-api-key": KEY})
            return "".join(part.message.content for part in client.chat("m", ASKED, stream=True))

        arguments = ("-p", nginx.home, "-c", "nginx.conf", "-e", "stderr")
        with (
            nginx.serving(f"http://127.0.0.1:{stock}/health", *arguments),
            ThreadPoolExecutor(4) as pool,
        ):
            streams = [pool.submit(streamed), pool.submit(streamed_by_ollama)]
            unlucky, whole = pool.submit(chat, stock), pool.submit(chat, advised)
            with pytest.raises(openai.NotFoundError):
                chat(stock, "absent", stream=True)
            assert all(stream.result() for stream in streams)
            assert unlucky.exception().status_code == 504
            assert whole.result().choices[0].message.content
