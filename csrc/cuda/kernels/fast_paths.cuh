/* The common requests on a single source, in float32 and in registers.
 *
 * A warp takes ten cycles or more for each instruction that waits on the last, so these count
 * instructions. They answer only what float32 proves, and leave the rest, with every bad row, to
 * the exact code. Each thread has ROUNDS entries of the table.
 *
 * An ADJUSTED row may have marks, sparse tokens and a softcap. Here its y are rounded, so margins
 * widen to cover that, and tokens that lie too close are ranked in float64. */
#pragma once

#include "noise.cuh"
#include "report.cuh"

/* What differs from row to row. */
struct RowInputs {
    RowView view;
    const Entry *table;
    float *ceilings;
    int64_t index;
    lk_noise noise;
    int target;
    double target_y;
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
DEVICE Scored block_winner(Scored own, float margin) {
    own = warp_winner(own);
    if (!lane()) memcpy(&shared_scratch.runners[warp()], &own, sizeof own);
    __syncthreads();
    own = {};
    if (lane() < WARPS) memcpy((void *)&own, &shared_scratch.runners[lane()], sizeof own);
    own = warp_winner(own);
    if (!(__int_as_float(own.score) - __int_as_float(own.second) > margin))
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

/* Two rounded y, or tops, are together within this share of either's size. */
constexpr float ROUNDING = 1e-6f;

/* Tokens that are not sparse rank as their x do. */
NOINLINE bool is_exactly_before(int a, float a_y, int b, float b_y) {
    const Marker marker;
    if (row.has_sparse && (marker.is_sparse(a) || marker.is_sparse(b)))
        return ranks_before({y_at(a), a, 0}, {y_at(b), b, 0});
    const int ids[2] = {a, b};
    float x[2] = {a_y, b_y};
    if (row.cap > 0) gather_tokens<2>(row.view, ids, x);
    return x[0] != x[1] ? x[0] > x[1] : a < b;
}

template <int ROUNDS, bool ADJUSTED> struct FastPaths {
    const Plan &plan;
    const lk_job &given;
    const RowInputs &inputs;
    const int blocks;
    const bool is_rounded = ADJUSTED && !row.exact_tops;
    const float cap = ADJUSTED ? (float)row.cap : 0;
    float best = 0;
    float slack = 0; /* what rounding may add to the error of a log weight that matters */

#define METHOD __device__ __forceinline__

    METHOD Entry entry(int round) const {
        bool exists = block_of(thread()) + round * LK_THREADS < blocks;
        return exists ? inputs.table[thread() + round * LK_THREADS] : Entry{-INFINITY, 0};
    }

    METHOD float weight(float x) const { return fast_exp2((x - best) * plan.cut_scale); }
    METHOD float score_margin() const { return SCORE_MARGIN + slack; }
    METHOD float mass_margin() const { return (float)MASS_ERROR + slack; }

    /* Nearer than this to x, the order of rounded y says nothing. */
    METHOD float blur(float x) const {
        return is_rounded ? fmaf(fminf(fabsf(x), FLT_MAX), ROUNDING, 1e-30f) : 0;
    }

    template <int COUNT> METHOD void cap_all(float *x) const {
        if (!ADJUSTED || !cap) return;
        const float inverse = (float)(1 / row.cap), ban = (float)lk_lowest_finite(inputs.view.dtype);
#pragma unroll
        for (int i = 0; i < COUNT; i++) x[i] = approx_capped(x[i], cap, inverse, ban);
    }

    METHOD void read_pair(int id, int step, float y[2]) const {
        const int ids[2] = {id, id + step};
        gather_tokens<2>(inputs.view, ids, y);
        cap_all<2>(y);
        if (!ADJUSTED || !row.marked) return;
        const Marker marker;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (!marker.allows(ids[i]))
                y[i] = -INFINITY;
            else if (marker.is_sparse(ids[i]))
                y[i] = lk_narrow(row.sparse_y[marker.place_of(ids[i])]);
        }
    }

    /* `act(first id, y)` for this lane's tokens in the blocks of the wanted rounds. */
    template <class Act> METHOD void visit(uint32_t wanted, Act act) const {
        visit_own<ROUNDS, ADJUSTED>(inputs.view, true, 0, wanted, [&](int block, Own own) {
            if (block < 0) return;
            cap_all<PER_LANE>(own.x);
            if (ADJUSTED && row.marked) {
                const Marks marks = row.marks[block];
                hide_marked(marks, own.x);
                fill_in_sparse(marks, block, own.x);
            }
            act(first_own_id(inputs.view.begin, block), own.x);
        });
    }

    METHOD uint32_t rounds_from(float floor) const {
        uint32_t wanted = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            wanted |= (uint32_t)(entry(round).top >= floor) << round;
        return wanted;
    }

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
        read_pair(id, 32, x);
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
    METHOD bool may_be_heavy(float x) const { return x - best >= plan.depth * 1.000002f - blur(best); }
    METHOD bool is_heavy(float x) const { return x - best >= plan.depth * 0.999998f + blur(best); }

    /* The weight of which top-p takes its share, unless top-k has come first. If it is not positive,
     * it is not known. */
    METHOD float whole_for_top_p() const {
        if (!plan.min_p_leads_p) return total();
        uint32_t wanted = 0;
        float own = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            wanted |= (uint32_t)may_be_heavy(entry(round).top) << round;
            if (!(entry(round).mass >= 0)) own = NAN; /* Top-p's test will want the masses. */
        }
        visit(wanted, [&](int, const float *x) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                sum += is_heavy(x[i]) ? weight(x[i]) : may_be_heavy(x[i]) ? NAN : 0;
            own += sum;
        });
        return block_sums({own, 0}, 1).x;
    }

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
            bool runs = (top > -INFINITY) & (top >= excluded.x - blur(excluded.x)) & may_be_heavy(top);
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
            bool opens = __int_as_float(best_bound) >= lead - score_margin();
            if (opens) {
                int at = (best_bound >> 5 & 15) * LK_THREADS + 32 * warp() + (best_bound & 31);
                int id = first_id(block_of(at)) + 2 * lane();
                float x[2];
                read_pair(id, 1, x);
                lk_noise key = inputs.noise;
                pin(key.seed);
                float2 noise = approx_noise_of_pairs(key, id);
#pragma unroll
                for (int round = 0; round < ROUNDS; round++)
                    if (bounds[round] == best_bound) bounds[round] = 0;
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    bool runs = is_before(x[i], id + i, excluded) & may_be_heavy(x[i]);
                    float score =
                        fmaf(x[i] - best, plan.inverse_temperature, (i ? noise.y : noise.x) + LIFT);
                    own.offer(runs ? score : 0, id + i, x[i]);
                }
            } else if (!first) {
                return block_winner(own, score_margin());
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

    METHOD bool is_before(float x, int id, const Scored &other) const {
        if (is_rounded && fabsf(x - other.x) <= blur(other.x) && id != other.id)
            return is_exactly_before(id, x, other.id, other.x);
        return (x > other.x) | ((x == other.x) & (id < other.id));
    }

    /* The weight of this lane's tokens that rank before it, or their count. */
    template <bool COUNTS = false>
    METHOD float before_winner(const Scored &winner, int first, const float *x) const {
        const float near = winner.x - blur(winner.x), far = winner.x + blur(winner.x);
        float sum = 0;
        bool is_close = false;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            sum += x[i] > far ? (COUNTS ? 1 : weight(x[i])) : 0;
            is_close |= (x[i] >= near) & (x[i] <= far);
        }
        if (!is_close) return sum;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (x[i] >= near && x[i] <= far && own_id(first, i) != winner.id &&
                is_before(x[i], own_id(first, i), winner))
                sum += COUNTS ? 1 : weight(x[i]);
        return sum;
    }

    enum Verdict { INSIDE, OUTSIDE, TOO_CLOSE };

    /* Of the weight before the winner, an unread block holds from its top's to all its own. Blocks
     * are read from the least certain on, until that settles it. */
    METHOD Verdict test_top_p(const Scored &winner, float whole) const {
        const int own_block = (winner.id - origin_of(inputs.view.begin)) / LK_BLOCK;
        const float limit = plan.top_p * whole, margin = mass_margin();
        const float near = winner.x - blur(winner.x), far = winner.x + blur(winner.x);
        uint32_t unread = (1 << ROUNDS) - 1;
        float found = 0, least_spread = whole * 0x1p-10f;
#pragma unroll 1
        for (int level = 0;; level++) {
            float2 before = {found, found};
            uint32_t next = 0;
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                Entry own = entry(round);
                if (!(unread >> round & 1 && own.top >= near)) continue;
                float top = weight(own.top), high = own.mass * top,
                      low = own.top > far ? top : 0;
                if (block_of(thread()) + round * LK_THREADS == own_block)
                    high = fmaf(high, margin, high - weight(winner.x));
                before.x += low, before.y += high;
                next |= (uint32_t)(level == 3 || high - low >= least_spread) << round;
            }
            before = block_sums(before, level & 1);
            if (before.y <= limit * (1 - margin)) return INSIDE;
            if (before.x > limit * (1 + margin)) return OUTSIDE;
            if (level == 4) return TOO_CLOSE;
            visit(next, [&](int first, const float *x) { found += before_winner(winner, first, x); });
            unread &= ~next;
            least_spread *= 0x1p-3f;
        }
    }

    METHOD int draw_by_gumbel() const {
        const float whole = plan.top_p < 1 ? whole_for_top_p() : 1;
        if (!(whole > 0)) return UNSETTLED;
        Scored excluded = {0, 0, -1, -INFINITY};
#pragma unroll 1
        for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
            Scored winner = gumbel_max(attempt, excluded);
            if (winner.id < 0 || !is_heavy(winner.x)) break;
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
    METHOD double exact_y(uint64_t key) const { return is_rounded ? y_at(id_of(key)) : x_of(key); }

    /* Sorts the best k, and returns their count; 0 if that fails. */
    METHOD int list_best(float own) const {
        float floor = find_floor(own);
        floor = fmaxf(floor - 2 * blur(floor), -FLT_MAX);
        visit(rounds_from(floor), [&](int first, const float *x) {
            int count = 0;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) count += x[i] >= floor;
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
        if (is_rounded) { /* If each token ranks before the next, all are in order. */
            bool is_late = false;
            if (thread() + 1 < count) {
                const uint64_t token = sorted()[thread()], next = sorted()[thread() + 1];
                is_late = !is_before(x_of(token), id_of(token), {0, 0, id_of(next), x_of(next)});
            }
            if (__syncthreads_count(is_late)) return 0;
        }
        return min(count, plan.k);
    }

    /* Thread r has rank r. Tokens near a cut are scored too, and settle nothing if they win. */
    METHOD int cut_list(int count) const {
        const bool listed = thread() < count;
        const uint64_t key = listed ? sorted()[thread()] : 0;
        const float x = listed ? x_of(key) : -INFINITY;
        const bool draws = plan.operation != LK_OP_FILTER;
        float noise = listed && draws ? approx_noise_of(inputs.noise, id_of(key)) : 0;
        bool sure = listed && is_heavy(x), maybe = listed && may_be_heavy(x);
        if (plan.top_p < 1) {
            /* A token that min-p may or may not keep leaves the sum unknown. */
            const float own = !plan.min_p_leads_p || sure ? weight(x) : maybe ? NAN : 0;
            float through = inclusive_scan(own), before = __shfl_up_sync(ALL, through, 1);
            if (lane() == 31) shared_scratch.sums[0][warp()].x = through;
            __syncthreads();
            float whole = 0;
            before = lane() ? before : 0;
#pragma unroll
            for (int i = 0; i < MAX_FAST_K / 32; i++) {
                whole += shared_scratch.sums[0][i].x;
                before += i < warp() ? shared_scratch.sums[0][i].x : 0;
            }
            if (!plan.k_leads_p) whole = whole_for_top_p();
            if (!(whole > 0)) return UNSETTLED;
            sure &= before <= plan.top_p * whole * (1 - mass_margin());
            maybe &= before <= plan.top_p * whole * (1 + mass_margin());
        }
        if (!draws) {
            int kept = __syncthreads_count(maybe);
            if (!kept || kept != __syncthreads_count(sure)) return UNSETTLED;
            if (plan.k_is_guessed && kept == plan.k) return UNSETTLED;
            if (thread() == kept - 1) given.summaries[inputs.index] = {best, 1, {exact_y(key), id_of(key), 0}};
            return WRITTEN;
        }
        Scored own;
        own.offer(maybe ? fmaf(x - best, plan.inverse_temperature, noise + LIFT) : 0,
                  sure ? id_of(key) : UNSETTLED, x);
        int id = block_winner(own, score_margin()).id;
        return id < 0 ? UNSETTLED : id;
    }

    /* The target's log-probability and rank. */
    METHOD void write_standing(int count, double logprob) const {
        const bool is_target = thread() < count && id_of(sorted()[thread()]) == inputs.target;
        int rank = thread() + 1;
        bool writes = is_target;
        if (!__syncthreads_count(is_target)) {
            const Scored target = {0, 0, inputs.target, lk_narrow(inputs.target_y)};
            float own = 0;
            if (target.x > -INFINITY)
                visit(rounds_from(fmaxf(target.x - blur(target.x), -FLT_MAX)),
                      [&](int first, const float *x) { own += before_winner<true>(target, first, x); });
            own = block_sums({own, 0}, 0).x;
            rank = target.x > -INFINITY ? (int)own + 1 : -1;
            writes = !thread();
        }
        if (writes) given.numbers[inputs.index] = logprob, given.ranks[inputs.index] = rank;
    }

    METHOD int write_list(int count) const {
        const bool as_logprobs = plan.operation != LK_OP_TOP_K;
        const float whole = as_logprobs ? total() : 1, log_total = logf(whole);
        if (!(whole > 0)) return UNSETTLED;
        auto value_of = [&](double y) {
            return as_logprobs ? fmin(lk_log_weight(y, best, plan.temperature) - log_total, 0.0) : y;
        };
        FOR_SHARE(i, 0, given.k) {
            const uint64_t key = i < count ? sorted()[i] : 0;
            given.top_ids[inputs.index * given.k + i] = id_of(key);
            put_value(given.top_values, given.out_dtype, inputs.index * given.k + i,
                      i < count ? value_of(exact_y(key)) : -INFINITY);
        }
        if (plan.operation == LK_OP_REPORT) write_standing(count, value_of(inputs.target_y));
        return WRITTEN;
    }

    METHOD int write_sum() const {
        const float whole = total();
        if (!(whole > 0)) return UNSETTLED;
        if (thread()) return WRITTEN;
        const double value = logf(whole) + lk_log_weight(best, inputs.target_y, plan.temperature);
        if (plan.operation == LK_OP_LOG_SOFTMAX)
            given.summaries[inputs.index] = {best, whole, WHOLE_ROW};
        else
            ((double *)plan.results)[inputs.index] =
                plan.operation == LK_OP_NLL ? fmax(value, 0.0) : value;
        return WRITTEN;
    }

    METHOD int answer() {
        const float own = find_best();
        if (!(best > -INFINITY)) return UNSETTLED;
        if (is_rounded) {
            /* A token that matters lies at most 48 temperatures under the best. */
            const float inverse = fmaxf(plan.inverse_temperature, plan.cut_scale * (float)(1 / LOG2E));
            slack = ROUNDING * fmaf(fabsf(best), inverse, 48);
            if (!(slack < 1e-2f && fabsf(best) < 1e30f)) return UNSETTLED;
        }
        if (plan.fast_path == TO_BEST && !is_rounded) return first_token();
        if (plan.fast_path == BY_SUM) return write_sum();
        if (plan.fast_path == BY_GUMBEL) return draw_by_gumbel();
        const int count = plan.k ? list_best(own) : 0;
        if (plan.k && !count) return UNSETTLED;
        if (plan.fast_path == TO_BEST) return id_of(sorted()[0]);
        const bool cuts = plan.operation == LK_OP_SAMPLE || plan.operation == LK_OP_VERIFY ||
                          plan.operation == LK_OP_FILTER;
        return cuts ? cut_list(count) : write_list(count);
    }

#undef METHOD
};

/* Each thread must see its entries of the table. */
template <bool ADJUSTED>
DEVICE int take_fast_path(const Plan &plan, const lk_job &given, const RowInputs &inputs) {
    const int blocks = blocks_of(inputs.view.begin, inputs.view.end);
    if (blocks <= MAX_ROUNDS / 2 * LK_THREADS)
        return FastPaths<MAX_ROUNDS / 2, ADJUSTED>{plan, given, inputs, blocks}.answer();
    return FastPaths<MAX_ROUNDS, ADJUSTED>{plan, given, inputs, blocks}.answer();
}
