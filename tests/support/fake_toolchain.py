"""A package index whose cmake and ninja take no time, for testing the builder's faults.

The real pip fetches from it. `ninja` copies `toolchain.programs` to where the real one links them.
"""

import hashlib
import io
import tarfile
import zipfile

from serve_apps.engines.llama_cpp.building import recipe

_BACKEND = """
import pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "{0}-{1}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: {0}\\nVersion: {1}\\n")
    return info.name
"""
_PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
_NINJA = """#!/bin/sh
echo "$$ $*" >>{0}/compiles
echo "[1/2] Building CXX object"
[ ! -e {0}/fault ] || . {0}/fault
mkdir -p "$2/bin" && cp {0}/programs/* "$2/bin" && echo "[2/2] Linking"
"""


class FakeToolchain:
    def __init__(self, folder):
        self.index, self.programs = folder / "index", folder / "programs"
        self.fault = folder / "fault"
        """Shell commands that ninja runs half-way."""
        self._compiles = folder / "compiles"
        self._compiles.touch()
        self.index.mkdir()
        self.programs.mkdir()
        self.source_sha256 = self._write_source()
        cmake, ninja = recipe.TOOLS
        self._write_wheel(cmake, "cmake/data/bin/cmake", "#!/bin/sh\n")
        self._write_wheel(ninja, "{}.data/scripts/ninja", _NINJA.format(folder))
        self.environment = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.index)}

    def compiles(self):
        """The pid of each ninja so far."""
        return [int(line.split()[0]) for line in self._compiles.read_text().splitlines()]

    def _write_source(self):
        top = recipe.SOURCE_FOLDER.partition("/")[0]
        files = {
            f"{top}/pyproject.toml": _PROJECT,
            f"{top}/backend.py": _BACKEND.format(*top.split("-")),
            f"{recipe.SOURCE_FOLDER}/CMakeLists.txt": "",
        }
        path = self.index / f"{top}.tar.gz"
        with tarfile.open(path, "w:gz") as tar:
            for name, text in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def _write_wheel(self, requirement, program, script):
        name, version = requirement.split("==")
        stem, identity = f"{name}-{version}", f"Name: {name}\nVersion: {version}"
        files = {
            program.format(stem): script,
            f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\n{identity}",
            f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
            f"{stem}.dist-info/RECORD": "",
        }
        with zipfile.ZipFile(self.index / f"{stem}-py3-none-any.whl", "w") as wheel:
            for path, text in files.items():
                member = zipfile.ZipInfo(path)
                member.external_attr = 0o100755 << 16
                wheel.writestr(member, text)
