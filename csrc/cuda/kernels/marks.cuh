/* Which tokens are allowed, and which are sparse. Each thread block marks the whole row for itself,
 * which is quicker than waiting for one to do it. */
#pragma once

#include "history.cuh"

DEVICE bool is_in_row(int id) { return id >= row.begin && id < row.end; }

/* Whether the slot's own mask, biases, bans and leading penalties apply. */
DEVICE bool slot_adjusts() { return job.slots.count && !job.adjusted; }

LK_INLINE bool needs_marks(const lk_job &given, const lk_slot *own) {
    return given.mask_kind || given.bias_count || (own && own->needs_marks);
}

DEVICE const lk_slot *own_slot() { return job.slots.count ? &slot : nullptr; }
DEVICE bool needs_marks() { return needs_marks(job, own_slot()); }

DEVICE bool moves_tokens() {
    return job.bias_count ||
           (job.slots.count && (slot.biases.count || slot.has_penalties || slot.has_dry));
}

DEVICE Marks *marks_of(int64_t index, int block_rank, const lk_job &given = job) {
    return (Marks *)part_of(given.marks, block_rank * given.count + index);
}

/* The 32 flags from the one at `first`, as bits. */
NOINLINE uint32_t packed_flags(const char *flags, int first, int length) {
    uint32_t bits = 0;
    if (first + 32 > length || (uintptr_t)flags & 3) {
        for (int i = 0; i < min(length - first, 32); i++) bits |= (uint32_t)!!flags[first + i] << i;
        return bits;
    }
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
        const uint32_t four = *(const uint32_t *)(flags + first + i);
        const uint32_t set = (((four & 0x7f7f7f7f) + 0x7f7f7f7f) | four) >> 7 & 0x01010101;
        bits |= (set * 0x00204081 >> 21 & 15) << i; /* the product lines the four bits up */
    }
    return bits;
}

/* Starts the marks from the call's bitmask, or with all tokens allowed. A thread has a block of
 * each round, and loads several before it stores the first. */
DEVICE void start_marks(const lk_job &given, Marks *marks, int64_t index) {
    constexpr int AT_ONCE = 5;
    const bool is_bits = given.mask_kind == LK_MASK_BITS;
    const uint32_t *mask = is_bits ? (const uint32_t *)start_of(given.mask, index, given) : nullptr;
    const int first_word = origin_of(given.first_id) / 32, length = is_bits ? given.mask_length : 0;
#pragma unroll 1
    for (int first = thread(); first < given.entries; first += AT_ONCE * LK_THREADS) {
        uint32_t words[2 * AT_ONCE];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const int word = first_word + 2 * (first + i / 2 * LK_THREADS) + i % 2;
            words[i] = word < length ? mask[word] : is_bits ? 0 : ALL;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * LK_THREADS < given.entries)
                marks[first + i * LK_THREADS] = {{words[2 * i], words[2 * i + 1]}, {0, 0}};
    }
}

/* A mask of booleans, and the slot's own. */
NOINLINE void apply_other_masks() {
    const char *flags = job.mask_kind == LK_MASK_BYTES ? start_of(job.mask, row.index) : nullptr;
    const int own_length = slot_adjusts() ? (int)slot.mask.count : 0;
    FOR_SHARE(i, 0, 2 * row.blocks) {
        const int word = 2 * row.first_block + i;
        uint32_t allowed = !own_length         ? ALL
                           : word < own_length ? in_slot<uint32_t>(slot.mask)[word]
                                               : 0;
        if (flags) allowed &= packed_flags(flags, 32 * word, job.mask_length);
        fetch_and(&row.marks[i / 2].allowed[i % 2], allowed);
    }
}

struct Biases {
    const lk_bias *items;
    int count;
};

/* The call's, and then the slot's. The finite ones of a list have distinct ids. */
DEVICE Biases bias_list(int which) {
    if (which)
        return slot_adjusts() ? Biases{in_slot<lk_bias>(slot.biases), (int)slot.biases.count}
                              : Biases{nullptr, 0};
    if (!job.bias_starts) return {unpack<lk_bias>(job.biases), job.bias_count};
    const int64_t *starts = unpack<int64_t>(job.bias_starts) + row.index;
    return {unpack<lk_bias>(job.biases) + starts[0], (int)(starts[1] - starts[0])};
}

/* The row's marks and bounds, where the compiler need not fear that a store has changed them. */
struct Marker {
    Marks *marks = row.marks - row.first_block;
    const int *starts = row.starts - row.first_block;
    const int begin = row.begin, end = row.end;

    __device__ __forceinline__ bool has(int id) const { return (id >= begin) & (id < end); }

    __device__ __forceinline__ void ban(int id) const {
        if (has(id)) fetch_and(&marks[id / LK_BLOCK].allowed[id >> 5 & 1], ~(1u << (id & 31)));
    }

    __device__ __forceinline__ void make_sparse(int id) const {
        if (has(id)) fetch_or(&marks[id / LK_BLOCK].sparse[id >> 5 & 1], 1u << (id & 31));
    }

    __device__ __forceinline__ bool allows(int id) const {
        return marks[id / LK_BLOCK].allowed[id >> 5 & 1] >> (id & 31) & 1;
    }

    __device__ __forceinline__ bool is_sparse(int id) const {
        return marks[id / LK_BLOCK].sparse[id >> 5 & 1] >> (id & 31) & 1;
    }

    /* That of a sparse token in the list. */
    __device__ __forceinline__ int place_of(int id) const {
        const uint2 sparse = *(const uint2 *)marks[id / LK_BLOCK].sparse;
        const uint32_t before = (1u << (id & 31)) - 1;
        return starts[id / LK_BLOCK] +
               (id & 32 ? __popc(sparse.x) + __popc(sparse.y & before) : __popc(sparse.x & before));
    }
};

/* A token may be sparse and keep its y, so DRY marks all that it might penalise. */
template <class Act> DEVICE void for_repeaters(Act act) {
    for_repeats(window_start(slot.config.dry_window),
                [&](int place) { act(history_at(place + 1)); });
}

NOINLINE void mark_repeaters() {
    const Marker marker;
    for_repeaters([&](int id) { marker.make_sparse(id); });
}

NOINLINE void mark_ruled_out() {
    const Marker marker;
    for_ruled_out([&](int id) { marker.ban(id); });
}

/* After `start_marks`. */
DEVICE void mark_tokens() {
    const Marker marker;
    const bool has_slot = row.slot, adjusts = slot_adjusts();
    if (has_slot && slot.has_penalties)
        for_penalised([&](int id, bool) { marker.make_sparse(id); });
#pragma unroll 1
    for (int which = !job.bias_count; which < 2; which++) {
        const Biases biases = bias_list(which);
#pragma unroll 1
        FOR_SHARE(i, 0, biases.count) {
            const lk_bias bias = biases.items[i];
            bias.offset == -INFINITY ? marker.ban((int)bias.id) : marker.make_sparse((int)bias.id);
        }
    }
    if (job.mask_kind == LK_MASK_BYTES || (adjusts && slot.mask.count)) apply_other_masks();
    if (has_slot && slot.has_dry) mark_repeaters();
    if (adjusts && slot.rules_out) mark_ruled_out();
    __syncthreads();
}

DEVICE void hide_marked(const Marks &marks, float x[PER_LANE]) {
    const int shift = 4 * (lane() & 7);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint32_t dense = (marks.allowed[half] & ~marks.sparse[half]) >> shift;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (!(dense >> i & 1)) x[4 * half + i] = -INFINITY;
    }
}
