"""Runs the server in the xllamacpp wheel as if it were `llama-server`.

The first argument is the path of the wheel's library, and the rest are llama-server's. This runs
under `python -IS`, so it may import only the standard library.
"""

import ctypes
import os
import signal
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

_PARSER = "_Z19common_params_parseiPPcR13common_params13llama_examplePFviS0_E"
"""`common_params_parse`, which the library exports and the wheel's Python API lacks."""
_EXAMPLE_SERVER = 12
"""`LLAMA_EXAMPLE_SERVER`. With any other value the parser refuses the server's options."""


def main() -> None:
    _, path, *arguments = sys.argv
    # Load only the extension module, to skip the imports of the package around it.
    loader = ExtensionFileLoader("xllamacpp.xllamacpp", path)
    wheel = loader.create_module(ModuleSpec(loader.name, loader, origin=path))
    loader.exec_module(wheel)
    params = wheel.CommonParams()
    # The C++ `common_params` is the first member of the Python object, and `n_predict` is its first
    # field. Check that layout with a marker value before passing the address to the parser.
    address, default = id(params) + object.__basicsize__, params.n_predict
    params.n_predict = 0x600DF00D
    if ctypes.c_int.from_address(address).value != params.n_predict:
        sys.exit("This version of xllamacpp is not the one that Roost requires.")
    params.n_predict = default
    argv = (ctypes.c_char_p * (len(arguments) + 1))(b"llama-server", *map(os.fsencode, arguments))
    parse = ctypes.CDLL(path)[_PARSER]
    parse.restype = ctypes.c_bool
    if not parse(len(argv), argv, ctypes.c_void_p(address), _EXAMPLE_SERVER, None):
        sys.exit(1)
    server = wheel.Server(params)
    while server:
        signal.pause()
