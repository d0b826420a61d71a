"""Runs the server in the xllamacpp wheel: `python -I -S launcher.py LIBRARY [OPTION]`.

A script, which imports nothing of Roost: every parked engine pays for what is imported here.
With an option such as `--list-devices` it prints llama.cpp's answer. Otherwise it takes lines on
stdin, which is a socket, and answers all but `threads` with one byte when they are done:

    load JSON    start the server with this list of llama-server's arguments
    threads N    compute on N threads from the next step on
    park         give back all memory that holds nothing, or that the page cache also holds
    wake         get it back

The wheel's Python API has no argument parser and no way to change a running server. Its library
exports llama.cpp's own functions for both, and those are called here.
"""

import ctypes
import json
import os
import sys
from _frozen_importlib import module_from_spec
from _frozen_importlib_external import spec_from_file_location
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p

_WORD = 8
_MADV_WILLNEED = 3
_MADV_DONTNEED = 4
_EXAMPLE_SERVER = 12
"""`LLAMA_EXAMPLE_SERVER`. With any other value the parser refuses the server's options."""
_LOG_ERRORS = 1

libc = ctypes.CDLL(None)
libc.madvise.argtypes = (c_void_p, c_size_t, c_int)


class Llama:
    """llama.cpp in this process."""

    def __init__(self, library: str) -> None:
        spec = spec_from_file_location("xllamacpp.xllamacpp", library)
        assert spec and spec.loader
        self._module = module_from_spec(spec)
        spec.loader.exec_module(self._module)
        self._library = ctypes.CDLL(library)

    def parse(self, arguments: list[str]) -> object:
        """The wheel's `CommonParams`, filled in by llama-server's own parser."""
        params = self._module.CommonParams()
        address = id(params) + object.__basicsize__
        params.n_predict = probe = 0x600DF00D
        if c_int.from_address(address).value != probe:
            raise SystemExit("this version of xllamacpp lays out its parameters in an unknown way")
        params.n_predict = -1
        parse = self._library["_Z19common_params_parseiPPcR13common_params13llama_examplePFviS0_E"]
        parse.argtypes, parse.restype = (c_int, c_void_p, c_void_p, c_int, c_void_p), c_bool
        words = [b"llama-server", *map(os.fsencode, arguments)]
        if not parse(len(words), (c_char_p * len(words))(*words), address, _EXAMPLE_SERVER, None):
            raise SystemExit(2)
        return params

    def load(self, arguments: list[str]) -> None:
        self._server = self._module.Server(self.parse(arguments))
        self._library._Z30common_log_set_verbosity_tholdi(_LOG_ERRORS)
        self.flush_log()
        get_context = self._library._ZNK14server_context17get_llama_contextEv
        get_context.restype = c_void_p
        wrapped = read_word(id(self._server) + object.__basicsize__)
        self._context = c_void_p(get_context(c_void_p(find_shared(wrapped, b"14server_context"))))

    def use_threads(self, count: int) -> None:
        self._library.llama_set_n_threads(self._context, count, count)

    def flush_log(self) -> None:
        """A thread of llama.cpp's writes the log, and may not have got to the last lines."""
        self._library._Z15common_log_mainv.restype = c_void_p
        log = c_void_p(self._library._Z15common_log_mainv())
        self._library._Z16common_log_flushP10common_log(log)


def read(address: int, size: int) -> bytes:
    """This process's memory, or nothing if the address is not valid."""
    try:
        return os.pread(MEMORY, size, address)
    except (OSError, OverflowError):
        return b""


def read_word(address: int) -> int:
    return int.from_bytes(read(address, _WORD), sys.byteorder)


def find_shared(owner: int, type_name: bytes) -> int:
    """The object that a `std::shared_ptr` member of `owner` points to, known by its C++ type."""
    for member in range(owner, owner + 8192, _WORD):
        type_info = read_word(read_word(read_word(member + _WORD)) - _WORD)
        name = read(read_word(type_info + _WORD), 128).partition(b"\0")[0]
        if name.startswith(b"St15_Sp_counted_ptrIP" + type_name + b"L"):
            return read_word(member)
    raise SystemExit("this version of xllamacpp lays out its server in an unknown way")


def file_mappings() -> list[tuple[int, int]]:
    """Each (address, size) whose pages are a file's own, so that dropping them loses nothing."""
    found = []
    with open("/proc/self/maps", "rb") as maps:  # noqa: PTH123
        for line in maps:
            span, access, offset, _, inode, *path = line.split(None, 5)
            # A library's relocated data is read-only too, but it never begins the file.
            clean = access in (b"r--s", b"r-xp") or (access == b"r--p" and not int(offset, 16))
            if clean and inode != b"0" and not path[0].startswith(b"/dev/"):
                start, end = (int(bound, 16) for bound in span.split(b"-"))
                found.append((start, end - start))
    return found


def park() -> None:
    libc.malloc_trim(0)
    for address, size in file_mappings():
        libc.madvise(address, size, _MADV_DONTNEED)


def serve(llama: Llama) -> None:
    for line in sys.stdin.buffer:
        command, _, argument = line.strip().partition(b" ")
        if command == b"threads":
            llama.use_threads(int(argument))
            continue
        if command == b"load":
            llama.load(json.loads(argument))
        elif command == b"park":
            park()
        os.write(0, b".")


if __name__ == "__main__":
    MEMORY = os.open("/proc/self/mem", os.O_RDONLY)
    llama = Llama(sys.argv[1])
    try:
        if sys.argv[2:]:
            llama.parse(sys.argv[2:])
        else:
            serve(llama)
    finally:
        llama.flush_log()
    os._exit(0)
