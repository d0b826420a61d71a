"""What `roost serve --address` refuses before it has joined anything."""

import pytest

from tests.support.running import Roost, free_port


@pytest.mark.parametrize(
    ("address", "mode", "code", "cause"),
    [
        ("127.0.0.1:{port}", "disabled", 1, "token authentication is off"),
        ("127.0.0.1:{port}", "token", 1, "no Ray answers at"),
        ("ray://127.0.0.1:{port}", "token", 2, "HOST:PORT"),
    ],
)
def test_a_cluster_that_will_not_do_is_named(tmp_path, address, mode, code, cause):
    roost = Roost(tmp_path, {"models": {}}, env={"RAY_AUTH_MODE": mode})
    done = roost.command("serve", "--port", 0, "--address", address.format(port=free_port()))
    assert (done.returncode, cause in done.stderr) == (code, True), done.stderr
    assert "Traceback" not in done.stderr
