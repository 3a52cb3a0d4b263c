"""Tiny engines on a device, and twins of them that have the same logits."""

import copy
from contextlib import contextmanager

import torch
from support.tiny_transformers import make_model, make_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import logitkit as lk
from logitkit.engines.transformers.engine import TransformersEngine


class Unpipelined(TransformersEngine):
    read_ahead = draw_ahead = None


class OnHost(TransformersEngine):
    """Its rows go to the CPU's kernels."""

    output_head = batch_sampler = None

    def feed(self, feeds):
        (logits,) = super().feed(feeds).buffers
        return lk.Rows(logits.float().cpu().numpy(), vocab_size=self.vocab_size)


def load(model, kind=TransformersEngine, **options):
    engine = lk.load(model, tokenizer=make_tokenizer(), **options)
    engine.__class__ = kind
    return engine


def model_on(device, kind="llama", **config):
    return make_model(kind, **config).to(device).eval()


def near(model):
    """A model that often agrees with this one."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        other.model.layers[1].mlp.down_proj.weight *= 0.7
    return other


def spoil(model, after, rows=slice(None)):
    """Its logits hold NaN after so many more passes. Returns the token ids that it is given."""
    passes = []

    def add_nan(_layer, _inputs, logits):
        if len(passes) > after:
            logits.view(-1, logits.shape[-1])[rows, 7] = torch.nan

    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0]))
    model.lm_head.register_forward_hook(add_nan)
    return passes


class _NoReads(TorchDispatchMode):
    """Refuses the operations that would wait for a real device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal")
        if name in ("index", "index_put_"):
            assert all(
                each.dtype != torch.bool for each in tree_leaves(args[1]) if each is not None
            )
        return func(*args, **kwargs or {})


@contextmanager
def never_waiting(device):
    if device.type != "cuda":
        with _NoReads():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
