/* One row, as the kernels see it.
 *
 * Tokens that a bias or penalty moved are *sparse*: a short list with exact y. All others are
 * *dense*, and are read in place as float32 *keys*: x itself, or x rounded if it has more bits
 * (float64 and fused rows). Rounding and softcap are monotone, so a greater key always ranks first.
 * Masked and sparse tokens have the key -inf. */
#pragma once

#include "contract/layout.h"
#include "scratch.h"
#include "vector/vector.h"

/* Beside the three dtypes that are read in place: the row is put together a block at a time. */
#define LK_STAGED LK_FLOAT64

typedef struct lk_estimate {
    lk_mass mass;
    double error; /* of the total, or of any part of it */
} lk_estimate;

struct lk_row {
    /* Given by the batch. */
    const lk_vector *vector;
    const lk_rows *rows;
    const lk_settings *settings;
    lk_sampler *sampler; /* NULL if there is none */
    bool adjusted;       /* by that sampler, in an earlier call */
    int stage_limit;     /* its stages from this one on are left out */
    int64_t index;
    lk_scratch scratch;

    /* Set by lk_row_open. */
    int member_count;
    lk_dtype access;
    bool exact_keys, contiguous;
    int32_t begin, end; /* token ids */
    int32_t blocks;
    const uint64_t *live; /* a bit per dense token; NULL if all are */
    double cap;
    float least_key; /* lower keys are bans */
    size_t sparse_count;
    /* Adjustments act on (y - zero) / unit: on y itself, but for a beam's log-probabilities. */
    double zero, unit;

    /* Set by lk_row_scan. */
    float top_key;
    double best; /* the greatest y */
    /* The whole row's weight, if the scan has summed it too; else the temperature is 0. */
    lk_estimate scanned;
    double scanned_temperature;
    bool scanned_total_only;
};

/* Between opening and scanning. */
void lk_row_bias(lk_row *row, const lk_bias *biases, size_t count);
void lk_row_ban(lk_row *row, int64_t id);

/* Stores each block's greatest key, and refuses a bad row. */
lk_status lk_row_scan(lk_row *row);
/* The same after a vector scan that gave this key. */
lk_status lk_row_finish_scan(lk_row *row, float top_key);
/* The refusal alone, for a kernel that has read the dense tokens itself. */
lk_status lk_row_validate(lk_row *row, float top_key);
/* A token to blame for LK_ROW_NAN or LK_ROW_INFINITE, or -1. */
int32_t lk_row_bad_token(const lk_row *row, lk_status status);

/* A bit for each dense token of a block. */
LK_INLINE uint64_t lk_row_dense_bits(const lk_row *row, int32_t block) {
    int32_t before = row->begin - block * LK_BLOCK, after = (block + 1) * LK_BLOCK - row->end;
    if (before >= LK_BLOCK || after >= LK_BLOCK) return 0;
    uint64_t bits = row->live ? row->live[block] : UINT64_MAX;
    if (before > 0) bits &= UINT64_MAX << before;
    if (after > 0) bits &= UINT64_MAX >> after;
    return bits;
}

LK_INLINE bool lk_row_is_dense(const lk_row *row, int32_t id) {
    return lk_row_dense_bits(row, id >> 6) >> (id & 63) & 1;
}

/* For rows whose keys are rounded. */
double lk_row_wide_x(const lk_row *row, int32_t id);

LK_INLINE double lk_row_x(const lk_row *row, int32_t id) {
    if (!row->exact_keys) return lk_row_wide_x(row, id);
    const lk_member *member = row->scratch.members;
    double x = lk_widen(member->dtype, member->data + (id - row->begin) * member->stride);
    return x < row->least_key ? -INFINITY : x;
}

/* The contract's order. */
LK_INLINE bool lk_ranks_before(const lk_row *row, lk_token a, lk_token b) {
    if (a.y != b.y) return a.y > b.y;
    if (row->cap > 0) {
        double a_x = lk_row_x(row, a.id), b_x = lk_row_x(row, b.id);
        if (a_x != b_x) return a_x > b_x;
    }
    return a.id < b.id;
}

/* A slot is believed only if it points back, so the slots need no clearing. */
LK_INLINE double *lk_row_sparse_y(const lk_row *row, int32_t id) {
    size_t slot = (uint32_t)row->scratch.sparse_slots[id];
    bool found = slot < row->sparse_count && row->scratch.sparse_ids[slot] == id;
    return found ? &row->scratch.sparse_y[slot] : NULL;
}

/* Before a scan: makes a token sparse and returns its y, or NULL if it is out. */
LK_INLINE double *lk_row_adjust(lk_row *row, int64_t token) {
    if (token < row->begin || token >= row->end) return NULL;
    int32_t id = (int32_t)token;
    lk_scratch *scratch = &row->scratch;
    if (!row->live) row->live = memset(scratch->live, 0xff, (size_t)row->blocks * sizeof(uint64_t));
    uint64_t bit = (uint64_t)1 << (id & 63);
    if (!(scratch->live[id >> 6] & bit)) return lk_row_sparse_y(row, id);
    scratch->live[id >> 6] &= ~bit;
    size_t slot = row->sparse_count++;
    scratch->sparse_slots[id] = (int32_t)slot;
    scratch->sparse_ids[slot] = id;
    scratch->sparse_y[slot] = lk_capped(lk_row_x(row, id), row->cap);
    return &scratch->sparse_y[slot];
}

/* After the scan; -inf for a token that is out. */
double lk_row_y(const lk_row *row, int32_t id);
/* The y of dense tokens that were collected with these keys. */
void lk_row_values(const lk_row *row, const float *keys, const int32_t *ids, size_t count,
                   double *y);
/* The y of a block's dense tokens, and -inf for the rest. */
void lk_row_block_values(const lk_row *row, int32_t block, double y[LK_BLOCK]);

/* Every dense token with at least this y has at least this key. */
float lk_row_key_floor(const lk_row *row, double y);
/* Every dense token with at least this key has more than this y. */
float lk_row_key_above(const lk_row *row, double y);

/* Rank 1. Its id is -1 if the row has changed since the scan. */
lk_token lk_row_best(const lk_row *row);

/* Unlike fmax and fmin, these compile to one instruction. */
LK_INLINE double lk_greater(double a, double b) { return a > b ? a : b; }
LK_INLINE double lk_lesser(double a, double b) { return a < b ? a : b; }
