/* Loading logits. Eight lanes, an *octet*, share a block: each has four tokens of either half, so
 * that every load of the octet is contiguous. */
#pragma once

#include "collectives.cuh"

constexpr int PER_LANE = 8;
constexpr int OCTETS = LK_THREADS / 8;

/* One row of one source, of at most 32 bits. Tokens outside it read as -inf. */
struct RowView {
    const char *items; /* where token 0 would lie */
    int64_t stride;
    int begin, end;
    lk_dtype dtype;
    bool packed; /* it can be read four tokens at a time */
};

/* `start` is the address of token `begin`. */
DEVICE RowView view_from(const char *start, int64_t stride, lk_dtype dtype, int begin, int end) {
    const char *items = start - begin * stride;
    int size = dtype == LK_FLOAT32 ? 4 : 2;
    return {items, stride, begin,
            end,   dtype,  stride == size && !((uintptr_t)items & (4 * size - 1))};
}

/* Blocks count from the first that shares a Philox call with the row's first token. */
LK_INLINE int origin_of(int begin) { return begin & -LK_GROUP; }
LK_INLINE int blocks_of(int begin, int end) {
    return (end - origin_of(begin) + LK_BLOCK - 1) / LK_BLOCK;
}

DEVICE int first_own_id(int begin, int block) {
    return origin_of(begin) + block * LK_BLOCK + 4 * (lane() & 7);
}

DEVICE int own_id(int first, int i) { return first + (i & 3) + 8 * (i & 4); }

DEVICE int clamped(const RowView &view, int id) { return max(min(id, view.end - 1), view.begin); }

/* With no branch between the loads. */
template <int COUNT> DEVICE void gather_tokens(const RowView &view, const int *ids, float *x) {
    uint32_t bits[COUNT];
    auto address = [&](int i) { return view.items + clamped(view, ids[i]) * view.stride; };
    if (view.dtype == LK_FLOAT32) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) x[i] = read_input<float>(address(i));
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++) bits[i] = read_input<uint16_t>(address(i));
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            x[i] =
                view.dtype == LK_BFLOAT16 ? lk_float_from_bits(bits[i] << 16) : widen_half(bits[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if ((ids[i] < view.begin) | (ids[i] >= view.end)) x[i] = -INFINITY;
}

DEVICE float read_token(const RowView &view, int id) {
    float x;
    gather_tokens<1>(view, &id, &x);
    return x;
}

/* A lane's tokens, as they were loaded. */
template <lk_dtype DTYPE> struct Packet {
    static constexpr int SIZE = DTYPE == LK_FLOAT32 ? 4 : 2;
    static constexpr uint32_t BANNED = DTYPE == LK_FLOAT32   ? 0xff800000u
                                       : DTYPE == LK_FLOAT16 ? 0xfc00fc00u
                                                             : 0xff80ff80u;
    uint32_t words[2 * SIZE];

    __device__ __forceinline__ void load_half(int half, const char *address) {
        std::conditional_t<SIZE == 4, uint4, uint2> four;
        stream_input(address, four);
        memcpy(words + SIZE * half, &four, sizeof four);
    }

    /* For a block that lies wholly in a packed row. */
    __device__ __forceinline__ void load_inner(const char *first) {
        load_half(0, first), load_half(1, first + 32 * SIZE);
    }

    /* For a packed row whose ends are multiples of four. */
    __device__ __forceinline__ void load_fours(const RowView &view, int first) {
#pragma unroll
        for (uint32_t &word : words) word = BANNED;
#pragma unroll
        for (int half = 0, id = first; half < 2; half++, id += 32)
            if ((id >= view.begin) & (id < view.end)) load_half(half, view.items + id * SIZE);
    }

    __device__ __forceinline__ void load(const RowView &view, int first) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int id = first + 32 * half;
            uint32_t *own = words + SIZE * half;
#pragma unroll
            for (int i = 0; i < SIZE; i++) own[i] = BANNED;
            if (view.packed && id >= view.begin && id + 4 <= view.end) {
                load_half(half, view.items + id * SIZE);
            } else if (id < view.end) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const char *address = view.items + (id + i) * view.stride;
                    if (id + i < view.begin || id + i >= view.end) continue;
                    if constexpr (SIZE == 4)
                        own[i] = read_input<uint32_t>(address);
                    else
                        own[i / 2] = (own[i / 2] & 0xffff0000u >> 16 * (i & 1)) |
                                     (uint32_t)read_input<uint16_t>(address) << 16 * (i & 1);
                }
            }
        }
    }

    __device__ __forceinline__ float operator[](int i) const {
        if constexpr (DTYPE == LK_FLOAT32) return lk_float_from_bits(words[i]);
        uint32_t pair = words[i / 2];
        if (DTYPE == LK_BFLOAT16)
            return lk_float_from_bits(i & 1 ? pair & 0xffff0000u : pair << 16);
        return widen_half(i & 1 ? pair >> 16 : pair & 0xffff);
    }
};

