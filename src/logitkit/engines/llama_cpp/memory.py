"""Operations on a llama.cpp context's memory, which engines and a `Llama` both need."""

import ctypes
from typing import Any

import llama_cpp

from logitkit.engines.llama_cpp.native import first_cause, native_call


def is_recurrent(model: Any) -> bool:
    """Hybrids count: some of their layers have a state in place of keys and values."""
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def sliding_window(model: Any) -> int:
    """0 for none. A hybrid has none to check, since it refuses to step back at all."""
    return 0 if is_recurrent(model) else int(llama_cpp.llama_model_n_swa(model))


def token_bytes(model: Any) -> int:
    """About what one token takes in a float16 cache, judged from the model's width."""
    if llama_cpp.llama_model_is_recurrent(model):
        return 0
    heads, kv_heads = llama_cpp.llama_model_n_head(model), llama_cpp.llama_model_n_head_kv(model)
    share = kv_heads / heads if heads and kv_heads else 1  # A hybrid's first layer may have none.
    width = llama_cpp.llama_model_n_embd(model) * share
    return int(2 * 2 * width * llama_cpp.llama_model_n_layer(model))


def truncate(context: Any, window: int, sequence: int, length: int) -> int:
    """Keep a sequence's first `length` positions if decoding can go on from there, or else none."""
    memory: Any = llama_cpp.llama_get_memory(context)
    intact = llama_cpp.llama_memory_seq_rm(memory, sequence, length, -1)
    if intact and window and length:
        # Even with `swa_full`, llama.cpp reuses cells that have left the window, and does not say.
        oldest = llama_cpp.llama_memory_seq_pos_min(memory, sequence)
        intact = 0 <= oldest <= max(length + 1 - window, 0)
    if not intact:
        llama_cpp.llama_memory_seq_rm(memory, sequence, length := 0, -1)
    return length


def copy_state(source: Any, target: Any) -> None:
    with native_call() as errors:
        state = (ctypes.c_uint8 * llama_cpp.llama_state_get_size(source))()
        size = llama_cpp.llama_state_get_data(source, state, len(state))
        if not size or llama_cpp.llama_state_set_data(target, state, size) != size:
            raise RuntimeError(f"cannot move llama.cpp's cache: {first_cause(errors)}")


def apply_lora(context: Any, llm: llama_cpp.Llama) -> None:
    """Give another context on this `Llama`'s weights its adapter, if it has one."""
    adapter: Any = llm._lora_adapter
    if adapter:
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
        scales = (ctypes.c_float * 1)(llm.lora_scale)
        with native_call() as errors:
            if llama_cpp.llama_set_adapters_lora(context, adapters, 1, scales):
                raise RuntimeError(f"cannot apply {llm.lora_path}: {first_cause(errors)}")
