"""Tells whether two machines hold the same model, without reading all of it."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

from placement.models.store.disk import short_key
from placement.models.store.hub_cache import HubFile
from placement.models.store.sources import Located, SourceFile, concerning

SAMPLES = 32
SAMPLE_BYTES = 4096


def likeness(parts: Iterable[Located]) -> str:
    """Alike for copies of the same files, whatever their times. Raises ModelError."""
    keys = []
    for part in parts:
        with concerning(part.source):
            keys.append([_content_key(file) for file in part.files])
    return short_key(keys)


@lru_cache(maxsize=4096)
def _content_key(file: SourceFile) -> str:
    """Fine-tunes of one model share its size and header, so the weights are sampled too."""
    if isinstance(file.origin, HubFile):
        return file.origin.blob_id
    size = file.origin.size
    digest = hashlib.sha256(b"%d" % size)
    with file.open() as stream:
        for sample in range(SAMPLES):
            stream.seek(max(0, size - SAMPLE_BYTES) * sample // (SAMPLES - 1))
            digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()
