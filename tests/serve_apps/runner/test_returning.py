"""A conversation returns to a model that was stopped meanwhile."""

import shutil

import pytest

from tests.serve_apps.runner.test_changed_files import rename_over
from tests.support.running import eventually

HISTORY = list(range(300, 700))


def reused(roost, model):
    reply = roost.openai.completions.create(model=model, prompt=HISTORY, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens


def stop(roost, model):
    roost.client.unload(model)
    eventually(lambda: not roost.instances(model))


def test_two_models_that_evict_each_other_both_keep_their_prompts(serve, tiny):
    large = tiny | {"prompt_cache": "400MiB"}
    roost = serve({"parking": False}, a=large, b=large | {"kv_type": "f32"})
    assert [reused(roost, model) for model in "abab"] == [0, 0, len(HISTORY) - 1, len(HISTORY) - 1]
    assert [instance["model"] for instance in roost.instances(state="ready")] == ["b"]


@pytest.mark.parametrize("change", ["nothing", "weights", "kv_type", "args", "budget"])
def test_a_conversation_is_restored_only_into_what_made_it(serve, tiny, tmp_path, change):
    model = tiny | {"source": str(shutil.copy(tiny["source"], tmp_path / "m.gguf"))}
    roost = serve({"saved_conversations": 0} if change == "budget" else {}, m=model)
    reused(roost, "m")
    stop(roost, "m")
    if change == "weights":
        rename_over(tiny["source"], model["source"])
    elif change in ("kv_type", "args"):
        serve(new=model | {change: {"kv_type": "bf16", "args": {"rope-freq-base": 9}}[change]})
    name = "new" if change in ("kv_type", "args") else "m"
    assert reused(roost, name) == (len(HISTORY) - 1 if change == "nothing" else 0)
