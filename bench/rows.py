"""The logits that are timed: real ones from small public models, and hostile ones."""

import functools
import os
from pathlib import Path

import numpy as np

CACHE = Path(__file__).parent.parent / "build" / "bench"
COUNT = 48
TEXT = (
    "The harbour was quiet that morning, and the ferry left twenty minutes late because of fog. "
    "Nobody on board seemed to mind. A woman in a green coat read a report on interest rates, "
    "while her son counted the gulls and asked whether fish ever sleep. Halfway across, the engine "
    "slowed, and the captain explained that a survey ship was mapping the old cable to the island."
)
# Other wide rows: LOGITKIT_BENCH_MODEL=google-bert/bert-base-multilingual-cased
WIDE_MODEL = os.environ.get("LOGITKIT_BENCH_MODEL", "FacebookAI/xlm-roberta-base")
CAUSAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_MODEL = "EleutherAI/pythia-70m"


def compute_logits(name: str) -> np.ndarray:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    places = torch.linspace(1, ids.shape[1] - 2, COUNT).long()
    with torch.no_grad():
        if tokenizer.mask_token_id is None:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            return model(ids).logits[0, places].numpy()
        model = transformers.AutoModelForMaskedLM.from_pretrained(name)
        masked = (ids.index_fill(1, place, tokenizer.mask_token_id) for place in places)
        return np.stack(
            [model(m).logits[0, p].clone() for m, p in zip(masked, places, strict=True)]
        )


@functools.cache
def model_logits(name: str) -> np.ndarray:
    path = CACHE / f"{name.replace('/', '--')}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, compute_logits(name))
    return np.load(path)


def rows_of(kind: str, width: int) -> np.ndarray:
    """Float32 rows. Real ones are a model's first columns; its later half repeats, if need be."""
    if kind in ("real", "held_out"):
        real = CAUSAL_MODEL if width <= 49_152 else WIDE_MODEL
        rows = model_logits(real if kind == "real" else HELD_OUT_MODEL)
        while rows.shape[1] < width:
            rows = np.concatenate([rows, rows[:, rows.shape[1] // 2 :]], axis=1)
        return rows[:, :width]
    rng = np.random.default_rng(0)
    flat = rng.standard_normal((8, width), np.float32)
    return {
        "flat": lambda: flat,
        "rising": lambda: np.sort(flat),
        "falling": lambda: -np.sort(flat),
        "equal": lambda: np.zeros_like(flat),
        "masked": lambda: np.where(rng.random(flat.shape) < 0.01, flat, np.float32(-np.inf)),
    }[kind]()
