"""Reading GPUs through NVML, including drivers and cards that fail."""

import subprocess
import sys

import pytest

from fit.snapshot import RAM
from fit.units import GiB, MiB
from placement.probes import Prober
from tests.support.fake_nvml import FakeNvml, card

AS_MPS_SERVER = "open('/proc/self/comm', 'w').write('nvidia-cuda-mps-server'); print(flush=True)"


def keys(sample):
    return [pool.key for pool in sample.gpus]


@pytest.mark.parametrize(("v2", "total"), [(True, 24 * GiB - 400 * MiB), (False, 24 * GiB)])
def test_free_bytes_leave_out_other_programs_and_the_drivers_reserve(driver, v2, total):
    driver(card(foreign=6 * GiB, reserved=400 * MiB), v2=v2)
    sample = Prober().sample({})
    [pool] = sample.gpus
    assert (pool.total_bytes, pool.free_bytes) == (total, 18 * GiB - 400 * MiB)
    assert pool.bandwidth_bytes_s == pytest.approx(1008e9, rel=0.01)
    assert (sample.cuda_version, sample.gpu_error, sample.unified) == ((13, 2), "", False)


def test_mixed_cards_go_by_uuid_however_they_are_numbered(driver, group):
    cards = [card(8 * GiB), card(24 * GiB), card(12 * GiB)]
    engine, _ = group()
    for order in (cards, cards[::-1]):
        driver(*order).book(engine.pid, {cards[0]["uuid"]: 3 * GiB})
        sample = Prober().sample({"a": engine.pid})
        free = {pool.key: pool.free_bytes // GiB for pool in sample.gpus}
        assert [free[each["uuid"]] for each in cards] == [5, 24, 12]
        assert [sample.seen["a"][each["uuid"]] // GiB for each in cards] == [3, 0, 0]


@pytest.mark.parametrize(
    ("setting", "indexes"),
    [
        ("2,0", [0, 2]),
        (" 1 , 2", [1, 2]),
        ("GPU-bb", [1]),
        ("GPU-aa2,1", [1, 2]),
        ("GPU-aa", []),
        ("0,7,1", [0]),
        ("1,-1,2", [1]),
        ("1,1", [1]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices_is_honoured(driver, monkeypatch, setting, indexes):
    driver(card(uuid="GPU-aa1"), card(uuid="GPU-bb1"), card(uuid="GPU-aa2"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [pool.index for pool in Prober().sample({}).gpus] == indexes


def test_mig_instances_are_pools_and_their_card_is_not(driver, monkeypatch):
    small, large = card(10 * GiB, prefix="MIG"), card(40 * GiB, prefix="MIG")
    driver(card(80 * GiB, mig=[small, None, large]))
    assert [(pool.key, pool.free_bytes) for pool in Prober().sample({}).gpus] == [
        (small["uuid"], 10 * GiB),
        (large["uuid"], 40 * GiB),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", large["uuid"])
    assert keys(Prober().sample({})) == [large["uuid"]]


def test_a_mig_card_with_no_instance_is_unknown(driver):
    driver(card(mig=[]))
    sample = Prober().sample({})
    assert [pool.free_bytes for pool in sample.gpus] == [None]
    assert "MIG" in sample.gpu_error


@pytest.mark.parametrize("processes", ["host_pids", "no_sizes", "empty", "refused"])
def test_missing_process_figures_are_unknown_and_not_zero(driver, group, processes):
    nvml = driver(card(), processes=processes)
    engine, _ = group()
    nvml.book(engine.pid, {nvml.uuids[0]: 4 * GiB})
    sample = Prober().sample({"a": engine.pid})
    assert sample.gpus[0].free_bytes == 20 * GiB
    assert list(sample.held["a"]) == list(sample.seen["a"]) == [RAM]


def test_a_worker_that_outlives_its_leader_is_still_charged(driver, group):
    nvml = driver(card())
    leader, line = group(
        "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, flush=True)"
    )
    nvml.book(int(line), {nvml.uuids[0]: 9 * GiB})
    leader.kill()
    leader.wait()
    assert Prober().sample({"a": leader.pid}).held["a"][nvml.uuids[0]] == 9 * GiB


@pytest.mark.parametrize("setting", [None, "3", "GPU-abc"])
def test_a_broken_driver_leaves_a_gpu_node_of_unknown_memory(driver, monkeypatch, setting):
    nvml = driver(*[card() for _ in range(3)], card(uuid="GPU-abc"), error="LibRmVersionMismatch")
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    prober = Prober()
    sample = prober.sample({})
    assert [pool.free_bytes for pool in sample.gpus] == [None]
    assert "mismatch" in sample.gpu_error
    nvml.set(error="")
    sample = prober.sample({})
    assert (keys(sample), sample.gpu_error) == (["GPU-abc"] if setting else nvml.uuids, "")


def test_a_card_that_is_lost_keeps_its_key_and_size_and_spares_the_others(driver):
    nvml = driver(card(), card())
    prober = Prober()
    prober.sample({})
    nvml.set_card(0, error="GpuIsLost")
    for _ in range(2):
        sample = prober.sample({})
        assert keys(sample) == nvml.uuids
        assert [(p.total_bytes, p.free_bytes) for p in sample.gpus] == [
            (24 * GiB, None),
            (24 * GiB, 24 * GiB),
        ]
        assert "GPU 0" in sample.gpu_error
    nvml.set(error="Unknown")
    assert [pool.free_bytes for pool in prober.sample({}).gpus] == [None, None]


def test_a_card_kept_for_others_by_a_device_cgroup_is_left_out(driver):
    nvml = driver(card(error="NoPermission"), card())
    assert keys(Prober().sample({})) == nvml.uuids[1:]


ON_BUS = {"sys/bus/pci/devices/a/vendor": "0x10de", "sys/bus/pci/devices/a/class": "0x030200"}


@pytest.mark.parametrize(
    ("error", "files", "gpus"),
    [
        ("LibraryNotFound", {}, 0),
        ("LibraryNotFound", ON_BUS, 0),  # A container that was given no GPU.
        ("LibraryNotFound", {"dev/nvidia0": ""}, 1),
        ("DriverNotLoaded", {}, 0),  # A CUDA image on a machine with no GPU.
        ("DriverNotLoaded", ON_BUS, 1),
    ],
)
def test_without_nvml_only_a_machine_with_no_gpu_is_a_cpu_node(driver, machine, error, files, gpus):
    driver(error=error)
    sample = Prober(root=machine(files)).sample({})
    assert [pool.free_bytes for pool in sample.gpus] == [None] * gpus
    assert bool(sample.gpu_error) == bool(gpus)


@pytest.mark.parametrize("memory_error", ["NotSupported", ""])
def test_a_gb10_is_one_pool_from_host_ram(driver, machine, group, memory_error):
    nvml = driver(card(name="NVIDIA GB10", memory_error=memory_error))
    engine, _ = group()
    nvml.book(engine.pid, {nvml.uuids[0]: 30 * GiB})
    sample = Prober(root=machine()).sample({"a": engine.pid})
    assert sample.unified
    assert sample.gpus[0].free_bytes == sample.ram.free_bytes == 60 * GiB
    assert sample.held["a"][RAM] > sample.seen["a"][RAM] == 30 * GiB


@pytest.mark.parametrize("name", ["NVIDIA RTX A6000", "NVIDIA GB100", "NVIDIA GH200 480GB"])
def test_not_supported_on_any_other_card_is_unknown(driver, name):
    driver(card(name=name, memory_error="NotSupported"))
    sample = Prober().sample({})
    assert (sample.unified, sample.gpus[0].free_bytes) == (False, None)


def test_a_jetson_without_nvml_is_one_pool(driver, machine):
    driver(error="LibraryNotFound")
    sample = Prober(root=machine({"etc/nv_tegra_release": "# R36"})).sample({})
    assert (sample.unified, sample.gpus[0].free_bytes, sample.gpu_error) == (True, 60 * GiB, "")


def test_the_fake_driver_reaches_a_child_process(tmp_path):
    nvml = FakeNvml(tmp_path, [card()])
    code = "from placement.probes import Prober; print(Prober().sample({}).gpus[0].key)"
    output = subprocess.check_output([sys.executable, "-c", code], env=nvml.environment())
    assert output.decode().split() == nvml.uuids


@pytest.mark.gpu
def test_real_gpus_report_their_memory():
    sample = Prober().sample({})
    assert sample.gpus
    assert all(0 < pool.free_bytes <= pool.total_bytes for pool in sample.gpus)


def test_under_mps_an_engines_share_is_unknown_and_not_zero(driver, group):
    gpu = card()
    (server, _), (engine, _) = group(AS_MPS_SERVER), group()
    driver(gpu).book(server.pid, {gpu["uuid"]: 9 * GiB})
    assert gpu["uuid"] not in Prober().sample({"a": engine.pid}).held["a"]
