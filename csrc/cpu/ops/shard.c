/* The operations on slices of the vocabulary. */
#include "common/float_mode.h"
#include "cpu/cuts.h"
#include "cpu/gumbel.h"
#include "cpu/mass.h"
#include "cpu/stages.h"
#include "ops.h"

static size_t row_size(int64_t k) {
    return sizeof(lk_shard_summary) + (size_t)k * sizeof(lk_shard_token);
}

static lk_shard_summary *summary_of(const double *table, int64_t k, int64_t row) {
    return (lk_shard_summary *)((uintptr_t)table + (size_t)row * row_size(k));
}

static lk_shard_token *list_of(lk_shard_summary *summary) {
    return (lk_shard_token *)(summary + 1);
}

static void clear(lk_shard_summary *summary, int64_t k, double temperature) {
    *summary = (lk_shard_summary){INFINITY, -INFINITY, temperature, 0, 0, -INFINITY};
    for (int64_t i = 0; i < k; i++) list_of(summary)[i] = LK_NO_TOKEN;
}

static bool list_best(lk_row *row, int64_t k, lk_shard_token *list) {
    if (!k) return true;
    lk_candidates candidates = lk_candidates_of(row);
    size_t count = lk_candidates_peek(&candidates, (size_t)k);
    for (size_t i = 0; i < count; i++) list[i] = lk_to_shard_token(row, row->scratch.ranked[i]);
    return count > 0;
}

static double exact_mass_before(lk_candidates candidates, lk_shard_token limit) {
    const lk_scratch *scratch = &candidates.row->scratch;
    lk_candidates_floor(&candidates, limit.y);
    lk_candidates_list(&candidates);
    for (size_t i = 0; i < candidates.count; i++)
        if (!lk_ranks_before_limit(candidates.row, (lk_token){scratch->y[i], scratch->ids[i], 0},
                                   limit))
            scratch->y[i] = -INFINITY;
    return lk_candidates_mass(&candidates).total;
}

/* In float32, if dense tokens rank against the limit by their keys and the error is small. */
static double mass_before(lk_candidates candidates, lk_shard_token limit) {
    const lk_row *row = candidates.row;
    const double x = row->cap > 0 ? limit.x : limit.y;
    const float key = lk_narrow(x);
    lk_curve curve;
    if (!row->exact_keys || key != x || key < row->least_key || lk_capped(x, row->cap) != limit.y ||
        !lk_fit_curve(row, candidates.temperature, &curve))
        return exact_mass_before(candidates, limit);
    const int32_t last = (int32_t)limit.id;
    lk_estimate dense = lk_estimate_dense(
        row, &curve, &(lk_mass_query){key, INFINITY, lk_next_key(key), key, last >> 6, false});
    double before = dense.mass.sure;
    for (int32_t id = last & -LK_BLOCK; id < last; id++)
        if (lk_row_is_dense(row, id) && lk_row_x(row, id) == x)
            before += exp(lk_log_weight(limit.y, row->best, candidates.temperature));
    lk_weigh_sparse(row, candidates.temperature);
    const lk_scratch *scratch = &row->scratch;
    for (size_t i = 0; i < row->sparse_count; i++)
        if (lk_ranks_before_limit(row, (lk_token){scratch->sparse_y[i], scratch->sparse_ids[i], 0},
                                  limit))
            before += scratch->sparse_weights[i];
    return dense.error <= 2e-5 * before ? before : exact_mass_before(candidates, limit);
}

static void weigh(const lk_row *row, bool exactly, lk_shard_summary *out) {
    out->mass =
        exactly ? lk_exact_total(row, out->temperature) : lk_reported_total(row, out->temperature);
}

