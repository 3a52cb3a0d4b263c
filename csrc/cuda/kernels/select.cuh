/* Where a running count or weight crosses a target, among more tokens than the list holds.
 *
 * Each pass sorts the tokens still in range into buckets, and keeps the one that the target
 * falls in. Ties move the search on to the next key of the contract's order. */
#pragma once

#include "rank.cuh"

/* How tokens line up, and what is summed along them. */
struct Lineup {
    double temperature;
    double total;    /* no less than the weight of all; 0 if each token counts 1 */
    bool is_typical; /* not by rank, but by how near the log weight is to `centre` */
    double centre;

    /* A token that ranks as this one lines up. `open` says that it is above the centre. */
    __device__ __forceinline__ Token lined_up(Token token, double log_weight) const {
        if (!is_typical) return token;
        return {fmax(-fabs(log_weight - centre), -DBL_MAX), token.id, log_weight > centre};
    }

    __device__ __forceinline__ double measure_of(Token lined) const {
        if (!total) return 1;
        return is_typical ? exp(lined.open ? centre - lined.y : centre + lined.y)
                          : weight_of(lined.y, temperature);
    }
};

#define BY_COUNT (Lineup{1, 0, false, 0})
#define BY_WEIGHT(temperature, total) (Lineup{temperature, total, false, 0})

enum Level { BY_DEPTH, BY_Y, BY_X, BY_ID, LEVELS };

static __shared__ struct {
    uint64_t low[LEVELS], high[LEVELS];
} key_range;

DEVICE uint64_t bits_of(double value) { return (uint64_t)__double_as_longlong(value); }

DEVICE uint64_t descending(double value) {
    uint64_t bits = bits_of(value + 0.0);
    return bits >> 63 ? bits : ~bits & INT64_MAX;
}

constexpr uint64_t SETTLED = UINT64_MAX;

/* The key at the last level of a token whose depth is in range, or SETTLED if another key is not.
 * Later tokens have no smaller keys. */
NOINLINE uint64_t deeper_key(Token token, int last_level) {
    uint64_t key = 0;
    for (int level = BY_Y; level <= last_level; level++) {
        key = level == BY_Y    ? descending(token.y)
              : level == BY_ID ? (uint64_t)token.id
              : row.cap > 0    ? descending(x_at(token.id))
                               : 0;
        if (key < key_range.low[level] || key > key_range.high[level]) return SETTLED;
    }
    return key;
}

NOINLINE int cross_list(int count, Lineup lineup, double share, double offset, bool strictly) {
    /* A token a thread is quicker than two, and leaves most warps idle on a short list. */
    for (int i = thread(); i < LK_LIST; i += LK_THREADS)
        workspace.real[i] = i < count ? lineup.measure_of(list[i]) : 0;
    __syncthreads();
    return cross(workspace.real[2 * thread()], workspace.real[2 * thread() + 1], share, offset,
                 strictly)
        .index;
}

DEVICE void set_key_range(int level, uint64_t low, uint64_t high) {
    if (!thread()) key_range.low[level] = low, key_range.high[level] = high;
}

/* Shared memory adds only 32-bit integers without a loop of retries. */
DEVICE void add_to_bucket(int bucket, uint64_t amount) {
    uint32_t *halves = (uint32_t *)&workspace.keys[bucket];
    const uint32_t low = (uint32_t)amount, before = atomicAdd(halves, low);
    if (uint32_t high = (uint32_t)(amount >> 32) + (before + low < low))
        atomicAdd(halves + 1, high);
}

/* The first token from `floor` up to `last` whose running measure reaches the target, or else the
 * last of them, as it lines up. It takes the list over. */
