#include "check.h"

#include <inttypes.h>
#include <math.h>

#include "common/backend.h"
#include "contract/layout.h"
#include "sampler/sampler.h"

static int64_t full_width_of(const lk_rows *rows) {
    return rows->full_width ? rows->full_width : rows->first_id + rows->width;
}

static bool within(int64_t value, int64_t least, int64_t most) {
    return value >= least && value <= most;
}

bool lk_shape_is_valid(const lk_rows *rows) {
    return rows->size == sizeof *rows && within(rows->count, 0, INT64_MAX / 2) &&
           within(rows->buffer_count, 1, LK_MAX_BUFFERS) &&
           within(rows->width, 1, LK_MAX_VOCABULARY) &&
           within(rows->first_id, 0, LK_MAX_VOCABULARY) &&
           within(full_width_of(rows), rows->first_id + rows->width, LK_MAX_VOCABULARY) &&
           within(rows->vocab_size, 0, full_width_of(rows));
}

static lk_status check_pointer(lk_call *call, const void *pointer, const char *name) {
    return pointer || !call->rows.count ? LK_OK : lk_refuse(call, -1, "%s is NULL", name);
}

static lk_status check_buffers(lk_call *call) {
    const lk_rows *rows = &call->rows;
    if (rows->size != sizeof *rows) return lk_refuse(call, -1, "rows.size is not its sizeof");
    if (!lk_shape_is_valid(rows))
        return lk_refuse(call, -1,
                         "logits must have 1 to %d tokens a row and 1 to %d buffers, got %" PRId64
                         " rows of %" PRId64 " from id %" PRId64 " in %" PRId64,
                         LK_MAX_VOCABULARY, LK_MAX_BUFFERS, rows->count, rows->width,
                         rows->first_id, rows->buffer_count);
    if (!rows->buffers) return lk_refuse(call, -1, "buffers is NULL");
    if (!(rows->plausibility >= 0 && rows->plausibility <= 1))
        return lk_refuse(call, -1, "plausibility must be in [0, 1], got %g", rows->plausibility);
    bool any_weight = false;
    for (int64_t i = 0; i < rows->buffer_count; i++) {
        const lk_buffer *buffer = &rows->buffers[i];
        if (!isfinite(buffer->weight))
            return lk_refuse(call, -1, "weights must be finite, got %g", buffer->weight);
        if (buffer->weight == 0 && (i || rows->plausibility == 0)) continue;
        any_weight |= buffer->weight != 0;
        if ((unsigned)buffer->dtype > LK_FLOAT64) return lk_refuse(call, -1, "dtype is unknown");
        if (check_pointer(call, buffer->layout.data, "a buffer's data")) return LK_BAD_ARGUMENT;
    }
    return any_weight ? LK_OK : lk_refuse(call, -1, "weights must not all be 0");
}

static lk_status check_mask(lk_call *call, const lk_mask *mask, int64_t vocab_size) {
    if (mask->kind == LK_MASK_NONE) return LK_OK;
    int64_t width = full_width_of(&call->rows), words = (width + 31) / 32;
    if (mask->kind != LK_MASK_BITS && mask->kind != LK_MASK_BYTES)
        return lk_refuse(call, -1, "mask.kind is unknown");
    if (mask->kind == LK_MASK_BITS && !within(mask->length, 1, words))
        return lk_refuse(call, -1,
                         "a mask of 32-bit integers is a bitmask and must have 1 to %" PRId64
                         " words a row, got %" PRId64 "; pass booleans for a flag per token",
                         words, mask->length);
    if (mask->kind == LK_MASK_BYTES && mask->length != width && mask->length != vocab_size)
        return lk_refuse(call, -1,
                         "a boolean mask must be as long as the row (%" PRId64
                         ") or vocab_size, got %" PRId64,
                         width, mask->length);
    return check_pointer(call, mask->layout.data, "the mask's data");
}

