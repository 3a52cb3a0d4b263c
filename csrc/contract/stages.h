/* The scalar arithmetic of a sampler's stages. docs/sampler.md defines them. */
#pragma once

#include <stdbool.h>

#include "rules.h"

/* Top-h and mirostat 1 look at this many of the best tokens. */
#define LK_HEAD 100

/* A bit for each id. */
LK_INLINE bool lk_has_id(const uint64_t *words, size_t count, uint32_t id) {
    return id >> 6 < count && words[id >> 6] >> (id & 63) & 1;
}

typedef struct lk_phrase {
    uint32_t key; /* the token that the history must end with for the phrase to matter */
    uint32_t start, length;
} lk_phrase;

/* Of phrases that are sorted by key, the first whose key is not under `key`. */
LK_INLINE size_t lk_first_phrase(const lk_phrase *phrases, size_t count, uint32_t key) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (phrases[middle].key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

LK_INLINE lk_penalties lk_penalties_of(const lk_sampler_config *config) {
    lk_penalties by = {config->repetition_penalty, config->frequency_penalty,
                       config->presence_penalty};
    return by;
}

LK_INLINE double lk_dry_penalty(const lk_sampler_config *config, int64_t length) {
    return config->dry_multiplier *
           pow(config->dry_base, (double)(length - config->dry_allowed_length));
}

LK_INLINE int64_t lk_min_keep(const lk_sampler_config *config, lk_stage stage) {
    bool applies = stage == LK_STAGE_min_p || !config->min_keep_min_p_only;
    return applies && config->min_keep > 1 ? config->min_keep : 1;
}

/* A root magnifies a tiny entropy, and with it the weights that are too light for any other sum. */
LK_INLINE bool lk_needs_every_weight(const lk_sampler_config *config, double entropy) {
    return entropy < 1e-6 && config->dynatemp_exponent < 1;
}

LK_INLINE double lk_dynamic_temperature(const lk_sampler_config *config, double entropy,
                                        double count) {
    if (count < 2) return 1;
    double middle = config->settings.temperature, range = config->dynatemp_range;
    double low = fmax(middle - range, 0.0), evenness = fmin(entropy / log(count), 1.0);
    return fmin(low + (middle + range - low) * pow(evenness, config->dynatemp_exponent), DBL_MAX);
}

/* The sums are of y - best. -inf if they have overflowed. */
LK_INLINE double lk_n_sigma_floor(double best, double sigmas, double count, double sum,
                                  double squares) {
    double mean = sum / count, variance = squares / count - mean * mean;
    return isfinite(variance) ? best - sigmas * sqrt(fmax(variance, 0.0)) : -INFINITY;
}

LK_INLINE double lk_eta_probability(double cutoff, double entropy) {
    return fmin(cutoff, sqrt(cutoff) * exp(-entropy));
}

/* Against these, the drops between the head's log weights fit the exponent of a Zipf law. */
LK_INLINE double lk_zipf_step(size_t place) {
    return log((double)(place + 2) / (double)(place + 1));
}

/* The k that gives such a law the surprise mu, or LK_MAX_VOCABULARY. */
LK_INLINE int32_t lk_mirostat_k(double zipf, double mu, double vocab_size) {
    double excess = zipf - 1, k = pow(excess * exp2(mu) / (1 - pow(vocab_size, -excess)), 1 / zipf);
    return !(k < LK_MAX_VOCABULARY) ? LK_MAX_VOCABULARY : k > 1 ? (int32_t)k : 1;
}

/* Adaptive-p's mean takes the place of mirostat's mu, here and wherever the name appears. */
LK_INLINE double lk_first_mu(const lk_sampler_config *config) {
    return config->mirostat ? 2 * config->mirostat_tau : config->adaptive_target;
}

LK_INLINE double lk_next_mu(const lk_sampler_config *config, double mu, double logprob) {
    if (config->mirostat)
        return mu - config->mirostat_eta * (-logprob * LK_LOG2E - config->mirostat_tau);
    return config->adaptive_decay * mu + (1 - config->adaptive_decay) * exp(logprob);
}

LK_INLINE double lk_adaptive_aim(const lk_sampler_config *config, double mu) {
    return fmin(fmax(2 * config->adaptive_target - mu, 0.0), 1.0);
}

/* It is greatest at the aim. */
LK_INLINE double lk_adaptive_logit(double probability, double aim) {
    double distance = (probability - aim) * (1 / 0.3);
    return 5 - 10 * distance * distance / (1 + fabs(distance));
}
