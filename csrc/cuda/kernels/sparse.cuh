/* Biases, penalties and bans. They are worked out from the history at each call, so the device
 * keeps nothing of a sampler but its tokens. */
#pragma once

#include "values.cuh"

#define FOR_SHARE(i, from, to)                                                                     \
    for (int i = (from) + thread(), end_ = (to); i < end_; i += LK_THREADS)

struct Biases {
    const lk_bias *items;
    int count;
};

/* The call's, and then the sampler's. The finite ones of a list have distinct ids. */
DEVICE Biases bias_list(int which) {
    if (which)
        return row.sampler ? Biases{in_device_state<lk_bias>(row.sampler->biases),
                                    (int)row.sampler->biases.count}
                           : Biases{nullptr, 0};
    if (!job.bias_starts) return {unpack<lk_bias>(job.biases), job.bias_count};
    const int64_t *starts = unpack<int64_t>(job.bias_starts) + row.index;
    return {unpack<lk_bias>(job.biases) + starts[0], (int)(starts[1] - starts[0])};
}

/* act(id, whether it counts for the frequency and presence penalties) */
template <class Act> DEVICE void for_penalised(Act act) {
    const lk_device_sampler *sampler = row.sampler;
    if (!sampler || !sampler->has_penalties) return;
    int start = sampler->penalty_window < 0 ? 0 : history_length() - sampler->penalty_window;
    const uint64_t *exempt = in_device_state<uint64_t>(sampler->exempt);
    FOR_SHARE(place, max(start, sampler->penalize_prompt ? 0 : sampler->prompt_length),
              history_length()) {
        int id = history_at(place);
        if ((uint32_t)id / 64 >= sampler->exempt.count || !(exempt[id / 64] >> (id & 63) & 1))
            act(id, place >= sampler->prompt_length || !sampler->prompt_repetition_only);
    }
}

template <class At> DEVICE bool history_ends_with(int count, At token_at) {
    for (int back = 1; back <= count; back++)
        if (history_at(history_length() - back) != token_at(count - back)) return false;
    return true;
}

template <class Act> DEVICE void for_banned(Act act) {
    for (int which = 0; which < 2; which++) {
        Biases biases = bias_list(which);
        FOR_SHARE(i, 0, biases.count) {
            if (biases.items[i].offset == -INFINITY) act((int)biases.items[i].id);
        }
    }
    const lk_device_sampler *sampler = row.sampler;
    if (!sampler) return;
    int length = history_length(), size = sampler->ngram_size;
    if (length - sampler->prompt_length < sampler->min_tokens)
        FOR_SHARE(i, 0, (int)sampler->end_tokens.count)
            act(in_device_state<int>(sampler->end_tokens)[i]);
    FOR_SHARE(start, 0, size ? length - size + 1 : 0) {
        if (history_ends_with(size - 1, [&](int i) { return history_at(start + i); }))
            act(history_at(start + size - 1));
    }
    int scope = sampler->ban_in_prompt ? length : length - sampler->prompt_length;
    FOR_SHARE(i, 0, (int)sampler->phrases.count) {
        lk_span phrase = in_device_state<lk_span>(sampler->phrases)[i];
        const int *ids = in_device_state<int>(sampler->phrase_ids) + phrase.start;
        int lead = (int)phrase.count - 1;
        if (lead <= scope && history_ends_with(lead, [&](int j) { return ids[j]; })) act(ids[lead]);
    }
}

NOINLINE void mark_sparse(int id) {
    if (is_in_row(id)) atomicOr(&sparse().bits[id / LK_BLOCK - row.first_block], 1ull << (id & 63));
}

/* Threads that meet the same token write the same values. */
NOINLINE void start_sparse(int id) {
    if (!is_in_row(id)) return;
    int place = sparse_place(id);
    sparse().y[place] = unadjusted_y_at(id);
    sparse().counts[place] = 0;
}

template <class Act> DEVICE void for_moved(Act act) {
    for (int which = 0; which < 2; which++) {
        Biases biases = bias_list(which);
        FOR_SHARE(i, 0, biases.count) act((int)biases.items[i].id);
    }
    for_penalised([&](int id, bool) { act(id); });
}

DEVICE void penalise() {
    constexpr uint32_t SEEN = 1u << 31;
    const Sparse list = sparse();
    for_penalised([&](int id, bool counted) {
        if (!is_in_row(id)) return;
        uint32_t *count = &list.counts[sparse_place(id)];
        atomicOr(count, SEEN);
        if (counted) atomicAdd(count, 1u);
    });
    __syncthreads();
    for_penalised([&](int id, bool) {
        if (!is_in_row(id)) return;
        int place = sparse_place(id);
        uint32_t count = atomicExch(&list.counts[place], 0u); /* only one thread gets it */
        if (count && list.y[place] != -INFINITY)
            list.y[place] = lk_penalised(list.y[place], row.sampler->penalties,
                                         (int32_t)(count & ~SEEN), row.zero, row.unit);
    });
    __syncthreads();
}

static __shared__ int sparse_count;

DEVICE void use_sparse() { row.has_sparse = true, row.bare = row.exact_tops = false; }

NOINLINE void list_sparse() {
    const Sparse list = sparse();
    FOR_SHARE(block, 0, row.blocks) list.bits[block] = 0;
    if (!thread()) sparse_count = 0;
    __syncthreads();
    for_moved([](int id) { mark_sparse(id); });
    for_banned([](int id) { mark_sparse(id); });
    __syncthreads();
    FOR_SHARE(block, 0, row.blocks) {
        if (list.bits[block])
            list.starts[block] = atomicAdd(&sparse_count, __popcll(list.bits[block]));
    }
    __syncthreads();
    for_moved([](int id) { start_sparse(id); });
    __syncthreads();
    for (int which = 0; which < 2; which++) {
        Biases biases = bias_list(which);
        if (!biases.count) continue;
        FOR_SHARE(i, 0, biases.count) {
            lk_bias bias = biases.items[i];
            if (!is_in_row((int)bias.id) || bias.offset == -INFINITY) continue;
            double &y = list.y[sparse_place((int)bias.id)];
            y = lk_biased(y, bias.offset * row.unit);
        }
        __syncthreads();
    }
    if (row.sampler && row.sampler->has_penalties) penalise();
    for_banned([&](int id) {
        if (is_in_row(id)) list.y[sparse_place(id)] = -INFINITY;
    });
    __syncthreads();
    if (!thread()) use_sparse();
    __syncthreads();
}
