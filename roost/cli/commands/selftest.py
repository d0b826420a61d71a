"""`roost selftest`: measure this machine's engine. Exits 1 if a launch or an estimate fails."""

import argparse
import json
import sys
from dataclasses import asdict

from fit.units import format_duration, format_size
from placement.config.catalogue import load_catalogue
from roost.cli.options import add_config_option, add_json_option, optional_config_file
from serve_apps.selftest.report import Report, Trial
from serve_apps.selftest.run import selftest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser, ", if there is one; only its `engines` are used")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = optional_config_file(args)
    settings = load_catalogue(config).engines if config else {}
    report = selftest(settings, lambda line: print(line, file=sys.stderr, flush=True))
    print(json.dumps({"ok": report.ok, **asdict(report)}) if args.json else _render(report))
    return 0 if report.ok else 1


def _render(report: Report) -> str:
    lines = [f"{report.engine}: {report.build}", ""]
    for trial in report.trials:
        lines.append(
            f"{trial.model} on {' and '.join(trial.gpus) or 'the CPU'}, {_settings(trial)}"
        )
        if trial.start_s and trial.decode_tokens_s:
            lines.append(
                f"  starts in {format_duration(trial.start_s)}; tokens a second: "
                f"{trial.prefill_tokens_s:,.0f} in prompts, {trial.decode_tokens_s:,.0f} in answers"
            )
        lines += [
            f"  {memory.pool}: {format_size(memory.measured_bytes)}, "
            f"estimated {format_size(memory.estimate_bytes)}"
            for memory in trial.memory
            if memory.measured_bytes is not None
        ]
        lines += [f"  skipped: {trial.skipped}"] if trial.skipped else []
        lines += [f"  FAILED: {trial.failure}"] if trial.failure else []
    lines.append("")
    for device, seconds in report.swap_s.items():
        lines.append(f"A swap on the {device.upper()} takes {format_duration(seconds)}.")
    for gpu in report.speeds.gpus if report.speeds else ():
        lines.append(f"Plans add {format_size(gpu.excess_bytes)} to estimates on {gpu.name}.")
    lines.append("Plans now use these figures." if report.speeds else "Nothing was stored.")
    if not report.ok:
        lines.append("The selftest failed. `roost selftest --json` gives a report to send in.")
    return "\n".join(lines)


def _settings(trial: Trial) -> str:
    launch = trial.launch
    details = {
        f"batch {launch.ubatch}": not launch.gpu_layers,
        "repacked": launch.repack,
        f"{' + '.join(map(str, launch.gpu_layers))} layers": launch.gpu_layers,
        f"the experts of {launch.cpu_moe} in RAM": launch.cpu_moe,
        f"{launch.kv_type} KV": launch.kv_type != "f16",
        "no flash attention": not launch.flash_attn,
    }
    return ", ".join(words for words, applies in details.items() if applies)