NOINLINE Token first_reaching(double floor, Token last, Lineup lineup, double target,
                              bool strictly) {
    /* A pass settles nine bits of a key. Only a row that is being rewritten needs more. */
    constexpr int MAX_PASSES = 32;
    const LogWeight log_weight(lineup.temperature);
    const double scale = lineup.total ? ldexp(1.0, 61 - ilogb(lineup.total)) : 1;
    auto depth_of = [&](double exponent) { return bits_of(1 + fabs(exponent - lineup.centre)); };
    auto amount_of = [&](double exponent) {
        return lineup.total ? (uint64_t)(quick_exp2(exponent * LOG2E) * scale) : 1;
    };
    /* Depth spreads real rows evenly: 1,024 buckets go down to 256. */
    uint64_t low = bits_of(1.0), shallowest = low, deepest = SETTLED - 1;
    int level = BY_DEPTH, shift = 45;
    __syncthreads();
    for (int pass = 0; pass < MAX_PASSES; pass++) {
        workspace.keys[2 * thread()] = workspace.keys[2 * thread() + 1] = 0;
        clear_list();
        uint64_t least = SETTLED, most = 0;
        if (pass == 0) { /* It meets most of the tokens, so it only fills the buckets. */
            auto add = [&](double exponent) {
                const uint32_t steps = (uint32_t)(depth_of(exponent) >> 45) - (0x3ffu << 7);
                add_to_bucket((int)min(steps, LK_LIST - 1u), amount_of(exponent));
            };
            visit_range(
                floor, last,
                [&](int, const float *x) {
#pragma unroll
                    for (int i = 0; i < PER_LANE; i++)
                        if (x[i] > -INFINITY) add(log_weight.of_float(x[i]));
                },
                [&](Token token) { add(log_weight(token.y)); });
            least = shallowest, most = deepest;
        } else {
            /* Runs of one bucket are added at once, or ties would queue for the same word. */
            int run_bucket = 0;
            uint64_t run = 0;
            bool full = false;
            auto is_in_range = [&](double exponent) {
                return depth_of(exponent) - shallowest <= deepest - shallowest;
            };
            auto take = [&](Token token) {
                const double exponent = log_weight(token.y);
                if (!is_in_range(exponent)) return;
                const Token lined = lineup.lined_up(token, exponent);
                const uint64_t key =
                    level == BY_DEPTH ? depth_of(exponent) : deeper_key(lined, level);
                if (key == SETTLED) return;
                least = key < least ? key : least, most = key > most ? key : most;
                if (!full) full = append(list, LK_LIST, lined) >= LK_LIST;
                const uint64_t steps = (key - low) >> shift;
                if (int bucket = steps < LK_LIST ? (int)steps : LK_LIST - 1; bucket != run_bucket) {
                    if (run) add_to_bucket(run_bucket, run);
                    run_bucket = bucket, run = 0;
                }
                run += amount_of(exponent);
            };
            visit_range(
                floor, last,
                [&](int first, float *x) {
#pragma unroll
                    for (int i = 0; i < PER_LANE; i++)
                        if (!is_in_range(log_weight(x[i]))) x[i] = -INFINITY;
                    for_finite(first, x, take);
                },
                take);
            if (run) add_to_bucket(run_bucket, run);
        }
        __syncthreads();
        if (int count = list_count; pass && count <= LK_LIST) {
            sort(list, count);
            int index = cross_list(count, lineup, 0, target, strictly);
            return index < 0 ? NO_TOKEN : list[index];
        }
        Crossing found =
            cross((double)workspace.keys[2 * thread()] / scale,
                  (double)workspace.keys[2 * thread() + 1] / scale, 0, target, strictly);
        if (found.index < 0) break;
        target -= found.before;
        if (pass) least = block_min_key(least), most = ~block_min_key(~most);
        uint64_t from = low + ((uint64_t)found.index << shift), high = from + (1ull << shift) - 1;
        high = found.index == LK_LIST - 1 || most < high ? most : high;
        low = least > from ? least : from;
        if (level == BY_DEPTH) {
            shallowest = low, deepest = high;
            const double reach = (__longlong_as_double((long long)high) - lineup.centre) * 1.000001;
            floor = fmax(floor, row.best - lineup.temperature * (reach - 1));
        }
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

/* Raises a floor that many more than k tokens reach, to a little under the k-th. The best tokens
 * share few blocks, so the blocks' tops give a poor floor for a large k. */
NOINLINE double raise_floor(double floor, int k, Token last) {
    const float top = row.top, scale = (LK_LIST - 1) / fminf(top - (float)floor, 32);
    if (!(scale < 1e30f)) return floor;
    __syncthreads();
    workspace.whole[2 * thread()] = workspace.whole[2 * thread() + 1] = 0;
    __syncthreads();
    auto add = [&](float y) {
        const float depth = (top - y) * scale;
        if (depth >= 0 && depth < LK_LIST) atomicAdd(&workspace.whole[(int)depth], 1);
    };
    visit_range(
        floor, last,
        [&](int, const float *x) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) add(x[i]);
        },
        [&](Token token) { add(lk_narrow(token.y)); });
    __syncthreads();
    const int bucket =
        cross(workspace.whole[2 * thread()], workspace.whole[2 * thread() + 1], 0, k, false).index;
    return fmax(floor, top - (bucket + 1.01) / scale);
}

/* Sorts the first k tokens up to `last` into `tokens`, and returns their count. If they would not
 * fit, it only moves `last` to the k-th, and returns 0. */
NOINLINE int list_first(int k, Token &last, Token *tokens, int room) {
    double floor = guess_floor(k);
    if (k > LK_LIST / 4 && k <= room) floor = raise_floor(floor, k, last);
    int count = collect(floor, last, tokens, room);
    if (count < k && floor > last.y) count = collect(floor = -INFINITY, last, tokens, room);
    if (count > room) {
        last = first_reaching(floor, last, BY_COUNT, k, false);
        if (k > room) return 0;
        count = min(collect(floor, last, tokens, room), room);
    }
    sort(tokens, count);
    count = min(count, k);
    last = count ? tokens[count - 1] : NO_TOKEN;
    return count;
}
