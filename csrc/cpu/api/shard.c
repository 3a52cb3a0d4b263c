/* The kernels for slices of the vocabulary. */
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/cuts.h"
#include "cpu/mass.h"
#include "cpu/race.h"
#include "cpu/stages.h"

typedef struct summaries {
    const lk_shard_query *query;
    double *table;
} summaries;

static lk_shard_summary *summary_of(const summaries *out, int64_t row) {
    size_t size = sizeof(lk_shard_summary) + (size_t)out->query->k * sizeof(lk_shard_token);
    return (lk_shard_summary *)((char *)out->table + (size_t)row * size);
}

static lk_shard_token *list_of(lk_shard_summary *summary) {
    return (lk_shard_token *)(summary + 1);
}

static lk_shard_token ranked(const lk_row *row, lk_token token) {
    return (lk_shard_token){token.id, token.y, row->cap > 0 ? lk_row_x(row, token.id) : 0};
}

static bool list_best(lk_row *row, int64_t k, lk_shard_token *list) {
    if (!k) return true;
    lk_pool pool = lk_pool_of(row);
    size_t count = lk_pool_peek(&pool, (size_t)k);
    for (size_t i = 0; i < count; i++) list[i] = ranked(row, row->scratch.ranked[i]);
    return count > 0;
}

static void keep_before(lk_pool *pool, lk_shard_token limit) {
    lk_pool_floor(pool, limit.y);
    lk_pool_list(pool);
    double *y = pool->row->scratch.y;
    int32_t *ids = pool->row->scratch.ids;
    size_t count = 0;
    for (size_t i = 0; i < pool->count; i++) {
        if (y[i] == limit.y) {
            lk_shard_token tied = ranked(pool->row, (lk_token){y[i], ids[i], 0});
            if (tied.x != limit.x ? tied.x < limit.x : tied.id >= limit.id) continue;
        }
        y[count] = y[i];
        ids[count++] = ids[i];
    }
    pool->count = count;
}

static void weigh(const lk_row *row, bool exactly, lk_shard_summary *out) {
    out->mass = exactly ? lk_exact_mass(row, out->temperature, -INFINITY).total
                        : lk_reported_mass(row, out->temperature).total;
}

static bool list_candidates(lk_row *row, const lk_shard_query *query, lk_shard_summary *out) {
    const lk_settings *settings = row->settings;
    int64_t k = settings->temperature == 0 ? 1 : settings->top_k;
    if (k > 0) return list_best(row, k < query->k ? k : query->k, list_of(out));

    lk_pool pool = lk_pool_of(row);
    if (settings->temperature_last) out->temperature = 1;
    pool.temperature = out->temperature;
    if (query->weigh && settings->top_p < 1) weigh(row, query->exactly, out);
    if (query->limits) {
        keep_before(&pool, query->limits[row->index]);
        if (!pool.count) return true;
        out->mass_before = lk_pool_mass(&pool).total;
    }
    /* The whole row's best is no less than the shard's, so this cuts none of its survivors. */
    if (settings->min_p > 0) lk_cut_min_p(&pool, settings->min_p, 1);
    pool.temperature = settings->temperature;
    const lk_draw *draw = &query->draws[row->index];
    lk_token winner =
        lk_race(pool, &(lk_noise){draw->seed, draw->step, draw->sequence, LK_USE_TOKEN});
    if (winner.id >= 0) *list_of(out) = ranked(row, winner);
    return winner.id >= 0;
}

/* Column 0 is token `shift` + the rows' first_id. */
static void summarise(lk_row *row, const lk_shard_query *query, int64_t shift,
                      lk_shard_summary *out) {
    lk_status status = lk_row_read(row);
    if (status == LK_ROW_EMPTY) return;
    if (status == LK_OK) {
        out->best = row->best;
        if (query->targets)
            out->target = lk_row_y(row, (int32_t)(query->targets[row->index] - shift));
        if (query->weigh && !query->draws) weigh(row, query->exactly, out);
        lk_shard_token *list = list_of(out);
        bool listed =
            query->draws ? list_candidates(row, query, out) : list_best(row, query->k, list);
        for (int64_t i = 0; i < query->k && list[i].id >= 0; i++) list[i].id += (double)shift;
        if (listed) return;
    }
    int32_t culprit = lk_row_culprit(row, status);
    out->fault = culprit < 0
                     ? 2.0 * LK_MAX_VOCABULARY
                     : (double)(culprit + shift + (status != LK_ROW_NAN) * LK_MAX_VOCABULARY);
}

