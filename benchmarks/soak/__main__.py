"""A live Roost under steady traffic while its files, its engines and its own processes fail.

More models are asked for than fit under the cap, in every dialect. Some clients leave early, and
some ask for too much. Exits with 1 unless every check holds. SIGTERM ends it early, with figures.
"""

import argparse
import asyncio
import json
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import aiohttp

from benchmarks.soak.faults import PART_FAULTS, Faults
from benchmarks.soak.models import STALL_S, FileVersions, catalogue
from benchmarks.soak.traffic import Traffic
from benchmarks.soak.watching import Health, Memory, oom_kills
from fit.units import MiB
from tests.support.running import Roost, eventually
from tests.support.traffic import files_with_canary

CAP_BYTES = 600 * MiB
FLAT_BYTES = 8 * MiB
WRONG_HEALTH_S = 15
OVERWRITE_S = 8
ENOUGH = threading.Event()


async def run(roost, versions, args):
    rng, connector = random.Random(args.seed), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(roost.url, connector=connector) as session:
        faults = Faults(roost, session, rng, versions)
        traffic, health = Traffic(session, rng, versions, faults), Health(session)
        memory = Memory(roost, faults.instances)
        await traffic.learn_answers()
        end = time.monotonic() + args.seconds

        def until():
            return 0 if ENOUGH.is_set() else end

        async with asyncio.TaskGroup() as background:
            endless = (
                faults.hit_engines(args.fault_every),
                faults.overwrite(OVERWRITE_S),
                faults.manage_service(),
                health.try_loads(),
                health.compare(),
                memory.watch(),
            )
            helpers = [background.create_task(work) for work in endless]
            async with asyncio.TaskGroup() as finite:
                if not args.spare_roost:
                    hitting = faults.hit_parts(
                        args.first_fault, args.calm, until, lambda: health.loaded_at
                    )
                    finite.create_task(hitting)
                while time.monotonic() < until():
                    finite.create_task(traffic.request())
                    await asyncio.sleep(rng.expovariate(args.rate))
            for helper in helpers:
                helper.cancel()
    return traffic, faults, health, memory


def settled(roost):
    status = roost.client.status()
    held = [i for i in status["instances"] if i["running"] or i["waiting"]]
    return not held and not status["queue"]


def soak(folder, args):
    versions, killed, began = FileVersions(folder), oom_kills(), time.monotonic()
    models = catalogue(versions)
    with Roost(folder, models, "--ram", str(CAP_BYTES)) as roost:
        traffic, faults, health, memory = asyncio.run(run(roost, versions, args))
        eventually(lambda: settled(roost), 4 * STALL_S)
        for name in models["models"]:
            eventually(lambda: roost.command("load", name).returncode == 0, 90)  # noqa: B023
        roost.processes()
        roost.client.down()
        roost.process.wait(10)
        faults.wrongs += [f"an orphan: {name}" for name in faults.orphans()]
    endings, wrong_health_s = traffic.endings, max(health.falsely_well_s, health.falsely_ill_s)
    checks = {
        "every request ended once": endings.total() == traffic.sent,
        "no wrong answer or ending": not any(ending.startswith("WRONG") for ending in endings),
        "no kernel OOM kill": oom_kills() == killed,
        f"/health never wrong for over {WRONG_HEALTH_S} s": wrong_health_s <= WRONG_HEALTH_S,
        "it always recovered, and left no orphan": not faults.wrongs,
        "the cap held": memory.engines_bytes <= CAP_BYTES,
        "no prompt in any file": not files_with_canary(folder),
    }
    ranks = statistics.quantiles(traffic.ok_s, n=100, method="inclusive")
    reached = {fault.partition(":")[0] for fault in faults.part_faults}
    report = {
        "seconds": round(time.monotonic() - began),
        "requests": traffic.sent,
        "endings": dict(endings.most_common()),
        "faults": dict(sorted(faults.counts.items())),
        "part_faults": faults.part_faults,
        "part_faults_reached": f"{len(reached)} of {len(PART_FAULTS)}",
        "wrongs": faults.wrongs,
        "ok_s": {"p50": ranks[49], "p99": ranks[98], "max": max(traffic.ok_s)},
        "health_wrong_s": {"as well": health.falsely_well_s, "as ill": health.falsely_ill_s},
        "engines_private_mib": {"peak": memory.engines_bytes / MiB, "cap": CAP_BYTES / MiB},
    }
    if args.spare_roost:
        growth = dict(zip(("gateway_mib", "controller_mib"), memory.growth_bytes(), strict=True))
        checks["flat memory"] = all(late - early < FLAT_BYTES for early, late in growth.values())
        report |= {name: [size / MiB for size in sizes] for name, sizes in growth.items()}
    return report | {"checks": checks}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--rate", type=float, default=2, help="requests a second")
    parser.add_argument(
        "--fault-every", type=float, default=5, help="mean seconds between engines' faults"
    )
    parser.add_argument(
        "--first-fault",
        type=int,
        default=0,
        help=f"of the {len(PART_FAULTS)} faults of Roost's and Ray's",
    )
    parser.add_argument("--calm", type=float, default=15, help="seconds before each of those")
    parser.add_argument(
        "--spare-roost", action="store_true", help="leave those out, and check for flat memory"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: ENOUGH.set())
    folder = Path(tempfile.mkdtemp(prefix="roost-soak-"))
    report = soak(folder, args)
    print(json.dumps(report, indent=2))
    if not all(report["checks"].values()):
        sys.exit(f"The soak failed. Its logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
