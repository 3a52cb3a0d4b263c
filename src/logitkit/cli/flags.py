"""A flag for a Python keyword."""

import argparse


def add_flag(group: argparse._ArgumentGroup, name: str, kind: type, text: str) -> None:
    flag, text = "--" + name.replace("_", "-"), text.replace("%", "%%")
    if kind is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    else:
        group.add_argument(flag, type=kind, metavar={int: "N", float: "X"}.get(kind), help=text)


def add_progress_flag(group: argparse._ArgumentGroup) -> None:
    add_flag(
        group, "progress", bool, "show a bar on standard error (default: if that is a terminal)"
    )
