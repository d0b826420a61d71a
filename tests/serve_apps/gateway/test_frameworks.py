"""LangChain and LiteLLM, given only an address, each through a call of a tool and its result."""

import json

import pytest

from tests.serve_apps.gateway.test_official_clients import ASKED, QUESTION, TOOLS

SHORT = {"temperature": 0, "max_tokens": 60}


@pytest.fixture(autouse=True)
def addresses(roost, monkeypatch):
    """The OpenAI and Anthropic libraries insist on a key, though Roost has none."""
    for name, value in {
        "OPENAI_BASE_URL": f"{roost.url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": roost.url,
        "ANTHROPIC_API_KEY": "none",
        "OLLAMA_HOST": roost.url,
        "OLLAMA_API_BASE": roost.url,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Else it downloads a list of prices.
        "LANGSMITH_TRACING": "false",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("provider", ["openai", "ollama"])
def test_langchain(provider):
    from langchain_ollama import ChatOllama, OllamaEmbeddings
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    if provider == "openai":
        model = ChatOpenAI(model="chat", **SHORT)
        embedder = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False)
    else:
        model = ChatOllama(model="chat", temperature=0, num_predict=60, validate_model_on_init=True)
        embedder = OllamaEmbeddings(model="embed")
    called = model.bind_tools(TOOLS).invoke(QUESTION)
    (call,) = called.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}
    assert "".join(chunk.text for chunk in model.stream([*ASKED, called, result]))
    assert [len(vector) for vector in embedder.embed_documents(["one", "two"])] == [384, 384]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "ollama_chat"])
def test_litellm(provider):
    import litellm

    asked = {"model": f"{provider}/chat", **SHORT}
    called = litellm.completion(messages=ASKED, tools=TOOLS, **asked).choices[0].message
    (call,) = called.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Paris"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    stream = litellm.completion(
        messages=[*ASKED, called, result], tools=TOOLS, stream=True, **asked
    )
    assert [chunk.choices[0].finish_reason for chunk in stream][-1]
    if provider != "anthropic":
        vectors = litellm.embedding(f"{provider.removesuffix('_chat')}/embed", input=["one"])
        assert len(vectors.data[0]["embedding"]) == 384
