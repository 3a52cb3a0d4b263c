"""The texts that `logitkit score` reads."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from logitkit.cli.inputs import read_text, standard_input

STANDARD_INPUT = "-"
_MAX_LINE_BYTES = 2**24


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


def read_records(file: str, form: str | None, field: str) -> Iterator[Record | ValueError]:
    """A file's records, as they are needed. A bad one gives its error, and the rest still come."""
    place = _place(file)
    try:
        with standard_input() if file == STANDARD_INPUT else Path(file).open("rb") as source:
            if is_json_lines(file, form):
                yield from _read_lines(source, file, field)
                return
            yield Record(file, read_text(source, place))
    except OSError as error:
        yield ValueError(f"cannot read {place}: {error.strerror}")
    except ValueError as error:
        yield error


def _read_lines(source: BinaryIO, file: str, field: str) -> Iterator[Record | ValueError]:
    # Latin-1 keeps the bytes, so that those which are not UTF-8 spoil their own line alone.
    lines = io.TextIOWrapper(source, "latin-1")
    is_empty = True
    for number, raw in enumerate(iter(lambda: lines.readline(_MAX_LINE_BYTES + 1), ""), 1):
        place = _place(file, number)
        if len(raw) > _MAX_LINE_BYTES:
            raise ValueError(f"{place} has over {_MAX_LINE_BYTES} bytes")
        try:
            if not (line := raw.encode("latin-1").decode("utf-8-sig").rstrip()):
                continue
            yield _read_record(json.loads(line), file, number, field)
        except UnicodeDecodeError as error:
            yield ValueError(f"{place} is not UTF-8: {error}")
        except json.JSONDecodeError as error:
            hint = "; each record must be whole on one line" if error.pos == len(line) else ""
            yield ValueError(f"{place} is not JSON: {error.msg} (column {error.colno}){hint}")
        except (ValueError, RecursionError) as error:
            yield ValueError(f"{place}: {error}")
        is_empty = False
    if is_empty:
        raise ValueError(f"{_place(file)} is empty")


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
    name = "standard input" if file == STANDARD_INPUT else file
    return name if line is None else f"{name}, line {line}"
