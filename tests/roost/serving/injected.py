"""A sitecustomize.py that puts faults into Roost's own code, each asked for by a file beside it."""

import sys
import threading
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def taken(name):
    found = (HERE / name).exists()
    (HERE / name).unlink(missing_ok=True)
    return found


def fail_orders(module):
    objection = module.ModelLibrary.objection

    async def failing(self, order):
        if taken("once") or (HERE / "always").exists():
            raise RuntimeError("injected")
        return await objection(self, order)

    module.ModelLibrary.objection = failing


def hang_ticks(module):
    expire = module.expire_waiters
    module.expire_waiters = lambda c: threading.Event().wait() if taken("hang") else expire(c)


FAULTS = {
    "serve_apps.runner.model_library": fail_orders,
    "placement.scheduler.reconcile": hang_ticks,
}


class AfterImport:
    def find_spec(self, name, *_):
        if (inject := FAULTS.pop(name, None)) is None:
            return None
        spec = find_spec(name)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), inject(module))
        return spec


sys.meta_path.insert(0, AfterImport())
