"""llama.cpp's own functions, from the library in the xllamacpp wheel.

The wheel's Python API has no argument parser and cannot change a running server, but its library
exports what does both. Each assumption about a layout is checked before it is relied on.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint8, c_void_p

from serve_apps.engines.inside import pages
from serve_apps.engines.inside.gate import Gate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WORD = ctypes.sizeof(c_void_p)
_EXAMPLE_SERVER = 12
"""`LLAMA_EXAMPLE_SERVER`. With any other value the parser refuses the server's options."""
_USAGE_COMPUTE = 2
_SCHEDULER_ALLOCATOR = 33 * _WORD
"""The offset of `ggml_backend_sched.galloc`."""


class UnknownLayoutError(Exception):
    def __str__(self) -> str:
        return "this version of xllamacpp is not one that Roost knows"


class Library:
    def __init__(self, path: str) -> None:
        self._path = path
        self._library = ctypes.CDLL(path)
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)

    def parse_into(self, params: "Any", arguments: list[str]) -> bool:
        """Fill in the wheel's `CommonParams` with llama-server's own parser."""
        address = id(params) + object.__basicsize__
        default = params.n_predict
        params.n_predict = probe = 0x600DF00D
        if c_int.from_address(address).value != probe:
            raise UnknownLayoutError
        params.n_predict = default
        words = [b"llama-server", *map(os.fsencode, arguments)]
        parser = "_Z19common_params_parseiPPcR13common_params13llama_examplePFviS0_E"
        argv = (c_char_p * len(words))(*words)
        words_at = ctypes.addressof(argv)
        return bool(
            self._call(parser, len(words), words_at, address, _EXAMPLE_SERVER, 0, to=c_bool)
        )

    def log_errors_only(self) -> None:
        self._call("_Z30common_log_set_verbosity_tholdi", 1)

    def flush_log(self) -> None:
        """A thread of llama.cpp's writes the log, and may not have got to the last lines."""
        self._call("_Z16common_log_flushP10common_log", self._call("_Z15common_log_mainv"))

    def context_of(self, server: object) -> int:
        """The `llama_context` of the wheel's `Server`, whose members are told by their C++ type."""
        wrapped = self._word(id(server) + object.__basicsize__)
        for member in range(wrapped, wrapped + 1024 * _WORD, _WORD):
            type_info = self._word(self._word(self._word(member + _WORD)) - _WORD)
            name = self._read(self._word(type_info + _WORD), 64)
            if name.startswith(b"St15_Sp_counted_ptrIP14server_contextL"):
                return self._call("_ZNK14server_context17get_llama_contextEv", self._word(member))
        raise UnknownLayoutError

    def set_threads(self, context: int, batch: int, single: int) -> None:
        """llama.cpp reads the count once for each step, so this is safe while it computes."""
        self._call("llama_set_n_threads", context, single, batch)

    def scratch(self, context: int) -> pages.Span | None:
        """The CPU's compute buffer, of which every step writes each part before it reads it."""
        scheduler = self._call("_ZNK13llama_context9get_schedEv", context)
        allocator = self._word(scheduler + _SCHEDULER_ALLOCATOR)
        buffer = self._word(self._word(self._word(allocator + _WORD)))
        span = self._in_ram(buffer)
        if span and self._call("ggml_backend_buffer_get_usage", buffer, to=c_int) == _USAGE_COMPUTE:
            return span
        return None

    def clear_cache(self, context: int) -> None:
        """Empty the KV cache, and give back the RAM that llama.cpp touched in zeroing it."""

        def clear(buffer: int, value: int) -> None:
            if value == 0 and (span := self._in_ram(buffer)):
                pages.zero(*span)
            else:
                self._call("ggml_backend_buffer_clear", buffer, value)

        callback = ctypes.CFUNCTYPE(None, c_void_p, c_uint8)(clear)
        with self._diverted("ggml_backend_buffer_clear", callback):
            self._call("llama_memory_clear", self._call("llama_get_memory", context), 1)

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Meanwhile the CPU backend clears no buffer and computes no graph, and reports success.

        The wheel keeps the GIL while it loads, so these calls cannot be sent to Python.
        """
        nothing = ctypes.CDLL(None).sched_yield
        with (
            self._diverted("ggml_backend_buffer_clear", nothing),
            self._diverted("ggml_graph_compute", nothing),
        ):
            yield

    def gate(self) -> Gate | None:
        """At the barrier where the CPU backend's threads meet after each operation."""
        barrier = self._library["ggml_barrier"]
        barrier.argtypes = (c_void_p,)

        def arrive(threads: int) -> None:
            gate.pass_through()
            barrier(threads)

        divert = self._diversion("ggml_barrier", ctypes.CFUNCTYPE(None, c_void_p)(arrive))
        if divert is None:
            return None
        gate = Gate(divert)
        return gate

    def _in_ram(self, buffer: int) -> pages.Span | None:
        """The memory of a buffer that the CPU backend allocated; None for any other address."""
        cpu_type = self._call("ggml_backend_cpu_buffer_type")
        readable = bytes(c_size_t(cpu_type)) in self._read(buffer, 16 * _WORD)
        if not readable or self._call("ggml_backend_buffer_get_type", buffer) != cpu_type:
            return None
        size = self._call("ggml_backend_buffer_get_size", buffer)
        return (self._call("ggml_backend_buffer_get_base", buffer), size) if size else None

    @contextlib.contextmanager
    def _diverted(self, name: str, function: "Any") -> Iterator[None]:
        divert = self._diversion(name, function) or (lambda _: None)
        divert(True)
        try:
            yield
        finally:
            divert(False)

    def _diversion(self, name: str, function: "Any") -> Callable[[bool], None] | None:
        """A switch that sends the library's own calls of `name` to `function`.

        None if the library does not make them through a writable table.
        """
        original = ctypes.cast(self._library[name], c_void_p)
        slots = [
            c_void_p.from_address(start + offset)
            for start, size in pages.writable_spans(self._path)
            if (offset := ctypes.string_at(start, size).find(bytes(original))) >= 0
        ]

        def divert(on: bool) -> None:
            for slot in slots:
                slot.value = (ctypes.cast(function, c_void_p) if on else original).value

        return divert if slots else None

    def _call(self, name: str, *arguments: int, to: "Any" = c_size_t) -> int:
        """Every argument is a pointer or a small integer, so each is passed as a word."""
        function = getattr(self._library, name)
        function.restype = to
        return int(function(*map(c_size_t, arguments)))

    def _read(self, address: int, size: int) -> bytes:
        """This process's memory, or nothing if the address is not valid."""
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, _WORD), sys.byteorder)
