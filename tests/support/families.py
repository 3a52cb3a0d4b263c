"""Tiny random models of each family, on both engines."""

from support import tiny_gguf
from support.tiny_transformers import make_model, make_tokenizer

import logitkit as lk

GGUFS = {
    "llama.cpp": tiny_gguf.write_llama,
    "recurrent": tiny_gguf.write_mamba,
    "qwen3.gguf": tiny_gguf.write_qwen3,
    "gemma3.gguf": tiny_gguf.write_gemma3,
    "gpt-oss.gguf": tiny_gguf.write_gpt_oss,
    "granitehybrid.gguf": tiny_gguf.write_granite_hybrid,
    "lfm2.gguf": tiny_gguf.write_lfm2,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 8}
CONFIGS = {
    "transformers": ("llama", {}),
    "sliding": ("mistral", {"sliding_window": 5}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "gemma3": ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 8}),
    "gpt-oss": ("gpt_oss", EXPERTS | {"sliding_window": 5}),
    "llama4": (
        "llama4_text",
        EXPERTS
        | {"floor_scale": 8, "attention_chunk_size": 6, "no_rope_layers": [1, 0]}
        | {"intermediate_size_mlp": 32, "attn_scale": 1.0},
    ),
}
FUSIONS = {"fusion": ("transformers", "llama.cpp"), "sliding fusion": ("gemma3.gguf", "sliding")}
ALL_KINDS = [*GGUFS, *CONFIGS, *FUSIONS]
LIMITS = {"n_ctx": 256, "n_batch": 16, "max_sequences": 4}


def tolerance(kind):
    """ggml looks Gemma's GELU up in float16. A lost cell moves logits by about 1."""
    return 0.02 if "gemma3.gguf" in FUSIONS.get(kind, [kind]) else 1e-3


def load_kind(folder, kind, **limits):
    if kind in FUSIONS:
        return lk.fuse([load_kind(folder, each, **limits) for each in FUSIONS[kind]], [0.7, 0.3])
    if kind in GGUFS:
        if not (path := folder / kind).exists():
            GGUFS[kind](path)
        return lk.load(path, **{"kv_type": "f32"} | LIMITS | limits)
    name, config = CONFIGS[kind]
    return lk.load(make_model(name, **config), tokenizer=make_tokenizer(), **LIMITS | limits)
