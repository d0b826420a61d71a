"""What the soak does to Roost. It signals only processes of the Roost that it started."""

import asyncio
import contextlib
import itertools
import math
import sys
import time
from collections import Counter

import aiohttp
import psutil

from benchmarks.soak.models import PROBE
from tests.support.running import alive, eventually

PARTS = {
    "controller": "ray::Controller",
    "runner": ":Runner",
    "raylet": "/raylet/raylet",
    "gcs": "/gcs/gcs_server",
    "Serve's controller": "ray::ServeController",
    "Ray's agent": "RuntimeEnvAgent",
    "the dashboard's agent": "DashboardAgent",
    "roost serve": None,
    "the guards": "roost-guard",
    "the sweepers": "roost-sweeper",
}
"""Roost's and Ray's processes, by a part of their commands."""
PART_FAULTS = [(verb, part) for part in PARTS for verb in ("suspend", "kill")]
"""Each is suspended first, since a sweeper that was killed does not come back."""
WATCHED_S = 18
"""Longer than /health may be wrong. What is still suspended then is let go."""
RECOVERY_S = 120


class Faults:
    def __init__(self, roost, session, rng, versions):
        self.roost, self.session, self.rng, self.versions = roost, session, rng, versions
        self.counts = Counter()
        self.part_faults = []
        self.wrongs = []
        self.restarts = 0
        self._outage_until = -math.inf

    def outage_since(self, moment):
        return self._outage_until >= moment

    async def hit_engines(self, mean_s):
        """Engines in any state are hit, and working ones most."""
        while True:
            await asyncio.sleep(self.rng.expovariate(1 / mean_s))
            ours = {p.pid: p for p in await asyncio.to_thread(self.roost.processes)}
            engines = [i for i in await self.instances() if i["pid"] in ours]
            if not (engines := [i for i in engines if i["model"] != PROBE]):
                continue
            (victim,) = self.rng.choices(engines, [1 + 8 * bool(i["running"]) for i in engines])
            verb = self.rng.choice(["kill", "suspend"])
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(ours[victim["pid"]], verb)()
                self.counts[f"{verb} {'busy' if victim['running'] else victim['state']}"] += 1

    async def overwrite(self, mean_s):
        for in_place in itertools.cycle([True, False]):
            await asyncio.sleep(self.rng.expovariate(1 / mean_s))
            self.versions.change(in_place)
            self.counts["overwrite in place" if in_place else "overwrite by rename"] += 1

    async def hit_parts(self, first, calm_s, until, loaded_at):
        """One at a time, each followed to its recovery. `loaded_at()` began the last good load."""
        for verb, part in itertools.islice(itertools.cycle(PART_FAULTS), first, None):
            await asyncio.sleep(calm_s)
            if time.monotonic() > until():
                return
            victims = await asyncio.to_thread(self._find, part)
            began, restarts, self._outage_until = time.monotonic(), self.restarts, math.inf
            self._signal(victims, verb)
            await asyncio.sleep(WATCHED_S)
            self._signal(victims, "resume")
            watched = time.monotonic()
            while loaded_at() < watched and time.monotonic() < watched + RECOVERY_S:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
            self._outage_until = time.monotonic()
            if not victims or loaded_at() < watched:
                self.wrongs.append(f"{verb} {part}: {'no recovery' if victims else 'not found'}")
            outcome = "exited, and was restarted" if self.restarts > restarts else "went on"
            self.part_faults.append(f"{verb} {part}: Roost {outcome}")
            print(self.part_faults[-1], f"({self._outage_until - began:.0f} s)", file=sys.stderr)

    async def manage_service(self):
        """As systemd's Restart=on-failure."""
        while True:
            await asyncio.sleep(0.2)
            if (status := self.roost.process.poll()) is None:
                continue
            if status == 0 or not self.outage_since(time.monotonic()):
                self.wrongs.append(f"Roost exited with {status}, unprovoked or as if on request")
            await asyncio.to_thread(self._restart)

    async def instances(self):
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(5), self.session.get("/roost/status") as response:
                return (await response.json()).get("instances", [])
        return []

    def orphans(self):
        """Of a Roost that has exited."""
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.roost.processes(), 10)
        left = self.roost.processes()
        names = [" ".join(process.cmdline())[:200] for process in left]
        self._signal(left, "kill")
        return names

    def _restart(self):
        self.restarts += 1
        self.wrongs += [f"an orphan: {name}" for name in self.orphans()]
        self.roost.log.rename(self.roost.log.with_suffix(f".{self.restarts}.log"))
        self.roost.start()

    def _find(self, part):
        if (fragment := PARTS[part]) is None:
            return [psutil.Process(self.roost.process.pid)]
        found = []
        for process in self.roost.processes():
            with contextlib.suppress(psutil.Error):
                command = process.cmdline() or [""]
                found += [process] * (fragment in command[0] or fragment in command[-2:])
        return found

    def _signal(self, processes, verb):
        for process in filter(alive, processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, verb)()
