"""Tiny GGUF files with random weights, for the kinds of model that SmolLM2 is not."""

import gguf
import numpy as np
from gguf import TokenType
from hosts.tiny_vocabulary import BYTES, PIECES, TEMPLATE

WIDTH = 32
TOKENS = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    **dict.fromkeys(BYTES, TokenType.BYTE),
    **dict.fromkeys(PIECES, TokenType.NORMAL),
}


def write_llama(path, template=TEMPLATE, *, causal=True, **writer_options):
    writer = _start(path, "llama", template, **writer_options)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_causal_attention(causal)
    norms = dict.fromkeys(["attn_norm.weight", "ffn_norm.weight"], (WIDTH,))
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    return _finish(writer, path, _model(norms | {f"{n}.weight": (WIDTH, WIDTH) for n in names}))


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


def _start(path, architecture, template, *, rms=True, **writer_options):
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_block_count(1)
    writer.add_context_length(131_072)
    writer.add_embedding_length(WIDTH)
    (writer.add_layer_norm_rms_eps if rms else writer.add_layer_norm_eps)(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(TOKENS))
    writer.add_token_types(list(TOKENS.values()))
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    if template:
        writer.add_chat_template(template)
    return writer


def _model(layer):
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    return shapes | {f"blk.0.{name}": shape for name, shape in layer.items()}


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
