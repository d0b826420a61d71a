import pytest

pytest.register_assert_rewrite("tests.serve_apps.engines.contract")


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """No test sees the keys of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOST_STATE", str(tmp_path_factory.mktemp("state")))
        yield
