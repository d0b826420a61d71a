"""Weights estimated from a config alone, against the models' published and counted sizes.

    python -m benchmarks.estimate_configs AICONFIGURATOR OME [--python PYTHON] [--rows]

The first two are checkouts of ai-dynamo/aiconfigurator and sgl-project/ome. PYTHON has torch and
transformers, whose own model classes then count the parameters, with no weights.

`published_sizes.csv` has each model's parameters and, for some quantised ones, its size on disk.
They are from vllm-project/recipes, from ome's SUPPORTED_MODELS.md, or from the model's name.
"""

import argparse
import csv
import json
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fit.launch import Engine
from fit.shape import ModelShape
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.headers import read_safetensors
from placement.models.store.inspection import inspect

TOLERANCE = 0.10
MADE_UP = ("qwen3_5_27b", "qwen3_5_35b_a3b")
"""Fixtures of ome's with other dimensions than the real configs, which aiconfigurator has."""
COUNT = """
import json, sys, torch, transformers
for name, config in json.load(sys.stdin).items():
    try:
        kind = getattr(transformers, config["architectures"][0])
        assert kind.config_class.model_type == config["model_type"]
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(config))
    except Exception:
        continue
    print(name, sum(weights.numel() for weights in model.parameters()), flush=True)
"""


class Comparison(NamedTuple):
    against: str
    name: str
    guess: bool
    error: float

    @property
    def met(self) -> bool:
        return self.error >= 0 if self.guess else abs(self.error) <= TOLERANCE


def config_files(aiconfigurator: Path, ome: Path) -> dict[str, Path]:
    files = [
        *aiconfigurator.glob("aic-core/src/*/model_configs/*_config.json"),
        *ome.glob("pkg/hfutil/modelconfig/testdata/*.json"),
    ]
    return {f.stem.removesuffix("_config"): f for f in sorted(files) if "hf_quant" not in f.name}


def as_published(file: Path) -> ModelShape:
    """Read as a user's folder is, with ModelOpt's own file beside the config if there is one."""
    side = file.with_name(file.name.replace("_config.json", "_hf_quant_config.json"))
    with TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "config.json"))
        if side != file and side.exists():
            shutil.copy(side, Path(folder, "hf_quant_config.json"))
        return inspect(ModelSpec(source=folder)).shapes[Engine.VLLM]


def unquantized(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: unquantized(v) for k, v in config.items() if k != "quantization_config"}


def all_bytes(shape: ModelShape) -> int:
    return shape.weight_bytes + (shape.projector.weight_bytes if shape.projector else 0)


def counted(python: str, configs: dict[str, Any]) -> dict[str, int]:
    done = subprocess.run(
        [python, "-c", COUNT], input=json.dumps(configs), capture_output=True, text=True, check=True
    )
    return {name: int(count) for name, count in map(str.split, done.stdout.splitlines())}


def compare(files: dict[str, Path], python: str | None) -> Iterator[Comparison]:
    configs = {name: unquantized(json.loads(file.read_text())) for name, file in files.items()}
    counts = counted(python, configs) if python else {}
    with Path(__file__).with_name("published_sizes.csv").open() as table:
        published = {row["config"]: row for row in csv.DictReader(table)}
    for name, file in files.items():
        try:
            shape, plain = as_published(file), read_safetensors(configs[name], [])
        except ModelError as error:
            print(f"Refused: {name}: {str(error).partition(': ')[2]}")
            continue
        row = published.get(name, defaultdict(str))
        if name in MADE_UP or not (row["billions"] or name in counts):
            print(f"Read, with nothing to compare: {name}")
            continue
        for against, size, its in (
            ("Published parameters", 2e9 * float(row["billions"] or 0), plain),
            ("Counted parameters", 2 * counts.get(name, 0), plain),
            ("Published bytes, quantised", 1e9 * float(row["gigabytes"] or 0), shape),
        ):
            if size:
                guess = its.weights_from == "guess"
                yield Comparison(against, name, guess, all_bytes(its) / size - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiconfigurator", type=Path)
    parser.add_argument("ome", type=Path)
    parser.add_argument("--python")
    parser.add_argument("--rows", action="store_true", help="print every comparison")
    args = parser.parse_args()
    files = config_files(args.aiconfigurator, args.ome)
    found = sorted(compare(files, args.python))
    print(f"{len(files)} files\n")
    print("| Against | Estimate | Configs | Met | Median error | Most over | Under | Most under |")
    print("| --- " * 8 + "|")
    for against, guess in sorted({(each.against, each.guess) for each in found}):
        rows = [each for each in found if (each.against, each.guess) == (against, guess)]
        errors = [each.error for each in rows]
        print(
            f"| {against} | {'A guess' if guess else 'Worked out'} | {len(rows)} "
            f"| {sum(each.met for each in rows)} | {median(map(abs, errors)):.1%} "
            f"| {max(0, *errors):.1%} | {sum(error < -0.001 for error in errors)} "
            f"| {-min(0, *errors):.1%} |"
        )
    for each in found:
        if args.rows or not each.met:
            print(f"{each.against}: {each.name}{', a guess' * each.guess}: {each.error:+.1%}")


if __name__ == "__main__":
    main()
