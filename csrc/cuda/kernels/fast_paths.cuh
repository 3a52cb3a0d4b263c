/* The common requests on a single source, in float32 and in registers.
 *
 * A warp takes ten cycles or more for each instruction that waits on the last, so these count
 * instructions. They answer only what float32 proves, and leave the rest, with every bad row, to
 * the exact code. */
#pragma once

#include "fast_row.cuh"

template <int ROUNDS, RowKind KIND> struct FastPaths : FastRow<ROUNDS, KIND> {
    using Base = FastRow<ROUNDS, KIND>;
    using Base::ADJUSTED, Base::HAS_CAP;
    using Base::blur, Base::y_of, Base::depth_of, Base::weight_at, Base::is_rounded, Base::total;
    using Base::entry, Base::rounds_from, Base::visit, Base::visit_sparse, Base::sum_before;
    using Base::plan, Base::inputs, Base::blocks, Base::best, Base::cap, Base::sparse_count;

    const lk_job &given;
    const double target_y;
    float slack = 0; /* what a softcap's rounding may add to the error of a log weight */

    METHOD float score_margin() const { return SCORE_MARGIN + slack; }
    METHOD float mass_margin() const { return (float)MASS_ERROR + slack; }

    /* Whether min-p keeps a token at this depth, with a margin for it or against it. */
    METHOD float deepest() const { return plan.depth * 1.000002f - blur(best); }
    METHOD bool may_be_heavy(float depth) const { return depth >= deepest(); }
    METHOD bool is_heavy(float depth) const { return depth >= plan.depth * 0.999998f + blur(best); }

    /* One that min-p may or may not keep leaves a sum unknown. */
    METHOD float heavy_weight(float depth) const {
        return is_heavy(depth) ? weight_at(depth) : may_be_heavy(depth) ? NAN : 0;
    }

    METHOD int first_token() const {
        int block = INT_MAX;
#pragma unroll
        for (int round = ROUNDS - 1; round >= 0; round--)
            if (entry(round).top == best) block = block_of(thread()) + round * LK_THREADS;
        int id = this->first_id(block_min(block)) + lane();
        float x[2];
        this->read_pair(id, 32, x);
        id = __reduce_min_sync(ALL, x[0] == best ? id : x[1] == best ? id + 32 : INT_MAX);
        return id == INT_MAX ? UNSETTLED : id;
    }

    /* The weight of which top-p takes its share, unless top-k has come first. If it is not
     * positive, it is not known. Only a slot can have min-p first. */
    METHOD float whole_for_top_p() const {
        if (!ADJUSTED || !plan.min_p_leads_p) return total();
        uint32_t wanted = 0;
        float own = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            wanted |= (uint32_t)may_be_heavy(entry(round).top - best) << round;
            if (!(entry(round).mass >= 0)) own = NAN; /* Top-p's test will want the masses. */
        }
        visit(wanted, [&](int, const float *x) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) sum += heavy_weight(y_of(x[i]) - best);
            own += sum;
        });
        visit_sparse([&](int, double y) { own += heavy_weight(depth_of(y)); });
        return block_sums({own, 0}, 1).x;
    }

    /* A sparse winner has this bit in its id, and its place for x. */
    static constexpr int SPARSE = 1 << 30;

    /* Scores this thread's sparse tokens, from the greatest bound down, while they reach `lead`.
     * `done` is the last bound that was scored, with a place in its low bits. */
    METHOD void score_sparse(Scored &own, int &done, float lead, int most,
                             const Bound &excluded) const {
        const int rounds = (sparse_count - 1) / LK_THREADS,
                  low_bits = (2 << (31 - __clz(rounds | 1))) - 1;
#pragma unroll 1
        for (; most; most--) {
            int next = 0;
            visit_sparse([&](int place, double y) {
                const float depth = depth_of(y);
                const float ceiling =
                    inputs.extras[entry_of(this->block_at(row.sparse.ids[place]))];
                int bound = __float_as_int(fmaf(depth, plan.inverse_temperature, ceiling + LIFT));
                bound = ((bound | low_bits) + 1) | place / LK_THREADS;
                if (bound < done && bound > next && may_be_heavy(depth) &&
                    this->has_sparse(excluded, place, y))
                    next = bound;
            });
            if (__int_as_float(next) < fmaxf(lead, __int_as_float(own.score)) - score_margin())
                return;
            const int place = thread() + ((done = next) & low_bits) * LK_THREADS,
                      id = row.sparse.ids[place];
            own.offer(fmaf(depth_of(row.sparse.y[place]), plan.inverse_temperature,
                           approx_noise_of(inputs.noise, id) + LIFT),
                      id | SPARSE, __int_as_float(place));
        }
    }

    /* Among the tokens that rank before `excluded`. */
    METHOD Scored gumbel_max(int attempt, const Bound &excluded) const {
        /* A bound, rounded up to make room for its round and lane. */
        int bounds[ROUNDS];
        const int last_round = (blocks - 1) / LK_THREADS;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            float top = entry(round).top;
            float ceiling = inputs.extras[min(round, last_round) * LK_THREADS + thread()];
            int bound = __float_as_int(fmaf(top - best, plan.inverse_temperature, ceiling + LIFT));
            bool runs = (top >= excluded.near) & may_be_heavy(top - best);
            bounds[round] = runs ? ((bound | 511) + 1) | round << 5 | lane() : 0;
        }
        Scored own;
        int done = INT_MAX;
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
                int id = this->first_id(block_of(at)) + 2 * lane();
                float x[2];
                this->read_pair(id, 1, x);
                lk_noise key = inputs.noise;
                pin(key.seed);
                float2 noise = approx_noise_of_pairs(key, id);
