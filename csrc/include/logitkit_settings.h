/* Every scalar setting, once. The C struct, its checks, the Python keywords and the command
 * line's flags all follow this list.
 *
 * X(kind, name, default, least, most, range in words, help). A default outside the range means
 * "off": C callers leave it in place, and Python spells it None. */
#ifndef LOGITKIT_SETTINGS_H
#define LOGITKIT_SETTINGS_H

/* clang-format off */
#define LK_SETTINGS(X) \
    X(REAL, temperature, 1, 0, DBL_MAX, "finite and >= 0", \
      "divides the logits; 0 is greedy") \
    X(INTEGER, top_k, 0, -1, DBL_MAX, "an integer >= -1", \
      "keep the k best tokens; 0 or -1 is off") \
    X(REAL, top_p, 1, 0, 1, "in [0, 1]", \
      "keep the best tokens until they hold this share of the probability; 1 is off") \
    X(REAL, min_p, 0, 0, 1, "in [0, 1]", \
      "keep tokens with at least this share of the best one's probability; 0 is off") \
    X(FLAG, temperature_last, 0, 0, 1, "True or False", \
      "place the cuts at temperature 1, as llama.cpp does") \
    X(REAL, softcap, 0, DBL_MIN, DBL_MAX, "finite and > 0", \
      "replace each logit x by softcap * tanh(x / softcap)") \
    X(INTEGER, vocab_size, 0, 1, LK_MAX_VOCABULARY, "an integer in [1, the row's length]", \
      "ignore ids from this one on (padding)")

