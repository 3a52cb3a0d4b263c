"""What to say about a keyword that does not exist."""

import difflib
from collections.abc import Collection

# Our name, and those of transformers, llama.cpp, llama-cpp-python, vLLM, mlx-lm, Ollama and OpenAI.
_ELSEWHERE = {
    "max_tokens": "max_new_tokens max_length max_completion_tokens n_predict num_predict",
    "min_tokens": "min_new_tokens min_length ignore_eos",
    "stop": "stop_strings stop_sequences stop_words antiprompt",
    "end_tokens": "eos_token_id stop_token_ids",
    "n": "num_return_sequences num_samples best_of",
    "beams": "num_beams beam_width use_beam_search",
    "groups": "num_beam_groups",
    "draft": "assistant_model draft_model prompt_lookup_num_tokens",
    "draft_length": "num_draft_tokens num_assistant_tokens num_speculative_tokens",
    "json_schema": "response_format guided_json",
    "regex": "guided_regex",
    "choices": "guided_choice choice",
    "reasoning_budget": "thinking_budget thinking_token_budget",
    "chat_template_kwargs": "enable_thinking reasoning_effort",
    "grammar": "guided_grammar",
    "reuse_prompt": "cache_prompt",
    "temperature": "temp do_sample",
    "typical_p": "typ_p typical",
    "repetition_penalty": "repeat_penalty penalty_repeat",
    "frequency_penalty": "penalty_freq",
    "presence_penalty": "penalty_present",
    "penalty_window": "repeat_last_n penalty_last_n last_n_tokens_size repetition_context_size "
    "presence_context_size frequency_context_size",
    "penalty_exempt": "penalize_nl",
    "dry_window": "dry_penalty_last_n",
    "dry_breakers": "dry_sequence_breakers",
    "banned_sequences": "bad_words bad_words_ids",
    "logit_bias": "sequence_bias suppress_tokens",
    "mask": "allowed_token_ids",
    "min_keep": "min_tokens_to_keep",
    "xtc_exempt": "xtc_special_tokens",
    "mirostat": "mirostat_mode",
    "mirostat_tau": "mirostat_ent",
    "mirostat_eta": "mirostat_lr",
    "logprobs": "top_logprobs n_probs output_scores",
    "final_logprobs": "post_sampling_probs",
    "order": "samplers",
    "processors": "logits_processor logits_processors",
}
_OURS = {theirs: ours for ours, names in _ELSEWHERE.items() for theirs in names.split()}


def hint(name: str, known: Collection[str]) -> str:
    """The end of a message: our name for it, or a known one that it may be a typo of."""
    candidates = {*known, *_ELSEWHERE, *_OURS}
    for near in difflib.get_close_matches(name, candidates, 1, cutoff=0.8):
        if (ours := _OURS.get(near, near)) != name:
            return f"; did you mean {ours}?"
    return ""
