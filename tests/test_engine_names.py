"""A new engine is one description and one adapter, so no other code may single an engine out."""

import ast

import pytest

from fit.launch import Engine
from serve_apps.engines.registry import ADAPTERS
from tests import ROOT

ADAPTER_PACKAGES = [adapter.__module__.rpartition(".")[0] for adapter in ADAPTERS.values()]
MAY_NAME = (
    "fit/engines/",
    "fit/launch.py",  # The list of names.
    "serve_apps/engines/registry.py",
    *(f"{package.replace('.', '/')}/" for package in ADAPTER_PACKAGES),
)
OWN_CODE = (
    *(f"{package}." for package in ADAPTER_PACKAGES),
    *(
        f"fit.engines.{file.stem}."
        for file in (ROOT / "fit/engines").glob("*.py")
        if file.stem != "description"
    ),
)


def naming_lines(source):
    """Those with a member of `Engine`, its value, or an import of one engine's own code."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) if name in Engine.__members__:
                yield node.lineno
            case ast.Constant(value=str(text)) if text in {*Engine, *Engine.__members__}:
                yield node.lineno
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                module = getattr(node, "module", None)
                paths = [f"{module}.{each.name}" if module else each.name for each in names]
                if any(f"{path}.".startswith(OWN_CODE) for path in paths):
                    yield node.lineno


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("launch.engine is not Engine.VLLM", True),
        ("spec.engine == 'llama.cpp'", True),
        ("from fit.engines.vllm import Vllm", True),
        ("from fit.engines import llama_cpp", True),
        ("from serve_apps.engines import llama_cpp", True),
        ("import serve_apps.engines.vllm.log_patterns", True),
        ("from fit.engines import DESCRIPTIONS, readers_of", False),
        ("from fit.engines.description import FileFormat", False),
        ("print('vllm is not installed')", False),
    ],
)
def test_what_counts_as_naming_an_engine(source, names):
    assert bool(list(naming_lines(source))) is names


def test_only_descriptions_and_adapters_name_an_engine():
    packages = ("fit", "placement", "serve_apps", "roost")
    files = [path.relative_to(ROOT) for each in packages for path in (ROOT / each).rglob("*.py")]
    assert len(files) > 100
    found = [
        f"{file}:{line}"
        for file in files
        if not str(file).startswith(MAY_NAME)
        for line in naming_lines((ROOT / file).read_text(encoding="utf-8"))
    ]
    assert not found, "ask fit.engines.DESCRIPTIONS or the adapter instead"
