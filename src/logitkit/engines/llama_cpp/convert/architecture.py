"""The Llama architecture as SmolLM2 uses it."""

from gguf import GGUFWriter

from logitkit.checks import check_integer
from logitkit.engines.llama_cpp.convert.supported import Json, UnsupportedError, require

_OFF = (None, False)
_FORM: dict[str, tuple[object, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"],),
    "hidden_act": (None, "silu"),
    "attention_bias": _OFF,
    "mlp_bias": _OFF,
    "rope_scaling": (None,),
    "rope_interleaved": _OFF,
    "partial_rotary_factor": (None, 1),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
}


class Architecture:
    def __init__(self, config: Json) -> None:
        require("config.json", config, _FORM)
        rope = config.get("rope_parameters") or {}
        require(
            "config.json's rope_parameters",
            rope,
            dict.fromkeys(rope.keys() - {"rope_theta"}, ()) | {"rope_type": (None, "default")},
        )

        def count(key: str) -> int:
            return check_integer(key, config[key], 1, 2**31 - 1)

        self.vocab_size = count("vocab_size")
        self.layers = count("num_hidden_layers")
        self._width = count("hidden_size")
        self._inner_width = count("intermediate_size")
        self._context_length = count("max_position_embeddings")
        self._heads = count("num_attention_heads")
        self._kv_heads = count("num_key_value_heads")
        self._head_size = self._width // self._heads
        self._epsilon = float(config["rms_norm_eps"])
        self._rope_base = float(rope.get("rope_theta") or config.get("rope_theta", 10_000))
        self._tied = config.get("tie_word_embeddings", False)
        require("config.json", config, {"head_dim": (None, self._head_size)})
        if self._width % (2 * self._heads) or self._heads % self._kv_heads:
            raise UnsupportedError("config.json has head counts that do not divide evenly")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must have, and no other may."""
        width, inner, kv_width = self._width, self._inner_width, self._kv_heads * self._head_size
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (kv_width, width),
            "self_attn.v_proj": (kv_width, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        shapes = {"model.embed_tokens": (self.vocab_size, width), "model.norm": (width,)}
        if not self._tied:
            shapes["lm_head"] = (self.vocab_size, width)
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def rotary_head_size(self, tensor: str) -> int | None:
        """For the tensors whose rows are rotated, how many rows a head has."""
        return self._head_size if tensor.endswith(("q_proj.weight", "k_proj.weight")) else None

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self._context_length)
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(self._inner_width)
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_layer_norm_rms_eps(self._epsilon)
        writer.add_rope_freq_base(self._rope_base)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_vocab_size(self.vocab_size)
