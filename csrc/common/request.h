/* An entry point's own arguments, in the one form that the checks, the CPU and CUDA all take. */
#pragma once

#include <stdbool.h>

#include "contract/inline.h"
#include "logitkit.h"

typedef enum lk_operation {
    LK_OP_SAMPLE,
    LK_OP_VERIFY,
    LK_OP_ARGMAX,
    LK_OP_TOP_K,
    LK_OP_ADJUST,
    LK_OP_FILTER,
    LK_OP_SUMMARISE,
    LK_OP_SAMPLER_SAMPLE,
    /* These two have no CUDA kernel. */
    LK_OP_SAMPLE_LISTED,
    LK_OP_COUNT_SURVIVORS,
    /* From here on they give probabilities, and so need a temperature above 0. */
    LK_OP_TOP_LOGPROBS,
    LK_OP_LOGSUMEXP,
    LK_OP_ENTROPY,
    LK_OP_NLL,
    LK_OP_REPORT,
    LK_OP_BEAM,
    LK_OP_LOG_SOFTMAX,
    LK_OP_MERGE_PROBS
} lk_operation;

LK_INLINE bool lk_gives_probabilities(lk_operation operation) {
    return operation >= LK_OP_TOP_LOGPROBS;
}

/* Arrays on the rows' device, with one entry a row, or k. Those not asked for are NULL. */
typedef struct lk_results {
    int64_t *tokens; /* or counts, or columns */
    double *numbers;
    int64_t *ranks;
    int64_t k, *top_ids;
    void *top_values;
    lk_dtype top_dtype;
    double *logsumexps, *entropies; /* besides the numbers of LK_OP_NLL or LK_OP_ENTROPY */
} lk_results;

LK_INLINE void lk_fill_numbers(const lk_results *results, int64_t row, double value) {
    if (results->numbers) results->numbers[row] = value;
    if (results->logsumexps) results->logsumexps[row] = value;
    if (results->entropies) results->entropies[row] = value;
}

typedef struct lk_request {
    lk_operation operation;
    const lk_draw *draws;
    const int64_t *targets; /* or the ids of LK_OP_SAMPLE_LISTED */
    int64_t ignore_index;
    lk_report *reports;
    lk_results results;
    union { /* chosen by the operation */
        const double *uniforms, *scores;
        const lk_drafts *drafts;
        const lk_shard_query *query;
        const lk_output *output;
    };
    union {
        lk_extension *extensions;
        double *table;
        int32_t stage_count; /* for lk_log_softmax_after */
    };
} lk_request;

LK_INLINE lk_report *lk_wanted_report(const lk_request *request, int64_t row) {
    return request->reports && request->reports[row].k != -1 ? &request->reports[row] : NULL;
}

LK_INLINE bool lk_writes_rows(lk_operation operation) {
    return operation == LK_OP_ADJUST || operation == LK_OP_FILTER ||
           operation == LK_OP_LOG_SOFTMAX || operation == LK_OP_MERGE_PROBS;
}

/* A sequence has one row, or one for each position of its draft. */
LK_INLINE int64_t lk_rows_per_sequence(const lk_request *request) {
    return request->operation == LK_OP_VERIFY ? request->drafts->length + 1 : 1;
}
