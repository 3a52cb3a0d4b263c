"""Text that is safe to show: a file must not be able to send commands to a terminal."""

import sys


def printable(text: str, keep: str = "") -> str:
    """With every invisible character escaped, but for those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
