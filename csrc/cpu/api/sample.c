/* The kernels that give one token a row. */
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/cuts.h"
#include "cpu/race.h"

typedef struct choice {
    const lk_draw *draws;
    int64_t *tokens;
} choice;

static lk_status give(const lk_row *row, const choice *out, int32_t token) {
    out->tokens[row->index] = token;
    return token < 0 ? LK_ROW_CHANGED : LK_OK;
}

static void mark(const lk_row *row, const void *out) { give(row, out, -1); }

static lk_status check_tokens(lk_call *call, const void *arguments) {
    return lk_check_pointer(call, ((const choice *)arguments)->tokens, "tokens");
}

static lk_status check_draws(lk_call *call, const void *arguments) {
    const lk_draw *draws = ((const choice *)arguments)->draws;
    if (lk_check_pointer(call, draws, "draws")) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < call->rows.count; row++)
        if (draws[row].use_uniform && lk_check_uniform(call, row, draws[row].uniform))
            return LK_BAD_ARGUMENT;
    return check_tokens(call, arguments);
}

static lk_status sample_row(lk_row *row, const void *arguments) {
    const choice *out = arguments;
    const lk_draw *draw = &out->draws[row->index];
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_cuts(&pool);
    if (draw->use_uniform) return give(row, out, lk_pool_quantile(pool, draw->uniform).id);
    lk_noise noise = {draw->seed, draw->step, draw->sequence, LK_USE_TOKEN};
    return give(row, out, lk_race(pool, &noise).id);
}

static lk_status argmax_row(lk_row *row, const void *out) {
    lk_status status = lk_row_read(row);
    return status != LK_OK ? status : give(row, out, lk_row_best(row).id);
}

lk_status lk_sample(lk_call *call, const lk_draw *draws, int64_t *tokens) {
    static const lk_kernel kernel = {check_draws, sample_row, mark};
    return lk_run(call, &kernel, &(choice){draws, tokens});
}

lk_status lk_argmax(lk_call *call, int64_t *tokens) {
    static const lk_kernel kernel = {check_tokens, argmax_row, mark};
    return lk_run(call, &kernel, &(choice){NULL, tokens});
}
