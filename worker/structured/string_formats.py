"""Patterns for the string formats that pydantic writes and llguidance lacks, or reads too loosely.

Each pattern matches only strings that are valid both for JSON Schema and for pydantic's type.
"""

import re
import zoneinfo
from collections.abc import Callable, Iterable

FREE_TEXT = ("path", "file-path", "directory-path", "password", "binary")
"""The formats that put no constraint on a string."""


def _either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


_HEX = "[0-9a-fA-F]"
# Two digits that are a multiple of four, for leap years.
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = _either(
    (
        r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])",
        "(?:0[13-9]|1[0-2])-(?:29|30)",
        "(?:0[13578]|1[02])-31",
    )
)
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:[zZ]|[+-]{_MINUTE})"
# The digits are bounded so that the sum fits a timedelta, and its hours 2^32 seconds.
_DAYS = r"(?:\d{1,6}Y(?:\d{1,6}M(?:\d{1,8}D)?)?|\d{1,6}M(?:\d{1,8}D)?|\d{1,8}D)"
_HOURS = r"T(?:\d{1,5}H(?:\d{1,7}M(?:\d{1,9}S)?)?|\d{1,7}M(?:\d{1,9}S)?|\d{1,9}S)"

_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_DOMAIN}"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    """The pattern for at most `most` colon-separated groups of an IPv6 address."""
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = _either(
    (f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)))
)
_IPV4_INTERFACE = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_INTERFACE = rf"{_IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"


def _ipv4_network() -> str:
    """The pattern for an IPv4 address whose bits after the prefix are zero."""
    networks = [f"{_IPV4}(?:/32)?"]
    for prefix in range(32):
        whole, bits = divmod(prefix, 8)
        split = _either(map(str, range(0, 256, 256 >> bits)))
        networks.append(r"\.".join([*[_OCTET] * whole, split, *"0" * (3 - whole)]) + f"/{prefix}")
    return _either(networks)


def _ipv6_network() -> str:
    """The pattern for an IPv6 address whose bits after the prefix are zero, ending in `::`."""
    networks = [f"{_IPV6}(?:/128)?"]
    for prefix in range(128):
        whole, bits = divmod(prefix, 16)
        digit = "".join(f"{value:x}" for value in range(0, 16, 16 >> bits % 4))
        split = f"(?:0|{_HEX}{{0,{bits // 4}}}[{digit}]{'0' * (3 - bits // 4)})"
        longest = f"(?:{_GROUP}:){{{whole}}}{split}{'::' if whole < 7 else ''}"
        networks.append(f"(?:{_groups(whole)}::|{longest})/{prefix}")
    return _either(networks)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d{{1,8}}W)",
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|[\p{{L}}\d'-]+(?: [\p{{L}}\d'-]+)* <{_EMAIL}>",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": _either((_IPV4, _IPV6)),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _either((_IPV4_INTERFACE, _IPV6_INTERFACE)),
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d+(?:\.\d+|/[1-9]\d*)?",
}
# These take time to build, so they are built only for a schema that has them.
_LONG_PATTERNS: dict[str, Callable[[], str]] = {
    "ipv4network": _ipv4_network,
    "ipv6network": _ipv6_network,
    "ipvanynetwork": lambda: _either((_ipv4_network(), _ipv6_network())),
    "zoneinfo": lambda: _either(map(re.escape, sorted({"UTC", *zoneinfo.available_timezones()}))),
}


# llguidance has these formats for a JSON string, and they are needed for a string in another form.
_URI_CHARACTER = rf"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
RAW_STRING_PATTERNS = {
    "hostname": rf"^{_LABEL}(?:\.{_LABEL})*$",
    "uri": (
        rf"^[a-zA-Z][a-zA-Z0-9+.-]*:(?://{_LABEL}(?:\.{_LABEL})*(?::\d{{1,4}})?"
        rf"(?:[/?]{_URI_CHARACTER}*)?|[a-zA-Z0-9+]{_URI_CHARACTER}*)(?:#{_URI_CHARACTER}*)?$"
    ),
}


def format_pattern(name: str) -> str | None:
    """The pattern that takes a format's place, or None to leave that format to llguidance."""
    pattern = _LONG_PATTERNS[name]() if name in _LONG_PATTERNS else _PATTERNS.get(name)
    return pattern and f"^(?:{pattern})$"
