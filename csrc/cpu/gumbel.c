#include "gumbel.h"

#include "mass.h"
#include "nucleus.h"

/* A winner that fails top-p leaves about 1 / e of the weight. After this many, listing is cheap. */
#define MAX_ATTEMPTS 5
#define MIN_LAZY_TOP_P 0.02

typedef struct search {
    const lk_candidates *candidates;
    const lk_noise *noise;
    double floor, ceiling;   /* only a y in [floor, ceiling) can win */
    lk_shard_token excluded; /* only tokens that rank before it can win */
    lk_token winner;
    double score;
} search;

static void restart(search *state) {
    state->winner = (lk_token){-INFINITY, -1, 0};
    state->score = LK_LEAST_WINNING_SCORE;
}

static void score_exactly(search *state, double y, int32_t id) {
    const lk_candidates *candidates = state->candidates;
    lk_token token = {y, id, 0};
    if (!(y >= state->floor && y < state->ceiling)) return;
    if (!lk_ranks_before_limit(candidates->row, token, state->excluded)) return;
    double score = lk_score(y, candidates->best, candidates->temperature,
                            lk_exponential(state->noise, (uint32_t)id));
    if (score > state->score) {
        state->score = score;
        state->winner = token;
    }
}

/* Scores the most promising token first, and then only those whose bound still reaches it. */
static void score_tokens(search *state, const double *y, const int32_t *ids, size_t count) {
    enum { CHUNK = 256 };
    const lk_candidates *candidates = state->candidates;
    double bounds[CHUNK];
    for (size_t size; count; count -= size, y += size, ids += size) {
        size = count < CHUNK ? count : CHUNK;
        double most = candidates->row->vector->bound_scores(
            state->noise, y, ids, size, candidates->best, candidates->temperature, bounds);
        if (most < state->score) continue;
        size_t lead = 0;
        while (lead + 1 < size && bounds[lead] != most) lead++;
        score_exactly(state, y[lead], ids[lead]);
        for (size_t i = 0; i < size; i++)
            if (bounds[i] >= state->score && i != lead) score_exactly(state, y[i], ids[i]);
    }
}

/* The least y with which a token of this block could beat the best score. */
LK_INLINE double least_to_win(const search *state, int32_t block) {
    const lk_candidates *candidates = state->candidates;
    return candidates->best +
           (state->score - candidates->row->scratch.ceilings[block]) * candidates->temperature;
}

/* For long lists: their blocks' ceilings rule out most tokens before any noise of their own. */
static void score_many(search *state, const double *y, const int32_t *ids, size_t count) {
    double kept_y[2 * LK_BLOCK];
    int32_t kept_ids[2 * LK_BLOCK];
    size_t kept = 0;
    for (size_t i = 0; i < count;) {
        int32_t block = ids[i] >> 6;
        double least = least_to_win(state, block);
        for (; i < count && ids[i] >> 6 == block; i++) {
            if (__builtin_expect(y[i] < least, 1)) continue;
            kept_y[kept] = y[i];
            kept_ids[kept++] = ids[i];
        }
        if (kept < LK_BLOCK / 2 && i < count) continue;
        score_tokens(state, kept_y, kept_ids, kept);
        kept = 0;
    }
}

/* Opens the blocks whose bound, with `slack`, reaches the best score. */
static void open_blocks(search *state, const int32_t *blocks, size_t count, double slack) {
    const lk_row *row = state->candidates->row;
    const lk_scratch *scratch = &row->scratch;
    size_t waiting = 0;
    for (size_t i = 0; i < count; i++) {
        if (scratch->bounds[blocks[i]] + slack >= state->score) {
            float floor =
                lk_row_key_floor(row, lk_greater(least_to_win(state, blocks[i]), state->floor));
            waiting += row->vector->collect_block(row, blocks[i], floor, scratch->keys + waiting,
                                                  scratch->ids + waiting);
        }
        if (waiting >= LK_BLOCK || i + 1 == count) {
            lk_row_values(row, scratch->keys, scratch->ids, waiting, scratch->y);
            score_tokens(state, scratch->y, scratch->ids, waiting);
            waiting = 0;
        }
    }
}