static int64_t settings_in(const lk_call *call) {
    return call->samplers ? call->rows.count : call->settings_count;
}

static int64_t row_to_blame(const lk_call *call, int64_t row) {
    return settings_in(call) > 1 ? row : -1;
}

/* Whether a row's settings or sampler fit the rows. Raises `vocab_size` to the row's own. */
static lk_status check_fit(lk_call *call, int64_t row, int64_t *vocab_size) {
    if (call->samplers && !call->samplers[row]) return lk_refuse(call, row, "the sampler is NULL");
    const lk_settings *settings = lk_settings_of(call, row);
    int64_t width = full_width_of(&call->rows), blamed = row_to_blame(call, row);
    if (!call->samplers && lk_check_settings(settings, call->error)) {
        call->error_row = blamed;
        return LK_BAD_ARGUMENT;
    }
    if (settings->vocab_size > width)
        return lk_refuse(call, blamed, "vocab_size must be in [1, %" PRId64 "], got %" PRId64,
                         width, settings->vocab_size);
    int64_t end = lk_end_of_tokens(&call->rows, settings, width);
    if (end > *vocab_size) *vocab_size = end;
    if (!call->samplers) return LK_OK;
    const lk_plan *plan = call->samplers[row]->plan;
    if (plan->greatest_id >= width)
        return lk_refuse(call, blamed, "%s ids must be in [0, %" PRId64 "), got %" PRId64,
                         plan->greatest_id_setting, width, plan->greatest_id);
    return call->adjusted ? LK_OK : check_mask(call, &plan->config.mask, end);
}

lk_status lk_sampler_check(const lk_sampler *sampler, int64_t width, int64_t vocab_size,
                           char error[LK_ERROR_SIZE]) {
    if (!error) return LK_BAD_ARGUMENT;
    lk_call call = lk_call_on(NULL, 1, width);
    call.rows.vocab_size = vocab_size;
    call.samplers = (lk_sampler *const *)&sampler;
    lk_status status = lk_shape_is_valid(&call.rows)
                           ? check_fit(&call, 0, &vocab_size)
                           : lk_refuse(&call, -1, "width or vocab_size is out of range");
    strcpy(error, call.error);
    return status;
}

static lk_status check_call(lk_call *call) {
    const lk_rows *rows = &call->rows;
    if (rows->device != LK_CPU && (rows->device != LK_CUDA || !call->launch))
        return lk_refuse(call, -1, "device must be LK_CPU, or LK_CUDA with a launch context");
    if (check_buffers(call)) return LK_BAD_ARGUMENT;
    if (!call->samplers &&
        (!call->settings || (call->settings_count != 1 && call->settings_count != rows->count)))
        return lk_refuse(call, -1, "settings must be one for all rows, or one per row");
    int64_t vocab_size = 0;
    for (int64_t row = 0; row < settings_in(call); row++)
        if (check_fit(call, row, &vocab_size)) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; rows->bias_starts && row < rows->count; row++)
        if (rows->bias_starts[row] < 0 ||
            !within(rows->bias_starts[row + 1], rows->bias_starts[row], rows->bias_count))
            return lk_refuse(call, row, "bias_starts must rise from 0 to at most bias_count");
    if (check_mask(call, &rows->mask, vocab_size)) return LK_BAD_ARGUMENT;
    return lk_check_biases(rows->biases, rows->bias_count, full_width_of(rows), call->error);
}

static lk_status check_floats(lk_call *call, const lk_dtype *dtype) {
    if (dtype && (*dtype == LK_FLOAT32 || *dtype == LK_FLOAT64)) return LK_OK;
    return lk_refuse(call, -1, "out must be float32 or float64");
}

static lk_status check_top(lk_call *call, int64_t k, const int64_t *ids) {
    if (!within(k, 0, call->rows.width))
        return lk_refuse(call, -1, "k must be in [0, %" PRId64 "], got %" PRId64, call->rows.width,
                         k);
    return k ? check_pointer(call, ids, "ids") : LK_OK;
}

