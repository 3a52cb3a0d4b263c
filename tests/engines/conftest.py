import json
import shutil

import pytest


@pytest.fixture(scope="session")
def save_tiny_checkpoint(smol_folder):
    """Saves a random Llama through transformers, with the first 512 of SmolLM2's tokens."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = json.loads((smol_folder / "tokenizer.json").read_bytes())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < 512}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in bpe["vocab"]]
    defaults = {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "tie_word_embeddings": True,
    }

    def save(folder, dtype="bfloat16", max_shard_size="1GB", **config):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**defaults | config)).to(getattr(torch, dtype))
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        shutil.copyfile(smol_folder / "tokenizer_config.json", folder / "tokenizer_config.json")
        return folder

    return save


@pytest.fixture
def checkpoint(save_tiny_checkpoint, tmp_path):
    return save_tiny_checkpoint(tmp_path / "checkpoint")