static void search_dense(search *state, const lk_curve *curve) {
    const lk_row *row = state->candidates->row;
    const lk_scratch *scratch = &row->scratch;
    double slack = curve->offset + curve->absolute + LK_NOISE_REACH * curve->relative;
    int32_t lead = row->vector->bound_blocks(row, curve, lk_row_key_floor(row, state->floor));
    if (lead >= 0) {
        open_blocks(state, &lead, 1, slack);
        scratch->bounds[lead] = -INFINITY;
        size_t count = row->vector->find(scratch->bounds, (size_t)row->blocks,
                                         (float)(state->score - slack), scratch->open_blocks);
        open_blocks(state, scratch->open_blocks, count, slack);
    }
    if (row->sparse_count)
        score_many(state, scratch->sparse_y, scratch->sparse_ids, row->sparse_count);
}

/* Draws without listing. False if the draw is still open. */
static bool search_in_place(search *state) {
    const lk_candidates *candidates = state->candidates;
    const lk_row *row = candidates->row;
    lk_curve curve;
    lk_nucleus nucleus;
    if (!lk_fit_curve(row, candidates->temperature, &curve)) return false;
    if (candidates->top_p < 1 &&
        !lk_nucleus_open(&nucleus, row, candidates->top_p, candidates->top_p_temperature))
        return false;
    row->vector->block_ceilings(state->noise, row->blocks, row->scratch.ceilings);
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        restart(state);
        search_dense(state, &curve);
        if (candidates->top_p == 1 || state->winner.id < 0) return true;
        lk_verdict verdict = lk_nucleus_test(&nucleus, state->winner);
        if (verdict != LK_OUTSIDE) return verdict == LK_INSIDE;
        /* All that ranks after it is outside too, and the noise is the same next time. */
        state->excluded = lk_to_shard_token(row, state->winner);
        state->floor = state->winner.y;
    }
    return false;
}

lk_token lk_gumbel_max_between(lk_candidates whole, const lk_noise *noise, double floor,
                               double ceiling) {
    search state = {.candidates = &whole,
                    .noise = noise,
                    .floor = floor,
                    .ceiling = ceiling,
                    .excluded = LK_NO_TOKEN};
    return search_in_place(&state) ? state.winner : (lk_token){-INFINITY, -1, 0};
}

lk_token lk_gumbel_max_before(lk_candidates candidates, const lk_noise *noise,
                              lk_shard_token limit) {
    const lk_row *row = candidates.row;
    const lk_scratch *scratch = &row->scratch;
    search state = {.candidates = &candidates,
                    .noise = noise,
                    .floor = -INFINITY,
                    .ceiling = INFINITY,
                    .excluded = limit};
    if (!candidates.listed) {
        state.floor = candidates.floor;
        /* One block is as quickly listed as bounded. */
        if (row->blocks > 1 && candidates.top_p >= MIN_LAZY_TOP_P && search_in_place(&state))
            return state.winner;
        lk_candidates_floor(
            &candidates,
            lk_greater(candidates.best - LK_NOISE_REACH * candidates.temperature, state.floor));
        lk_candidates_list(&candidates);
    }
    if (candidates.count == 1) return (lk_token){scratch->y[0], scratch->ids[0], 0};
    restart(&state);
    if (candidates.count > (size_t)row->blocks / 4 + LK_BLOCK) {
        row->vector->block_ceilings(noise, row->blocks, scratch->ceilings);
        score_many(&state, scratch->y, scratch->ids, candidates.count);
    } else {
        score_tokens(&state, scratch->y, scratch->ids, candidates.count);
    }
    return state.winner;
}
