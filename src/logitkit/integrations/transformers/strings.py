"""The settings of `attach` that take strings, for a model that holds no tokenizer."""

from collections.abc import Iterable, Mapping
from typing import Any

from logitkit.decoding.sampling import settings_in_tokens
from logitkit.engines.transformers.loading import load_tokenizer
from logitkit.engines.transformers.vocabulary import Vocabulary
from logitkit.sampler.settings import PHRASE_LISTS


def in_tokens(settings: Mapping[str, Any], tokenizer: object, model_name: str) -> dict[str, Any]:
    """The model's own tokenizer is loaded only if a string needs it."""
    settings = dict(settings)
    has_strings = bool(settings.get("dry_multiplier")) and "dry_breakers" not in settings
    for name in PHRASE_LISTS:
        if isinstance(entries := settings.get(name), Iterable):
            settings[name] = [entries] if isinstance(entries, str) else list(entries)
            has_strings |= any(isinstance(entry, str) for entry in settings[name])
    if tokenizer is None and not has_strings:
        return settings
    if tokenizer is None and not model_name:
        raise TypeError("strings and the default dry_breakers need a tokenizer: pass tokenizer=")
    vocabulary = Vocabulary(load_tokenizer(model_name if tokenizer is None else tokenizer))
    settings = settings_in_tokens(vocabulary, settings)
    del settings["end_tokens"]
    return settings