static lk_status check_reports(lk_call *call, const lk_request *request) {
    for (int64_t row = 0; request->reports && row < call->rows.count; row++) {
        const lk_report *report = lk_wanted_report(request, row);
        if (report && check_top(call, report->k, report->ids)) return LK_BAD_ARGUMENT;
    }
    return LK_OK;
}

/* The kernel checks those that lie on a device. */
static lk_status check_targets_in(lk_call *call, const int64_t *targets,
                                  const int64_t *ignore_index, int64_t first, int64_t width) {
    const lk_rows *rows = &call->rows;
    if (lk_has_column(call, LK_COLUMN_target)) return LK_OK;
    if (check_pointer(call, targets, "targets")) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < rows->count; row++) {
        int64_t end = lk_end_of_tokens(rows, lk_settings_of(call, row), first + width);
        if (within(targets[row], first, end - 1) || (ignore_index && targets[row] == *ignore_index))
            continue;
        return lk_refuse(call, row, "targets must be in [%" PRId64 ", %" PRId64 ")%s, got %" PRId64,
                         first, end, ignore_index ? " or ignore_index" : "", targets[row]);
    }
    return LK_OK;
}

static lk_status check_targets(lk_call *call, const int64_t *targets, const int64_t *ignore_index) {
    return check_targets_in(call, targets, ignore_index, call->rows.first_id, call->rows.width);
}

static lk_status check_uniform(lk_call *call, int64_t row, double uniform) {
    if (uniform >= 0 && uniform < 1) return LK_OK;
    return lk_refuse(call, row, "draw must be in [0, 1), got %g", uniform);
}

static lk_status check_draws(lk_call *call, const lk_draw *draws) {
    if (check_pointer(call, draws, "draws")) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < call->rows.count; row++)
        if (draws[row].use_uniform && check_uniform(call, row, draws[row].uniform))
            return LK_BAD_ARGUMENT;
    return LK_OK;
}

static lk_status check_positive_temperature(lk_call *call) {
    for (int64_t row = 0; row < settings_in(call); row++)
        if (lk_settings_of(call, row)->temperature == 0)
            return lk_refuse(call, row_to_blame(call, row),
                             "temperature must be finite and > 0 here, got 0");
    return LK_OK;
}

static lk_status check_mixture(lk_call *call) {
    if (call->rows.plausibility > 0)
        return lk_refuse(call, -1, "plausibility does not apply to a merge of probabilities");
    for (int64_t i = 0; i < call->rows.buffer_count; i++)
        if (call->rows.buffers[i].weight < 0)
            return lk_refuse(call, -1, "weights must be >= 0 to merge probabilities, got %g",
                             call->rows.buffers[i].weight);
    return LK_OK;
}

static lk_status check_beams(lk_call *call, const double *scores, int64_t k) {
    if (!within(k, 1, LK_MAX_VOCABULARY))
        return lk_refuse(call, -1, "k must be in [1, %d], got %" PRId64, LK_MAX_VOCABULARY, k);
    if (check_pointer(call, scores, "scores")) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < call->rows.count; row++)
        if (!isfinite(scores[row]))
            return lk_refuse(call, row, "a beam's score must be finite, got %g", scores[row]);
    return LK_OK;
}

static lk_status check_draft_tokens(lk_call *call, const int64_t *tokens, int64_t length) {
    if (lk_has_column(call, LK_COLUMN_target)) return LK_OK;
    if (length && check_pointer(call, tokens, "the draft tokens")) return LK_BAD_ARGUMENT;
    for (int64_t i = 0; i < call->rows.count / (length + 1) * length; i++) {
        if (!within(tokens[i], -1, call->rows.width - 1))
            return lk_refuse(call, i + i / length,
                             "draft tokens must be in [0, %" PRId64 ") or -1, got %" PRId64,
                             call->rows.width, tokens[i]);
        if (tokens[i] >= 0 && i % length && tokens[i - 1] < 0)
            return lk_refuse(call, i + i / length, "-1 ends a draft, but a token follows it");
    }
    return LK_OK;
}

