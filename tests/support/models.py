"""Small real models, fetched and converted once, and kept in the user's cache folder."""

import os
from functools import cache
from pathlib import Path
from unittest.mock import patch

from platformdirs import user_cache_path

from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.models.store.fetching import fetch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
HOME = user_cache_path("roost-tests")


@cache
def _fetched(repo, engine=Engine.LLAMA_CPP, quantize=None) -> Path:
    with patch.dict(os.environ, ROOST_HOME=str(HOME)):
        return fetch(ModelSpec(source=f"hf://{repo}", quantize=quantize), engine).path


def safetensors_folder(repo=SMOL) -> Path:
    return _fetched(repo, Engine.VLLM)


def smol_gguf() -> Path:
    """A chat model: 145 MB as Q8_0."""
    return _fetched(SMOL, quantize="q8_0")


def minilm_gguf() -> Path:
    """An embedding model: 384 dimensions, mean pooling."""
    return _fetched(MINILM)


@cache
def reranker_gguf() -> Path:
    """A cross-encoder for testing the rerank route. It ranks plain cases rightly.

    Roost refuses to convert it for users: llama.cpp does not tell the query's tokens from the
    document's, as BERT does, so its scores are not the original's.
    """
    import gguf

    from placement.models.convert.architectures import (
        GgufRecipe,
        TargetTensor,
        bert_recipe,
        describe_encoder,
    )
    from placement.models.convert.support import VERSION, read_json
    from placement.models.convert.writer import stored_tensors, write_gguf

    out = HOME / f"reranker-{VERSION}.gguf"
    if out.exists():
        return out
    folder = safetensors_folder(CROSS_ENCODER)
    config = read_json(folder / "config.json")
    tensors = stored_tensors([folder / "model.safetensors"])
    writer = gguf.GGUFWriter(None, "bert")
    writer.add_pooling_type(gguf.PoolingType.RANK)
    describe_encoder(writer, folder, config)
    encoder = bert_recipe(config, tensors)
    head = {
        f"{source}.{part}": TargetTensor(f"{name}.{part}", tensors[f"{source}.{part}"].shape)
        for source, name in (("bert.pooler.dense", "cls"), ("classifier", "cls.output"))
        for part in ("weight", "bias")
    }
    partial = out.with_suffix(f".{os.getpid()}")
    write_gguf(
        writer, GgufRecipe(targets=encoder.targets | head, unused=encoder.unused), tensors, partial
    )
    return partial.replace(out)


if __name__ == "__main__":
    for model in (smol_gguf, minilm_gguf, reranker_gguf):
        print(model())
