"""`roost doctor`: check drivers, engines, limits and models. Exits 1 if it finds an error."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from roost.commands import DEFAULT_CONFIG
from serve_apps.doctor.findings import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="default: ./models.yaml, if there is one"
    )
    parser.add_argument(
        "--fix", action="store_true", help="install the build of llama.cpp that suits this machine"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> int:
    from placement.catalogue import Catalogue, load_catalogue
    from serve_apps.doctor.examination import examine

    config = args.config or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)
    catalogue = load_catalogue(config) if config else Catalogue(models={})
    findings = examine(catalogue, config)
    ran = [_mend(finding) for finding in findings if finding.automatic and args.fix]
    if ran:
        findings = examine(catalogue, config)
    healthy = all(finding.level != "error" for finding in findings)
    if args.json:
        print(json.dumps({"ok": healthy, "findings": list(map(_as_json, findings)), "ran": ran}))
    else:
        print(_render(findings, offer_fix=not args.fix))
    return 0 if healthy else 1


def _mend(finding: Finding) -> dict[str, object]:
    command = shlex.join(finding.command)
    print(f"roost: running {command}", file=sys.stderr, flush=True)
    # Its output goes to stderr, so that stdout holds only the report.
    status = subprocess.run(finding.command, stdout=sys.__stderr__).returncode
    if status:
        print(f"roost: that failed with status {status}; see docs/gpu-setup.md", file=sys.stderr)
    return {"command": command, "status": status}


def _as_json(finding: Finding) -> dict[str, object]:
    return {
        "level": finding.level,
        "subject": finding.subject,
        "message": finding.message,
        "command": shlex.join(finding.command) or None,
        "automatic": finding.automatic,
    }


def _render(findings: list[Finding], *, offer_fix: bool) -> str:
    width = min(24, max(len(finding.subject) for finding in findings))
    indent = " " * (width + 11)
    lines = []
    for finding in findings:
        message = finding.message.replace("\n", f"\n{indent}")
        lines.append(f"{finding.level:<7}  {finding.subject:<{width}}  {message}")
        if finding.command:
            lines.append(f"{indent}$ {shlex.join(finding.command)}")
        if finding.automatic and offer_fix:
            lines.append(f"{indent}`roost doctor --fix` runs that for you.")
    return "\n".join(lines)