#pragma unroll
                for (int round = 0; round < ROUNDS; round++)
                    if (bounds[round] == best_bound) bounds[round] = 0;
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const float depth = y_of(x[i]) - best;
                    bool runs = excluded.edge.has(x[i], id + i) & may_be_heavy(depth);
                    float score =
                        fmaf(depth, plan.inverse_temperature, (i ? noise.y : noise.x) + LIFT);
                    own.offer(runs ? score : 0, id + i, x[i]);
                }
            }
            if (sparse_count && (first || !opens))
                score_sparse(own, done, lead, first ? 1 : -1, excluded);
            if (!opens && !first) return block_winner(own, score_margin());
            int most = __reduce_max_sync(ALL, own.score), *shared = &shared_scratch.leads[attempt];
            if (!lane()) most = max(most, atomicMax(shared, most));
            if (first) { /* After all have opened their best block, few need another. */
                __syncthreads();
                if (!lane()) most = atomicMax(shared, 0);
            }
            lead = fmaxf(lead, __int_as_float(__shfl_sync(ALL, most, 0)));
        }
    }

    enum Verdict { INSIDE, OUTSIDE, TOO_CLOSE };

    /* Of the weight before the winner, an unread block holds from its top's to all its own. Blocks
     * are read from the least certain on, until that settles it. */
    METHOD Verdict test_top_p(const Bound &winner, float whole) const {
        const int own_block = winner.is_sparse ? -1 : this->block_at(winner.token.id);
        const float limit = plan.top_p * whole, margin = mass_margin();
        uint32_t unread = (1 << ROUNDS) - 1;
        float found = 0, least_spread = whole * 0x1p-10f;
        visit_sparse([&](int place, double y) {
            if (this->has_sparse(winner, place, y)) found += weight_at(depth_of(y));
        });
#pragma unroll 1
        for (int level = 0;; level++) {
            float2 before = {found, found};
            uint32_t next = 0;
#pragma unroll
            for (int round = 0; round < ROUNDS; round++) {
                Entry own = entry(round);
                if (!(unread >> round & 1 && own.top >= winner.near)) continue;
                float top = weight_at(own.top - best), high = own.mass * top,
                      low = own.top > winner.far ? top : 0;
                if (block_of(thread()) + round * LK_THREADS == own_block)
                    high = fmaf(high, margin, high - weight_at(winner.depth));
                before.x += low, before.y += high;
                next |= (uint32_t)(level == 3 || high - low >= least_spread) << round;
            }
            before = block_sums(before, level & 1);
            if (before.y <= limit * (1 - margin)) return INSIDE;
            if (before.x > limit * (1 + margin)) return OUTSIDE;
            if (level == 4) return TOO_CLOSE;
            /* On a flat row all blocks are as uncertain, and a few of them mostly settle it. */
            const uint32_t later = next & (next - 1);
            if (level < 3) next -= level == 2 ? later & (later - 1) : later;
            visit(next, [&](int first, const float *x) {
                found += sum_before(winner.edge, first, x,
                                    [&](float each) { return weight_at(y_of(each) - best); });
            });
            unread &= ~next;
            least_spread *= 0x1p-3f;
        }
    }

    METHOD int draw_by_gumbel(Bound excluded) const {
        const float whole = plan.top_p < 1 ? whole_for_top_p() : 1;
        if (!(whole > 0)) return UNSETTLED;
#pragma unroll 1
        for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
            const Scored found = gumbel_max(attempt, excluded);
            if (found.id < 0) break;
            const int id = found.id & ~SPARSE;
            const Bound winner =
                ADJUSTED && found.id & SPARSE
                    ? this->sparse_bound({row.sparse.y[__float_as_int(found.x)], id, 0})
                    : this->dense_bound(found.x, id);
            if (!is_heavy(winner.depth) || isnan(winner.edge.x)) break;
            Verdict verdict = plan.top_p < 1 ? test_top_p(winner, whole) : INSIDE;
            if (verdict != OUTSIDE) return verdict == INSIDE ? id : UNSETTLED;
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
            if (count >= plan.k && count <= plan.k + plan.k / 4 + 2) break;
            step *= floor > -FLT_MAX ? 0.5f : 2;
            probe += count >= plan.k ? step : -step;
        }
        return fmaxf(floor - 2 * blur(floor), -FLT_MAX);
    }

    /* Keys order as ranks do, and end with the id. The sorted ones follow the collected. */
    METHOD static uint64_t *sorted() { return workspace.keys + LK_THREADS; }
    METHOD static float x_of(uint64_t key) { return lk_key_from_order((int)(key >> 32) ^ INT_MIN); }
    METHOD static int id_of(uint64_t key) { return ~(int)key & (LK_MAX_VOCABULARY - 1); }

    METHOD double y_at_rank(int rank) const {
        return is_rounded() ? list[rank].y : x_of(sorted()[rank]);
    }

    /* Collects the tokens from the floor up, and counts those before the target of a report. */
    METHOD void collect_best(float floor, bool counts, const Bound &target) const {
        int before = 0;
        visit(rounds_from(counts ? fminf(floor, target.near) : floor),
              [&](int first, const float *x) {
                  if (counts) before += sum_before(target.edge, first, x, [](float) { return 1; });
                  uint32_t wanted = 0;
#pragma unroll
                  for (int i = 0; i < PER_LANE; i++) wanted |= (uint32_t)(y_of(x[i]) >= floor) << i;
                  if (!wanted) return;
                  int place = atomicAdd(&list_count, __popc(wanted));
                  if (place + __popc(wanted) > LK_THREADS) return;
#pragma unroll
                  for (int i = 0; i < PER_LANE; i++)
                      if (wanted >> i & 1)
                          workspace.keys[place++] =
                              (uint64_t)(uint32_t)(lk_key_order(x[i]) ^ INT_MIN) << 32 |
                              (uint32_t)~own_id(first, i);
              });
        visit_sparse([&](int place, double y) {
            if (counts) before += this->has_sparse(target, place, y);
            if (!(y >= floor)) return;
            if (const int at = atomicAdd(&list_count, 1); at < LK_THREADS)
                workspace.keys[at] =
                    (uint64_t)place << 32 | (uint32_t)~(row.sparse.ids[place] | SPARSE);
        });
        if (counts && (before = __reduce_add_sync(ALL, before)) && !lane())
            atomicAdd(&shared_scratch.before_target, before);
        __syncthreads();
    }

    /* Returns how many of the best k there are; 0 if they could not be sorted. Where y are rounded,
     * keys are made anew from 40 bits of the exact ones, and those go to the list. */
    METHOD int sort_best() const {
        const int count = list_count, place = place_for(count);
        if (count > LK_THREADS) return 0;
        uint64_t key = place < count ? workspace.keys[place] : 0;
        double y = 0;
        if (is_rounded()) {
            if (place < count)
                y = !(key & SPARSE) ? row.sparse.y[key >> 32]
                    : HAS_CAP       ? capped(x_of(key))
                                    : x_of(key);
            key = (~descending(y) & ~(uint64_t)0xffffff) | (key & 0xffffff);
            __syncwarp();
            if (is_first_for(count)) workspace.keys[place] = key;
            __syncthreads();
        }
        const int rank =
            count_before(count, [&](int other) { return workspace.keys[other] > key; });
        if (is_first_for(count)) sorted()[rank] = key;
        if (is_first_for(count) && is_rounded()) list[rank].y = y;
        __syncthreads();
        if (!is_rounded()) return min(count, plan.k);
        bool is_unsure = false;
        if (thread() + 1 <
            count) { /* Where tanh is flat, or a bias vast, equal y may differ in x. */
            const double own = list[thread()].y, next = list[thread() + 1].y;
            is_unsure = own < next || (HAS_CAP && own == next && fabs(own) > 0.999999 * cap);
        }
        return __syncthreads_count(is_unsure) ? 0 : min(count, plan.k);
    }

    /* Thread r has rank r. Tokens near a cut are scored too, and settle nothing if they win. */
    METHOD int cut_list(int count) const {
        const bool listed = thread() < count, draws = plan.operation != LK_OP_FILTER;
        const int id = listed ? id_of(sorted()[thread()]) : 0;
        const float depth = !listed        ? -INFINITY
                            : is_rounded() ? depth_of(list[thread()].y)
                                           : x_of(sorted()[thread()]) - best;
        float noise = listed && draws ? approx_noise_of(inputs.noise, id) : 0;
        bool sure = listed && is_heavy(depth), maybe = listed && may_be_heavy(depth);
        if (plan.top_p < 1) {
            float through = inclusive_scan(ADJUSTED && plan.min_p_leads_p ? heavy_weight(depth)
                                                                          : weight_at(depth));
            float before = __shfl_up_sync(ALL, through, 1);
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
            if (thread() == kept - 1)
                given.summaries[inputs.index] = {best, 1, {y_at_rank(thread()), id, 0}};
            return WRITTEN;
        }
        Scored own;
        own.offer(maybe ? fmaf(depth, plan.inverse_temperature, noise + LIFT) : 0,
                  sure ? id : UNSETTLED, 0);
        const int winner = block_winner(own, SCORE_MARGIN).id;
        return winner < 0 ? UNSETTLED : winner;
    }

    METHOD int write_list(int count) const {
        const bool as_logprobs = plan.operation != LK_OP_TOP_K;
        const float whole = as_logprobs ? total() : 1;
        if (!(whole > 0)) return UNSETTLED;
        /* The last thread writes the target's standing. */
        const bool is_target = thread() == LK_THREADS - 1 && plan.operation == LK_OP_REPORT;
        double value = is_target ? target_y : thread() < count ? y_at_rank(thread()) : -INFINITY;
        if (as_logprobs && value > -INFINITY)
            value = fmin(lk_log_weight(value, best, plan.temperature) - logf(whole), 0.0);
        if (is_target) {
            given.numbers[inputs.index] = value;
            given.ranks[inputs.index] =
                target_y > -INFINITY ? shared_scratch.before_target + 1 : -1;
        }
#pragma unroll 1
        FOR_SHARE(i, 0, given.k) {
            given.top_ids[inputs.index * given.k + i] = i < count ? id_of(sorted()[i]) : -1;
            put_value(given.top_values, given.out_dtype, inputs.index * given.k + i,
                      i < count ? value : -INFINITY);
        }
        return WRITTEN;
    }

    METHOD int write_sum() const {
        const float whole = total();
        if (!(whole > 0)) return UNSETTLED;
        if (thread()) return WRITTEN;
        const double value = logf(whole) + lk_log_weight(best, target_y, plan.temperature);
        if (plan.operation == LK_OP_LOG_SOFTMAX)
            given.summaries[inputs.index] = {best, whole, WHOLE_ROW};
        else
            ((double *)plan.results)[inputs.index] =
                plan.operation == LK_OP_NLL ? fmax(value, 0.0) : value;
        return WRITTEN;
    }

    METHOD int answer_by_list(float own) const {
        const bool counts = plan.operation == LK_OP_REPORT && target_y > -INFINITY;
        Bound target = {};
        if (counts) {
            target = sparse_count && Marker().is_sparse(inputs.target)
                         ? this->sparse_bound({target_y, inputs.target, 0})
                         : this->dense_bound(HAS_CAP ? read_token(inputs.view, inputs.target)
                                                     : (float)target_y,
                                             inputs.target);
            if (isnan(target.edge.x)) return UNSETTLED;
        }
        collect_best(plan.k ? find_floor(own) : INFINITY, counts, target);
        const int count = sort_best();
        if (plan.k && !count) return UNSETTLED;
        if (plan.fast_path == TO_BEST) return id_of(sorted()[0]);
        const bool cuts = plan.operation == LK_OP_SAMPLE || plan.operation == LK_OP_VERIFY ||
                          plan.operation == LK_OP_FILTER;
        return cuts ? cut_list(count) : write_list(count);
    }

    /* Sets the slack, after `find_best`. False for a bad row, or if rounding would blur too much.
     */
    METHOD bool suits_float32() {
        if (!is_rounded()) return best > -INFINITY;
        const float inverse = fmaxf(plan.inverse_temperature, plan.cut_scale * (float)(1 / LOG2E));
        if (HAS_CAP) slack = blur(best) * inverse;
        return blur(best) * inverse < 1e-2f && fabsf(best) < 1e30f;
    }

    /* It has the code for BY_GUMBEL, for the other paths, or for both. */
    template <bool GUMBEL, bool OTHERS> METHOD int answer() {
        const float own = this->find_best();
        if (!suits_float32()) return UNSETTLED;
        if (GUMBEL && (!OTHERS || plan.fast_path == BY_GUMBEL))
            return draw_by_gumbel(this->no_bound());
        if (plan.fast_path == TO_BEST && !is_rounded()) return first_token();
        return plan.fast_path == BY_SUM ? write_sum() : answer_by_list(own);
    }
};

