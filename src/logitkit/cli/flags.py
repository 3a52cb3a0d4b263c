"""A flag for a Python keyword."""

import argparse


def add_flag(group: argparse._ArgumentGroup, name: str, kind: type, text: str) -> None:
    flag, text = "--" + name.replace("_", "-"), text.replace("%", "%%")
    if kind is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    else:
        group.add_argument(flag, type=kind, metavar={int: "N", float: "X"}.get(kind), help=text)
