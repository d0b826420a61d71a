"""Text that cannot fit is refused with no load, and text that fits never is."""

import base64
import io
import random
import re
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.tokenizing import call_of
from fit.units import MiB
from placement.config.catalogue import ModelSpec
from placement.models.store.metadata import read_vocabulary, vocabulary_file
from placement.models.store.sources import locate
from serve_apps.calls import ApiError
from serve_apps.gateway.requests.lengths import refuse_too_long
from serve_apps.gateway.requests.token_floor import STEP_BYTES, floor_of
from tests import ROOT
from tests.serve_apps.gateway.test_official_clients import image_parts
from tests.support import models
from tests.support.traffic import CHAT, chat_body, post, ready

SCRIPTS = [
    "The quick brown fox, it's said, jumps over 1,234.5 dogs.",
    "안녕하세요 세계 한국어 사과 수박",
    "नमस्ते दुनिया किताब काम कीमत",
    "สวัสดีชาวโลก தமிழ் মানুষ",
    "مَرْحَبًا أهلا שָׁלוֹם Ελληνικά ΟΔΟΣ Привет й",
    "日本語がぎパ 中文，标点。𠀀",  # noqa: RUF001
    "naïve Cafe\u0301 İstanbul Straße Tiếng Việt ǅ ﬁ ≠",
    "a\x0bb\x0cc\x85d\u00a0e\u200bf\u00adg\u2028h\ufffdi\x00j\ue000k \u2581x 🦙❤️",
    f"{'ab' * 50} and {'ab' * 51} [SEP] é[MASK] [unused1] ##ing",
    "def f(x):\r\n\t\treturn x**2  # ok" + " " * 300 + "-" * 300 + "\n" * 40,
]
LONG = "w1 " * 20_000
TOOL = {"type": "function", "function": {"name": "f", "description": LONG}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"image": LONG * 20}}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": LONG}]}


def mixtures(count):
    choose = random.Random(0)
    pieces = [piece for text in SCRIPTS for piece in (*text, *text.split())]
    return ["".join(choose.choices(pieces, k=choose.randint(1, 60))) for _ in range(count)]


def tokens_of(roost, model, text):
    return len(post(roost, {"model": model, "content": text}, "/tokenize").json["tokens"])


def floor_for(source):
    return floor_of(read_vocabulary(vocabulary_file(locate(str(source)))))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat_body("never", "word " * (12 * MiB // 5))),
        (CHAT, chat_body("never", "word " * 400)),
        (CHAT, chat_body("never", tools=[TOOL])),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 20}] * 100}),
        ("/v1/completions", {"prompt": ["Hi", LONG]}),
        ("/v1/completions", {"prompt": [5] * 1025}),
        ("/v1/responses", {"input": "Hi", "instructions": LONG}),
        ("/v1/messages", chat_body("never", [RESULT])),
        ("/v1/messages/count_tokens", chat_body("never", LONG * 20)),
        ("/tokenize", {"content": LONG * 20}),
        ("/v1/embeddings", {"input": ["Hi", LONG]}),
        ("/v1/rerank", {"query": "Hi", "documents": ["Hi", {"text": LONG}]}),
    ],
)
def test_text_past_the_context_loads_nothing(roost, path, body):
    error = post(roost, body | {"model": "never"}, path).json["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["n_prompt_tokens"] > error["n_ctx"] == 1024
    assert not roost.instances("never")


@pytest.mark.parametrize(
    "body",
    [
        chat_body("never", stop=["a" * MiB]),
        chat_body("never", " " * MiB),
        {"model": "never", "messages": [{"role": "assistant", "tool_calls": [CALL]}]},
        {"model": "never", "messages": [{"role": "user", "content": ""}] * 50_000},
        {"model": "never", "messages": [{"role": "assistant", "reasoning_content": "1" * MiB}]},
    ],
)
def test_text_that_may_never_reach_the_prompt_has_a_limit_too(roost, body):
    assert post(roost, body).json["error"]["code"] == "request_too_large"
    assert not roost.instances("never")


def test_a_huge_message_leaves_a_running_engine_as_it_was(roost):
    status = Path(f"/proc/{ready(roost, 'chat')['pid']}/status")

    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024

    before = peak_bytes()
    for text in ("1" * 12 * MiB, "1" * MiB, " a" * MiB):
        assert post(roost, chat_body("chat", text)).status == 400
    assert peak_bytes() - before < 8 * MiB


async def test_a_huge_run_of_one_character_is_refused_though_it_would_fit():
    spec = ModelSpec(source=str(models.smol_gguf()), context=8192)
    await refuse_too_long(call_of(" " * 60_000 + "a", 400_000), spec)
    with pytest.raises(ApiError, match="unbroken run"):
        await refuse_too_long(call_of(" ", 400_000), spec)


def test_large_requests_that_fit_are_served(roost):
    sparse = ("-" * 64 + "\n") * 200
    assert roost.chat("chat", sparse, max_tokens=1).usage.prompt_tokens < 2048
    thought = {"role": "assistant", "content": "Hi", "reasoning_content": LONG}
    assert (
        post(
            roost,
            {"model": "tiny", "messages": [thought, *chat_body("")["messages"]], "max_tokens": 1},
        ).status
        == 200
    )
    noise, picture = random.Random(0).randbytes(3 * 600**2), io.BytesIO()
    Image.frombytes("RGB", (600, 600), noise).save(picture, "PNG")
    data = base64.b64encode(picture.getvalue()).decode()
    assert roost.chat("seeing", image_parts(f"data:image/png;base64,{data}"), max_tokens=1).usage
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    assert post(roost, chat_body("seeing", [image], max_tokens=1), "/v1/messages").status == 200
    inputs = ["word" + " " * 50_000] * 12
    assert len(roost.openai.embeddings.create(model="embed", input=inputs).data) == 12


def test_an_input_just_too_long_to_embed_is_told_the_real_limit(roost):
    for words in (511, 5000):
        error = post(roost, {"model": "embed", "input": "word " * words}, "/v1/embeddings").json[
            "error"
        ]
        assert error["n_prompt_tokens"] > error["n_ctx"] == 512
        assert "batch" not in error["message"]


@pytest.mark.parametrize("model", ["chat", "embed", "tiny"])
def test_the_floor_is_never_above_the_engines_count(roost, model):
    sources = {
        "chat": [models.smol_gguf(), models.safetensors_folder()],
        "embed": [models.minilm_gguf(), models.safetensors_folder(models.MINILM)],
        "tiny": [roost.folder / "tiny.gguf"],
    }
    floors = [floor_for(source) for source in sources[model]]
    prose = (ROOT / "LICENSE").read_text()
    prose *= 2 * STEP_BYTES // len(prose) + 1
    for text in (*SCRIPTS, *mixtures(100), prose):
        tokens = tokens_of(roost, model, text)
        assert all(floor(text, 10**6) <= max(tokens, 1) for floor in floors), text
    assert model == "tiny" or all(floor(prose, 10**6) > 0.85 * tokens for floor in floors)
