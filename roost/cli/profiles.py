"""What a person should know of each profile when a catalogue takes effect."""

from collections.abc import Iterator

from placement.config.catalogue import Catalogue
from placement.config.catalogue.profiles import Unbounded, longest_chars


def profile_notices(catalogue: Catalogue) -> Iterator[str]:
    for name, profile in catalogue.profiles.items():
        yield f"Profile {name} uses {catalogue.model_of(name)}; digest {catalogue.digests[name]}"
        if profile.json_schema is None:
            continue
        try:
            # Digits and rare words take a token for each character.
            if (chars := longest_chars(profile.json_schema)) <= profile.max_tokens:
                continue
            reason = f"{chars:,} characters, each of which may take a token"
        except Unbounded as place:
            reason = str(place)
        yield (
            f"Profile {name}: its schema allows more output than max_tokens "
            f"({profile.max_tokens}) holds: {reason}. Such output fails with output_truncated."
        )
