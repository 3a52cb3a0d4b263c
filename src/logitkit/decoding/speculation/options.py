"""The arguments that ask for drafts."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from logitkit.checks import check_choice, check_integer
from logitkit.decoding.fusion import engines_in, incompatibility
from logitkit.decoding.reply.format import CONSTRAINTS
from logitkit.engine import LONGEST_DRAFT, Engine
from logitkit.sampler.settings import Works, unsupported
from logitkit.sampler.verification import Rule

Draft = Engine | Literal["lookup"] | None

# Comparing two vocabularies takes longer than a short text does.
_COMPATIBLE: WeakKeyDictionary[Engine, WeakSet[Engine]] = WeakKeyDictionary()


class DraftOptions(NamedTuple):
    source: Draft
    rule: Rule
    length: int | None

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raise for whatever is wrong with any engine. `settings` include the grammar."""
        check_choice("draft_rule", self.rule, Rule)
        if self.source is None:
            if self.rule != "coupled" or self.length is not None:
                raise ValueError("draft_rule and draft_length need a draft")
            return
        if self.length is not None:
            check_integer("draft_length", self.length, 0, LONGEST_DRAFT)
        for name in (
            *CONSTRAINTS,
            "reasoning_budget",
            "explain",
            *unsupported(settings, Works.DRAFTS),
        ):
            value = settings.get(name)
            if self.rule == "ratio" and value is not False and value not in (None, [], ()):
                raise ValueError(f"the ratio rule takes no {name}: use the coupled rule")
        if self.rule == "ratio" and settings.get("tool_choice", "auto") not in ("auto", "none"):
            raise ValueError("the ratio rule cannot force a tool call: use the coupled rule")

    def check_engines(self, target: Engine) -> None:
        if (self.length or 0) >= target.max_outputs:
            raise ValueError(
                f"draft_length is {self.length}, but {target.name} gives at most "
                f"{target.max_outputs} rows at once: load it with a larger n_batch"
            )
        if isinstance(source := self.source, str) and source == "lookup":
            return
        if not isinstance(source, Engine):
            kind = ValueError if isinstance(source, str) else TypeError
            raise kind(
                f'draft must be "lookup" or an engine from logitkit.load, got {source!r:.60}'
            )
        if engines_in(source) & engines_in(target):
            raise ValueError(
                f"{source.name} cannot draft, because it shares a cache with the target: "
                "load it a second time"
            )
        if source not in (known := _COMPATIBLE.setdefault(target, WeakSet())):
            if reason := incompatibility([target, source]):
                raise ValueError(f"{source.name} cannot draft for {target.name}: {reason}")
            known.add(source)
