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
