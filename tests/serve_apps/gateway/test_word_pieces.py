"""A BERT embedder's vectors are those of its own tokenizer's ids, in every script."""

import random
import string
import unicodedata

import aiohttp
import psutil
import pytest
from tokenizers import Tokenizer

from serve_apps.engines.llama_cpp.word_pieces import WordPieces
from tests.serve_apps.gateway.test_lengths import SCRIPTS, mixtures
from tests.support import models
from tests.support.traffic import post


@pytest.fixture(scope="module")
def ids_of():
    tokenizer = Tokenizer.from_file(models.safetensors_folder(models.MINILM) / "tokenizer.json")
    tokenizer.padding = tokenizer.truncation = None
    compiled = tokenizer.compile()
    return lambda text: compiled.encode(text).ids


def require(roost, model):
    if model not in {each.id for each in roost.openai.models.list()}:
        pytest.skip("llama-cpp-python is not installed")


@pytest.mark.parametrize("model", ["embed", pytest.param("python-embed", marks=pytest.mark.slow)])
def test_a_text_gets_the_vector_of_its_true_ids(roost, ids_of, model):
    require(roost, model)
    true = roost.openai.embeddings.create(model="ids", input=[ids_of(text) for text in SCRIPTS])
    given = roost.openai.embeddings.create(model=model, input=SCRIPTS)
    for text, ours, theirs in zip(SCRIPTS, given.data, true.data, strict=True):
        assert ours.embedding == pytest.approx(theirs.embedding, abs=5e-3), text


def test_the_ids_are_the_tokenizers_for_every_character(ids_of):
    pieces = WordPieces(models.minilm_gguf())
    points = [point for point in range(128, 0x30000) if not 0xD800 <= point < 0xE000]
    runs = [" a".join(map(chr, points[at : at + 500])) for at in range(0, len(points), 500)]
    texts = [f"é {text}" for text in runs + mixtures(500)]
    assert pieces.exact(texts) == [ids_of(text) for text in texts]


async def test_text_to_rank_reaches_llama_cpp_as_its_true_ids_or_is_refused(roost, ids_of):
    pieces = WordPieces(models.minilm_gguf())
    roost.openai.embeddings.create(model="embed", input="Hi")
    pid = roost.instances("embed", "ready")[0]["pid"]
    command = psutil.Process(pid).cmdline()
    socket = command[command.index("--host") + 1]
    points = (chr(point) for point in range(128, 0x30000) if not 0xD800 <= point < 0xE000)
    letters = [letter for letter in points if unicodedata.category(letter)[0] != "M"]
    runs = [" ".join(f"{c} a{c}" for c in letters[at : at + 2000]) for at in range(0, 2**18, 2000)]
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket)) as engine:
        for text in [SCRIPTS[1], *SCRIPTS[4:7], f"{'ab' * 51} c", *filter(None, runs)]:
            body = {"content": pieces.respelled(text), "add_special": True, "parse_special": False}
            async with engine.post("http://engine/tokenize", json=body) as reply:
                assert (await reply.json())["tokens"] == ids_of(text)


def test_a_reranker_tells_korean_words_apart_and_refuses_what_it_would_garble(roost):
    body = {"model": "rank", "query": "사과", "documents": ["수고", "사과"]}
    reply = post(roost, body, "/v1/rerank")
    assert reply.status == 200, reply.json
    results = reply.json["results"]
    assert [result["index"] for result in results] == [1, 0]
    assert results[0]["relevance_score"] > results[1]["relevance_score"] + 0.1
    refused = post(roost, body | {"query": "किताब"}, "/v1/rerank")
    assert (refused.status, refused.json["error"]["code"]) == (400, "unsupported")


def test_the_text_that_is_left_to_llama_cpp_is_what_it_gets_right(roost, ids_of):
    choose, pieces = random.Random(0), WordPieces(models.minilm_gguf())
    parts = [*string.printable[:-2], "[SEP]", "[cls]", "##ing", "Tokenizers", "a" * 30]
    for _ in range(200):
        if pieces.exact(text := "".join(choose.choices(parts, k=40))) is None:
            body = {"model": "embed", "content": text, "add_special": True}
            assert post(roost, body, "/tokenize").json["tokens"] == ids_of(text), text


@pytest.mark.parametrize(
    ("model", "asked", "kept"),
    [
        ("embed", {"truncate": True}, slice(510)),
        ("embed", {"truncate_prompt_tokens": 12, "truncation_side": "left"}, slice(-10, None)),
        pytest.param(
            "python-embed", {"truncate_prompt_tokens": 12}, slice(10), marks=pytest.mark.slow
        ),
    ],
)
def test_a_text_is_cut_only_as_the_request_says(roost, ids_of, model, asked, kept):
    require(roost, model)
    text = " ".join(SCRIPTS * 8)
    first, *middle, last = ids_of(text)
    (true,) = roost.openai.embeddings.create(model="ids", input=[first, *middle[kept], last]).data
    cut, _ = roost.openai.embeddings.create(model=model, input=[text, "Hi"], extra_body=asked).data
    assert cut.embedding == pytest.approx(true.embedding, abs=5e-3)