template <lk_dtype DTYPE> DEVICE void load_as(const RowView &view, int first, float x[PER_LANE]) {
    Packet<DTYPE> packet;
    if (view.packed && first >= view.begin && first + 36 <= view.end)
        packet.load_inner(view.items + first * packet.SIZE);
    else
        packet.load(view, first);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) x[i] = packet[i];
}

DEVICE void load_own(const RowView &view, int first, float x[PER_LANE]) {
    if (view.dtype == LK_FLOAT32)
        load_as<LK_FLOAT32>(view, first, x);
    else if (view.dtype == LK_BFLOAT16)
        load_as<LK_BFLOAT16>(view, first, x);
    else
        load_as<LK_FLOAT16>(view, first, x);
}

/* The blocks that an octet loads at once in a scan, so that their waits overlap. */
constexpr int DEPTH = 4;

struct Own {
    float x[PER_LANE];
};

DEVICE Own gather_own(const RowView &view, int first) {
    int ids[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) ids[i] = own_id(first, i);
    Own own;
    gather_tokens<PER_LANE>(view, ids, own.x);
    return own;
}

NOINLINE Own load_at_edge(RowView view, int first) { return gather_own(view, first); }

template <lk_dtype DTYPE>
DEVICE void load_inner_blocks(const RowView &view, const int firsts[DEPTH], Own own[DEPTH]) {
    Packet<DTYPE> packets[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
#pragma unroll
        for (uint32_t &word : packets[i].words) word = packets->BANNED;
        if ((firsts[i] >= view.begin) & (firsts[i] + 36 <= view.end))
            packets[i].load_inner(view.items + firsts[i] * packets->SIZE);
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
#pragma unroll
        for (int j = 0; j < PER_LANE; j++) own[i].x[j] = packets[i][j];
    }
}

/* A block that is not wanted has `view.end` for its first id. */
DEVICE void load_blocks(const RowView &view, const int firsts[DEPTH], Own own[DEPTH]) {
    RowView inner = view;
    if (!view.packed) inner.end = 0;
    if (view.dtype == LK_FLOAT32)
        load_inner_blocks<LK_FLOAT32>(inner, firsts, own);
    else if (view.dtype == LK_BFLOAT16)
        load_inner_blocks<LK_BFLOAT16>(inner, firsts, own);
    else
        load_inner_blocks<LK_FLOAT16>(inner, firsts, own);
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
        if ((firsts[i] < view.end) & ((firsts[i] < view.begin) | (firsts[i] + 36 > inner.end)))
            own[i] = load_at_edge(view, firsts[i]);
}

/* A lane's tokens of one block, between their load and their use. */
struct Fetched {
    uint32_t words[PER_LANE];
    int first;

    __device__ __forceinline__ bool is_inner(const RowView &view) const {
        return view.packed & (first >= view.begin) & (first + 36 <= view.end);
    }

    __device__ __forceinline__ void fetch(const RowView &view, int first_id) {
        first = first_id;
        if (!is_inner(view)) return;
        view.dtype == LK_FLOAT32 ? load<LK_FLOAT32>(view) : load<LK_FLOAT16>(view);
    }

    template <lk_dtype DTYPE> __device__ __forceinline__ void load(const RowView &view) {
        Packet<DTYPE> packet;
        packet.load_inner(view.items + first * packet.SIZE);
        memcpy(words, packet.words, sizeof packet.words);
    }

    template <lk_dtype DTYPE> __device__ __forceinline__ Own as() const {
        Packet<DTYPE> packet;
        memcpy(packet.words, words, sizeof packet.words);
        Own own;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) own.x[i] = packet[i];
        return own;
    }

    __device__ __forceinline__ Own widened(const RowView &view) const {
        if (!is_inner(view)) return gather_own(view, first);
        return view.dtype == LK_FLOAT32    ? as<LK_FLOAT32>()
               : view.dtype == LK_BFLOAT16 ? as<LK_BFLOAT16>()
                                           : as<LK_FLOAT16>();
    }
};

DEVICE void prefetch_own(const RowView &view, int id) {
    prefetch(view.items + clamped(view, id) * view.stride);
}

/* A ban in any source wins, and a negative weight does not turn +inf into one. */
struct Merged {
    double sum = 0;
    bool banned = false;
    __device__ __forceinline__ void add(double x, double weight, double ban) {
        banned |= x <= ban;
        sum += x == INFINITY ? x : x * weight;
    }
    __device__ __forceinline__ double x() const { return banned ? -INFINITY : sum; }
};
