/* Verifying speculative drafts. */
#include "cpu/gumbel.h"
#include "cpu/mass.h"
#include "cpu/step.h"
#include "ops.h"
#include "sampler/sampler.h"

/* Where a row stands among the drafts. */
typedef struct place {
    int64_t position, draft_row;
    int64_t token; /* the draft's; -1 past its end */
} place;

static place place_of(const lk_drafts *drafts, int64_t row) {
    int64_t position = row % (drafts->length + 1), draft_row = row - row / (drafts->length + 1);
    return (place){position, draft_row, position < drafts->length ? drafts->tokens[draft_row] : -1};
}

/* The distribution q that a draft token came from. With no row, that token had all of it. */
typedef struct proposal {
    lk_row row;
    lk_rows rows;
    lk_member member;
    lk_settings settings;
    double total;
} proposal;

/* Its scan borrows the scratch; afterwards only single logits are read. */
static lk_status read_proposal(const lk_row *target, const lk_buffer *logits, int64_t index,
                               proposal *q) {
    q->settings = lk_default_settings();
    q->rows = lk_call_on(logits, index + 1, target->rows->width).rows;
    q->row = (lk_row){.vector = target->vector,
                      .rows = &q->rows,
                      .settings = &q->settings,
                      .index = index,
                      .scratch = target->scratch};
    q->row.scratch.members = &q->member;
    lk_row_open_buffer(&q->row, 0);
    if (lk_row_scan(&q->row) != LK_OK) return LK_ROW_CHANGED;
    q->total = lk_exact_total(&q->row, 1);
    return LK_OK;
}

static lk_token listed_token(const lk_candidates *candidates, int32_t id) {
    const lk_scratch *scratch = &candidates->row->scratch;
    for (size_t i = 0; i < candidates->count; i++)
        if (scratch->ids[i] == id) return (lk_token){scratch->y[i], id, (int32_t)i};
    return (lk_token){-INFINITY, id, -1};
}

/* Draws from max(p - q, 0). The list keeps its place, and is as it was afterwards. */
static int32_t draw_residual(lk_candidates candidates, const proposal *q, int32_t rejected,
                             const lk_noise *noise) {
    lk_scratch *scratch = &candidates.row->scratch;
    double *y = scratch->y, *residual = (double *)scratch->ranked,
           total = lk_candidates_mass(&candidates).total;
    if (q) {
        for (size_t i = 0; i < candidates.count; i++)
            residual[i] = lk_row_x(&q->row, scratch->ids[i]);
        candidates.row->vector->weigh(residual, candidates.count,
                                      (lk_weighing){q->row.best, 1, -INFINITY}, residual);
    }
    for (size_t i = 0; i < candidates.count; i++) {
        double proposed = q ? residual[i] / q->total : scratch->ids[i] == rejected;
        double left = scratch->weights[i] / total - proposed;
        residual[i] = left > 0 ? log(left) : -INFINITY;
    }
    lk_candidates rest = candidates;
    scratch->y = residual;
    rest.temperature = 1;
    lk_candidates_find_best(&rest);
    int32_t id = lk_gumbel_max(rest, noise).id;
    scratch->y = y;
    return id >= 0 ? id : lk_gumbel_max(candidates, noise).id; /* p is q but for rounding */
}

static lk_token by_ratio(lk_candidates *candidates, const proposal *q, int32_t id) {
    const lk_sampler *sampler = candidates->row->sampler;
    if (!lk_candidates_is_whole(candidates)) lk_candidates_list(candidates);
    lk_token token = candidates->listed ? listed_token(candidates, id)
                                        : (lk_token){lk_row_y(candidates->row, id), id, 0};
    double p = exp(lk_log_weight(token.y, candidates->best, candidates->temperature)) /
               lk_candidates_total(candidates);
    double proposed = q ? exp(lk_row_x(&q->row, id) - q->row.best) / q->total : 1;
    lk_noise test = lk_sampler_noise(sampler, LK_USE_RATIO),
             redraw = lk_sampler_noise(sampler, LK_USE_RESIDUAL);
    if (lk_uniform(&test) * proposed < p) return token;
    lk_candidates_list(candidates);
    return listed_token(candidates, draw_residual(*candidates, q, id, &redraw));
}

static bool is_end(const lk_plan *plan, int64_t token) {
    for (size_t i = 0; i < plan->end_tokens.count; i++)
        if (plan->end_tokens.items[i] == token) return true;
    return false;
}

lk_status lk_verify_row(lk_row *row, const lk_request *request) {
    const lk_drafts *drafts = request->drafts;
    int64_t *tokens = request->results.tokens;
    place at = place_of(drafts, row->index);
    tokens[row->index] = -1;
    if (at.position) {
        int64_t last = tokens[row->index - 1];
        if (last < 0 || last != place_of(drafts, row->index - 1).token ||
            is_end(row->sampler->plan, last))
            return LK_OK;
    }
    proposal q;
    bool has_q = drafts->logits && at.token >= 0;
    lk_step step;
    lk_status status = has_q ? read_proposal(row, drafts->logits, at.draft_row, &q) : LK_OK;
    lk_noise noise = lk_sampler_noise(row->sampler, drafts->by_ratio ? LK_USE_BONUS : LK_USE_TOKEN);
    const bool tests_ratio = drafts->by_ratio && at.token >= 0;
    if (status == LK_OK) status = lk_begin_step(row, tests_ratio ? NULL : &noise, &step);
    if (status != LK_OK) return status;
    lk_token token = tests_ratio ? by_ratio(&step.candidates, has_q ? &q : NULL, (int32_t)at.token)
                                 : lk_gumbel_max(step.candidates, &noise);
    if (token.id < 0) return LK_ROW_CHANGED;
    lk_sampler_record(row->sampler, (uint32_t)token.id, lk_mu_after(&step, token));
    tokens[row->index] = token.id;
    return LK_OK;
}
