"""The `roost` command. Only the chosen command's module is imported, so that each starts fast."""

import argparse
import os
import sys
from importlib import import_module

from placement.errors import RoostError

COMMANDS = {
    "serve": "serve the models in a file, or those named",
    "status": "show what runs where, and what waits",
    "list": "list the models, and what they take on disk",
    "add": "add a model, or a folder of them, to models.yaml",
    "rm": "remove models from models.yaml, and free what Roost made for them",
    "import": "add the models of an Ollama store or a llama-swap config",
    "load": "load a model now",
    "unload": "finish a model's requests and stop it",
    "apply": "change the catalogue of a running Roost",
    "logs": "show what a model's engines printed",
    "drain": "move a node's models to other nodes, and keep it empty",
    "restart": "restart Roost on one node after another, as after an upgrade",
    "keys": "add, list or revoke users' keys",
    "down": "stop a running Roost",
    "corpus": "run documents through a profile, and count the valid answers",
    "estimate": "predict the memory of one launch",
    "plan": "show where a model would go and what would move, or why not",
    "simulate": "replay a trace on hypothetical hardware",
    "size": "find the cheapest hardware that meets a latency target",
    "pull": "fetch and verify models",
    "doctor": "check drivers, engines and limits",
    "selftest": "measure this machine, and check the estimates against it",
}


def _version(argv: list[str]) -> str:
    """The lookup is slow, so it is skipped when a command is given and --version cannot apply."""
    if argv[:1] and argv[0] in COMMANDS:
        return ""
    from importlib.metadata import version

    return f"roost {version('roost')}"


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="roost", description="Serve more models than fit in memory behind one endpoint."
    )
    parser.add_argument("--version", action="version", version=_version(argv))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = import_module(f"roost.cli.commands.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RoostError, OSError) as error:
        print(f"roost: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, RoostError) else 1
    except KeyboardInterrupt:
        return 130