static lk_status summarise_row(lk_row *row, const void *arguments) {
    const lk_shard_query *query = ((const summaries *)arguments)->query;
    lk_shard_summary *out = summary_of(arguments, row->index);
    double temperature = row->settings->temperature;
    *out =
        (lk_shard_summary){INFINITY, -INFINITY, temperature > 0 ? temperature : 1, 0, 0, -INFINITY};
    for (int64_t i = 0; i < query->k; i++) list_of(out)[i] = (lk_shard_token){-1, -INFINITY, 0};
    if (query->limits && query->limits[row->index].id < 0) return LK_OK;
    if (query->targets && query->targets[row->index] == query->ignore_index) {
        out->target = INFINITY;
        return LK_OK;
    }
    /* Blocks count from id 0, which a narrow slice far along should not pay for. */
    const lk_rows *given = row->rows;
    lk_rows moved = *given;
    int64_t end = lk_end_of_tokens(given, row->settings, given->first_id + given->width);
    if (end <= given->first_id) return LK_OK;
    if (!query->draws && !given->bias_count && given->mask.kind == LK_MASK_NONE) {
        moved.first_id = 0;
        moved.vocab_size = end - given->first_id;
    }
    row->rows = &moved;
    summarise(row, query, given->first_id - moved.first_id, out);
    row->rows = given;
    return LK_OK;
}

static lk_status check_seeds(lk_call *call, const lk_draw *draws) {
    if (call->samplers) return lk_refuse(call, -1, "shards take settings, not samplers");
    for (int64_t row = 0; draws && row < call->rows.count; row++)
        if (draws[row].use_uniform) return lk_refuse(call, row, "shards draw by seeds alone");
    return LK_OK;
}

static lk_status check_query(lk_call *call, const void *arguments) {
    const summaries *out = arguments;
    const lk_shard_query *query = out->query;
    if (!query || query->size != sizeof *query)
        return lk_refuse(call, -1, "query.size is not its sizeof");
    if (query->k < (query->draws != NULL) || query->k > LK_MAX_VOCABULARY)
        return lk_refuse(call, -1, "k must be in [0, %d], and above 0 for a draw",
                         LK_MAX_VOCABULARY);
    if (query->limits && !query->draws) return lk_refuse(call, -1, "limits need draws");
    if (check_seeds(call, query->draws) || (query->weigh && !query->draws && lk_check_warm(call)) ||
        (query->targets &&
         lk_check_targets_of_any_shard(call, query->targets, query->ignore_index)))
        return LK_BAD_ARGUMENT;
    return lk_check_pointer(call, out->table, "table");
}

lk_status lk_summarise(lk_call *call, const lk_shard_query *query, double *table) {
    static const lk_kernel kernel = {check_query, summarise_row, NULL};
    return lk_run(call, &kernel, &(summaries){query, table});
}

typedef struct final {
    const int64_t *ids;
    const lk_draw *draws;
    int64_t *columns;
} final;

static void mark_column(const lk_row *row, const void *out) {
    ((const final *)out)->columns[row->index] = -1;
}

static lk_status check_final(lk_call *call, const void *arguments) {
    const final *out = arguments;
    if (call->rows.first_id) return lk_refuse(call, -1, "first_id must be 0: ids name the tokens");
    if (lk_check_pointer(call, out->ids, "ids") || lk_check_pointer(call, out->draws, "draws") ||
        check_seeds(call, out->draws))
        return LK_BAD_ARGUMENT;
    return lk_check_pointer(call, out->columns, "columns");
}

static lk_status race_listed(lk_row *row, const void *arguments) {
    const final *out = arguments;
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_settings(&pool);
    lk_pool_list(&pool);
    const lk_draw *draw = &out->draws[row->index];
    const lk_noise noise = {draw->seed, draw->step, draw->sequence, LK_USE_TOKEN};
    const int64_t *ids = out->ids + row->index * row->rows->width;
    double lead = -INFINITY;
    for (size_t i = 0; i < pool.count; i++) {
        int32_t column = row->scratch.ids[i];
        double score = lk_score(row->scratch.y[i], pool.best, pool.temperature,
                                lk_exponential(&noise, (uint32_t)ids[column]));
        if (score > lead) {
            lead = score;
            out->columns[row->index] = column;
        }
    }
    return lead > -INFINITY ? LK_OK : LK_ROW_CHANGED;
}

lk_status lk_sample_listed(lk_call *call, const int64_t *ids, const lk_draw *draws,
                           int64_t *columns) {
    static const lk_kernel kernel = {check_final, race_listed, mark_column};
    return lk_run(call, &kernel, &(final){ids, draws, columns});
}
