/* The row that a thread block works on: its settings, and where its parts lie. */
#pragma once

#include "load.cuh"

typedef lk_ranked Token;

constexpr double LOG2E = LK_LOG2E;
constexpr int ANY_ID = INT_MAX;
#define NO_TOKEN (Token{-INFINITY, -1, 0})
#define WHOLE_ROW (Token{-INFINITY, ANY_ID, 0})

/* A bit for each token of a block. The *sparse* ones may be biased or penalised: the scan passes
 * over them, and their y are kept in a list. */
struct __align__(16) Marks {
    uint32_t allowed[2], sparse[2];
};

/* A block's greatest y, rounded up; NaN if it holds a bad token. Its mass is the sum of
 * exp((y - top) / mass_temperature). */
struct __align__(8) Entry {
    float top, mass;
};

enum FastPath { NO_FAST_PATH, TO_BEST, BY_SUM, BY_GUMBEL, BY_LIST };
constexpr int MAX_FAST_K = 256;
/* A thread keeps this many entries in its registers. */
constexpr int MAX_ROUNDS = 10;

/* In a cluster this large, the leader leaves the reading to the others and prepares the rest. */
constexpr int MIN_CLUSTER_WITH_IDLE_LEADER = 8;

/* The settings as the fast paths take them. */
struct Plan {
    float mass_scale;
    FastPath fast_path;
    lk_operation operation;
    int k;
    bool k_is_guessed;             /* it cuts nothing, and the other cuts must fall before it */
    bool k_leads_p, min_p_leads_p; /* top-p takes its share of what these cuts leave */
    float cut_scale;               /* LOG2E over top-p's temperature */
    float inverse_temperature;     /* 1 over the draw's */
    float top_p;
    float depth; /* how far min-p reaches from the best logit */
    double temperature;
    void *results;
};

/* A row takes the greatest that any thread gives it. */
enum RowStatus { VALID, REFUSED, SKIPPED };

/* Once it is on, the y of adaptive-p follow from the probabilities that the cuts left. */
struct Adaptive {
    double best, temperature, total, aim;
};

constexpr double SUMS_OF_Y = -1;

/* Sums over tokens, taken from `top`: of w and w ln w, or of (y - top) and its square. */
struct RowSums {
    double top, count, first, second;
};

/* All that follows from a row's settings alone. */
struct RowPlan {
    lk_settings settings;
    lk_order order;
    double mass_temperature; /* 0 if the scan sums no masses */
    double mass_scale;       /* LOG2E over that */
    /* If the first stage needs float64 sums over the whole row, the scan makes them: of the weights
     * at this temperature, or with SUMS_OF_Y of the y. Else 0. */
    double sums_temperature;
    Plan plan;
    bool uses_noise, lacks_temperature;
};

/* The tokens that biases and penalties move, by their places. Only the leader has them. */
struct SparseList {
    double *y; /* -inf if the token is not allowed */
    int *ids;
    uint32_t *counts; /* scratch, which is 0 between its uses */
    int count;
};

struct Row : RowPlan {
    int status;
    bool is_planned, takes_slots_plan;
    int64_t index;
    int begin, end; /* token ids */
    int first_block, blocks;
    double cap;
    int k; /* of the job's, those that this row lists */

    RowView view;    /* the first source's */
    bool single;     /* it is the only one, of at most 32 bits, and has weight 1 */
    bool plain;      /* and y is x, but for the marks */
    bool bare;       /* and there are none */
    bool exact_tops; /* each is the y of a token */
    bool marked, is_adapted;
    Marks *marks;
    int *starts; /* of each block's tokens in the sparse list */
    SparseList sparse;
    double least_plausible;
    double zero, unit;
    Adaptive adaptive;

    lk_noise noise;
    double uniform;
    int target;
    /* After a rejected draft token, the draw is from max(p - q, 0): the survivors' weight, or 0. */
    double residual_total;

    char *slot;  /* NULL if it has none */
    int drafted; /* tokens of a draft, after those of the history */
    int64_t first_draft;

    Entry *table;
    float *extras; /* for each entry: the bound on its noise, or its moment */
    float top;
    int top_block;
    double best;
    RowSums sums;
    double limit_x; /* of a shard's limit, which may be a token of another shard */
};

static __shared__ lk_job job;
static __shared__ Row row;
static __shared__ lk_slot slot; /* the start of the row's */

/* Lanes that read different words of an argument take turns, so all warps share the work. */
template <class T> DEVICE void copy_argument(T &to, const T &given, int first_word) {
    static_assert(sizeof to / 8 <= LK_THREADS / 2, "a thread copies one word");
    const unsigned word = (unsigned)(lane() * WARPS + warp() - first_word);
    if (word < sizeof to / 8) ((uint64_t *)&to)[word] = ((const uint64_t *)&given)[word];
}

DEVICE void take_job(const lk_job &given) {
    copy_argument(job, given, 0);
    __syncthreads();
}

DEVICE char *part_of(const lk_region &region, int64_t index) {
    return region.data ? region.data + index * region.stride : dynamic_shared() + region.stride;
}

/* `given` is for what runs before `job` is there. */
template <class T> DEVICE const T *unpack(lk_offset offset, const lk_job &given = job) {
    return (const T *)((given.uploaded ? given.uploaded : (const char *)given.staging) + offset);
}

DEVICE char *start_of(const lk_job_array &rows, int64_t index, const lk_job &given = job) {
    lk_layout layout = {rows.packed ? (char *)unpack<char>(rows.packed, given) : rows.data,
                        rows.stride, rows.offsets ? unpack<int64_t>(rows.offsets, given) : nullptr};
    return lk_row_start(&layout, index);
}

DEVICE RowView view_of(const lk_source &source, int64_t index) {
    return view_from(start_of(source.rows, index), source.token_stride, source.dtype, row.begin,
                     row.end);
}

/* Warps own runs of four blocks in turn, since the likely tokens crowd at low ids. Entries put each
 * thread's blocks where it reads them without a bank conflict. Both count from the row's first. */
DEVICE int entry_of(int block) {
    return (block & ~0x1fc) | (block << 3 & 0x1e0) | (block >> 4 & 0x1c);
}

DEVICE int block_of(int at) { return (at & ~0x1fc) | (at >> 3 & 0x3c) | (at << 4 & 0x1c0); }

#define FOR_OWN_ENTRIES(at)                                                                        \
    for (int at = thread(), blocks = row.blocks; block_of(at) < blocks; at += LK_THREADS)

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

DEVICE uint64_t column_bits(lk_column_name name, int64_t index, const lk_job &given = job) {
    const lk_column &column = given.columns[name];
    const char *data = (const char *)column.data;
    return bits_in(column, column.on_host ? unpack<char>((lk_offset)(uintptr_t)data, given) : data,
                   index);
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

DEVICE char *slot_at(int64_t id) { return (char *)(job.slots.memory + id * job.slots.stride); }

template <class T> DEVICE const T *in_slot(lk_span span) {
    return (const T *)(row.slot + span.start);
}
