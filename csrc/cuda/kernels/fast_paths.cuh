/* The common requests on a bare row, in float32 and in registers.
 *
 * A warp takes ten cycles or more for each instruction that waits on the last, so these count
 * instructions. They answer only what float32 proves, and leave the rest, with every bad row, to
 * the exact code. Each thread has ROUNDS slots of the table. */
#pragma once

#include "noise.cuh"
#include "rank.cuh"

/* What differs from row to row. */
struct RowInputs {
    RowView view;
    const Entry *table;
    float *ceilings;
    int64_t index;
    lk_noise noise;
    float target_x;
};

enum { UNSETTLED = -2, WRITTEN = -1 }; /* or a token */

/* The best token so far. LIFT makes all scores that can win positive, so they order as bits. */
struct __align__(16) Scored {
    int score = 0, second = 0, id = -1;
    float x = 0;
    __device__ __forceinline__ void offer(float lifted, int other, float other_x) {
        int bits = __float_as_int(lifted);
        second = max(second, min(bits, score));
        if (bits > score) score = bits, id = other, x = other_x;
    }
};

constexpr float LIFT = 64;

/* Each place is written again only after another barrier. */
static __shared__ struct {
    int tops[WARPS];
    uint4 runners[WARPS];
    float2 sums[2][WARPS];
    int leads[MAX_ATTEMPTS];
} shared_scratch;

DEVICE Scored warp_winner(Scored own) {
    int most = __reduce_max_sync(ALL, own.score);
    int holder = __ffs((int)__ballot_sync(ALL, own.score == most)) - 1;
    return {most, __reduce_max_sync(ALL, lane() == holder ? own.second : own.score),
            __shfl_sync(ALL, own.id, holder), __shfl_sync(ALL, own.x, holder)};
}

/* Its id is UNSETTLED if the two best scores are too close. */
DEVICE Scored block_winner(Scored own) {
    own = warp_winner(own);
    if (!lane()) memcpy(&shared_scratch.runners[warp()], &own, sizeof own);
    __syncthreads();
    own = {};
    if (lane() < WARPS) memcpy((void *)&own, &shared_scratch.runners[lane()], sizeof own);
    own = warp_winner(own);
    if (!(__int_as_float(own.score) - __int_as_float(own.second) > SCORE_MARGIN))
        own.id = UNSETTLED;
    return own;
}

/* Calls in a row must alternate `side`. */
DEVICE float2 block_sums(float2 own, int side) {
    auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    own = warp_reduce<32>(own, add);
    if (!lane()) shared_scratch.sums[side][warp()] = own;
    __syncthreads();
    return warp_reduce<WARPS>(shared_scratch.sums[side][lane() % WARPS], add);
}

