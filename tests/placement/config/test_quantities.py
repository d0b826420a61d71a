"""Sizes and durations as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placement.config.quantities import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 24 * 2**30) for text in ("24GiB", "24 GiB", " 24gib ", "24Gi", "24\xa0GiB")),
        *((text, 24 * 10**9) for text in ("24GB", "24gb", "24 GB", 24 * 10**9, 24e9)),
        ("1.5 MiB", 1_572_864),
        (".5KiB", 512),
        (0, 0),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1GiB", "1,5GB", "GiB", "1 2", "1.5", "24 gigs", True, None])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size; write one like"):
        parse_size(text)


def test_a_bare_prefix_is_not_guessed():
    with pytest.raises(ValueError, match="ambiguous; write 24GiB or 24GB"):
        parse_size("24g")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30s", 30), ("5M", 300), ("1.5 h", 5400), ("1h 30m", 5400), ("250ms", 0.25), (1e-5, 1e-5)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5s", "1:30", "1h30", "1.2.3s", "soon", "inf", False])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


@given(st.text("0123456789. gibmsh-e", max_size=60))
def test_any_text_is_a_quantity_or_a_value_error(text):
    for parse in (parse_size, parse_duration):
        try:
            assert parse(text) >= 0
        except ValueError as error:
            assert "write" in str(error)
