/* A sampler's stages, each on the survivors of those before it. docs/sampler.md defines them.
 * Those that do not keep a start of the ranking ban the tokens that they drop. */
#pragma once

#include "cuts.cuh"
#include "sparse.cuh"

/* After bans or new y. It refuses a row that overflows have spoilt. */
DEVICE void find_best_again(Candidates &candidates) {
    candidates.listed = 0;
    if (!thread()) row.sums_temperature = 0;
    if (!find_best() || row.best == -INFINITY) candidates.last = NO_TOKEN;
}

NOINLINE void penalise_candidates(Candidates &candidates, lk_stage stage) {
    drop_after(candidates.last);
    candidates.last = WHOLE_ROW;
    penalise(stage, candidates.temperature);
    scan_marked_again();
    find_best_again(candidates);
}

NOINLINE Mass sum_every_weight(Token last, double temperature) {
    Mass own = {0, 0};
    visit_tokens(-INFINITY, last,
                 [&](Token token) { own.add(lk_log_weight(token.y, row.best, temperature)); });
    return {block_sum(own.total), block_sum(own.moment)};
}

NOINLINE double dynamic_temperature(const Candidates &candidates) {
    const double count = candidates_count(candidates);
    double entropy = candidates_mass(candidates).entropy();
    if (!candidates.listed && lk_needs_every_weight(&slot.config, entropy))
        entropy = sum_every_weight(candidates.last, candidates.temperature).entropy();
    return lk_dynamic_temperature(&slot.config, entropy, count);
}

NOINLINE RowSums sum_depths(Token last) {
    RowSums own = {row.best, 0, 0, 0};
    visit_range(
        -INFINITY, last,
        [&](int, const float *x) {
            own.count += count_finite(x);
            add_depths(x, own.top, own.first, own.second);
        },
        [&](Token token) {
            const double depth = token.y - own.top;
            own = {own.top, own.count + 1, own.first + depth, fma(depth, depth, own.second)};
        });
    return block_total(own);
}

NOINLINE void cut_n_sigma(Candidates &candidates) {
    const RowSums sums =
        has_sums(candidates.last, SUMS_OF_Y) ? row.sums : sum_depths(candidates.last);
    keep_from(
        candidates,
        lk_n_sigma_floor(row.best, slot.config.top_n_sigma, sums.count, sums.first, sums.second),
        1);
}

NOINLINE void cut_top_h(Candidates &candidates) {
    keep_best(candidates, LK_HEAD);
    const int count = candidates.listed;
    if (!count) return;
    const double log_total = log(candidates_mass(candidates).total);
    double term = 0;
    if (thread() < count) {
        const double surprise =
            log_total - lk_log_weight(list[thread()].y, row.best, candidates.temperature);
        if (const double p = exp(-surprise); p > 0) term = p * surprise;
    }

    if (thread() < LK_HEAD) workspace.real[thread()] = term;
    __syncthreads();
    double through = 0, total = 0;
    for (int i = 0; i < count && thread() < count; i++) {
        total += workspace.real[i];
        if (i == thread()) through = total;
    }
    const bool kept = thread() < count && through <= slot.config.top_h * total;
    keep_listed(candidates, max(__syncthreads_count(kept), 1));
}

/* The least y with this probability. If no token lies where the table's error leaves it open, any
 * floor there will do. */
NOINLINE double least_with_probability(const Candidates &candidates, double cutoff) {
    /* Under a lower cutoff, too many tokens would have to be looked through. */
    if (is_whole(candidates) && table_has_mass(candidates.temperature) && cutoff >= 1e-6) {
        const double weight = cutoff * table_mass().total;
        const double high = least_with_weight(candidates, weight * (1 + MASS_ERROR));
        bool open = false;
        visit_tokens(least_with_weight(candidates, weight * (1 - MASS_ERROR)), WHOLE_ROW,
                     [&](Token token) { open |= token.y < high; });
        if (!__syncthreads_count(open)) return high;
    }
    return least_with_weight(candidates, cutoff * candidates_mass(candidates).total);
}

NOINLINE void cut_eta(Candidates &candidates, int64_t min_keep) {
    const Mass mass = candidates_mass(candidates);
    const double cutoff = lk_eta_probability(slot.config.eta_cutoff, mass.entropy());
    keep_from(candidates, least_with_weight(candidates, cutoff * mass.total), min_keep);
}

NOINLINE void cut_xtc(Candidates &candidates, int64_t min_keep) {
    lk_noise coin = row.noise;
    coin.use = LK_USE_XTC;
    if (lk_uniform(&coin) >= slot.config.xtc_probability) return;
    const double floor = least_with_probability(candidates, slot.config.xtc_threshold);
    const Token last = candidates.last;
    Token lowest = NO_BOUND;
    int own = 0;
    visit_tokens(floor, last, [&](Token token) {
        own++;
        if (ranks_before(lowest, token)) lowest = token;
    });
    const double likely = block_sum(own);
    if (likely < 2 || (min_keep > 1 && candidates_count(candidates) - (likely - 1) < min_keep))
        return;
    lowest = block_reduce(lowest, warp_results.ranked,
                          [](Token a, Token b) { return ranks_before(a, b) ? b : a; });
    drop_tokens(lowest.y, [&](Token token) {
        return ranks_before(token, lowest) && !set_has(slot.xtc_exempt, token.id);
    });
    find_best_again(candidates);
}

