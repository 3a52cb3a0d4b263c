"""The error for a row of logits that has no answer."""


class LogitsError(ValueError):
    """A row holds NaN or +inf, or has no token left. `row` is its flat index in the batch."""

    __module__ = "logitkit"

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row = row
        self.cause = cause

    def __str__(self) -> str:
        return f"row {self.row}: {self.cause}"


def refused_on_device(row: int) -> LogitsError:
    """For a -1 or NaN that was read back. A device does not say which of the causes it was."""
    return LogitsError(row, "a logit is NaN or +inf, or no token is left")