/* What only a sampler takes. */
#define LK_ANY_REAL -DBL_MAX, DBL_MAX, "finite"
#define LK_FROM_0 0, DBL_MAX, "finite and >= 0"
#define LK_SHARE 0, 1, "in [0, 1]"
#define LK_COUNT 0, LK_MAX_HISTORY, "an integer in [0, 2^24]"
#define LK_WINDOW -1, DBL_MAX, "an integer >= -1"
#define LK_ON_OFF 0, 1, "True or False"
#define LK_ENTRY(X, ...) X(__VA_ARGS__)
#define LK_SAMPLER_SETTINGS(X) \
    LK_ENTRY(X, REAL, repetition_penalty, 1, DBL_MIN, DBL_MAX, "finite and > 0", \
      "divides the positive logits of tokens seen, and multiplies the negative; 1 is off") \
    LK_ENTRY(X, REAL, frequency_penalty, 0, LK_ANY_REAL, \
      "subtracted from a token's logit for each time that it was seen") \
    LK_ENTRY(X, REAL, presence_penalty, 0, LK_ANY_REAL, \
      "subtracted once from the logit of a token that was seen") \
    LK_ENTRY(X, INTEGER, penalty_window, -1, LK_WINDOW, \
      "the last tokens that those three penalties see; -1 is all") \
    LK_ENTRY(X, FLAG, penalize_prompt, 1, LK_ON_OFF, \
      "those three penalties see the prompt") \
    LK_ENTRY(X, FLAG, prompt_repetition_only, 0, LK_ON_OFF, \
      "of the three, only the repetition penalty sees the prompt") \
    LK_ENTRY(X, REAL, dry_multiplier, 0, LK_FROM_0, \
      "DRY's penalty on a token that extends a repeat; 0 is off") \
    LK_ENTRY(X, REAL, dry_base, 1.75, 1, DBL_MAX, "finite and >= 1", \
      "DRY's penalty grows by this factor with each token of the repeat") \
    LK_ENTRY(X, INTEGER, dry_allowed_length, 2, 1, LK_MAX_HISTORY, "an integer in [1, 2^24]", \
      "DRY leaves shorter repeats alone") \
    LK_ENTRY(X, INTEGER, dry_window, -1, LK_WINDOW, \
      "the last tokens that DRY sees; -1 is all") \
    LK_ENTRY(X, INTEGER, no_repeat_ngram_size, 0, LK_COUNT, \
      "no run of this many tokens comes twice; 0 is off") \
    LK_ENTRY(X, FLAG, ban_in_prompt, 1, LK_ON_OFF, \
      "a banned sequence may begin in the prompt") \
    LK_ENTRY(X, INTEGER, min_tokens, 0, LK_COUNT, \
      "ban the end tokens until this many tokens are drawn") \
    LK_ENTRY(X, REAL, top_n_sigma, 0, LK_FROM_0, \
      "keep logits within this many standard deviations of the best; 0 is off") \
    LK_ENTRY(X, REAL, top_h, 0, DBL_MIN, 1, "in (0, 1]", \
      "of the best 100 tokens, keep those that hold this share of their entropy") \
    LK_ENTRY(X, REAL, typical_p, 1, LK_SHARE, \
      "keep the most typical tokens until they hold this share; 1 is off") \
    LK_ENTRY(X, REAL, epsilon_cutoff, 0, LK_SHARE, \
      "keep tokens with at least this probability; 0 is off") \
    LK_ENTRY(X, REAL, eta_cutoff, 0, LK_SHARE, \
      "as the epsilon cutoff, but lower where the entropy is high; 0 is off") \
    LK_ENTRY(X, REAL, xtc_probability, 0, LK_SHARE, \
      "how often XTC drops the likeliest tokens; 0 is off") \
    LK_ENTRY(X, REAL, xtc_threshold, 0.1, LK_SHARE, \
      "XTC drops all but the last of the tokens with at least this probability") \
    LK_ENTRY(X, INTEGER, min_keep, 1, LK_COUNT, \
      "top-p, min-p, typical, epsilon, eta and XTC leave at least this many tokens") \
    LK_ENTRY(X, REAL, dynatemp_range, 0, LK_FROM_0, \
      "move the temperature by up to this much, rising with the entropy; 0 is off") \
    LK_ENTRY(X, REAL, dynatemp_exponent, 1, LK_FROM_0, \
      "bends the dynamic temperature's response to the entropy") \
    LK_ENTRY(X, INTEGER, mirostat, 0, 0, 2, "0, 1 or 2", \
      "the version of mirostat that makes the last cut; 0 is off") \
    LK_ENTRY(X, REAL, mirostat_tau, 5, 0, 1000, "in [0, 1000]", \
      "the surprise, in bits, that mirostat aims for") \
    LK_ENTRY(X, REAL, mirostat_eta, 0.1, 0, 1000, "in [0, 1000]", \
      "how fast mirostat corrects itself") \
    LK_ENTRY(X, REAL, adaptive_target, -1, LK_SHARE, \
      "adaptive-p: favour tokens of about this probability") \
    LK_ENTRY(X, REAL, adaptive_decay, 0.9, 0, 0.99, "in [0, 0.99]", \
      "how slowly adaptive-p forgets its past draws") \
    LK_ENTRY(X, INTEGER, logprobs, -1, LK_COUNT, \
      "report each token's log-probability and rank, and this many of the best tokens") \
    LK_ENTRY(X, FLAG, final_logprobs, 0, LK_ON_OFF, \
      "report them for the distribution that is drawn from, not the model's own") \
    LK_ENTRY(X, INTEGER, sequence, 0, 0, UINT32_MAX, "an integer in [0, 2^32)", \
      "tells apart the samples of one seed") \
    LK_ENTRY(X, FLAG, shared_noise, 0, LK_ON_OFF, \
      "do not fold the prompt into the seed, for paired comparisons") \
    LK_ENTRY(X, FLAG, min_keep_min_p_only, 0, LK_ON_OFF, \
      "min_keep applies to min-p alone, as in mlx-lm")

/* The stages whose order can be chosen, in the default order. */
#define LK_STAGES(X) \
    X(penalties) X(dry) X(temperature) X(top_n_sigma) X(top_h) X(top_k) X(top_p) X(min_p) \
    X(typical_p) X(epsilon_cutoff) X(eta_cutoff) X(xtc)
/* clang-format on */

#endif
