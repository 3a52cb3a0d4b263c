"""The texts that `logitkit score` reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from logitkit.cli.inputs import name_of, open_input, read_json_lines, read_text


class Record(NamedTuple):
    file: str
    text: str
    line: int | None = None
    context: str | list[Any] | None = None
    id: str | int | None = None

    @property
    def place(self) -> str:
        return _place(self.file, self.line)


def is_json_lines(file: str, form: str | None) -> bool:
    return form == "jsonl" if form else Path(file).suffix.lower() in (".jsonl", ".ndjson")


def read_records(file: str, form: str | None, field: str) -> Iterator[Record | ValueError | None]:
    """A file's records, as they are needed. A bad one gives its error, and a pipe's pause None."""
    place = _place(file)
    try:
        with open_input(file) as source:
            if is_json_lines(file, form):
                yield from _read_lines(source, file, field)
                return
            yield Record(file, read_text(source, place))
    except OSError as error:
        yield ValueError(f"cannot read {place}: {error.strerror}")
    except ValueError as error:
        yield error


def _read_lines(source: BinaryIO, file: str, field: str) -> Iterator[Record | ValueError | None]:
    for item in read_json_lines(source, name_of(file)):
        if item is None or isinstance(item[1], ValueError):
            yield item and item[1]
            continue
        try:
            yield _read_record(item[1], file, item[0], field)
        except ValueError as error:
            yield ValueError(f"{_place(file, item[0])}: {error}")


def _read_record(value: object, file: str, line: int, field: str) -> Record:
    if isinstance(value, str):
        return Record(file, value, line)
    if not isinstance(value, dict):
        raise ValueError(f'expected a string, or an object with "{field}"')
    if field not in value:
        raise ValueError(f'there is no "{field}" (--field names the key of the text)')
    text, name = value[field], value.get("id")
    context = None if field == "context" else value.get("context")
    if not isinstance(text, str):
        raise ValueError(f'"{field}" must be a string')
    is_chat = isinstance(context, list) and all(isinstance(each, dict) for each in context)
    if not (is_chat or isinstance(context, str | None)):
        raise ValueError('"context" must be a string or a list of messages')
    return Record(file, text, line, context, name if isinstance(name, str | int) else None)


def _place(file: str, line: int | None = None) -> str:
    return name_of(file) if line is None else f"{name_of(file)}, line {line}"
