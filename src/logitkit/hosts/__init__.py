"""Programs that run models. Each is an extra, imported when it is first used."""

from logitkit.hosts.attaching import attach, detach, for_transformers, logits_view
from logitkit.hosts.loading import load

__all__ = ["attach", "detach", "for_transformers", "load", "logits_view"]
