/* The row that a thread block works on: its settings, and where its parts lie. */
#pragma once

#include "threads.cuh"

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

enum Standing { SOUND, REFUSED, PASSED_OVER };

struct Row {
    Standing standing;
    int64_t index;
    int begin, end; /* token ids */
    int first_block, blocks;
    lk_settings settings;
    uint32_t order;
    double cap;

    const char *items; /* where token 0 of the first source would lie */
    bool single;       /* one source of at most 32 bits, as it is */
    bool packed;       /* and that can be read four tokens at a time */
    bool bare;         /* and y is x */
    bool masked, has_sparse, exact_tops;
    Mask masks[2];
    double least_plausible;
    Token kept; /* a beam's cuts, which come before its adjustments */
    double zero, unit;

    lk_noise noise;
    bool races;
    double uniform;
    int target;
    /* After a rejected draft token, the race is over max(p - q, 0): the survivors' weight, or 0. */
    double residual_total;

    const lk_mirrored *sampler;
    uint32_t *history;     /* the count, and then the tokens */
    int recorded, drafted; /* tokens in the history, and of a draft after it */
    int64_t first_draft;

    double mass_temperature; /* 0 if the scan sums no masses */
    double mass_scale;       /* LOG2E over that */
    Entry *table;
    float *extras; /* for each slot: its bound in a race, or its moment */
    float top;
    int top_block;
    double best;
};

static __shared__ lk_job job;
static __shared__ Row row;

/* Lanes that read different words of an argument take turns, so all warps share the work. */
template <class T> DEVICE void copy_argument(T &to, const T &from) {
    static_assert(sizeof to / 8 <= LK_THREADS, "a thread copies one word");
    int word = lane() * WARPS + warp();
    if (word < (int)sizeof to / 8) ((uint64_t *)&to)[word] = ((const uint64_t *)&from)[word];
}

DEVICE void take_job(const lk_job &given) {
    copy_argument(job, given);
    __syncthreads();
}

/* Whether a row can be read four tokens at a time. */
DEVICE bool is_packed(const lk_source &source, const char *items) {
    int64_t size = lk_item_size(source.dtype);
    return source.token_stride == size && !((uintptr_t)items & (4 * size - 1));
}

template <class T> DEVICE const T *unpack(lk_offset offset) {
    return (const T *)((job.uploaded ? job.uploaded : (const char *)job.parcel) + offset);
}

template <class T> DEVICE const T *in_mirror(lk_span span) {
    return (const T *)((const char *)row.sampler + span.start);
}

DEVICE char *start_of(const lk_placed &rows, int64_t index) {
    lk_layout layout = {rows.packed ? (char *)unpack<char>(rows.packed) : rows.data, rows.stride,
                        rows.offsets ? unpack<int64_t>(rows.offsets) : nullptr};
    return lk_row_start(&layout, index);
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

DEVICE uint64_t column_bits(lk_column_name name, int64_t index) {
    const lk_column &column = job.columns[name];
    const char *item = column.on_host ? unpack<char>((lk_offset)(uintptr_t)column.data)
                                      : (const char *)column.data;
    item += index * column.stride;
    return column.bits == 64   ? *(const uint64_t *)item
           : column.bits == 32 ? *(const uint32_t *)item
           : column.bits == 16 ? *(const uint16_t *)item
                               : *(const uint8_t *)item;
}

/* Unsigned values from 2^63 on come out negative. */
OUTLINED int64_t column_integer(lk_column_name name, int64_t index) {
    int unused = job.columns[name].code == LK_SIGNED ? 64 - job.columns[name].bits : 0;
    return (int64_t)(column_bits(name, index) << unused) >> unused;
}

OUTLINED double column_real(lk_column_name name, int64_t index) {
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