/* The kernel checks logits that lie on a device. */
static lk_status check_draft_logits(lk_call *call, const lk_drafts *drafts) {
    const lk_buffer *logits = drafts->logits;
    if (!drafts->by_ratio || (unsigned)logits->dtype > LK_FLOAT64 ||
        (!logits->layout.data && call->rows.count))
        return lk_refuse(call, -1, "draft_logits must be a buffer, and is for the ratio rule only");
    if (call->rows.device != LK_CPU) return LK_OK;
    for (int64_t i = 0; i < call->rows.count / (drafts->length + 1) * drafts->length; i++) {
        int64_t token = drafts->tokens[i];
        if (token >= 0 && !isfinite(lk_widen(logits->dtype, lk_row_start(&logits->layout, i) +
                                                                token * logits->token_stride)))
            return lk_refuse(call, i + i / drafts->length,
                             "draft token %" PRId64
                             " was not drawn from draft_logits: its logit there is not finite",
                             token);
    }
    return LK_OK;
}

static lk_status check_drafts(lk_call *call, const lk_drafts *drafts) {
    if (!drafts || drafts->size != sizeof *drafts || !within(drafts->length, 0, LK_MAX_HISTORY - 1))
        return lk_refuse(call, -1, "drafts.size or drafts.length is wrong");
    int64_t positions = drafts->length + 1;
    if (check_draft_tokens(call, drafts->tokens, drafts->length)) return LK_BAD_ARGUMENT;
    if (call->rows.count % positions || call->rows.first_id)
        return lk_refuse(call, -1, "logits must have %" PRId64 " whole rows a sequence", positions);
    for (int64_t row = 0; call->samplers && row < call->rows.count; row++)
        if (call->samplers[row] != call->samplers[row - row % positions])
            return lk_refuse(call, row, "the rows of a sequence must have one sampler");
    return drafts->logits ? check_draft_logits(call, drafts) : LK_OK;
}

static lk_status check_shard_draws(lk_call *call, const lk_draw *draws) {
    if (call->samplers) return lk_refuse(call, -1, "shards take settings, not samplers");
    for (int64_t row = 0; draws && row < call->rows.count; row++)
        if (draws[row].use_uniform) return lk_refuse(call, row, "shards draw by seeds alone");
    return LK_OK;
}

static lk_status check_query(lk_call *call, const lk_shard_query *query) {
    if (!query || query->size != sizeof *query)
        return lk_refuse(call, -1, "query.size is not its sizeof");
    if (!within(query->k, query->draws != NULL, LK_MAX_VOCABULARY))
        return lk_refuse(call, -1, "k must be in [0, %d], and above 0 for a draw",
                         LK_MAX_VOCABULARY);
    if (query->limits && !query->draws) return lk_refuse(call, -1, "limits need draws");
    for (int64_t row = 0; query->limits && row < call->rows.count; row++)
        if (!(query->limits[row].id < LK_MAX_VOCABULARY) || isnan(query->limits[row].y))
            return lk_refuse(call, row, "the limit must be a token");
    if (check_shard_draws(call, query->draws) ||
        (query->weigh && !query->draws && check_positive_temperature(call)))
        return LK_BAD_ARGUMENT;
    if (!query->targets) return LK_OK;
    return check_targets_in(call, query->targets, &query->ignore_index, 0,
                            full_width_of(&call->rows));
}

static lk_status check_samplers(lk_call *call) {
    return lk_has_slots(call) ? LK_OK : check_pointer(call, call->samplers, "samplers");
}

