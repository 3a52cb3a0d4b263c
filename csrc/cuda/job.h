/* What the host hands to a kernel. */
#pragma once

#include "common/backend.h"
#include "contract/layout.h"
#include "contract/noise.h"
#include "contract/rules.h"

#define LK_THREADS 512
#define LK_MAX_CLUSTER_SIZE 16
/* The tokens of the blocks that share a Philox call. */
#define LK_GROUP (4 * LK_BLOCK)
/* Tokens that a thread block lists in shared memory. */
#define LK_LIST 1024
/* A staging buffer up to this size travels with the kernel's arguments. */
#define LK_INLINE_STAGING 512

/* Host data for one call is packed into a staging buffer, and found by its offset. 0 is none. */
typedef uint32_t lk_offset;

typedef struct lk_job_array {
    char *data; /* NULL if it is in the staging buffer */
    int64_t stride;
    lk_offset packed, offsets;
} lk_job_array;

typedef struct lk_source {
    lk_job_array rows;
    int64_t token_stride;
    double weight;
    lk_dtype dtype;
} lk_source;

/* A bound in rank order, or a token. Ids from LK_MAX_VOCABULARY on stand for all with this y. */
typedef struct lk_ranked {
    double y;
    int32_t id;
    int32_t open; /* as a bound, it leaves itself out */
} lk_ranked;

/* What one kernel leaves of a row for the next. `best` is NaN for a refused row. */
typedef struct lk_summary {
    double best, total;
    lk_ranked last;
} lk_summary;

typedef struct lk_span {
    uint32_t start, count; /* in bytes from the device state's start, and in items */
} lk_span;

/* The start of a sampler's device state. */
typedef struct lk_device_sampler {
    lk_settings settings;
    lk_penalties penalties;
    uint64_t seed;
    uint32_t sequence;
    uint32_t order; /* of temperature and the cuts: a byte for each lk_stage, the first lowest */
    int32_t prompt_length, penalty_window, min_tokens, ngram_size, logprobs;
    bool has_penalties, penalize_prompt, prompt_repetition_only, ban_in_prompt, final_logprobs;
    lk_mask_kind mask_kind;
    lk_span mask, biases, exempt, end_tokens, phrases, phrase_ids;
    uint32_t history; /* where the count of tokens lies, and then the tokens */
} lk_device_sampler;

typedef enum lk_phase { LK_PHASE_BOTH, LK_PHASE_SCAN, LK_PHASE_DECIDE } lk_phase;

typedef struct lk_job {
    lk_operation operation;
    lk_phase phase;
    int32_t cluster_size;
    int32_t first_id, width, full_width, vocab_size;
    int32_t source_count;
    lk_source source; /* the first */
    lk_settings settings;
    lk_draw draw;
    bool counts_rows; /* the sequence is the row's index */
    bool has_setting_columns, has_draw_columns;
    bool wide, exact_total, by_ratio, accumulates, unmasked;
    bool weighs, draws; /* as an lk_shard_query asks */
    lk_offset sources, row_settings, row_draws, biases, bias_starts, samplers, limits;
    int32_t bias_count, k, draft_length;
    lk_mask_kind mask_kind;
    int32_t mask_length;
    lk_job_array mask;
    int64_t count, ignore_index;
    double plausibility, shift;
    lk_source plausibility_source; /* the first, whatever its weight */
    lk_source proposal;
    const lk_summary *plausibility_tops, *proposed;
    lk_summary *summaries;

    /* Each row's share of the scratch; a stride of 0 if it has none. */
    char *tables, *sparse, *long_lists;
    int64_t table_stride, sparse_stride, list_stride;
    int32_t slots, sparse_room;

    int64_t *tokens, *ranks, *top_ids;
    double *numbers;
    void *top_values;
    lk_job_array out;
    lk_dtype out_dtype;
    lk_extension *extensions;
    int64_t extension_count;

    lk_column columns[LK_COLUMN_COUNT]; /* `on_host`: `data` is an offset */
    const char *uploaded;               /* NULL if the staging buffer is here */
    uint64_t staging[LK_INLINE_STAGING / 8];
} lk_job;

/* A row has a slot for each block, padded to whole rounds of the threads. */
#define LK_SLOT_SIZE 12
#define LK_SPARSE_SLOT_SIZE 12
#define LK_SPARSE_TOKEN_SIZE 12
