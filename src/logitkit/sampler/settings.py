"""The scalar settings, as the C table lists them."""

from typing import NamedTuple

from logitkit.kernels import setting_table


class Setting(NamedTuple):
    name: str
    type: type[float] | type[int] | type[bool]
    default: float | int | bool | None
    help: str


SETTINGS = tuple(Setting(*entry) for entry in setting_table())
