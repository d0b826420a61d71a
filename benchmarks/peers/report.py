"""Tables and a plot from results.jsonl. Each figure is the median of its runs.

Usage: python -m benchmarks.peers.report RESULTS.jsonl [PLOT.png]
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from fit.units import MiB

TITLES = {
    "roost": "Roost",
    "router": "llama-server router",
    "ollama": "Ollama",
    "serve": "Ray Serve multiplexing",
    "floor": "All resident",
}
PEERS = ("router", "ollama", "serve")
MEDIANS = ("mean_s", "p95_s", "tokens_per_s", "loads", "cold_s")


def cells(results):
    """By (workload, cap), then system. Failures are summed over runs, and peaks are the highest."""
    runs = defaultdict(list)
    for row in results:
        runs[row["workload"], row["cap"], row["system"]].append(row)
    merged = {
        key: {name: statistics.median(row[name] for row in rows) for name in MEDIANS}
        | {name: sum(row[name] for row in rows) for name in ("failures", "requests")}
        | {
            name: max(row[name] for row in rows)
            for name in ("engine_peak_bytes", "total_peak_bytes")
        }
        for key, rows in runs.items()
    }
    table = {}
    for workload, cap in dict.fromkeys(key[:2] for key in merged if key[1]):
        found = {s: merged.get((workload, None if s == "floor" else cap, s)) for s in TITLES}
        table[workload, cap] = {system: cell for system, cell in found.items() if cell}
    return table


def _row(*fields):
    print("| " + " | ".join(map(str, fields)) + " |")


def print_tables(results):
    table = cells(results)
    systems = [s for s in TITLES if any(s in row for row in table.values())]
    _row("Workload", "Cap", *(TITLES[s] for s in systems), "Roost / best peer")
    _row(*["---"] * (len(systems) + 3))
    for (workload, cap), row in table.items():
        waits = [
            f"{row[s]['mean_s']:.2f} / {row[s]['p95_s']:.2f}" if s in row else "" for s in systems
        ]
        peers = [row[s] for s in PEERS if s in row]
        ratios = [
            f"{row['roost'][name] / min(peer[name] for peer in peers):.2f}"
            for name in ("mean_s", "p95_s")
            if peers and "roost" in row
        ]
        _row(workload, cap, *waits, " / ".join(ratios))
    print()
    titles = ("Cold start", "Tokens/s", "Loads", "Failures", "Engines' peak", "With the server")
    _row("System", "Cap", *titles)
    _row(*["---"] * 8)
    for cap in dict.fromkeys(cap for _, cap in table):
        for system in systems:
            rows = [row[system] for (_, c), row in table.items() if c == cap and system in row]
            peaks = (
                max(r[f"{name}_peak_bytes"] for r in rows) / MiB for name in ("engine", "total")
            )
            _row(
                TITLES[system],
                cap,
                f"{statistics.median(row['cold_s'] for row in rows):.2f} s",
                f"{statistics.fmean(row['tokens_per_s'] for row in rows):.0f}",
                f"{sum(row['loads'] for row in rows):.0f}",
                f"{sum(row['failures'] for row in rows)} of {sum(row['requests'] for row in rows)}",
                *(f"{peak:.0f} MiB" if peak else "in process" for peak in peaks),
            )


def plot(results, path):
    from matplotlib.figure import Figure

    table = cells(results)
    caps, workloads = (list(dict.fromkeys(key[at] for key in table)) for at in (1, 0))
    systems = [s for s in TITLES if all(s in row for row in table.values())]
    colours = dict(zip(TITLES, ("#0b7a5c", "#8a97a8", "#c98a3b", "#9a6fb0", "#ccc"), strict=True))
    height = 1.2 + 0.18 * len(systems) * len(workloads)
    figure, width = Figure(figsize=(10, height), layout="constrained"), 0.85 / len(systems)
    panels = figure.subplots(1, len(caps), sharex=True, sharey=True, squeeze=False)[0]
    for axes, cap in zip(panels, caps, strict=True):
        for at, system in enumerate(systems):
            places = [row + at * width for row in range(len(workloads))]
            means = [table[workload, cap][system]["mean_s"] for workload in workloads]
            bars = axes.barh(places, means, width, color=colours[system], label=TITLES[system])
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=9)
        axes.set_yticks(
            [row + (len(systems) - 1) * width / 2 for row in range(len(workloads))], workloads
        )
        axes.set(title=f"Six models, memory for {cap:g}", xticks=[], xmargin=0.15)
        axes.set_ylim(len(workloads) - 0.15, -0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, frameon=False, loc="outside lower center", ncols=len(systems))
    figure.suptitle("Mean seconds to first token on two CPU cores (lower is better)")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    loaded = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    print_tables(loaded)
    if sys.argv[2:]:
        plot(loaded, sys.argv[2])
