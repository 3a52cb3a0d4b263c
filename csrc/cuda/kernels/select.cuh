/* Where a running count or weight crosses a target, among more tokens than the list holds.
 *
 * Each pass sorts the tokens still in range into buckets, and keeps the one that the target
 * falls in. Ties move the search on to the next key of the contract's order. */
#pragma once

#include "rank.cuh"

enum Level { BY_DEPTH, BY_Y, BY_X, BY_ID, LEVELS };

static __shared__ struct {
    uint64_t low[LEVELS], high[LEVELS];
} key_range;

DEVICE uint64_t bits_of(double value) { return (uint64_t)__double_as_longlong(value); }

DEVICE uint64_t descending(double value) {
    uint64_t bits = bits_of(value + 0.0);
    return bits >> 63 ? bits : ~bits & INT64_MAX;
}

/* Later ranks have no smaller keys. Depth spreads real rows evenly over the buckets. */
DEVICE uint64_t key_of(Token token, int level, double temperature) {
    if (level == BY_DEPTH) return bits_of(1 - lk_log_weight(token.y, row.best, temperature));
    if (level == BY_X) return row.cap > 0 ? descending(x_at(token.id)) : 0;
    return level == BY_Y ? descending(token.y) : (uint64_t)token.id;
}

/* The token's key at the last level, or this if it is out of range. */
constexpr uint64_t SETTLED = UINT64_MAX;

NOINLINE uint64_t key_in_range(Token token, int last_level, double temperature) {
    uint64_t key = 0;
    for (int level = 0; level <= last_level; level++) {
        key = key_of(token, level, temperature);
        if (key < key_range.low[level] || key > key_range.high[level]) return SETTLED;
    }
    return key;
}

/* At temperature 0, each token counts 1. */
DEVICE double measure_of(double y, double temperature) {
    return temperature ? weight_of(y, temperature) : 1;
}

NOINLINE int cross_list(int count, double temperature, double share, double offset, bool strictly) {
    /* A token a thread is quicker than two, and leaves most warps idle on a short list. */
    for (int i = thread(); i < LK_LIST; i += LK_THREADS)
        workspace.real[i] = i < count ? measure_of(list[i].y, temperature) : 0;
    __syncthreads();
    return cross(workspace.real[2 * thread()], workspace.real[2 * thread() + 1], share, offset,
                 strictly)
        .index;
}

DEVICE void set_key_range(int level, uint64_t low, uint64_t high) {
    if (!thread()) key_range.low[level] = low, key_range.high[level] = high;
}

/* The first token from `floor` up to `last` whose running measure reaches the target, or else the
 * last of them. It takes the list over. */
NOINLINE Token first_reaching(double floor, Token last, double temperature, double target,
                              bool strictly) {
    /* A pass settles nine bits of a key. Only a row that is being rewritten needs more. */
    constexpr int MAX_PASSES = 32;
    const double unit = temperature ? temperature : 1;
    uint64_t low = bits_of(1.0);
    int level = BY_DEPTH, shift = 45; /* 1,024 buckets down to a depth of 256 */
    __syncthreads();
    set_key_range(level, low, SETTLED - 1);
    for (int pass = 0; pass < MAX_PASSES; pass++) {
        workspace.real[2 * thread()] = workspace.real[2 * thread() + 1] = 0;
        clear_list();
        auto bucket_of = [&](uint64_t key) {
            return (key - low) >> shift < LK_LIST ? (int)((key - low) >> shift) : LK_LIST - 1;
        };
        uint64_t least = SETTLED, most = 0;
        /* Runs of one bucket are added at once, or ties would queue for the same word. */
        int run_bucket = 0;
        double run = 0;
        bool full = false;
        visit_tokens(floor, last, [&](Token token) {
            uint64_t key = key_in_range(token, level, unit);
            if (key == SETTLED) return;
            least = key < least ? key : least, most = key > most ? key : most;
            if (!full) full = append(list, LK_LIST, token) >= LK_LIST;
            if (int bucket = bucket_of(key); bucket != run_bucket) {
                if (run) atomicAdd(&workspace.real[run_bucket], run);
                run_bucket = bucket, run = 0;
            }
            run += measure_of(token.y, temperature);
        });
        if (run) atomicAdd(&workspace.real[run_bucket], run);
        __syncthreads();
        if (int count = list_count; count <= LK_LIST) {
            sort(list, count);
            int index = cross_list(count, temperature, 0, target, strictly);
            return index < 0 ? NO_TOKEN : list[index];
        }
        Crossing found = cross(workspace.real[2 * thread()], workspace.real[2 * thread() + 1], 0,
                               target, strictly);
        if (found.index < 0) break;
        target -= found.before;
        least = block_min_key(least), most = ~block_min_key(~most);
        uint64_t from = low + ((uint64_t)found.index << shift), high = from + (1ull << shift) - 1;
        high = found.index == LK_LIST - 1 || most < high ? most : high;
        low = least > from ? least : from;
        set_key_range(level, low, high);
        if (low == high && level < BY_ID) {
            if (++level == BY_X && row.cap == 0) set_key_range(level++, 0, 0);
            low = 0, high = level == BY_ID ? (uint64_t)row.end : SETTLED - 1;
            set_key_range(level, low, high);
        }
        shift = max(64 - __clzll((long long)(high - low)) - 10, 0);
    }
    return NO_TOKEN;
}

/* Sorts the first k tokens up to `last` into `tokens`, and returns their count. If they would not
 * fit, it only moves `last` to the k-th, and returns 0. */
NOINLINE int list_first(int k, Token &last, Token *tokens, int room) {
    double floor = guess_floor(k);
    int count = collect(floor, last, tokens, room);
    if (count < k && floor > last.y) count = collect(floor = -INFINITY, last, tokens, room);
    if (count > room) {
        last = first_reaching(floor, last, 0, k, false);
        if (k > room) return 0;
        count = min(collect(floor, last, tokens, room), room);
    }
    sort(tokens, count);
    count = min(count, k);
    last = count ? tokens[count - 1] : NO_TOKEN;
    return count;
}
