from fit.units import GiB
from placement.probes import Prober
from tests.support.fake_nvml import card

AS_MPS_SERVER = "open('/proc/self/comm', 'w').write('nvidia-cuda-mps-server'); print(flush=True)"


def test_under_mps_an_engines_share_is_unknown_and_not_zero(driver, group):
    gpu = card()
    (server, _), (engine, _) = group(AS_MPS_SERVER), group()
    driver(gpu).book(server.pid, {gpu["uuid"]: 9 * GiB})
    assert gpu["uuid"] not in Prober().sample({"a": engine.pid}).held["a"]
