"""Deploying a file to a Roost that runs already. It is checked as `roost apply` checks one."""

import time
from typing import Any

import ray

from placement.config.catalogue import Catalogue, load_catalogue
from placement.errors import InputError, RoostError
from placement.scheduler.model_checks import needs_restart
from serve_apps.settings import RunSettings

NODES_WAIT_S = 120.0
"""Ray may just have restarted on the head."""


class Redeployer:
    def __init__(self, run: RunSettings, controller: Any) -> None:
        self.file = run.settings.started_from.file if run.follows_file else None
        self.refused = False
        self._run = run
        self._controller = controller

    def deploy(self, catalogue: Catalogue, options: str) -> dict[str, Any] | RoostError | None:
        """What changed, or why nothing could. None if it takes a new start."""
        if options != self._run.options or needs_restart(self._run.catalogue, catalogue):
            return None
        try:
            return self._apply(catalogue)
        except RoostError as error:
            return error

    def reread(self) -> None:
        assert self.file
        try:
            self._apply(load_catalogue(self.file))
        except RoostError as error:
            self.refused = True
            self._controller.note.remote(f"{self.file} was deployed again, and refused: {error}")
        else:
            self.refused = False

    def _apply(self, catalogue: Catalogue) -> dict[str, Any]:
        """A file that has not changed leaves in place what has been applied since."""
        controller, deadline = self._controller, time.monotonic() + NODES_WAIT_S
        while not ray.get(controller.snapshot.remote()).nodes:
            if time.monotonic() > deadline:
                raise RoostError("no node is in service; `serve status` may say why")
            time.sleep(0.5)
        if not ray.get(controller.file_changed.remote(catalogue)):
            return {}
        if objection := ray.get(controller.objection.remote(catalogue, False)):
            raise InputError(objection.message)
        changes: dict[str, Any] = ray.get(controller.apply.remote(catalogue, from_file=True))
        return changes
