/* The entry points that read logits. Each checks its request, and runs it on the rows' device. */
#include "check.h"
#include "common/backend.h"
#include "common/float_mode.h"
#include "cpu/batch.h"

static lk_status dispatch(lk_call *call, const lk_request *request) {
    if (!call || call->size != sizeof *call) return LK_BAD_ARGUMENT;
    call->error_row = -1;
    call->error[0] = '\0';
    lk_float_mode mode = lk_enter_float_mode();
    lk_status status = lk_check_request(call, request);
    if (status == LK_OK)
        status = call->rows.device == LK_CPU ? lk_cpu_run(call, request)
                                             : call->launch->backend->run(call, request);
    lk_leave_float_mode(mode);
    return status;
}

#define RUN(call, op, ...) dispatch(call, &(lk_request){.operation = LK_OP_##op, __VA_ARGS__})

size_t lk_scratch_size(const lk_rows *rows) {
    return rows && lk_shape_is_valid(rows) && rows->device != LK_CUDA ? lk_cpu_scratch_size(rows)
                                                                      : 0;
}

lk_status lk_sample(lk_call *call, const lk_draw *draws, int64_t *tokens) {
    return RUN(call, SAMPLE, .draws = draws, .results.tokens = tokens);
}

lk_status lk_argmax(lk_call *call, int64_t *tokens) {
    return RUN(call, ARGMAX, .results.tokens = tokens);
}

lk_status lk_top_tokens(lk_call *call, int64_t k, int32_t as_logprobs, int64_t *ids, void *values,
                        lk_dtype dtype) {
    lk_results top = {.k = k, .top_ids = ids, .top_values = values, .top_dtype = dtype};
    return as_logprobs ? RUN(call, TOP_LOGPROBS, .results = top) : RUN(call, TOP_K, .results = top);
}

lk_status lk_top_k(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_top_tokens(call, k, false, ids, values, LK_FLOAT64);
}

lk_status lk_top_logprobs(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_top_tokens(call, k, true, ids, values, LK_FLOAT64);
}

lk_status lk_logsumexp(lk_call *call, double *values) {
    return RUN(call, LOGSUMEXP, .results.numbers = values);
}

lk_status lk_entropy(lk_call *call, double *values) {
    return RUN(call, ENTROPY, .results.numbers = values);
}

lk_status lk_nll(lk_call *call, const int64_t *targets, int64_t ignore_index, double *values) {
    return RUN(call, NLL, .targets = targets, .ignore_index = ignore_index,
               .results.numbers = values);
}

lk_status lk_report_tokens(lk_call *call, const int64_t *targets, lk_report *reports) {
    return RUN(call, REPORT, .targets = targets, .reports = reports);
}

lk_status lk_report_arrays(lk_call *call, const int64_t *targets, double *logprobs, int64_t *ranks,
                           int64_t k, int64_t *ids, double *values) {
    return RUN(call, REPORT, .targets = targets,
               .results = {NULL, logprobs, ranks, k, ids, values, LK_FLOAT64});
}

lk_status lk_adjust(lk_call *call, const lk_output *out) {
    return RUN(call, ADJUST, .output = out);
}

lk_status lk_filter_logits(lk_call *call, const lk_output *out) {
    return RUN(call, FILTER, .output = out);
}

lk_status lk_log_softmax(lk_call *call, const lk_output *out) {
    return RUN(call, LOG_SOFTMAX, .output = out);
}

lk_status lk_merge_probs(lk_call *call, const lk_output *out) {
    return RUN(call, MERGE_PROBS, .output = out);
}

lk_status lk_summarise(lk_call *call, const lk_shard_query *query, double *table) {
    return RUN(call, SUMMARISE, .query = query, .table = table);
}

lk_status lk_sample_listed(lk_call *call, const int64_t *ids, const lk_draw *draws,
                           int64_t *columns) {
    return RUN(call, SAMPLE_LISTED, .targets = ids, .draws = draws, .results.tokens = columns);
}

lk_status lk_verify(lk_call *call, const lk_drafts *drafts, int64_t *tokens) {
    return RUN(call, VERIFY, .drafts = drafts, .results.tokens = tokens);
}

lk_status lk_beam_step(lk_call *call, const double *scores, int64_t k, lk_extension *extensions) {
    return RUN(call, BEAM, .scores = scores, .results.k = k, .extensions = extensions);
}

lk_status lk_sampler_sample(lk_call *call, const double *uniforms, int64_t *tokens,
                            lk_report *reports) {
    return RUN(call, SAMPLER_SAMPLE, .uniforms = uniforms, .reports = reports,
               .results.tokens = tokens);
}

lk_status lk_sampler_count_leaders(lk_call *call, int64_t *counts) {
    return RUN(call, COUNT_SURVIVORS, .results.tokens = counts);
}

lk_status lk_sampler_next(lk_sampler *sampler, const float *logits, int64_t width, int64_t *token) {
    if (!sampler) return LK_BAD_ARGUMENT;
    if (token) *token = -1;
    lk_buffer buffer = lk_float_buffer(logits, width);
    lk_call call = lk_call_on(&buffer, 1, width);
    size_t size = lk_scratch_size(&call.rows);
    if (size > sampler->scratch_size) {
        free(sampler->scratch);
        sampler->scratch = malloc(size);
        sampler->scratch_size = sampler->scratch ? size : 0;
    }
    call.samplers = &sampler;
    call.scratch = sampler->scratch;
    call.scratch_size = sampler->scratch_size;
    lk_status status =
        size > call.scratch_size ? LK_NO_MEMORY : lk_sampler_sample(&call, NULL, token, NULL);
    strcpy(sampler->error, status == LK_NO_MEMORY ? LK_NO_MEMORY_ERROR : call.error);
    return status;
}

const char *lk_sampler_error(const lk_sampler *sampler) { return sampler ? sampler->error : ""; }
