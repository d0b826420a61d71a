"""What the tests of this folder share: keys, an awkward name, and a status with GPUs in it."""

from urllib.request import ProxyHandler, Request, build_opener

from fit.units import GiB

API_KEY = "key-for-clients"
ADMIN_KEY = "key-for-operators"
HOSTILE = "<img src=x onerror=\"document.title='run'\">[bold]:cat:$a$, \\ &amp;"


def get(roost, path, key=API_KEY):
    request = Request(roost.url + path, headers={"Authorization": f"Bearer {key}"})
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return response.read().decode()


def pool(key, total, *, room, foreign=0, limit=None, index=None, name=""):
    sizes = {"total": total, "free": room, "room": room, "foreign": foreign, "limit": limit}
    sizes = {label: size and int(size * GiB) for label, size in sizes.items()}
    return {"key": key, "index": index, "name": name, "claimed": 0, **sizes}


def node(ram, *gpus, unified=False):
    usual = {"name": "a", "drain": None, "gpus_held_back": None, "outdated": False}
    return usual | {"unified": unified, "ram": ram, "gpus": list(gpus)}


def instance(model, state, phase, claims, **figures):
    return (
        {"id": model, "model": model, "node": "a", "state": state, "phase": phase}
        | {"engine": "llama.cpp", "context": 8192, "pool": 8192, "offloaded": False}
        | {"phase_s": 2.0, "expected_start_s": 8.0, "idle_s": 0.0, "pause": None}
        | {"requests": 0, "running": 0, "waiting": 0, "waiting_for": None}
        | {"stage": "", "done_tokens": None, "total_tokens": None}
        | {"claims": {key: size * GiB for key, size in claims.items()}}
        | figures
    )


def model(name, **facts):
    usual = {"state": "unloaded", "pinned": False, "priority": 0, "requests_per_minute": 0.0}
    usual |= {"task": "generate", "aliases": [], "problem": None, "warning": None}
    return {"name": name} | usual | facts


def status(*nodes, **sections):
    empty = {"instances": [], "queue": [], "models": [], "decisions": [], "lost_nodes": []}
    return {"nodes": list(nodes), **empty, **sections}


def busy_status(name=HOSTILE):
    """Has `name` in every field that can hold text from a user."""
    reading = {"running": 1, "stage": "prefill", "done_tokens": 1500, "total_tokens": 2000}
    return status(
        node(
            pool("ram", 64, room=2, foreign=30, limit=8),
            pool("GPU-1", 24, room=2.5, foreign=3, index=0, name=name),
        ),
        instances=[
            instance(name, "ready", "ready", {"GPU-1": 12, "ram": 1}, **reading),
            instance("coming", "loading", "starting", {"GPU-1": 6, "ram": 1}),
            instance("resting", "parked", "parked", {"ram": 4}),
        ],
        queue=[{"model": name, "requests": 3, "waited_s": 4.0, "waiting_for": name}],
        models=[model(name, problem=name)],
        decisions=[{"age_s": 5.0, "model": name, "message": name}],
    )
