"""The planner's rules for a model follow from its catalogue entry."""

from fit.request import ModelRules
from placement.config.catalogue import ModelSpec


def test_the_catalogue_and_the_planner_have_the_same_defaults():
    assert ModelSpec(source="hf://a/b").rules == ModelRules()


def test_a_key_reaches_the_rule_of_the_same_name():
    keys = {"slots": 2, "kv_type": "q8_0", "ubatch": 64, "offload": "never", "pinned": True}
    assert ModelSpec(source="hf://a/b", **keys).rules == ModelRules(**keys)
