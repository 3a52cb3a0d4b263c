/* Attention that reads keys and values where they lie in the pool of cells, as vLLM's paged
 * attention does. A thread block has one head of one new token, and each of its octets a share of
 * the positions. */
#pragma once

#include "packed.cuh"

constexpr int ATTENTION_THREADS = 256, ATTENTION_OCTETS = ATTENTION_THREADS / 8;

/* Four features. */
template <lk_dtype DTYPE> struct Features {
    static constexpr int SIZE = Packet<DTYPE>::SIZE;
    using Bits = std::conditional_t<SIZE == 4, uint4, uint2>;

    DEVICE Bits *at(const lk_heads &heads, int64_t outer, int64_t inner) {
        return (Bits *)(heads.data + (outer * heads.strides[0] + inner * heads.strides[1]) * SIZE);
    }

    DEVICE void widen(Bits bits, float x[4]) {
        Packet<DTYPE> packet = {};
        memcpy(packet.words, &bits, sizeof bits);
#pragma unroll
        for (int i = 0; i < 4; i++) x[i] = packet[i];
    }

    DEVICE void put(void *items, int place, float x) {
        put_item((char *)items + place * SIZE, DTYPE, x);
    }
};

/* A lane has PARTS groups of four features, eight groups apart. */
template <lk_dtype DTYPE, int PARTS>
__global__ void __launch_bounds__(ATTENTION_THREADS)
    attend(const __grid_constant__ lk_attention a) {
    using Four = Features<DTYPE>;
    using Bits = typename Four::Bits;
    constexpr int AT_ONCE = 8 / PARTS;
    static __shared__ float sums[ATTENTION_OCTETS][32 * PARTS];
    static __shared__ float2 states[ATTENTION_OCTETS]; /* the greatest logit, and the weight */

    const int token = (int)blockIdx.x / a.heads, head = (int)blockIdx.x % a.heads;
    const int key_head = head / a.heads_per_key, groups = a.features / 4, octet = thread() / 8;
    const int64_t sequence = a.sequences[token];
    const int position = (int)a.positions[token], first_new = position - (int)a.earlier[token];
    Bits *out = Four::at(a.out, token, head);
    if (sequence < 0) {
        if (thread() < groups) out[thread()] = {};
        return;
    }
    /* New tokens are read from their own rows, so no thread block waits for these stores. */
    int32_t *cells = a.cell_table + sequence * a.table_stride;
    if (head % a.heads_per_key == 0 && thread() < groups) {
        const int64_t cell = a.cells[token];
        Four::at(a.key_pool, key_head, cell)[thread()] =
            Four::at(a.keys, token, key_head)[thread()];
        Four::at(a.value_pool, key_head, cell)[thread()] =
            Four::at(a.values, token, key_head)[thread()];
        if (!head && !thread()) cells[position] = (int32_t)cell;
    }

    auto load = [&](const Bits *from, int part) {
        const int group = 8 * part + (lane() & 7);
        return group < groups ? from[group] : Bits{};
    };
    float query[PARTS][4], sum[PARTS][4] = {}, most = -FLT_MAX, total = 0;
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        Four::widen(load(Four::at(a.queries, token, head), part), query[part]);
    const int start = a.window  ? max(position + 1 - a.window, 0)
                      : a.chunk ? position - position % a.chunk
                                : 0;
#pragma unroll 1
    for (int first = start; first <= position; first += AT_ONCE * ATTENTION_OCTETS) {
        int places[AT_ONCE], found[AT_ONCE];
        Bits keys[AT_ONCE][PARTS], values[AT_ONCE][PARTS];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            places[i] = min(first + i * ATTENTION_OCTETS + octet, position);
            found[i] = places[i] < first_new ? cells[places[i]] : token - (position - places[i]);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const bool is_old = places[i] < first_new;
            const Bits *key = is_old ? Four::at(a.key_pool, key_head, found[i])
                                     : Four::at(a.keys, found[i], key_head);
            const Bits *value = is_old ? Four::at(a.value_pool, key_head, found[i])
                                       : Four::at(a.values, found[i], key_head);
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                keys[i][part] = load(key, part), values[i][part] = load(value, part);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float logit = 0, x[4];
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                Four::widen(keys[i][part], x);
#pragma unroll
                for (int j = 0; j < 4; j++) logit = fmaf(query[part][j], x[j], logit);
            }
            logit = warp_reduce<8>(logit, [](float x, float y) { return x + y; }) * a.scale;
            if (a.softcap) logit = a.softcap * tanhf(logit / a.softcap);
            if (first + i * ATTENTION_OCTETS + octet > position) continue;
            const float greater = fmaxf(most, logit);
            const float kept = fast_exp2((most - greater) * (float)LK_LOG2E);
            const float weight = fast_exp2((logit - greater) * (float)LK_LOG2E);
            most = greater, total = fmaf(total, kept, weight);
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                Four::widen(values[i][part], x);
#pragma unroll
                for (int j = 0; j < 4; j++) sum[part][j] = fmaf(sum[part][j], kept, weight * x[j]);
            }
        }
    }

    if (!(lane() & 7)) states[octet] = {most, total};
    __syncthreads();
    const float2 state = states[lane()];
    const float sink = a.sinks ? a.sinks[head] : -INFINITY;
    const float top =
        fmaxf(warp_reduce<32>(state.x, [](float x, float y) { return fmaxf(x, y); }), sink);
    auto weight_at = [&](float logit) { return fast_exp2((logit - top) * (float)LK_LOG2E); };
    total = warp_reduce<32>(state.y * weight_at(state.x), [](float x, float y) { return x + y; });
    const float share = weight_at(most) / (total + weight_at(sink));
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
#pragma unroll
        for (int j = 0; j < 4; j++)
            sums[octet][32 * part + 4 * (lane() & 7) + j] = sum[part][j] * share;
    }
    __syncthreads();
    if (thread() >= a.features) return;
    float result = 0;
#pragma unroll
    for (int i = 0; i < ATTENTION_OCTETS; i++) result += sums[i][thread()];
    Four::put(out, thread(), result);
}

template <lk_dtype DTYPE> inline auto attention_kernel(int features) {
    return features <= 64    ? attend<DTYPE, 2>
           : features <= 128 ? attend<DTYPE, 4>
                             : attend<DTYPE, 8>;
}

inline auto attention_kernel(const lk_attention &given) {
    return given.dtype == LK_FLOAT32    ? attention_kernel<LK_FLOAT32>(given.features)
           : given.dtype == LK_BFLOAT16 ? attention_kernel<LK_BFLOAT16>(given.features)
                                        : attention_kernel<LK_FLOAT16>(given.features);
}
