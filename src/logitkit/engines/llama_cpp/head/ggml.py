"""The functions of ggml that a head needs. ggml aborts on bad arguments: callers check them."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp

F32 = 0  # ggml_type


class GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", c_void_p), ("vec_dot", c_void_p))  # Only its start.


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """libllama's handle reaches the ggml that it was linked with."""
    try:
        return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))
    except AttributeError:
        raise RuntimeError(
            f"this build of llama-cpp-python {llama_cpp.__version__} does not export {name}"
        ) from None


open_gguf = _function("gguf_init_from_file", c_void_p, c_char_p, GgufParams)
free_gguf = _function("gguf_free", None, c_void_p)
data_offset = _function("gguf_get_data_offset", c_size_t, c_void_p)
find_key = _function("gguf_find_key", c_int64, c_void_p, c_char_p)
key_type = _function("gguf_get_kv_type", c_int, c_void_p, c_int64)
string_value = _function("gguf_get_val_str", c_char_p, c_void_p, c_int64)
float_value = _function("gguf_get_val_f32", ctypes.c_float, c_void_p, c_int64)
short_value = _function("gguf_get_val_u16", ctypes.c_uint16, c_void_p, c_int64)
array_type = _function("gguf_get_arr_type", c_int, c_void_p, c_int64)
array_length = _function("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
int32_array = _function("gguf_get_arr_data", POINTER(ctypes.c_int32), c_void_p, c_int64)
tensor_count = _function("gguf_get_n_tensors", c_int64, c_void_p)
tensor_name = _function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
tensor_sizes = _function("gguf_get_tensor_ne", POINTER(c_int64 * 4), c_void_p, c_int64)
tensor_type = _function("gguf_get_tensor_type", c_int, c_void_p, c_int64)
tensor_offset = _function("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
tensor_bytes = _function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)

type_name = _function("ggml_type_name", c_char_p, c_int)
cpu_traits = _function("ggml_get_type_traits_cpu", POINTER(CpuTraits), c_int)
tensor_overhead = _function("ggml_tensor_overhead", c_size_t)
graph_overhead = _function("ggml_graph_overhead_custom", c_size_t, c_size_t, c_bool)
new_context = _function("ggml_init", c_void_p, InitParams)
free_context = _function("ggml_free", None, c_void_p)
new_matrix = _function("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
multiply = _function("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
new_graph = _function("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
add_to_graph = _function("ggml_build_forward_expand", None, c_void_p, c_void_p)
wrap_memory = _function("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
free_buffer = _function("ggml_backend_buffer_free", None, c_void_p)
place_tensor = _function("ggml_backend_tensor_alloc", c_int, c_void_p, c_void_p, c_void_p)
new_backend = _function("ggml_backend_cpu_init", c_void_p)
free_backend = _function("ggml_backend_free", None, c_void_p)
set_threads = _function("ggml_backend_cpu_set_n_threads", None, c_void_p, c_int)
compute = _function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)