static bool list_candidates(lk_row *row, const lk_shard_query *query, lk_shard_summary *out) {
    const lk_settings *settings = row->settings;
    int64_t k = settings->temperature == 0 ? 1 : settings->top_k;
    if (k > 0) return list_best(row, k < query->k ? k : query->k, list_of(out));

    lk_candidates candidates = lk_candidates_of(row);
    if (settings->temperature_last) out->temperature = 1;
    candidates.temperature = out->temperature;
    if (query->weigh && settings->top_p < 1) weigh(row, query->exactly, out);
    lk_shard_token limit = query->limits ? query->limits[row->index] : LK_NO_TOKEN;
    if (query->limits) {
        lk_token best = lk_row_best(row);
        if (best.id < 0 || !lk_ranks_before_limit(row, best, limit)) return best.id >= 0;
        out->mass_before = (query->exactly ? exact_mass_before : mass_before)(candidates, limit);
        lk_candidates_floor(&candidates, limit.y);
    }
    /* The whole row's best is no less than the shard's, so this cuts none of its survivors. */
    if (settings->min_p > 0) lk_cut_min_p(&candidates, settings->min_p, 1);
    candidates.temperature = settings->temperature;
    const lk_draw *draw = &query->draws[row->index];
    lk_token winner = lk_gumbel_max_before(
        candidates, &(lk_noise){draw->seed, draw->step, draw->sequence, LK_USE_TOKEN}, limit);
    if (winner.id >= 0) *list_of(out) = lk_to_shard_token(row, winner);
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
    int32_t bad_token = lk_row_bad_token(row, status);
    out->fault = bad_token < 0
                     ? 2.0 * LK_MAX_VOCABULARY
                     : (double)(bad_token + shift + (status != LK_ROW_NAN) * LK_MAX_VOCABULARY);
}

lk_status lk_summarise_row(lk_row *row, const lk_request *request) {
    const lk_shard_query *query = request->query;
    lk_shard_summary *out = summary_of(request->table, query->k, row->index);
    clear(out, query->k, row->settings->temperature > 0 ? row->settings->temperature : 1);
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

/* Keeps the best k of both lists. It fills from the back, so it needs no other memory. */
static void merge_lists(lk_shard_token *into, int64_t k, const lk_shard_token *from,
                        int64_t count) {
    int64_t kept = 0, taken = 0;
    while (kept + taken < k && taken < count)
        ++*(lk_shard_token_before(from[taken], into[kept]) ? &taken : &kept);
    for (kept = k - taken; taken;) {
        int64_t place = kept + taken - 1;
        bool last_is_kept = kept && !lk_shard_token_before(into[kept - 1], from[taken - 1]);
        into[place] = last_is_kept ? into[--kept] : from[--taken];
    }
}

static void add_summary(lk_shard_summary *whole, const lk_shard_summary *part) {
    whole->fault = lk_lesser(whole->fault, part->fault);
    whole->target = lk_greater(whole->target, part->target);
    if (part->best == -INFINITY) return;
    double best = lk_greater(whole->best, part->best), temperature = part->temperature;
    double own = exp(lk_log_weight(whole->best, best, temperature));
    double other = exp(lk_log_weight(part->best, best, temperature));
    whole->best = best;
    whole->temperature = temperature;
    whole->mass = whole->mass * own + part->mass * other;
    whole->mass_before = whole->mass_before * own + part->mass_before * other;
}

lk_status lk_combine(const lk_shard_table *parts, size_t part_count, int64_t rows, int64_t k,
                     double *table) {
    if (k < 0 || (rows > 0 && (!table || (part_count && !parts)))) return LK_BAD_ARGUMENT;
    for (size_t i = 0; rows > 0 && i < part_count; i++)
        if (!parts[i].table || parts[i].k < 0) return LK_BAD_ARGUMENT;
    lk_float_mode mode = lk_enter_float_mode();
    for (int64_t row = 0; row < rows; row++) {
        lk_shard_summary *whole = summary_of(table, k, row);
        clear(whole, k, 1);
        for (size_t i = 0; i < part_count; i++) {
            lk_shard_summary *part = summary_of(parts[i].table, parts[i].k, row);
            add_summary(whole, part);
            merge_lists(list_of(whole), k, list_of(part), parts[i].k);
        }
    }
    lk_leave_float_mode(mode);
    return LK_OK;
}

lk_status lk_sample_listed_row(lk_row *row, const lk_request *request) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_candidates candidates = lk_candidates_of(row);
    lk_apply_settings(&candidates);
    lk_candidates_list(&candidates);
    const lk_draw *draw = &request->draws[row->index];
    const lk_noise noise = {draw->seed, draw->step, draw->sequence, LK_USE_TOKEN};
    const int64_t *ids = request->targets + row->index * row->rows->width;
    double lead = -INFINITY;
    for (size_t i = 0; i < candidates.count; i++) {
        int32_t column = row->scratch.ids[i];
        double score = lk_score(row->scratch.y[i], candidates.best, candidates.temperature,
                                lk_exponential(&noise, (uint32_t)ids[column]));
        if (score > lead) {
            lead = score;
            request->results.tokens[row->index] = column;
        }
    }
    return lead > -INFINITY ? LK_OK : LK_ROW_CHANGED;
}
