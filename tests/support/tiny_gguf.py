"""Tiny GGUF files with random weights, for the kinds of model that SmolLM2 is not."""

import gguf
import numpy as np
from gguf import TokenType
from support.tiny_vocabulary import BYTES, PIECES, TEMPLATE

WIDTH = 32
TOKENS = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    **dict.fromkeys(BYTES, TokenType.BYTE),
    **dict.fromkeys(PIECES, TokenType.NORMAL),
}
WINDOW = 8
NORMS = dict.fromkeys(["attn_norm.weight", "ffn_norm.weight"], (WIDTH,))
HEAD_NORMS = dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (WIDTH // 2,))
ATTENTION = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
FEED_FORWARD = {f"ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")}


def write_llama(path, template=TEMPLATE, *, causal=True, **options):
    writer = _start(path, "llama", template, **options)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_causal_attention(causal)
    return _finish(writer, path, _model(NORMS | ATTENTION | FEED_FORWARD))


def write_qwen3(path):
    writer = _start_attention(path, "qwen3", layers=2)
    return _finish(writer, path, _model(*[NORMS | HEAD_NORMS | ATTENTION | FEED_FORWARD] * 2))


def write_gemma3(path, **options):
    """Five layers with a sliding window, and one with full attention."""
    writer = _start_attention(path, "gemma3", layers=6, **options)
    writer.add_sliding_window(WINDOW)
    norms = dict.fromkeys(["post_attention_norm.weight", "post_ffw_norm.weight"], (WIDTH,))
    layer = NORMS | norms | HEAD_NORMS | ATTENTION | FEED_FORWARD
    return _finish(writer, path, _model(*[layer] * 6))


def write_gpt_oss(path):
    """Experts and attention sinks, with a sliding window in every other layer."""
    writer, experts = _start_attention(path, "gpt-oss", layers=2), 2
    writer.add_sliding_window(WINDOW)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(experts)
    writer.add_expert_feed_forward_length(WIDTH)
    vectors = ["attn_norm.weight", "post_attention_norm.weight", "attn_output.bias"]
    layer = ATTENTION | dict.fromkeys(vectors, (WIDTH,)) | {"attn_sinks.weight": (2,)}
    layer |= {"ffn_gate_inp.weight": (experts, WIDTH), "ffn_gate_inp.bias": (experts,)}
    for name in ("gate", "up", "down"):
        layer[f"ffn_{name}_exps.weight"] = (experts, WIDTH, WIDTH)
        layer[f"ffn_{name}_exps.bias"] = (experts, WIDTH)
    return _finish(writer, path, _model(layer, layer) | {"output.weight": (len(TOKENS), WIDTH)})


def write_granite_hybrid(path, logit_scale=4.0):
    """A Mamba-2 layer, and then attention."""
    inner, state, heads, kernel = 2 * WIDTH, 16, 4, 4
    writer = _start_attention(path, "granitehybrid", layers=2)
    writer.add_head_count_kv([0, 2])
    writer.add_logit_scale(logit_scale)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(1)
    mamba = {
        "ssm_in.weight": (2 * inner + 2 * state + heads, WIDTH),
        "ssm_conv1d.weight": (inner + 2 * state, kernel),
        "ssm_conv1d.bias": (inner + 2 * state,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (1, inner),
        "ssm_out.weight": (WIDTH, inner),
    }
    rest = NORMS | FEED_FORWARD
    return _finish(writer, path, _model(mamba | rest, ATTENTION | rest))


def write_lfm2(path):
    """A hybrid of a short convolution and a sliding window."""
    writer = _start_attention(path, "lfm2", layers=2)
    writer.add_head_count_kv([0, 2])
    writer.add_shortconv_l_cache(3)
    writer.add_sliding_window(WINDOW)
    convolution = {
        "shortconv.conv.weight": (WIDTH, 3),
        "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
        "shortconv.out_proj.weight": (WIDTH, WIDTH),
    }
    rest = NORMS | FEED_FORWARD
    shapes = _model(convolution | rest, ATTENTION | HEAD_NORMS | rest)
    shapes["token_embd_norm.weight"] = shapes.pop("output_norm.weight")
    return _finish(writer, path, shapes)


def write_variant(path, architecture, **floats):
    """A model of another architecture, whose one layer adds nothing to the embeddings."""
    layer_norm = architecture in ("command-r", "phi2")
    writer = _start(path, architecture, None, rms=not layer_norm)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    for key, value in floats.items():
        writer.add_float32(f"{architecture}.{key}", value)
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"]
    vectors, head = ["attn_norm.weight"], {}
    if architecture == "phi2":
        vectors += ["attn_norm.bias", "attn_output.bias", "ffn_up.bias", "ffn_down.bias"]
        head = {"output_norm.bias": (WIDTH,), "output.bias": (len(TOKENS),)}
        head["output.weight"] = (len(TOKENS), WIDTH)
    else:
        names.append("ffn_gate")
        vectors += [] if layer_norm else ["ffn_norm.weight"]
    if architecture == "gemma2":
        vectors += ["post_attention_norm.weight", "post_ffw_norm.weight"]
    layer = dict.fromkeys(vectors, (WIDTH,)) | {f"{n}.weight": (WIDTH, WIDTH) for n in names}
    for name, shape in layer.items():
        writer.add_tensor(f"blk.0.{name}", np.zeros(shape, np.float32))
    return _finish(writer, path, _model({}) | head)


def write_mamba(path):
    inner, state, rank, kernel = 2 * WIDTH, 16, 2, 4
    writer = _start(path, "mamba", TEMPLATE)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer = {
        "attn_norm.weight": (WIDTH,),
        "ssm_in.weight": (2 * inner, WIDTH),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (WIDTH, inner),
    }
    return _finish(writer, path, _model(layer))


def write_lora(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4.0)
    name = "blk.0.attn_v.weight"
    return _finish(writer, path, {f"{name}.lora_a": (4, WIDTH), f"{name}.lora_b": (WIDTH, 4)})


def _start_attention(path, architecture, **options):
    writer = _start(path, architecture, TEMPLATE, **options)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    return writer


def _start(
    path, architecture, template, *, rms=True, layers=1, respelled=None, suppressed=(), **options
):
    """`respelled` puts other tokens, each a (text, type), in the place of some."""
    tokens = dict((respelled or {}).get(text, (text, kind)) for text, kind in TOKENS.items())
    writer = gguf.GGUFWriter(path, architecture, **options)
    if suppressed:
        writer.add_array("tokenizer.ggml.suppress_tokens", list(suppressed))
    writer.add_block_count(layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(WIDTH)
    (writer.add_layer_norm_rms_eps if rms else writer.add_layer_norm_eps)(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    if template:
        writer.add_chat_template(template)
    return writer


def _model(*layers):
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    return shapes | {
        f"blk.{i}.{name}": shape for i, layer in enumerate(layers) for name, shape in layer.items()
    }


def _finish(writer, path, shapes):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal("norm" in name, 0.3, shape).astype(np.float32)
        writer.add_tensor(name, -abs(values) if name.endswith("ssm_a") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
