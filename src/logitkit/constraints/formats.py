"""The `format` keyword."""

from typing import Any

# llguidance's own formats allow February 29 in any year, the year 0, and a 60th second.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_CLOCK = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?"
_ZONE = f"([zZ]|[+-]{_HOUR_MINUTE})"
NAIVE_DATETIME = f"{_DATE}[tT]{_CLOCK}"
UUID = "H{8}-H{4}-%sH{3}-[89abAB]H{3}-H{12}".replace("H", "[0-9a-fA-F]")

_PATTERNS = {
    "date": _DATE,
    "time": _CLOCK + _ZONE,
    "date-time": NAIVE_DATETIME + _ZONE,
    **{f"uuid{version}": UUID % version for version in range(1, 9)},
}
# The other formats that validators check. llguidance enforces or refuses each.
_CHECKED = {
    *("duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template", "regex"),
    *("json-pointer", "relative-json-pointer"),
    *("name-email", "multi-host-uri", "base64", "base64url", "fraction"),  # pydantic's
    *(f"ipv{version}{kind}" for version in (4, 6, "any") for kind in ("network", "interface")),
}


def keywords_for(name: str) -> dict[str, Any]:
    """What enforces a format. One that no validator knows is only a note."""
    if name in _PATTERNS:
        return {"pattern": f"^{_PATTERNS[name]}$"}
    if name == "ipvanyaddress":
        return {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
    return {"format": name} if name in _CHECKED else {}
