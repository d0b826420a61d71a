"""A stream gives the same events and the same ending, however its bytes are cut up."""

import json

from hypothesis import given
from hypothesis import strategies as st

from serve_apps.runner.engine_replies import EventStream

TRAPS = ['\n\ndata: {"error": {}}', "event: error", "\ndata: [DONE]\n\n", "error"]
ENDINGS = {
    b"": (False, None),
    b'data: {"cho': (False, None),
    b"data: [DONE]\n\n": (True, None),
    b"event: message_stop\r\ndata: {}\r\n\r\n:\n\n": (True, None),
    b'data: {"error": {"message": "no", "code": 400}}\n\ndata: [DONE]\n\n': (
        False,
        "invalid_request",
    ),
    b'event: error\ndata: {"message": "no"}\n\n': (False, "engine_error"),
}


@given(
    st.lists(st.sampled_from(TRAPS) | st.text(), max_size=4),
    st.sampled_from(list(ENDINGS)),
    st.integers(1, 60),
)
def test_generated_text_is_never_taken_for_an_ending(texts, ending, size):
    sent = b"".join(b"data: %s\n\n" % json.dumps({"text": text}).encode() for text in texts)
    stream, events, passed = sent + ending, EventStream("/v1/completions"), []
    for at in range(0, len(stream), size):
        if events.error is None:
            passed.append(events.feed(stream[at : at + size]))
    assert (events.finished, events.error and events.error.code) == ENDINGS[ending]
    assert b"".join(passed) == (stream if events.finished else sent)
    assert all(piece.endswith((b"\n\n", b"\r\n\r\n")) for piece in passed if piece)