template <int ROUNDS> struct FastPaths {
    const Plan &plan;
    const lk_job &given;
    const RowInputs &inputs;
    const int blocks;
    float best;

#define METHOD __device__ __forceinline__

    METHOD Entry entry(int round) const {
        bool exists = block_of(thread()) + round * LK_THREADS < blocks;
        return exists ? inputs.table[thread() + round * LK_THREADS] : Entry{-INFINITY, 0};
    }

    METHOD float weight(float x) const { return fast_exp2((x - best) * plan.cut_scale); }
    METHOD int first_id(int block) const { return origin_of(inputs.view.begin) + block * LK_BLOCK; }

    /* This thread's greatest top. `best` is then NaN or -inf for a bad row. */
    METHOD float find_best() {
        float own = entry(0).top;
#pragma unroll
        for (int round = 1; round < ROUNDS; round++) own = max_or_nan(own, entry(round).top);
        int top = __reduce_max_sync(ALL, isnan(own) ? INT_MAX : lk_key_order(own));
        if (!lane()) shared_scratch.tops[warp()] = top;
        if (thread() < MAX_ATTEMPTS) shared_scratch.leads[thread()] = 0;
        if (!thread()) list_count = 0;
        __syncthreads();
        best = lk_key_from_order(__reduce_max_sync(ALL, shared_scratch.tops[lane() % WARPS]));
        return own;
    }

    METHOD int first_token() const {
        int block = INT_MAX;
#pragma unroll
        for (int round = ROUNDS - 1; round >= 0; round--)
            if (entry(round).top == best) block = block_of(thread()) + round * LK_THREADS;
        int id = first_id(block_min(block)) + lane();
        float x[2];
        read_tokens<2>(inputs.view, id, 32, x);
        id = __reduce_min_sync(ALL, x[0] == best ? id : x[1] == best ? id + 32 : INT_MAX);
        return id == INT_MAX ? UNSETTLED : id;
    }

    METHOD float total() const {
        float own = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            own = fmaf(entry(round).mass, weight(entry(round).top), own);
        return block_sums({own, 0}, 1).x;
    }

    /* Whether min-p keeps it, with a margin for it or against it. */
    METHOD bool is_heavy(float x, float margin) const { return x - best >= plan.depth * margin; }

    /* Among the tokens that rank before `excluded`. */
    METHOD Scored gumbel_max(int attempt, const Scored &excluded) const {
        /* A bound, rounded up to make room for its round and lane. */
        int bounds[ROUNDS];
        const int last_round = (blocks - 1) / LK_THREADS;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            float top = entry(round).top;
            float ceiling = inputs.ceilings[min(round, last_round) * LK_THREADS + thread()];
            int bound = __float_as_int(fmaf(top - best, plan.inverse_temperature, ceiling + LIFT));
            bool runs = (top > -INFINITY) & (top >= excluded.x) & is_heavy(top, 1.000001f);
            bounds[round] = runs ? ((bound | 511) + 1) | round << 5 | lane() : 0;
        }
        Scored own;
        float lead = LIFT + (float)LK_LEAST_WINNING_SCORE;
#pragma unroll 1
        for (bool first = true;; first = false) {
            int best_bound = bounds[0];
#pragma unroll
            for (int round = 1; round < ROUNDS; round++)
                best_bound = max(best_bound, bounds[round]);
            best_bound = __reduce_max_sync(ALL, best_bound);
            bool opens = __int_as_float(best_bound) >= lead - SCORE_MARGIN;
            if (opens) {
                int slot = (best_bound >> 5 & 15) * LK_THREADS + 32 * warp() + (best_bound & 31);
                int id = first_id(block_of(slot)) + 2 * lane();
                float x[2];
                read_tokens<2>(inputs.view, id, 1, x);
                lk_noise key = inputs.noise;
                pin(key.seed);
                float2 noise = approx_noise_of_pairs(key, id);
#pragma unroll
                for (int round = 0; round < ROUNDS; round++)
                    if (bounds[round] == best_bound) bounds[round] = 0;
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    bool runs = is_before(x[i], id + i, excluded) & is_heavy(x[i], 1.000001f);
                    float score =
                        fmaf(x[i] - best, plan.inverse_temperature, (i ? noise.y : noise.x) + LIFT);
                    own.offer(runs ? score : 0, id + i, x[i]);
                }
            } else if (!first) {
                return block_winner(own);
            }
            int most = __reduce_max_sync(ALL, own.score), *shared = &shared_scratch.leads[attempt];
            if (!lane()) most = max(most, atomicMax(shared, most));
            if (first) { /* After all have opened their best block, few need another. */
                __syncthreads();
                if (!lane()) most = atomicMax(shared, 0);
            }
            lead = fmaxf(lead, __int_as_float(__shfl_sync(ALL, most, 0)));
        }
    }

    METHOD static bool is_before(float x, int id, const Scored &other) {
        return (x > other.x) | ((x == other.x) & (id < other.id));
    }

    enum Verdict { INSIDE, OUTSIDE, TOO_CLOSE };

    /* Of the weight before the winner, an unread block holds from its top's to all its own. Blocks
     * are read from the least certain on, until that settles it. */
    METHOD Verdict test_top_p(const Scored &winner, float whole) const {
        const int own_block = (winner.id - origin_of(inputs.view.begin)) / LK_BLOCK;
        const float limit = plan.top_p * whole, margin = (float)MASS_ERROR;
        const float above = lk_next_key(winner.x);
        uint32_t unread = (1 << ROUNDS) - 1;
        float found = 0, least_spread = whole * 0x1p-10f;
#pragma unroll 1
        for (int level = 0;; level++) {
            float2 before = {found, found};
            uint32_t next = 0;
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                Entry own = entry(round);
                if (!(unread >> round & 1 && own.top >= winner.x)) continue;
                float top = weight(own.top), high = own.mass * top,
                      low = own.top > winner.x ? top : 0;
                if (block_of(thread()) + round * LK_THREADS == own_block)
                    high = fmaf(high, margin, high - weight(winner.x));
                before.x += low, before.y += high;
                next |= (uint32_t)(level == 3 || high - low >= least_spread) << round;
            }
            before = block_sums(before, level & 1);
            if (before.y <= limit * (1 - margin)) return INSIDE;
            if (before.x > limit * (1 + margin)) return OUTSIDE;
            if (level == 4) return TOO_CLOSE;
            visit_own<ROUNDS>(inputs.view, 0, next, [&](int block) {
                if (block < 0) return;
                int first = first_own_id(inputs.view.begin, block);
                float x[PER_LANE], sum = 0;
                load_own(inputs.view, first, x);
                if (block == own_block) {
#pragma unroll
                    for (int i = 0; i < PER_LANE; i++)
                        if (!is_before(x[i], own_id(first, i), winner)) x[i] = -INFINITY;
                }
                const float least = block <= own_block ? winner.x : above;
#pragma unroll
                for (float each : x) sum += each >= least ? weight(each) : 0;
                found += sum;
            });
            unread &= ~next;
            least_spread *= 0x1p-3f;
        }
    }

    METHOD int draw_by_gumbel() const {
        const float whole = plan.top_p < 1 ? total() : 0;
        Scored excluded = {0, 0, -1, -INFINITY};
#pragma unroll 1
        for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
            Scored winner = gumbel_max(attempt, excluded);
            if (winner.id < 0 || !is_heavy(winner.x, 0.999999f)) break;
            Verdict verdict = plan.top_p < 1 ? test_top_p(winner, whole) : INSIDE;
            if (verdict != OUTSIDE) return verdict == INSIDE ? winner.id : UNSETTLED;
            /* All that ranks after it is outside too, and the noise is the same next time. */
            excluded = winner;
        }
        return UNSETTLED;
    }

    /* A value that k threads' tops reach, and few more. */
    METHOD float find_floor(float own) const {
        float floor = -FLT_MAX, step = 8, probe = best - step;
#pragma unroll 1
        for (int i = 0; i < 24; i++) {
            int count = __syncthreads_count(own >= probe);
            if (count >= plan.k) floor = probe;
            if (count >= plan.k && count <= plan.k + plan.k / 4) break;
            step *= floor > -FLT_MAX ? 0.5f : 2;
            probe += count >= plan.k ? step : -step;
        }
        return floor;
    }

    /* Keys order as ranks do. The sorted ones follow the collected. */
    METHOD static uint64_t *sorted() { return workspace.keys + LK_THREADS; }
    METHOD static float x_of(uint64_t key) { return lk_key_from_order((int)(key >> 32) ^ INT_MIN); }
    METHOD static int id_of(uint64_t key) { return ~(int)key; }

    /* Sorts the best k, and returns their count; 0 if too many tokens reach the floor. */
    METHOD int list_best(float own) const {
        const float floor = find_floor(own);
        uint32_t wanted = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            wanted |= (uint32_t)(entry(round).top >= floor) << round;
        visit_own<ROUNDS>(inputs.view, 0, wanted, [&](int block) {
            if (block < 0) return;
            int first = first_own_id(inputs.view.begin, block), count = 0;
            float x[PER_LANE];
            load_own(inputs.view, first, x);
#pragma unroll
            for (float each : x) count += each >= floor;
            int place = count ? atomicAdd(&list_count, count) : LK_THREADS;
            if (place + count > LK_THREADS || !count) return;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                if (x[i] >= floor)
                    workspace.keys[place++] = (uint64_t)(uint32_t)(lk_key_order(x[i]) ^ INT_MIN)
                                                  << 32 |
                                              (uint32_t)~own_id(first, i);
        });
        __syncthreads();
        const int count = list_count;
        if (count > LK_THREADS) return 0;
        /* As many lanes as there is room for share the counting of a token's rank. */
        const int shift = count <= 64 ? 3 : count <= 128 ? 2 : count <= 256, lanes = 1 << shift;
        const int place = thread() >> shift;
        const uint64_t key = place < count ? workspace.keys[place] : 0;
        int rank = 0;
        if (place < count) {
#pragma unroll 8
            for (int other = thread() & (lanes - 1); other < count; other += lanes)
                rank += workspace.keys[other] > key;
        }
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2) {
            int more = __shfl_xor_sync(ALL, rank, distance);
            if (distance < lanes) rank += more;
        }
        if (place < count && !(thread() & (lanes - 1))) sorted()[rank] = key;
        __syncthreads();
        return min(count, plan.k);
    }

    /* Thread r has rank r. Tokens near a cut are scored too, and settle nothing if they win. */
    METHOD int cut_list(int count) const {
        const bool listed = thread() < count;
        const uint64_t key = listed ? sorted()[thread()] : 0;
        const float x = listed ? x_of(key) : -INFINITY;
        const bool draws = plan.operation != LK_OP_FILTER;
        float noise = listed && draws ? approx_noise_of(inputs.noise, id_of(key)) : 0;
        bool sure = listed && is_heavy(x, 0.999999f), maybe = listed && is_heavy(x, 1.000001f);
        if (plan.top_p < 1) {
            float through = inclusive_scan(weight(x)), before = __shfl_up_sync(ALL, through, 1);
            if (lane() == 31) shared_scratch.sums[0][warp()].x = through;
            __syncthreads();
            float whole = 0;
            before = lane() ? before : 0;
#pragma unroll
            for (int i = 0; i < MAX_FAST_K / 32; i++) {
                whole += shared_scratch.sums[0][i].x;
                before += i < warp() ? shared_scratch.sums[0][i].x : 0;
            }
            if (plan.k_is_guessed) whole = total();
            sure &= before <= plan.top_p * whole * (float)(1 - MASS_ERROR);
            maybe &= before <= plan.top_p * whole * (float)(1 + MASS_ERROR);
        }
        if (!draws) {
            int kept = __syncthreads_count(maybe);
            if (!kept || kept != __syncthreads_count(sure)) return UNSETTLED;
            if (plan.k_is_guessed && kept == plan.k) return UNSETTLED;
            if (thread() == kept - 1) given.summaries[inputs.index] = {best, 1, {x, id_of(key), 0}};
            return WRITTEN;
        }
        Scored own;
        own.offer(maybe ? fmaf(x - best, plan.inverse_temperature, noise + LIFT) : 0,
                  sure ? id_of(key) : UNSETTLED, x);
        int id = block_winner(own).id;
        return id < 0 ? UNSETTLED : id;
    }

    METHOD int write_list(int count) const {
        const bool as_logprobs = plan.operation == LK_OP_TOP_LOGPROBS;
        const float log_total = as_logprobs ? logf(total()) : 0;
        if (thread() >= plan.k) return WRITTEN;
        const uint64_t key = thread() < count ? sorted()[thread()] : 0;
        const double x = thread() < count ? x_of(key) : -INFINITY;
        given.top_ids[inputs.index * plan.k + thread()] = id_of(key);
        ((float *)given.top_values)[inputs.index * plan.k + thread()] =
            lk_narrow(as_logprobs ? lk_log_weight(x, best, plan.temperature) - log_total : x);
        return WRITTEN;
    }

    METHOD int write_sum() const {
        const float whole = total();
        if (thread()) return WRITTEN;
        if (plan.operation == LK_OP_LOG_SOFTMAX)
            given.summaries[inputs.index] = {best, whole, WHOLE_ROW};
        else
            ((double *)plan.results)[inputs.index] =
                logf(whole) + lk_log_weight(best, inputs.target_x, plan.temperature);
        return WRITTEN;
    }

    METHOD int answer() {
        const float own = find_best();
        if (!(best > -INFINITY)) return UNSETTLED;
        if (plan.fast_path == TO_BEST) return first_token();
        if (plan.fast_path == BY_SUM) return write_sum();
        if (plan.fast_path == BY_GUMBEL) return draw_by_gumbel();
        const int count = list_best(own);
        if (!count) return UNSETTLED;
        bool lists = plan.operation == LK_OP_TOP_K || plan.operation == LK_OP_TOP_LOGPROBS;
        return lists ? write_list(count) : cut_list(count);
    }

#undef METHOD
};

/* The table must be whole, and seen by all threads. */
DEVICE int take_fast_path(const Plan &plan, const lk_job &given, const RowInputs &inputs) {
    const int blocks = blocks_of(inputs.view.begin, inputs.view.end);
    if (blocks <= MAX_ROUNDS / 2 * LK_THREADS)
        return FastPaths<MAX_ROUNDS / 2>{plan, given, inputs, blocks, 0}.answer();
    return FastPaths<MAX_ROUNDS>{plan, given, inputs, blocks, 0}.answer();
}
