"""Byte-level BPE as SmolLM2 uses it."""

from collections.abc import Iterable

from gguf import GGUFWriter, TokenType

from logitkit.checks import check_tokens
from logitkit.engines.llama_cpp.convert.supported import Json, UnsupportedError, require

_OFF = (None, False)
_DIGITS = {"type": "Digits", "individual_digits": True}
_PLAIN_BPE: dict[str, tuple[object, ...]] = {
    "type": ("BPE",),
    "dropout": (None,),
    "unk_token": (None,),
    "continuing_subword_prefix": (None, ""),
    "end_of_word_suffix": (None, ""),
    "byte_fallback": _OFF,
    "ignore_merges": _OFF,
}
_PLAIN_CONTROL = {"special": (True,), "lstrip": _OFF, "rstrip": _OFF, "single_word": _OFF}
_ADDS_NOTHING = dict.fromkeys(("add_bos_token", "add_eos_token", "add_prefix_space"), _OFF)


class Tokenizer:
    def __init__(
        self, spec: Json, settings: Json, template: str | None, end_tokens: Iterable[int]
    ) -> None:
        """From tokenizer.json, tokenizer_config.json, and what other files say."""
        require("tokenizer.json", spec, {"normalizer": (None,)})
        require("tokenizer.json's model", spec["model"], _PLAIN_BPE)
        require("tokenizer.json's decoder", spec["decoder"] or {}, {"type": ("ByteLevel",)})
        require("tokenizer_config.json", settings, _ADDS_NOTHING)
        require(
            "tokenizer.json's post_processor",
            spec.get("post_processor") or {},
            {"type": (None, "ByteLevel", "TemplateProcessing"), "special_tokens": (None, {})},
        )
        self._pre_tokenizer = _name_pre_tokenizer(spec["pre_tokenizer"] or {})

        for added in spec["added_tokens"]:
            require(f"the added token {added['content']!r}", added, _PLAIN_CONTROL)
        self._controls = {added["content"]: added["id"] for added in spec["added_tokens"]}
        ids = spec["model"]["vocab"] | self._controls
        self.tokens: list[str] = sorted(ids, key=ids.__getitem__)
        if [ids[token] for token in self.tokens] != list(range(len(ids))):
            raise UnsupportedError("tokenizer.json has gaps or repeats among its token ids")
        self._merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]

        def named(key: str) -> list[int]:
            token = settings.get(key)
            return [ids[token["content"] if isinstance(token, dict) else token]] if token else []

        self._bos = named("bos_token")
        self._ends = list(dict.fromkeys(check_tokens([*named("eos_token"), *end_tokens], len(ids))))
        if not 1 <= len(self._ends) <= 3:
            raise UnsupportedError(f"it has {len(self._ends)} end tokens; GGUF holds 1 to 3")
        self._template = template or settings.get("chat_template")
        if not isinstance(self._template, str | None):
            raise UnsupportedError("tokenizer_config.json has several chat templates")

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(
            [TokenType.CONTROL if t in self._controls else TokenType.NORMAL for t in self.tokens]
        )
        writer.add_token_merges(self._merges)
        writer.add_add_bos_token(False)
        # Left unsaid, the BOS would be GPT-2's id 11, whatever that token is here.
        writer.add_bos_token_id((self._bos or self._ends)[0])
        slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(slots, self._ends, strict=False):
            add(token)
        if self._template:
            writer.add_chat_template(self._template)


def _name_pre_tokenizer(spec: Json) -> str:
    """llama.cpp's name for it. Saved again by transformers 5, SmolLM2's loses its first step."""
    *leading, last = spec["pretokenizers"] if spec.get("type") == "Sequence" else [spec]
    if leading not in ([], [_DIGITS]):
        raise UnsupportedError(f"tokenizer.json has the pre_tokenizer steps {leading!r:.200}")
    require(
        "tokenizer.json's pre_tokenizer",
        last,
        {"type": ("ByteLevel",), "add_prefix_space": (False,), "use_regex": (None, True)},
    )
    return "smollm" if leading else "gpt-2"
