/* Reading tokens, and their order. Eight lanes, an *octet*, share a block: each has four tokens of
 * either half, so that every load of the octet is contiguous. */
#pragma once

#include "row.cuh"

constexpr int OWN = 8;
constexpr int OCTETS = LK_THREADS / 8;

/* `block` counts from the row's first. */
DEVICE int first_own_id(int block) {
    return (row.first_block + block) * LK_BLOCK + 4 * (lane() & 7);
}
DEVICE int own_id(int first, int i) { return first + (i & 3) + 8 * (i & 4); }

template <lk_dtype DTYPE> struct Packet {
    static constexpr int SIZE = DTYPE == LK_FLOAT32 ? 4 : 2;
    static constexpr uint32_t BANNED = DTYPE == LK_FLOAT32   ? 0xff800000u
                                       : DTYPE == LK_FLOAT16 ? 0xfc00u
                                                             : 0xff80u;
    uint32_t words[2 * SIZE];

    __device__ __forceinline__ void load(const char *items, int first) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char *address = items + (first + 32 * half) * SIZE;
            if constexpr (SIZE == 4) {
                uint4 four = read_input<uint4>(address);
                memcpy(words + 4 * half, &four, sizeof four);
            } else {
                uint2 four = read_input<uint2>(address);
                memcpy(words + 2 * half, &four, sizeof four);
            }
        }
    }

    /* For any stride and alignment, and at the row's ends. */
    __device__ __forceinline__ void gather(const char *items, int64_t stride, int first, int begin,
                                           int end) {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            int id = own_id(first, i);
            uint32_t bits = BANNED;
            if (id >= begin && id < end)
                bits = SIZE == 4 ? read_input<uint32_t>(items + id * stride)
                                 : read_input<uint16_t>(items + id * stride);
            if constexpr (SIZE == 4)
                words[i] = bits;
            else
                words[i / 2] = i & 1 ? words[i / 2] | bits << 16 : bits;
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

DEVICE bool is_inner(int first) { return first >= row.begin && first + 36 <= row.end; }

template <lk_dtype DTYPE>
DEVICE void load_as(const char *items, int64_t stride, bool packed, int first, float x[OWN]) {
    Packet<DTYPE> packet;
    if (packed && is_inner(first))
        packet.load(items, first);
    else
        packet.gather(items, stride, first, row.begin, row.end);
#pragma unroll
    for (int i = 0; i < OWN; i++) x[i] = packet[i];
}

DEVICE void load_narrow(const lk_source &source, const char *items, bool packed, int first,
                        float x[OWN]) {
    if (source.dtype == LK_FLOAT32)
        load_as<LK_FLOAT32>(items, source.token_stride, packed, first, x);
    else if (source.dtype == LK_BFLOAT16)
        load_as<LK_BFLOAT16>(items, source.token_stride, packed, first, x);
    else
        load_as<LK_FLOAT16>(items, source.token_stride, packed, first, x);
}

DEVICE double read_item(const lk_source &source, const char *items, int id) {
    const char *address = items + id * source.token_stride;
    if (source.dtype == LK_FLOAT32) return read_input<float>(address);
    if (source.dtype == LK_FLOAT64) return read_input<double>(address);
    uint32_t bits = read_input<uint16_t>(address);
    return source.dtype == LK_BFLOAT16 ? lk_float_from_bits(bits << 16) : widen_half(bits);
}

DEVICE const char *items_of(const lk_source &source, int64_t index) {
    return start_of(source.rows, index) - row.begin * source.token_stride;
}

DEVICE const lk_source &source_at(int i) {
    return i ? unpack<lk_source>(job.sources)[i] : job.source;
}

DEVICE double ban_in(const lk_source &source) {
    return row.cap > 0 ? lk_lowest_finite(source.dtype) : -INFINITY;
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

OUTLINED double capped(double x) { return lk_capped(x, row.cap); }

OUTLINED double x_at(int id) {
    Merged merged;
    for (int i = 0; i < job.source_count; i++) {
        const lk_source &source = source_at(i);
        merged.add(read_item(source, items_of(source, row.index), id), source.weight,
                   ban_in(source));
    }
    return merged.x();
}

OUTLINED bool capped_tie_goes_to(int a, int b) {
    double a_x = x_at(a), b_x = x_at(b);
    return a_x != b_x ? a_x > b_x : a < b;
}

DEVICE bool ranks_before(Token a, Token b) {
    if (a.y != b.y) return a.y > b.y;
    bool both_real = (unsigned)a.id < LK_MAX_VOCABULARY && (unsigned)b.id < LK_MAX_VOCABULARY;
    return both_real && row.cap > 0 ? capped_tie_goes_to(a.id, b.id)
                                    : (unsigned)a.id < (unsigned)b.id;
}

/* Whether a token is finite, and no later than the bound. */
DEVICE bool is_within(Token token, Token last) {
    if (token.y != last.y || token.y == -INFINITY) return token.y > last.y;
    return token.id == last.id ? !last.open : ranks_before(token, last);
}

/* A bit for each of the `COUNT` tokens from `id`, which share a byte of a bitmask. */
template <int COUNT> DEVICE uint32_t allowed_bits(int id) {
    uint32_t bits = (1 << COUNT) - 1;
#pragma unroll
    for (const Mask &mask : row.masks) {
        if (!mask.data) continue;
        if (mask.kind == LK_MASK_BITS) {
            bits &= id >> 5 < mask.length ? mask.data[id >> 3] >> (id & 7) : 0;
            continue;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (id + i >= mask.length || !mask.data[id + i]) bits &= ~(1u << i);
        }
    }
    return bits;
}

OUTLINED uint32_t allowed_own(int first) {
    return allowed_bits<4>(first) | allowed_bits<4>(first + 32) << 4;
}

/* Biased and penalised tokens are *sparse*: a bitmap says which, and their y are kept in a list. */
struct Sparse {
    unsigned long long *bits;
    double *y;
    int *starts; /* of each block's tokens in the list */
    uint32_t *counts;
};

DEVICE Sparse sparse() {
    unsigned long long *bits = (unsigned long long *)(job.sparse + row.index * job.sparse_stride);
    double *y = (double *)(bits + job.slots);
    int *starts = (int *)(y + job.sparse_room);
    return {bits, y, starts, (uint32_t *)(starts + job.slots)};
}

/* -1 for a token that is not sparse. */
DEVICE int sparse_place(int id) {
    int block = id / LK_BLOCK - row.first_block;
    unsigned long long bits = sparse().bits[block], bit = 1ull << (id & 63);
    return bits & bit ? sparse().starts[block] + __popcll(bits & (bit - 1)) : -1;
}

OUTLINED bool is_plausible(int id) {
    double x = read_item(job.judge, items_of(job.judge, row.index), id);
    return x > ban_in(job.judge) && capped(x) >= row.least_plausible;
}

/* From the x of a token that the masks allow, to its y before any bias or penalty. */
DEVICE double dense_y(double x, int id) {
    if (job.judged && !is_plausible(id)) return -INFINITY;
    double y = row.cap > 0 ? capped(x) : x;
    return row.kept.y == -INFINITY || is_within({y, id, 0}, row.kept) ? y : -INFINITY;
}

OUTLINED double unadjusted_y_at(int id) {
    return row.masked && !allowed_bits<1>(id) ? -INFINITY : dense_y(x_at(id), id);
}

template <bool BARE = false> DEVICE double y_at(int id) {
    if (id < row.begin || id >= row.end) return -INFINITY;
    if (BARE || row.bare) return read_item(job.source, row.items, id);
    int place = row.has_sparse ? sparse_place(id) : -1;
    return place >= 0 ? sparse().y[place] : unadjusted_y_at(id);
}

/* Masked tokens and those outside the row come out as -inf. */
DEVICE void load_x(int first, double x[OWN]) {
    Merged merged[OWN];
#pragma unroll 1
    for (int m = 0; m < job.source_count; m++) {
        const lk_source &source = source_at(m);
        const char *items = items_of(source, row.index);
        double weight = source.weight, ban = ban_in(source);
        if (source.dtype == LK_FLOAT64) {
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                int id = own_id(first, i);
                bool inside = id >= row.begin && id < row.end;
                merged[i].add(inside ? read_item(source, items, id) : -INFINITY, weight, ban);
            }
            continue;
        }
        float narrow[OWN];
        load_narrow(source, items, is_packed(source, items), first, narrow);
#pragma unroll
        for (int i = 0; i < OWN; i++) merged[i].add(narrow[i], weight, ban);
    }
    uint32_t allowed = row.masked ? allowed_own(first) : 255;
#pragma unroll
    for (int i = 0; i < OWN; i++) x[i] = allowed >> i & 1 ? merged[i].x() : -INFINITY;
}

OUTLINED void load_adjusted(int block, double *y) {
    int first = first_own_id(block);
    load_x(first, y);
    if (job.judged || row.cap > 0 || row.kept.y > -INFINITY) {
#pragma unroll 1
        for (int i = 0; i < OWN; i++) {
            if (y[i] != -INFINITY) y[i] = dense_y(y[i], own_id(first, i));
        }
    }
    if (!row.has_sparse || block >= row.blocks) return;
    unsigned long long bits = sparse().bits[block] >> (first & 63) & 0xf0000000full;
    for (; bits; bits &= bits - 1) {
        int offset = __ffsll((long long)bits) - 1;
        y[(offset & 3) + offset / 8] = sparse().y[sparse_place(first + offset)];
    }
}

/* This lane's y in a block. */
DEVICE void load_y(int block, double y[OWN]) {
    int first = first_own_id(block);
    if (row.bare && row.packed && is_inner(first)) {
        float x[OWN];
        load_narrow(job.source, row.items, true, first, x);
#pragma unroll
        for (int i = 0; i < OWN; i++) y[i] = x[i];
    } else {
        double adjusted[OWN]; /* apart from y, which can then stay in registers */
        load_adjusted(block, adjusted);
#pragma unroll
        for (int i = 0; i < OWN; i++) y[i] = adjusted[i];
    }
}
