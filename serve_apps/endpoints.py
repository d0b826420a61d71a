"""Every HTTP route of the gateway, with the permission that it needs and its handler.

Add a route here. The exception is one that is relayed to an engine: that is an entry in
`serve_apps.apis.APIS`, all of which are served below.
"""

from functools import partial

from serve_apps.apis import APIS
from serve_apps.gateway.access import Endpoint, Permission
from serve_apps.gateway.inference import Inference
from serve_apps.gateway.models import Models
from serve_apps.gateway.ollama.inference import REQUEST_TYPES, OllamaInference
from serve_apps.gateway.ollama.listing import OllamaListing
from serve_apps.gateway.operations import Operations
from serve_apps.observability.dashboard import Dashboard, lead_to_dashboard
from serve_apps.observability.handlers import Observability

NOTHING, USE = Permission.NOTHING, Permission.USE
OPERATE, CONFIGURE = Permission.OPERATE, Permission.CONFIGURE


def endpoints(
    inference: Inference, operations: Operations, observability: Observability
) -> list[Endpoint]:
    models = Models(operations.catalogue, operations.ask)
    ollama = OllamaInference(inference, models, operations.router)
    ollama_lists = OllamaListing(models)
    ollama_changes = "/api/create /api/copy /api/delete /api/push /api/blobs/{digest}"
    # Methods, paths, permission, handler. A row may list several methods or paths, with spaces.
    table: list[Endpoint] = [
        ("POST", " ".join(APIS), USE, inference.handle),
        ("GET", "/v1/models", USE, models.serve_all),
        ("GET", "/v1/models/{name:.+}", USE, models.serve_one),
        # Ollama's API. Its command line sends `HEAD /` before anything else.
        ("HEAD", "/", NOTHING, operations.live),
        ("POST", " ".join(REQUEST_TYPES), USE, ollama.handle),
        ("GET HEAD", "/api/version", USE, ollama_lists.version),
        ("GET HEAD", "/api/tags", USE, ollama_lists.tags),
        ("GET", "/api/ps", USE, ollama_lists.ps),
        ("POST", "/api/show", USE, ollama_lists.show),
        ("POST", "/api/pull", USE, ollama_lists.pull),
        ("*", ollama_changes, USE, ollama_lists.refuse_change),
        # Health checks, the dashboard and metrics.
        ("GET HEAD", "/health", NOTHING, operations.health),
        ("GET HEAD", "/health/live", NOTHING, operations.live),
        ("GET HEAD", "/health/ready", NOTHING, operations.ready),
        ("GET", "/", NOTHING, Dashboard().serve),
        ("GET", "/v1 /v1/", NOTHING, lead_to_dashboard),
        ("GET", "/metrics", USE, observability.metrics),
        ("GET", "/roost/trace", USE, observability.trace),
        ("GET", "/roost/overview", USE, observability.overview),
        ("GET", "/roost/history", USE, observability.history),
        ("GET", "/roost/snapshot", OPERATE, observability.snapshot),
        # The commands. A dry run has its own path, so a mistyped parameter cannot make it real.
        ("GET", "/roost/status", USE, operations.status),
        ("POST", "/roost/plan", USE, operations.plan),
        ("POST", "/roost/load", OPERATE, operations.load),
        ("POST", "/roost/unload", OPERATE, operations.unload),
        ("POST", "/roost/down", OPERATE, operations.down),
        ("POST", "/roost/drain", OPERATE, operations.drain),
        ("GET", "/roost/logs", OPERATE, operations.logs),
        ("GET", "/roost/file", OPERATE, operations.file),
        ("POST", "/roost/apply", CONFIGURE, operations.apply),
        ("POST", "/roost/apply/dry-run", CONFIGURE, partial(operations.apply, dry_run=True)),
        ("POST", "/roost/undo", CONFIGURE, operations.undo),
        ("POST", "/roost/undo/dry-run", CONFIGURE, partial(operations.undo, dry_run=True)),
        ("GET", "/roost/keys", CONFIGURE, operations.list_keys),
        ("POST", "/roost/keys/add", CONFIGURE, operations.add_key),
        ("POST", "/roost/keys/revoke", CONFIGURE, operations.revoke_key),
    ]
    return [
        (method, path, permission, handler)
        for methods, paths, permission, handler in table
        for method in methods.split()
        for path in paths.split()
    ]