#undef METHOD

/* Each thread must see its entries of the table, and all the sparse list. */
template <bool GUMBEL>
DEVICE int answer_bare(const Plan &plan, const lk_job &given, const RowInputs &inputs,
                       float target_x) {
    const int blocks = blocks_of(inputs.view.begin, inputs.view.end);
    if (blocks <= MAX_ROUNDS / 2 * LK_THREADS)
        return FastPaths<MAX_ROUNDS / 2, BARE>{{plan, inputs, blocks}, given, target_x}
            .template answer<GUMBEL, true>();
    return FastPaths<MAX_ROUNDS, BARE>{{plan, inputs, blocks}, given, target_x}
        .template answer<GUMBEL, true>();
}

/* In one function, these would spill registers. */
template <int ROUNDS, RowKind KIND, bool GUMBEL> NOINLINE int answer_as(double target_y) {
    return FastPaths<ROUNDS, KIND>{{row.plan, row, row.blocks}, job, target_y}
        .template answer<GUMBEL, !GUMBEL>();
}

template <int ROUNDS> DEVICE int answer_in_rounds(double target_y) {
    if (row.plan.fast_path == BY_GUMBEL)
        return row.cap > 0 ? answer_as<ROUNDS, CAPPED, true>(0)
                           : answer_as<ROUNDS, UNCAPPED, true>(0);
    return row.cap > 0 ? answer_as<ROUNDS, CAPPED, false>(target_y)
                       : answer_as<ROUNDS, UNCAPPED, false>(target_y);
}

/* For `row`. */
DEVICE int answer_quickly() {
    const bool has_target = row.plan.operation == LK_OP_NLL || row.plan.operation == LK_OP_REPORT;
    const double target_y = has_target ? y_at(row.target) : 0;
    return row.blocks <= MAX_ROUNDS / 2 * LK_THREADS ? answer_in_rounds<MAX_ROUNDS / 2>(target_y)
                                                     : answer_in_rounds<MAX_ROUNDS>(target_y);
}

/* For the exact code: the winner among a plain row's tokens up to `last`. */
NOINLINE int draw_quickly(Token last, double temperature) {
    Plan plan = {};
    plan.inverse_temperature = (float)(1 / temperature);
    plan.top_p = 1;
    plan.depth = -INFINITY;
    FastPaths<MAX_ROUNDS, UNCAPPED> paths = {{plan, row, row.blocks}, job, 0};
    __syncthreads();
    paths.find_best();
    if (!paths.suits_float32()) return UNSETTLED;
    const int end = last.id == ANY_ID ? INT_MAX : last.id + !last.open;
    return paths.draw_by_gumbel(last.y == -INFINITY ? paths.no_bound()
                                                    : paths.sparse_bound({last.y, end, 0}));
}
