"""A reranker that keeps a cache reads its input in batches, like an embedder of the same shape."""

import pytest

import roost
from tests.support.engines import load, order_for, post
from tests.support.header_files import gguf_bytes


def test_it_is_sized_like_its_embedding_twin(tmp_path):
    totals = []
    for pooling in (3, 4):  # The last token, and a rank.
        (tmp_path / f"{pooling}.gguf").write_bytes(gguf_bytes("qwen3", {"pooling_type": pooling}))
        totals.append(roost.estimate(tmp_path / f"{pooling}.gguf", context=32768).gpu_bytes)
    assert totals[0] == totals[1]


async def test_the_engine_scores_an_input_of_several_batches_as_it_does_one_batch(host, tiny):
    request = {"query": "w1 w2 " * 10, "documents": ["w3 w4 w5 " * 10]}
    scores = []
    for ubatch in (32, 512):
        order = order_for(tiny, context=512, ubatch=ubatch, spec={"task": "rerank"})
        reply = await post(await load(host, order), "/v1/rerank", request)
        assert reply["usage"]["prompt_tokens"] > 64
        scores.append(reply["results"][0]["relevance_score"])
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
