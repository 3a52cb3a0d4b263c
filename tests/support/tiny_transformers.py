"""Tiny transformers models with random weights, under the vocabulary of the tiny GGUF files."""

import torch
from support.tiny_vocabulary import IDS, TEMPLATE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend


def make_tokenizer(model=None):
    """In SentencePiece's style. It adds a BOS and an EOS, and a space before a text's start."""
    merges = [("▁", "a"), ("▁", "h"), ("▁h", "i")]
    backend = Tokenizer(model or models.BPE(IDS, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    controls = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return TokenizersBackend(tokenizer_object=backend, chat_template=TEMPLATE, **controls)


def make_model(kind="llama", **config):
    """As a new model is: in training mode. Its output layer is padded."""
    defaults = {
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **defaults | config))