/* True if an argument of the request is bad. */
static bool refuses(lk_call *call, const lk_request *request) {
    const lk_results *out = &request->results;
    switch (request->operation) {
    case LK_OP_SAMPLE:
        return check_draws(call, request->draws) || check_pointer(call, out->tokens, "tokens");
    case LK_OP_ARGMAX: return check_pointer(call, out->tokens, "tokens");
    case LK_OP_TOP_K:
    case LK_OP_TOP_LOGPROBS:
        return check_top(call, out->k, out->top_ids) || check_floats(call, &out->top_dtype);
    case LK_OP_LOGSUMEXP:
    case LK_OP_ENTROPY: return check_pointer(call, out->numbers, "values");
    case LK_OP_NLL:
        return check_targets(call, request->targets, &request->ignore_index) ||
               check_pointer(call, out->numbers, "values");
    case LK_OP_REPORT:
        if (check_targets(call, request->targets, NULL)) return true;
        if (request->reports) return check_reports(call, request);
        return check_pointer(call, out->numbers, "reports") ||
               check_pointer(call, out->ranks, "ranks") || check_top(call, out->k, out->top_ids);
    case LK_OP_ADJUST:
    case LK_OP_FILTER:
    case LK_OP_LOG_SOFTMAX:
    case LK_OP_MERGE_PROBS:
        return (request->operation == LK_OP_MERGE_PROBS && check_mixture(call)) ||
               check_floats(call, request->output ? &request->output->dtype : NULL);
    case LK_OP_BEAM:
        return check_beams(call, request->scores, out->k) ||
               check_pointer(call, request->extensions, "extensions");
    case LK_OP_SUMMARISE:
        return check_query(call, request->query) || check_pointer(call, request->table, "table");
    case LK_OP_SAMPLE_LISTED:
        if (call->rows.first_id)
            return lk_refuse(call, -1, "first_id must be 0: ids name the tokens");
        return check_pointer(call, request->targets, "ids") ||
               check_pointer(call, request->draws, "draws") ||
               check_shard_draws(call, request->draws) ||
               check_pointer(call, out->tokens, "columns");
    case LK_OP_VERIFY:
        return check_samplers(call) || check_pointer(call, out->tokens, "tokens") ||
               check_drafts(call, request->drafts);
    case LK_OP_SAMPLER_SAMPLE:
    case LK_OP_COUNT_SURVIVORS:
        for (int64_t row = 0; request->uniforms && row < call->rows.count; row++)
            if (check_uniform(call, row, request->uniforms[row])) return true;
        return check_samplers(call) || check_pointer(call, out->tokens, "the output") ||
               check_reports(call, request);
    }
    return true;
}

/* Makes room in the row's sampler for this many tokens, and refuses one that an earlier row had. */
static lk_status make_room(lk_call *call, int64_t row, size_t count) {
    lk_sampler *sampler = call->samplers[row];
    int64_t last = sampler->last_row;
    if (last < row && call->samplers[last] == sampler)
        return lk_refuse(call, row, "samplers must differ, but this one has row %" PRId64 " too",
                         last);
    sampler->last_row = row;
    lk_status status = lk_sampler_reserve(sampler, count);
    if (status == LK_NO_MEMORY) lk_refuse(call, row, LK_NO_MEMORY_ERROR);
    if (status == LK_BAD_ARGUMENT)
        lk_refuse(call, row, "the history is full: it holds at most %d tokens", LK_MAX_HISTORY);
    return status;
}

lk_status lk_check_request(lk_call *call, const lk_request *request) {
    lk_operation operation = request->operation;
    if (check_call(call) ||
        (lk_gives_probabilities(operation) && check_positive_temperature(call)) ||
        refuses(call, request))
        return LK_BAD_ARGUMENT;
    if (call->rows.device != LK_CPU) return LK_OK;
    if (operation != LK_OP_SAMPLER_SAMPLE && operation != LK_OP_VERIFY) return LK_OK;
    lk_status status = LK_OK;
    int64_t positions = lk_rows_per_sequence(request);
    for (int64_t row = 0; status == LK_OK && row < call->rows.count; row += positions)
        status = make_room(call, row, (size_t)positions);
    return status;
}
