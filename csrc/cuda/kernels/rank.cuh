/* The best tokens, in order. */
#pragma once

#include "mass.cuh"

static __shared__ Token list[LK_LIST];
static __shared__ int list_count;
/* Beside the list: a histogram, the scores of its tokens, or a fast path's own list. */
static __shared__ union {
    double real[LK_LIST];
    int whole[LK_LIST];
    uint64_t keys[LK_LIST];
} workspace;

NOINLINE Token block_first(Token own) {
    return block_reduce(own, warp_results.ranked,
                        [](Token a, Token b) { return ranks_before(b, a) ? b : a; });
}

/* No greater than the best y of a block with this top. */
DEVICE double under_top(float top) {
    return row.exact_tops ? top : -lk_next_key(lk_next_key(-top));
}

NOINLINE Token search_first() {
    Token own = NO_TOKEN;
    visit_tokens(under_top(row.top), WHOLE_ROW, [&](Token token) {
        if (ranks_before(token, own)) own = token;
    });
    return block_first(own);
}

/* Rank 1. Its id is -1 if the row has changed since the scan. */
DEVICE Token first_token() {
    if (!row.exact_tops) return search_first();
    int id = (row.first_block + row.top_block) * LK_BLOCK + lane();
    double low = y_at(id), high = y_at(id + 32);
    id = __reduce_min_sync(ALL, low == row.best ? id : high == row.best ? id + 32 : INT_MAX);
    return {row.best, id == INT_MAX ? -1 : id, 0};
}

/* Sets the row's top and best. False for NaN or +inf; with no token left, `best` is -inf. */
DEVICE bool find_best() {
    ArgMax own = {INT_MIN, 0};
    FOR_OWN_ENTRIES(at) {
        float top = row.table[at].top;
        int order = isnan(top) ? INT_MAX : lk_key_order(top);
        if (order > own.value) own = {order, block_of(at)};
    }
    own = block_argmax(own);
    if (own.value == INT_MAX) return false;
    if (!thread()) {
        row.best = row.top = own.value == INT_MIN ? -INFINITY : lk_key_from_order(own.value);
        row.top_block = own.place;
    }
    __syncthreads();
    if (row.exact_tops || row.top == -INFINITY) return true;
    double best = search_first().y;
    if (!thread()) row.best = best;
    __syncthreads();
    return best < INFINITY;
}

DEVICE void clear_list() {
    __syncthreads();
    if (!thread()) list_count = 0;
    __syncthreads();
}

DEVICE int append(Token *tokens, int room, Token token) {
    int place = atomicAdd(&list_count, 1);
    if (place < room) tokens[place] = token;
    return place;
}

/* Returns how many there are, even if they did not fit. */
NOINLINE int collect(double floor, Token last, Token *tokens, int room) {
    clear_list();
    visit_range(
        floor, last,
        [&](int first, const float *x) {
            const int count = count_finite(x);
            int place = count ? atomicAdd(&list_count, count) : room;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                if (x[i] > -INFINITY && place < room) tokens[place++] = {x[i], own_id(first, i), 0};
        },
        [&](Token token) { append(tokens, room, token); });
    __syncthreads();
    return list_count;
}

/* How many of `count` items are before this thread's. As many lanes as there is room for share the
 * counting for one, the item at `place_for(count)`. The first of them `is_first_for` it. */
DEVICE int shift_for(int count) { return count <= 64 ? 3 : count <= 128 ? 2 : count <= 256; }
DEVICE int place_for(int count) { return thread() >> shift_for(count); }
DEVICE bool is_first_for(int count) {
    return place_for(count) < count && thread() == place_for(count) << shift_for(count);
}

template <class IsBefore> DEVICE int count_before(int count, IsBefore is_before) {
    const int lanes = 1 << shift_for(count);
    int rank = 0;
    if (place_for(count) < count) {
#pragma unroll 8
        for (int other = thread() & (lanes - 1); other < count; other += lanes)
            rank += is_before(other);
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
        int more = __shfl_xor_sync(ALL, rank, distance);
        if (distance < lanes) rank += more;
    }
    return rank;
}

/* A bitonic network whose steps all put the earlier token first, so the count may be any. */
template <class IsBefore> DEVICE void sort_by(Token *tokens, int count, IsBefore is_before) {
    for (int size = 2; size < 2 * count; size *= 2) {
        for (int gap = size / 2; gap; gap /= 2) {
            for (int pair = thread();; pair += LK_THREADS) {
                int low = (pair & -gap) * 2 + (pair & (gap - 1));
                if (low >= count) break;
                int high = 2 * gap == size ? low ^ (size - 1) : low + gap;
                if (high >= count) continue;
                Token a = tokens[low], b = tokens[high];
                if (is_before(b, a)) tokens[low] = b, tokens[high] = a;
            }
            /* A warp has 64 tokens to itself while the gap is under that. */
            if (gap > 32 || (gap == 1 && size >= 64))
                __syncthreads();
            else
                __syncwarp();
        }
    }
    __syncthreads();
}

NOINLINE void sort(Token *tokens, int count) {
    if (row.cap > 0 || tokens != list)
        return sort_by(tokens, count, [](Token a, Token b) { return ranks_before(a, b); });
    auto is_before = [](Token a, Token b) { return (a.y > b.y) | ((a.y == b.y) & (a.id < b.id)); };
    if (count > LK_THREADS / 2) return sort_by(list, count, is_before);
    const Token own = list[place_for(count)];
    const int rank = count_before(count, [&](int other) { return is_before(list[other], own); });
    __syncthreads();
    if (is_first_for(count)) list[rank] = own;
    __syncthreads();
}

/* The k-th greatest top is a floor for the k-th token. This is a little under it, if it is found.
 */
NOINLINE double guess_floor(int k) {
    if (k > row.blocks || row.end - row.begin <= LK_LIST / 4) return -INFINITY;
    int least = INT_MAX;
    FOR_OWN_ENTRIES(at) {
        float top = row.table[at].top;
        if (top > -INFINITY) least = min(least, lk_key_order(top));
    }
    workspace.whole[2 * thread()] = workspace.whole[2 * thread() + 1] = 0;
    const float top = row.top, range = fminf(top - lk_key_from_order(block_min(least)), 64);
    if (!(range > 1e-30f && top < INFINITY)) return under_top(top);
    const float scale = (LK_LIST - 1) / range;
    FOR_OWN_ENTRIES(at) {
        float depth = (top - row.table[at].top) * scale;
        if (depth < LK_LIST) atomicAdd(&workspace.whole[(int)depth], 1);
    }
    __syncthreads();
    int bucket =
        cross(workspace.whole[2 * thread()], workspace.whole[2 * thread() + 1], 0, k, false).index;
    return under_top(top - (bucket + 1.01f) / scale);
}
