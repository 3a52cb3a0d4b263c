/* What the host hands to a kernel. */
#pragma once

#include "common/backend.h"
#include "contract/layout.h"
#include "contract/noise.h"
#include "slot.h"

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
typedef struct __attribute__((aligned(16))) lk_ranked {
    double y;
    int32_t id;
    int32_t open; /* as a bound, it leaves itself out */
} lk_ranked;

/* What one kernel leaves of a row for the next. `best` is NaN for a refused row. */
typedef struct lk_summary {
    double best, total;
    lk_ranked last;
} lk_summary;

/* A part of each row's scratch. */
typedef struct lk_region {
    char *data;     /* NULL if it is in shared memory */
    int64_t stride; /* or where it starts there */
} lk_region;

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
    bool wide, exact_total, by_ratio, accumulates;
    bool unadjusted;    /* rows are read without masks, biases or a history */
    bool adjusted;      /* as lk_call has it */
    bool has_marks;     /* some row may need them */
    bool reports_raw;   /* some slot may want a report on the model's own distribution */
    bool weighs, draws; /* as an lk_shard_query asks */
    lk_offset sources, row_settings, row_draws, biases, bias_starts, limits;
    int32_t bias_count, k, draft_length;
    int32_t round;  /* of verifying: each position of a slot with a mu needs the one before it */
    lk_slots slots; /* the rows' are in LK_COLUMN_slot */
    lk_mask_kind mask_kind;
    int32_t mask_length;
    lk_job_array mask;
    int64_t count, ignore_index;
    double plausibility, shift;
    lk_source plausibility_source; /* the first, whatever its weight */
    lk_source proposal;
    const lk_summary *plausibility_tops, *proposed;
    lk_summary *summaries;

    int32_t entries; /* of a row's table: one a block, padded to whole rounds of the threads */
    lk_region tables, marks, short_sparse, long_sparse, long_lists;
    int32_t short_room; /* for sparse tokens in shared memory */
    int32_t shared_size;
    int32_t wave;   /* the thread blocks that run at once */
    uint8_t *flags; /* what each thread block of `map_rows` saw */

    int64_t *tokens, *ranks, *top_ids;
    double *numbers, *logsumexps, *entropies;
    void *top_values;
    lk_job_array out;
    lk_dtype out_dtype;
    lk_extension *extensions;
    int64_t extension_count;

    lk_column columns[LK_COLUMN_COUNT]; /* `on_host`: `data` is an offset */
    const char *uploaded;               /* NULL if the staging buffer is here */
    uint64_t staging[LK_INLINE_STAGING / 8];
} lk_job;

/* The bytes of an entry, of one for the raw row, of a block's marks, and of a sparse token. */
#define LK_ENTRY_SIZE 12
#define LK_RAW_ENTRY_SIZE 8
#define LK_MARKS_SIZE 20
#define LK_SPARSE_SIZE 16
