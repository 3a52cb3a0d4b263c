/* The row that a thread block works on: its settings, and where its parts lie. */
#pragma once

#include "load.cuh"

typedef lk_ranked Token;

constexpr double LOG2E = 1.4426950408889634;
constexpr int ANY_ID = INT_MAX;
#define NO_TOKEN (Token{-INFINITY, -1, 0})
#define WHOLE_ROW (Token{-INFINITY, ANY_ID, 0})

struct Mask {
    const uint8_t *data; /* NULL allows all */
    int length;
    lk_mask_kind kind;
};

/* A block's greatest y, rounded up; NaN if it holds a bad token. Its mass is the sum of
 * exp((y - top) / mass_temperature). */
struct __align__(8) Entry {
    float top, mass;
};

enum FastPath { NO_FAST_PATH, TO_BEST, BY_SUM, BY_GUMBEL, BY_LIST };
constexpr int MAX_FAST_K = 256;
/* A thread keeps this many slots in its registers. */
constexpr int MAX_ROUNDS = 10;

/* The settings as the fast paths take them. */
struct Plan {
    float mass_scale;
    FastPath fast_path;
    lk_operation operation;
    int k;
    bool k_is_guessed;         /* it cuts nothing, and the other cuts must fall before it */
    float cut_scale;           /* LOG2E over the cuts' temperature */
    float inverse_temperature; /* 1 over the draw's */
    float top_p;
    float depth; /* how far min-p reaches from the best logit */
    double temperature;
    void *results;
};

enum RowStatus { VALID, REFUSED, SKIPPED };

struct Row {
    RowStatus status;
    int64_t index;
    int begin, end; /* token ids */
    int first_block, blocks;
    lk_settings settings;
    uint32_t order;
    double cap;

    Plan plan;

    RowView view; /* the first source's */
    bool single;  /* it is the only one, of at most 32 bits, and has weight 1 */
    bool bare;    /* and y is x */
    bool masked, has_sparse, exact_tops;
    Mask masks[2];
    double least_plausible;
    Token kept; /* a beam's cuts, which come before its adjustments */
    double zero, unit;

    lk_noise noise;
    bool uses_noise;
    double uniform;
    int target;
    /* After a rejected draft token, the draw is from max(p - q, 0): the survivors' weight, or 0. */
    double residual_total;

    const lk_device_sampler *sampler;
    uint32_t *history;     /* the count, and then the tokens */
    int recorded, drafted; /* tokens in the history, and of a draft after it */
    int64_t first_draft;

    double mass_temperature; /* 0 if the scan sums no masses */
    double mass_scale;       /* LOG2E over that */
    Entry *table;
    float *extras; /* for each slot: the bound on its noise, or its moment */
    float top;
    int top_block;
    double best;
    double limit_x; /* of a shard's limit, which may be a token of another shard */
};

static __shared__ lk_job job;
static __shared__ Row row;

/* Lanes that read different words of an argument take turns, so all warps share the work. */
DEVICE void take_job(const lk_job &given) {
    static_assert(sizeof job / 8 <= LK_THREADS, "a thread copies one word");
    int word = lane() * WARPS + warp();
    if (word < (int)sizeof job / 8) ((uint64_t *)&job)[word] = ((const uint64_t *)&given)[word];
    __syncthreads();
}

template <class T> DEVICE const T *unpack(lk_offset offset) {
    return (const T *)((job.uploaded ? job.uploaded : (const char *)job.staging) + offset);
}

template <class T> DEVICE const T *in_device_state(lk_span span) {
    return (const T *)((const char *)row.sampler + span.start);
}

DEVICE char *start_of(const lk_job_array &rows, int64_t index) {
    lk_layout layout = {rows.packed ? (char *)unpack<char>(rows.packed) : rows.data, rows.stride,
                        rows.offsets ? unpack<int64_t>(rows.offsets) : nullptr};
    return lk_row_start(&layout, index);
}

DEVICE RowView view_of(const lk_source &source, int64_t index) {
    return view_from(start_of(source.rows, index), source.token_stride, source.dtype, row.begin,
                     row.end);
}

/* Warps own runs of four blocks in turn, since the likely tokens crowd at low ids. Slots put each
 * thread's blocks where it reads them without a bank conflict. Both count from the row's first. */
DEVICE int slot_of(int block) {
    return (block & ~0x1fc) | (block << 3 & 0x1e0) | (block >> 4 & 0x1c);
}

DEVICE int block_of(int slot) { return (slot & ~0x1fc) | (slot >> 3 & 0x3c) | (slot << 4 & 0x1c0); }

#define FOR_OWN_SLOTS(slot)                                                                        \
    for (int slot = thread(), blocks = row.blocks; block_of(slot) < blocks; slot += LK_THREADS)

DEVICE bool has_column(lk_column_name name) { return job.columns[name].bits; }

DEVICE uint64_t bits_in(const lk_column &column, const char *data, int64_t index) {
    const char *item = data + index * column.stride;
    return column.bits == 64   ? *(const uint64_t *)item
           : column.bits == 32 ? *(const uint32_t *)item
           : column.bits == 16 ? *(const uint16_t *)item
                               : *(const uint8_t *)item;
}

/* Unsigned values from 2^63 on come out negative. */
DEVICE int64_t as_integer(const lk_column &column, uint64_t bits) {
    int unused = column.code == LK_SIGNED ? 64 - column.bits : 0;
    return (int64_t)(bits << unused) >> unused;
}

DEVICE bool is_seed(const lk_column &column, int64_t value) {
    return value >= 0 || column.code == LK_UNSIGNED;
}

DEVICE uint64_t column_bits(lk_column_name name, int64_t index) {
    const lk_column &column = job.columns[name];
    const char *data = (const char *)column.data;
    return bits_in(column, column.on_host ? unpack<char>((lk_offset)(uintptr_t)data) : data, index);
}

NOINLINE int64_t column_integer(lk_column_name name, int64_t index) {
    return as_integer(job.columns[name], column_bits(name, index));
}

NOINLINE double column_real(lk_column_name name, int64_t index) {
    const lk_column &column = job.columns[name];
    uint64_t bits = column_bits(name, index);
    if (column.code == LK_SIGNED) return (double)column_integer(name, index);
    if (column.code == LK_UNSIGNED || column.code == LK_BOOLEAN) return (double)bits;
    return lk_widen(column.code == LK_BRAIN_FLOATING ? LK_BFLOAT16
                    : column.bits == 16              ? LK_FLOAT16
                    : column.bits == 32              ? LK_FLOAT32
                                                     : LK_FLOAT64,
                    &bits);
}

DEVICE int history_length() { return row.recorded + row.drafted; }

DEVICE int history_at(int place) {
    if (place < row.recorded) return (int)row.history[1 + place];
    return (int)column_integer(LK_COLUMN_target, row.first_draft + place - row.recorded);
}
