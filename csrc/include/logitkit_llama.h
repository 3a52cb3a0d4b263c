/* A logitkit sampler as the last link of a llama.cpp sampler chain. Header only; C or C++.
 *
 * llama.cpp fills a record per token before a chain runs, which costs far more than the draw. Where
 * you can, pass llama_get_logits_ith to lk_sampler_next instead. */
#ifndef LOGITKIT_LLAMA_H
#define LOGITKIT_LLAMA_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "logitkit.h"

typedef struct lk_llama_state {
    lk_sampler *sampler;
    uint64_t seed;
    int32_t width;
    float *row;
    /* A chain may be applied again, or told of another token, before one is accepted. */
    int64_t pending; /* the token that is recorded but not yet accepted, or -1 */
    lk_status lost;  /* of an accepted token that could not be recorded */
} lk_llama_state;

static inline struct llama_sampler *lk_llama_wrap(lk_llama_state state);

static inline lk_llama_state *lk_llama_state_of(const struct llama_sampler *link) {
    return (lk_llama_state *)link->ctx;
}

static inline void lk_llama_drop_pending(lk_llama_state *state) {
    lk_sampler_rewind(state->sampler, state->pending >= 0);
    state->pending = -1;
}

static inline void lk_llama_apply(struct llama_sampler *link, llama_token_data_array *list) {
    lk_llama_state *state = lk_llama_state_of(link);
    llama_token_data *data = list->data;
    float *row = state->row;
    const uint32_t width = (uint32_t)state->width;
    if (list->size != width) /* an earlier link has cut the list */
        for (uint32_t id = 0; id < width; id++) row[id] = -INFINITY;
    for (size_t i = 0, size = list->size; i < size; i++)
        if ((uint32_t)data[i].id < width) row[data[i].id] = data[i].logit;
    lk_llama_drop_pending(state);
    if (state->lost == LK_OK) lk_sampler_next(state->sampler, row, width, &state->pending);

    int64_t token = state->pending;
    size_t place =
        token >= 0 && (size_t)token < list->size && data[token].id == token ? (size_t)token : 0;
    while (token >= 0 && place + 1 < list->size && data[place].id != token) place++;
    /* llama.cpp aborts unless something is selected, so a refused row selects "no token". */
    if (token < 0 && list->size) data[0].id = LLAMA_TOKEN_NULL;
    list->selected = (int64_t)place;
}

static inline void lk_llama_accept(struct llama_sampler *link, llama_token token) {
    lk_llama_state *state = lk_llama_state_of(link);
    if (token != state->pending) {
        lk_llama_drop_pending(state);
        if (token >= 0 && state->lost == LK_OK)
            state->lost = lk_sampler_accept(state->sampler, (uint32_t)token, NULL);
    }
    state->pending = -1;
}

/* Starts a text after this prompt. Tokens given to llama_sampler_accept count as generated. */
static inline lk_status lk_llama_set_prompt(struct llama_sampler *link, const llama_token *prompt,
                                            size_t count) {
    lk_llama_state *state = lk_llama_state_of(link);
    lk_ids ids = {(const uint32_t *)prompt, count};
    lk_llama_drop_pending(state);
    return state->lost = lk_sampler_reset(state->sampler, state->seed, ids);
}

static inline void lk_llama_reset(struct llama_sampler *link) {
    lk_llama_set_prompt(link, NULL, 0);
}

static inline const char *lk_llama_name(const struct llama_sampler *link) {
    (void)link;
    return "logitkit";
}

static inline struct llama_sampler *lk_llama_clone(const struct llama_sampler *link) {
    lk_llama_state state = *lk_llama_state_of(link);
    state.sampler = lk_sampler_copy(state.sampler);
    return lk_llama_wrap(state);
}

static inline void lk_llama_free(struct llama_sampler *link) {
    lk_sampler_free(lk_llama_state_of(link)->sampler);
    free(link->ctx);
}

/* Takes the state's sampler. */
static inline struct llama_sampler *lk_llama_wrap(lk_llama_state state) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
    static struct llama_sampler_i methods = {lk_llama_name,  lk_llama_accept, lk_llama_apply,
                                             lk_llama_reset, lk_llama_clone,  lk_llama_free};
#pragma GCC diagnostic pop
    size_t size = sizeof state + (size_t)state.width * sizeof(float);
    lk_llama_state *kept = state.sampler ? (lk_llama_state *)calloc(1, size) : NULL;
    if (!kept) {
        lk_sampler_free(state.sampler);
        return NULL;
    }
    *kept = state;
    kept->row = (float *)(kept + 1);
    return llama_sampler_init(&methods, kept);
}

/* A link for llama_sampler_chain_add, or NULL with the cause in `error`. `width` is
 * llama_vocab_n_tokens. */
static inline struct llama_sampler *lk_llama_sampler_init(const lk_sampler_config *config,
                                                          uint64_t seed, int32_t width,
                                                          char error[LK_ERROR_SIZE]) {
    lk_llama_state state = {NULL, seed, width, NULL, -1, LK_OK};
    strcpy(error, width < 1 ? "width must be at least 1" : "out of memory");
    if (width < 1 || lk_sampler_new(config, &state.sampler, error) != LK_OK) return NULL;
    struct llama_sampler *link = lk_llama_wrap(state);
    if (link) lk_llama_reset(link);
    return link;
}

/* Why llama_sampler_sample gave LLAMA_TOKEN_NULL. */
static inline const char *lk_llama_error(const struct llama_sampler *link) {
    const lk_llama_state *state = lk_llama_state_of(link);
    return state->lost ? "a prompt or token could not be recorded"
                       : lk_sampler_error(state->sampler);
}

#endif
