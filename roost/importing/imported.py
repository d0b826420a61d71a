"""What an import found: entries for models.yaml, and what could not be carried over."""

from dataclasses import dataclass, field

from pydantic import ValidationError

from placement.config.catalogue import ModelSpec
from placement.config.catalogue.names import check_name
from placement.config.yaml_file import problem_of
from placement.errors import InputError
from serve_apps.engines.command_lines import Entry

MAX_MODELS = 10_000


@dataclass
class Imported:
    models: dict[str, Entry] = field(default_factory=dict)
    engines: dict[str, Entry] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Files to create for the entries, such as chat templates: their text, by absolute path."""
    notes: list[dict[str, str | None]] = field(default_factory=list)

    def note(self, model: str | None, message: str) -> None:
        self.notes.append({"model": model, "message": message})

    def add(self, name: str, entry: Entry) -> None:
        """Drops and notes each invalid setting. Raises `InputError` for a bad name or source."""
        entry = {key: value for key, value in entry.items() if value not in (None, "", [], {})}
        try:
            check_name(name)
            ModelSpec.model_validate(entry)
        except ValidationError as error:
            detail = error.errors()[0]
            key, problem = (*detail["loc"], "source")[0], problem_of(detail, ModelSpec)
            if key == "source" or key not in entry:
                raise InputError(problem) from None
            self.note(name, f"`{key}` is left out: {problem}")
            self.add(name, entry | {str(key): None})
        except ValueError as error:
            raise InputError(str(error)) from None
        else:
            self.models[name] = entry
