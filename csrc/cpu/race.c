#include "race.h"

#include "mass.h"
#include "nucleus.h"

/* E is under 23, so the best token scores more than this. */
#define LEAST_WINNING_SCORE (-3.2)
/* Each lost race leaves, on average, 1 / e of the weight; after this many, listing it is cheap. */
#define MOST_RACES 5
#define LEAST_RACED_TOP_P 0.02

typedef struct race {
    const lk_pool *pool;
    const lk_noise *noise;
    double floor;
    lk_token limit;  /* only tokens that rank before it run; id -1 if there is none */
    bool limit_runs; /* and the limit itself */
    lk_token winner;
    double score;
} race;

static void restart(race *state) {
    state->winner = (lk_token){-INFINITY, -1, 0};
    state->score = LEAST_WINNING_SCORE;
}

static void score_exactly(race *state, double y, int32_t id) {
    const lk_pool *pool = state->pool;
    lk_token token = {y, id, 0};
    if (!(y >= state->floor)) return;
    if (state->limit.id >= 0 &&
        !(id == state->limit.id ? state->limit_runs
                                : lk_ranks_before(pool->row, token, state->limit)))
        return;
    double score =
        lk_score(y, pool->best, pool->temperature, lk_exponential(state->noise, (uint32_t)id));
    if (score > state->score) {
        state->score = score;
        state->winner = token;
    }
}

/* Scores the most promising token first, and then only those whose bound still reaches it. */
static void enter(race *state, const double *y, const int32_t *ids, size_t count) {
    enum { CHUNK = 256 };
    const lk_pool *pool = state->pool;
    double bounds[CHUNK];
    for (size_t size; count; count -= size, y += size, ids += size) {
        size = count < CHUNK ? count : CHUNK;
        double most = pool->row->vector->bound_scores(state->noise, y, ids, size, pool->best,
                                                      pool->temperature, bounds);
        if (most < state->score) continue;
        size_t lead = 0;
        while (lead + 1 < size && bounds[lead] != most) lead++;
        score_exactly(state, y[lead], ids[lead]);
        for (size_t i = 0; i < size; i++)
            if (bounds[i] >= state->score && i != lead) score_exactly(state, y[i], ids[i]);
    }
}

/* The least y with which a token of this block could take the lead. */
static double least_contender(const race *state, int32_t block) {
    const lk_pool *pool = state->pool;
    float half_high = (float)(int32_t)(pool->row->scratch.highs[block] >> 1);
    float ceiling = LK_NOISE_CEILING(LK_LOG2_UNDER((float)lk_key_order(half_high)));
    return lk_greater(pool->best + (state->score - ceiling) * pool->temperature, state->floor);
}

/* Opens the blocks whose bound, with `slack`, reaches the leading score. */
static void open_blocks(race *state, const int32_t *blocks, size_t count, double slack) {
    const lk_row *row = state->pool->row;
    const lk_scratch *scratch = &row->scratch;
    size_t waiting = 0;
    for (size_t i = 0; i < count; i++) {
        if (scratch->bounds[blocks[i]] + slack >= state->score) {
            float floor = lk_row_key_floor(row, least_contender(state, blocks[i]));
            waiting += row->vector->collect_block(row, blocks[i], floor, scratch->keys + waiting,
                                                  scratch->ids + waiting);
        }
        if (waiting >= LK_BLOCK || i + 1 == count) {
            lk_row_values(row, scratch->keys, scratch->ids, waiting, scratch->y);
            enter(state, scratch->y, scratch->ids, waiting);
            waiting = 0;
        }
    }
}

static void race_dense(race *state, const lk_curve *curve) {
    const lk_row *row = state->pool->row;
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
    size_t count = 0;
    for (size_t i = 0; i < row->sparse_count; i++) {
        scratch->y[count] = scratch->sparse_y[i];
        scratch->ids[count] = scratch->sparse_ids[i];
        count += scratch->y[count] >= least_contender(state, scratch->ids[count] >> 6);
    }
    enter(state, scratch->y, scratch->ids, count);
}

/* Races without listing. False if the draw is still open. */
static bool race_in_place(race *state) {
    const lk_pool *pool = state->pool;
    const lk_row *row = pool->row;
    lk_curve curve;
    lk_nucleus nucleus;
    if (!lk_fit_curve(row, pool->temperature, &curve)) return false;
    if (pool->top_p < 1 && !lk_nucleus_open(&nucleus, row, pool->top_p, pool->top_p_temperature))
        return false;
    row->vector->block_highs(state->noise, row->blocks, row->scratch.highs);
    for (int attempt = 0; attempt < MOST_RACES; attempt++) {
        restart(state);
        race_dense(state, &curve);
        if (pool->top_p == 1 || state->winner.id < 0) return true;
        lk_verdict verdict = lk_nucleus_test(&nucleus, state->winner);
        if (verdict != LK_OUTSIDE) return verdict == LK_INSIDE;
        /* All that ranks after it is outside too, and the noise is the same next time. */
        state->limit = state->winner;
        state->floor = state->winner.y;
    }
    return false;
}

int32_t lk_race(lk_pool *pool, const lk_noise *noise) {
    const lk_scratch *scratch = &pool->row->scratch;
    race state = {.pool = pool, .noise = noise, .floor = pool->floor, .limit.id = -1};
    if (!pool->listed) {
        /* One block is as quickly listed as bounded. */
        if (pool->row->blocks > 1 && pool->top_p >= LEAST_RACED_TOP_P && race_in_place(&state))
            return state.winner.id;
        lk_pool_floor(pool,
                      lk_greater(pool->best - LK_NOISE_REACH * pool->temperature, state.floor));
        lk_pool_list(pool);
    }
    if (pool->count == 1) return scratch->ids[0];
    if (pool->count > 4 * (size_t)pool->row->blocks + 256) {
        /* A long list is slower to race than the row itself, down to the list's last token. */
        state.limit = lk_last_ranked(pool->row, pool->count);
        state.limit_runs = true;
        state.floor = state.limit.y;
        if (race_in_place(&state)) return state.winner.id;
    }
    restart(&state);
    enter(&state, scratch->y, scratch->ids, pool->count);
    return state.winner.id;
}
