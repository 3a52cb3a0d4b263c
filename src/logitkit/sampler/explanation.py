"""What each stage of a draw did, and how that is shown."""

from dataclasses import dataclass
from html import escape
from typing import NamedTuple

_BAR_WIDTH = 160  # In pixels, for a probability of 1.


class Candidate(NamedTuple):
    """A token, its probability among those that are left, and its text if that is known."""

    token: int
    probability: float
    text: str | None

    def __str__(self) -> str:
        return f"#{self.token}" if self.text is None else repr(self.text)


class Stage(NamedTuple):
    """`tokens` are left after it, and hold `probability` of the model's own distribution.

    `before` and `after` are the best candidates, best first.
    """

    name: str
    tokens: int
    probability: float
    before: list[Candidate]
    after: list[Candidate]


@dataclass(frozen=True, repr=False)
class Explanation:
    """The stages of one draw, from the model's own distribution on, and the token that it picks.

    It prints as a table, and shows as a bar chart in a notebook.

    Each of its `stages` has a `name`, the `tokens` that are left, the share of the model's
    `probability` that they hold, and the best candidates `before` and `after` it. A candidate, like
    `picked`, has a `token`, its `probability` among those that are left, and its `text`.
    """

    stages: list[Stage]
    picked: Candidate

    def __repr__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        lines = [f"{'stage':{width}}   tokens  probability  best candidates"]
        for name, tokens, probability, _, after in self.stages:
            best = "  ".join(f"{each} {_percent(each.probability)}" for each in after)
            lines.append(
                f"{name:{width}}  {tokens:7}  {_percent(probability):>11}  {best}".rstrip()
            )
        return "\n".join([*lines, self._verdict])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{escape(name)}</th><td>{tokens}</td>'
            f"<td>{_percent(probability)}</td>"
            f'<td style="text-align:left">{"".join(map(self._bar, after))}</td></tr>'
            for name, tokens, probability, _, after in self.stages
        )
        headings = ("stage", "tokens", "probability", "best candidates")
        return (
            f"<table><tr>{''.join(f'<th>{each}</th>' for each in headings)}</tr>{rows}</table>"
            f"<p>{escape(self._verdict)}</p>"
        )

    def _bar(self, candidate: Candidate) -> str:
        color = "#e8871e" if candidate.token == self.picked.token else "#4c8dc9"
        return (
            f'<div style="white-space:pre"><span style="display:inline-block;height:0.8em;'
            f'width:{candidate.probability * _BAR_WIDTH:.1f}px;background:{color}"></span> '
            f"<code>{escape(str(candidate))}</code> {_percent(candidate.probability)}</div>"
        )

    @property
    def _verdict(self) -> str:
        return f"picks {self.picked}, which had {_percent(self.picked.probability)}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.1g}%"