NOINLINE void cut_typical(Candidates &candidates, int64_t min_keep) {
    const Mass mass = candidates_mass(candidates);
    const double temperature = candidates.temperature, centre = mass.moment / mass.total;
    const double target = slot.config.typical_p * mass.total, best = row.best;
    Lineup lineup = {temperature, mass.total, true, centre};
    /* So far from the centre, all above it are in, and what lies further down is negligible. */
    const double reach = fmax(-centre, centre - log(negligible_weight(mass.total, target)));
    Token edge = first_reaching(best + temperature * (centre - reach) * 1.000001, candidates.last,
                                lineup, target, false);
    if (min_keep > 1 && edge.id >= 0) {
        lineup.total = 0;
        const Token least = first_reaching(-INFINITY, candidates.last, lineup, min_keep, false);
        if (ranks_before(edge, least)) edge = least;
    }
    candidates.listed = 0;
    if (edge.id < 0) return keep_within(candidates, NO_TOKEN);
    /* Under the centre, tokens line up as they rank. */
    const double y = y_at(edge.id);
    keep_within(candidates, edge.open
                                ? Token{fmin(best + temperature * (centre + edge.y), y), ANY_ID, 0}
                                : Token{y, edge.id, 0});
    const LogWeight log_weight(temperature);
    drop_tokens(best + temperature * ((centre - edge.y) - 1e-6 * (1 - centre)), [&](Token token) {
        const Token lined = lineup.lined_up(token, log_weight(token.y));
        return lined.open && ranks_before(edge, lined);
    });
    find_best_again(candidates);
}

NOINLINE void cut_mirostat_1(Candidates &candidates, double mu) {
    Candidates head = candidates;
    keep_best(head, LK_HEAD);
    double step = 0, drop = 0;
    if (thread() + 1 < head.listed) {
        step = lk_zipf_step(thread());
        drop = (list[thread()].y - list[thread() + 1].y) / candidates.temperature;
    }
    const double products = block_sum(step * drop), squares = block_sum(step * step);
    const int k = lk_mirostat_k(products / squares, mu, row.end);
    if (k <= head.listed) candidates = head;
    cut_top_k(candidates, k);
}

/* Gives the survivors adaptive-p's y. For a plain draw, bounds on them will do, with no new scan.
 */
NOINLINE void adapt(Candidates &candidates, double total, double mu, bool only_bounds) {
    drop_after(candidates.last);
    const Adaptive by = {row.best, candidates.temperature, total,
                         lk_adaptive_aim(&slot.config, mu)};
    __syncthreads();
    if (!thread()) {
        row.adaptive = by;
        row.is_adapted = true;
        row.plain = row.bare = row.exact_tops = false;
        row.mass_temperature = row.sums_temperature = 0;
        row.best = lk_adaptive_logit(by.aim, by.aim);
    }
    FOR_OWN_ENTRIES(at) {
        Entry &entry = row.table[at];
        if (entry.top == -INFINITY) continue;
        const double p = exp(fmin(lk_log_weight(entry.top, by.best, by.temperature), 0.0)) / total;
        entry = {__double2float_ru(lk_adaptive_logit(fmin(p, by.aim), by.aim) + 1e-9),
                 MASS_UNKNOWN};
    }
    __syncthreads();
    candidates = whole_row(1);
    if (only_bounds) return;
    scan_again();
    find_best_again(candidates);
}

DEVICE void apply_stage(Candidates &candidates, lk_stage stage) {
    const lk_settings &settings = row.settings;
    const int64_t min_keep = row.slot ? lk_min_keep(&slot.config, stage) : 1;
    const bool is_dynamic = row.slot && slot.config.dynatemp_range > 0;
    /* These need no sum over the survivors, so they commute with a top-p that is still to come. */
    const bool commutes = stage == LK_STAGE_top_k || (stage == LK_STAGE_min_p && min_keep == 1) ||
                          (stage == LK_STAGE_temperature && !is_dynamic);
    if (!commutes) settle(candidates);
    if (candidates.last.id < 0) return;
    switch (stage) {
    case LK_STAGE_penalties:
    case LK_STAGE_dry: return penalise_candidates(candidates, stage);
    case LK_STAGE_temperature: {
        const double wanted = is_dynamic ? dynamic_temperature(candidates) : settings.temperature;
        if (wanted > 0) candidates.temperature = wanted;
        if (!(wanted > 0)) keep_best(candidates, 1);
        return;
    }
    case LK_STAGE_top_n_sigma: return cut_n_sigma(candidates);
    case LK_STAGE_top_h: return cut_top_h(candidates);
    case LK_STAGE_top_k: return cut_top_k(candidates, settings.top_k);
    case LK_STAGE_top_p: return cut_top_p(candidates, settings.top_p, min_keep);
    case LK_STAGE_min_p:
        return keep_from(candidates, least_with_weight(candidates, settings.min_p), min_keep);
    case LK_STAGE_typical_p: return cut_typical(candidates, min_keep);
    case LK_STAGE_epsilon_cutoff:
        return keep_from(candidates, least_with_probability(candidates, slot.config.epsilon_cutoff),
                         min_keep);
    case LK_STAGE_eta_cutoff: return cut_eta(candidates, min_keep);
    default: return cut_xtc(candidates, min_keep);
    }
}

/* `lazily` may leave top-p for the draw. */
NOINLINE Candidates cut(bool lazily) {
    Candidates candidates = whole_row(1);
    for (lk_order order = row.order; order && candidates.last.id >= 0; order >>= 4)
        apply_stage(candidates, lk_first_stage(order));
    if (!lazily && candidates.last.id >= 0) settle(candidates);
    return candidates;
}
