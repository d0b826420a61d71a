"""`roost doctor`: check drivers, engines, limits and models. Exits 1 if it finds an error."""

import argparse
import json
import shlex
import signal
import sys

from placement.config.catalogue import Catalogue, load_catalogue
from placement.errors import RoostError
from roost.cli.options import add_config_option, add_json_option, optional_config_file
from serve_apps.engines.checks import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser, ", if there is one")
    parser.add_argument(
        "--fix", action="store_true", help="compile llama.cpp, and install vLLM if it is needed"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from roost.doctor.examination import examine

    config = optional_config_file(args)
    catalogue = load_catalogue(config) if config else Catalogue(models={})
    findings = examine(catalogue, config)
    ran: list[dict[str, object]] = []
    tried: set[tuple[str, str]] = set()
    # Two rounds, because one fix can reveal another: a newly installed vLLM lacks its kernels.
    for _ in range(2 if args.fix else 0):
        if due := [f for f in findings if f.fix and (f.subject, f.message) not in tried]:
            tried |= {(finding.subject, finding.message) for finding in due}
            for finding in due:
                ran.append(_run_fix(finding))
                if finding.changes_speed and not ran[-1]["status"]:
                    _tune(catalogue)
            findings = examine(catalogue, config)
    fixed = not any(each["status"] for each in ran)
    healthy = fixed and all(finding.level != "error" for finding in findings)
    if args.json:
        print(json.dumps({"ok": healthy, "findings": list(map(_as_json, findings)), "ran": ran}))
    else:
        print(_render(findings))
    return 0 if healthy else 1


def _run_fix(finding: Finding) -> dict[str, object]:
    assert finding.fix
    status = 0
    # Treat SIGTERM like Ctrl-C, so that `kill` also ends the compilers that the fix started.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        finding.fix()
    except (RoostError, OSError) as error:
        print(f"roost: {error}", file=sys.stderr)
        status = 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return {"command": shlex.join(finding.command), "status": status}


def _tune(catalogue: Catalogue) -> None:
    """Measures the newly built engine. A failure is only reported: the engine is usable anyway."""
    from serve_apps.selftest.run import tune

    print("roost: measuring it, for about a minute", file=sys.stderr)
    try:
        print(f"roost: {tune(catalogue.engines)}", file=sys.stderr)
    except (RoostError, OSError) as error:
        print(f"roost: {error}", file=sys.stderr)


def _as_json(finding: Finding) -> dict[str, object]:
    return {
        "level": finding.level,
        "subject": finding.subject,
        "message": finding.message,
        "command": shlex.join(finding.command) or None,
        "automatic": finding.fix is not None,
    }


def _render(findings: list[Finding]) -> str:
    width = min(24, max(len(finding.subject) for finding in findings))
    indent = " " * (width + 11)
    lines = []
    for finding in findings:
        message = finding.message.replace("\n", f"\n{indent}")
        lines.append(f"{finding.level:<7}  {finding.subject:<{width}}  {message}")
        if finding.command:
            lines.append(f"{indent}$ {shlex.join(finding.command)}")
    return "\n".join(lines)
