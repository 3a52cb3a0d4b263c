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

DEVICE Marks *marks_of(int64_t index, int block_rank) {
    return (Marks *)part_of(job.marks, block_rank * job.count + index);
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
        const uint32_t four = read_input<uint32_t>(flags + first + i);
        const uint32_t set = (((four & 0x7f7f7f7f) + 0x7f7f7f7f) | four) >> 7 & 0x01010101;
        bits |= (set * 0x00204081 >> 21 & 15) << i; /* the product lines the four bits up */
    }
    return bits;
}

/* Starts the marks from the masks. The threads from `first_thread` on share the work. */
NOINLINE void copy_masks(Marks *marks, int64_t index, const char *slot_memory, int first_thread) {
    constexpr int AT_ONCE = 6;
    const int blocks = blocks_of(job.first_id, job.first_id + job.width);
    const int first_word = origin_of(job.first_id) / 32, step = LK_THREADS - first_thread;
    const char *given = job.mask_kind ? start_of(job.mask, index) : nullptr;
    const bool is_bits = job.mask_kind == LK_MASK_BITS;
    const int length = job.mask_length, own_length = slot_adjusts() ? (int)slot.mask.count : 0;
    const uint32_t *own = own_length ? (const uint32_t *)(slot_memory + slot.mask.start) : nullptr;
#pragma unroll 1
    for (int first = thread() - first_thread; first < blocks; first += AT_ONCE * step) {
        uint32_t words[2 * AT_ONCE];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const int word = first_word + 2 * (first + i / 2 * step) + i % 2;
            words[i] = is_bits ? 0 : ALL;
            if (is_bits & (word < length)) words[i] = read_input<uint32_t>(given + 4 * word);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * step < blocks)
                marks[first + i * step] = {{words[2 * i], words[2 * i + 1]}, {0, 0}};
    }
    if (!own && (!given || is_bits)) return;
    for (int block = thread() - first_thread; block < blocks; block += step) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int word = first_word + 2 * block + half;
            uint32_t allowed = !own ? ALL : word < own_length ? own[word] : 0;
            if (given && !is_bits) allowed &= packed_flags(given, 32 * word, length);
            marks[block].allowed[half] &= allowed;
        }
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
        if (has(id)) atomicAnd(&marks[id / LK_BLOCK].allowed[id >> 5 & 1], ~(1u << (id & 31)));
    }

    __device__ __forceinline__ void make_sparse(int id) const {
        if (has(id)) atomicOr(&marks[id / LK_BLOCK].sparse[id >> 5 & 1], 1u << (id & 31));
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
NOINLINE void mark_tokens() {
    const Marker marker;
    for (int which = 0; which < 2; which++) {
        const Biases biases = bias_list(which);
        FOR_SHARE(i, 0, biases.count) {
            const lk_bias bias = biases.items[i];
            bias.offset == -INFINITY ? marker.ban((int)bias.id) : marker.make_sparse((int)bias.id);
        }
    }
    if (row.slot && slot.has_penalties) for_penalised([&](int id, bool) { marker.make_sparse(id); });
    if (row.slot && slot.has_dry)
        for_repeats(window_start(slot.config.dry_window),
                    [&](int place) { marker.make_sparse(history_at(place + 1)); });
    if (slot_adjusts()) for_ruled_out([&](int id) { marker.ban(id); });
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

/* Gives this lane's sparse tokens of a block their y, once those are listed. */
template <class T> DEVICE void fill_in_sparse(const Marks &marks, int block, T y[PER_LANE]) {
    const int shift = 4 * (lane() & 7);
    const uint32_t live[2] = {(marks.allowed[0] & marks.sparse[0]) >> shift & 15,
                              (marks.allowed[1] & marks.sparse[1]) >> shift & 15};
    if (!(live[0] | live[1]) || !row.has_sparse) return;
    const double *listed = row.sparse_y + row.starts[block];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        if (!(live[i / 4] >> i % 4 & 1)) continue;
        const double value = listed[(i < 4 ? 0 : __popc(marks.sparse[0])) +
                                    __popc(marks.sparse[i / 4] & ((1u << (shift + i % 4)) - 1))];
        y[i] = sizeof(T) == 4 ? lk_narrow(value) : (T)value;
    }
}
