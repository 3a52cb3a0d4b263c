"""JSON schemas, regular expressions, choices and Lark grammars, enforced by llguidance."""

from logitkit.constraints.constraint import Constraint, ConstraintOptions

__all__ = ["Constraint", "ConstraintOptions"]
