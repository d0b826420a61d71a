"""The format that the peer client and the peer server share.

A request has the client's body, with the instance, the model and the key's name in headers. The
reply has the engine's bytes; in a stream, each HTTP chunk holds whole events. A failure is `FAULT`
followed by JSON, as the whole body or as the last chunk.
"""

import socket

import msgspec

from serve_apps.calls import ApiError, RetryableError, RouteMissed

INSTANCE = "x-roost-instance"
MODEL = "x-roost-model"
KEY = "x-roost-key"
"""The name of the client's key."""
QUEUED = "x-roost-queued"
"""The seconds for which the request waited at the instance."""
LOAD = "x-roost-load"
"""The requests that all gateways have at the instance, the one being answered included."""
STREAM = "text/event-stream"
FAULT = b"\0"
"""Neither JSON nor an event begins with this byte."""
SILENCE_S = 8
"""How long a machine may leave packets unanswered before its connections are given up."""


def encode_fault(error: RouteMissed | ApiError) -> bytes:
    if isinstance(error, RouteMissed):
        return FAULT + b"null"
    fields = (error.code, error.message, error.details, error.retry_after_s)
    return FAULT + msgspec.json.encode((isinstance(error, RetryableError), *fields))


def decode_fault(message: bytes) -> RouteMissed | ApiError:
    if (fault := msgspec.json.decode(message.removeprefix(FAULT))) is None:
        return RouteMissed()
    retryable, *fields = fault
    return (RetryableError if retryable else ApiError)(*fields)


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel notice a machine that is cut off, even while an engine is silent."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, SILENCE_S - 1)
