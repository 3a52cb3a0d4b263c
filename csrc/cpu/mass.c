#include "mass.h"

#define ROUNDING 0x1p-24
/* 7 roundings' worth in 2^t, 20 in the sums, and room for second-order terms. */
#define SUM_ERROR (28 * ROUNDING)
/* The scan's 2^t has 46 more, and its sums 13. */
#define SCAN_ERROR (59 * ROUNDING)

static bool is_moderate(double value) { return value >= 1e-30 && value <= 1e30; }

bool lk_fit_curve(const lk_row *row, double temperature, lk_curve *curve) {
    double top = row->top_key, cap = row->cap;
    if (top < row->least_key || fabs(top) > 1e30 || !is_moderate(temperature)) return false;
    *curve = (lk_curve){.top = row->top_key, .least_key = row->least_key};
    curve->offset = lk_log_weight(lk_capped(top, cap), row->best, temperature);
    if (cap > 0) {
        double b = top / cap, r = exp(-2 * b);
        double linear = temperature * LK_LN2 * (1 + r) / (2 * r * cap);
        if (fabs(b) > 20 || !is_moderate(cap) || !is_moderate(linear) || !is_moderate(linear * r))
            return false;
        curve->slope = (float)(2 * LK_LOG2E / cap);
        curve->linear = (float)linear;
        curve->constant = (float)(linear * r);
        /* The exponent's 3 roundings reach e - 1 once, and the denominator up to 1 + 2b times. */
        curve->relative = (18 + 6 * lk_greater(b, 0)) * ROUNDING;
        /* The contract's own y is rounded, and x tanh'(x / cap) is under cap / 2. */
        curve->absolute = cap * (row->exact_keys ? 1e-15 : ROUNDING) / temperature;
    } else {
        curve->slope = (float)(LK_LOG2E / temperature);
        curve->relative = (row->exact_keys ? 3 : 4) * ROUNDING;
        curve->absolute = row->exact_keys ? 0 : fabs(top) * ROUNDING / temperature;
    }
    curve->absolute += 1e-13; /* subnormals, and weights under the least exponent */
    return curve->absolute < 1e-2;
}

static lk_estimate estimate_of(lk_mass sum, const lk_curve *curve, bool total_only) {
    double scale = curve->offset == 0 ? 1 : exp(curve->offset);
    /* The mean of -z is at most the entropy, since the top key weighs 1: under ln 2^24. */
    double moment = total_only ? 16.7 * sum.total : sum.moment;
    double error = 1.02 * (curve->relative * moment + curve->absolute * sum.total) +
                   SUM_ERROR * sum.total + 1e-20;
    if (scale == 0) return (lk_estimate){{0, 0, 0, 0}, 0};
    return (lk_estimate){{scale * sum.total, scale * (sum.moment - curve->offset * sum.total),
                          scale * sum.sure, scale * sum.maybe},
                         scale * error};
}

lk_estimate lk_estimate_dense(const lk_row *row, const lk_curve *curve,
                              const lk_mass_query *query) {
    return estimate_of(row->vector->mass(row, curve, query), curve, query->total_only);
}

static bool keys_are_y(const lk_row *row) { return row->exact_keys && row->cap == 0; }

lk_status lk_row_scan_for_mass(lk_row *row, double temperature, bool total_only) {
    if (!is_moderate(temperature) || !keys_are_y(row) || !row->contiguous || row->live)
        return lk_row_scan(row);
    lk_mass sum;
    lk_curve curve;
    const float slope = (float)(LK_LOG2E / temperature);
    const lk_status status =
        lk_row_finish_scan(row, row->vector->scan_with_mass(row, slope, total_only, &sum));
    if (status != LK_OK || !lk_fit_curve(row, temperature, &curve) || isnan(sum.total))
        return status;
    row->scanned = estimate_of(sum, &curve, total_only);
    row->scanned.error += SCAN_ERROR * sum.total;
    row->scanned_temperature = temperature;
    row->scanned_total_only = total_only;
    return LK_OK;
}

lk_interval lk_estimate_maxima(const lk_row *row, const lk_curve *curve, float below) {
    double sum = exp(curve->offset) * row->vector->mass_of_maxima(row, curve, below);
    double error = sum * (1.02 * (70 * curve->relative + curve->absolute) + SUM_ERROR) + 1e-20;
    return (lk_interval){sum - error, sum + error};
}

static lk_mass weigh_sparse(const lk_row *row, lk_weighing by) {
    if (!row->sparse_count) return (lk_mass){0};
    return row->vector->weigh(row->scratch.sparse_y, row->sparse_count, by,
                              row->scratch.sparse_weights);
}

lk_mass lk_weigh_sparse(const lk_row *row, double temperature) {
    return weigh_sparse(row, (lk_weighing){row->best, temperature, -INFINITY});
}

static void add_mass(lk_mass *sum, lk_mass part) {
    sum->total += part.total;
    sum->moment += part.moment;
}

enum { TILE = 16 * LK_BLOCK };

/* The y of the next blocks that reach `floor`. Returns how many tokens that is. */
static size_t next_tile(const lk_row *row, int32_t *block, float floor, double y[TILE]) {
    size_t count = 0;
    for (; *block < row->blocks && count < TILE; ++*block) {
        if (row->scratch.maxima[*block] < floor) continue;
        lk_row_block_values(row, *block, y + count);
        count += LK_BLOCK;
    }
    return count;
}

static lk_mass exact_mass(const lk_row *row, double temperature, double floor, bool total_only) {
    _Alignas(64) double y[TILE];
    lk_weighing by = {row->best, temperature, floor};
    float least =
        lk_row_key_floor(row, lk_greater(row->best - LK_WEIGHT_REACH * temperature, floor));
    lk_mass sum = weigh_sparse(row, by);
    if (keys_are_y(row) && is_moderate(temperature))
        add_mass(&sum, row->vector->weigh_keys(row, by, least, total_only));
    else
        for (int32_t block = 0; block < row->blocks;)
            add_mass(&sum, row->vector->weigh(y, next_tile(row, &block, least, y), by, y));
    return sum;
}

lk_mass lk_exact_mass(const lk_row *row, double temperature, double floor) {
    return exact_mass(row, temperature, floor, false);
}

double lk_exact_total(const lk_row *row, double temperature) {
    return exact_mass(row, temperature, -INFINITY, true).total;
}

double lk_exact_total_from(const lk_row *row, double temperature, double floor, double whole) {
    if (floor < row->best - LK_WEIGHT_REACH * temperature) return whole;
    /* A few tokens under the floor are sooner taken off than all the others are summed again. */
    const lk_scratch *scratch = &row->scratch;
    const size_t few = (size_t)(row->end - row->begin) / 3;
    const size_t count = row->vector->collect_under(row, lk_row_key_above(row, floor), few);
    if (count <= few) {
        lk_row_values(row, scratch->keys, scratch->ids, count, scratch->y);
        size_t under = 0;
        for (size_t i = 0; i < count + row->sparse_count; i++) {
            scratch->y[under] = i < count ? scratch->y[i] : scratch->sparse_y[i - count];
            under += scratch->y[under] < floor;
        }
        const lk_weighing by = {row->best, temperature, -INFINITY};
        const double dropped = row->vector->weigh(scratch->y, under, by, scratch->weights).total;
        if (dropped < whole / 2) return whole - dropped; /* so nothing cancels */
    }
    return lk_exact_mass(row, temperature, floor).total;
}

size_t lk_row_count(const lk_row *row) {
    size_t count = row->vector->count_finite(row);
    for (size_t i = 0; i < row->sparse_count; i++) count += row->scratch.sparse_y[i] > -INFINITY;
    return count;
}

lk_moments lk_row_moments(const lk_row *row) {
    _Alignas(64) double y[TILE];
    lk_moments all = row->vector->moments(row->scratch.sparse_y, row->sparse_count, row->best);
    for (int32_t block = 0; block < row->blocks;) {
        lk_moments part =
            row->vector->moments(y, next_tile(row, &block, row->least_key, y), row->best);
        all = (lk_moments){all.count + part.count, all.sum + part.sum, all.squares + part.squares};
    }
    return all;
}

static lk_estimate mass_within(const lk_row *row, double temperature, double tolerance,
                               bool total_only) {
    if (temperature == row->scanned_temperature && (total_only || !row->scanned_total_only) &&
        row->scanned.error <= tolerance * row->scanned.mass.total)
        return row->scanned;
    lk_curve curve;
    if (tolerance > 0 && lk_fit_curve(row, temperature, &curve) && curve.absolute < tolerance) {
        /* Other rows need the true moment to come within the tolerance. */
        lk_mass_query all = {row->least_key, INFINITY, INFINITY,
                             INFINITY,       -1,       total_only && keys_are_y(row)};
        lk_estimate estimate = lk_estimate_dense(row, &curve, &all);
        add_mass(&estimate.mass, lk_weigh_sparse(row, temperature));
        if (estimate.error <= tolerance * estimate.mass.total) return estimate;
    }
    return (lk_estimate){exact_mass(row, temperature, -INFINITY, total_only), 0};
}

lk_estimate lk_row_mass(const lk_row *row, double temperature, double tolerance) {
    return mass_within(row, temperature, tolerance, true);
}

static lk_mass wide_mass(const lk_row *row, double temperature) {
    if (!is_moderate(temperature)) return lk_exact_mass(row, temperature, -INFINITY);
    float floor = lk_row_key_floor(row, row->best - LK_WEIGHT_REACH * temperature);
    lk_mass sum =
        row->vector->wide_mass(row, &(lk_affine){row->best, temperature, 0, false}, floor);
    add_mass(&sum, lk_weigh_sparse(row, temperature));
    return sum;
}

static lk_mass reported_mass(const lk_row *row, double temperature, bool total_only) {
    bool wide = false;
    for (int m = 0; m < row->member_count; m++) wide |= row->scratch.members[m].dtype == LK_FLOAT64;
    lk_mass mass =
        wide ? wide_mass(row, temperature) : mass_within(row, temperature, 9e-6, total_only).mass;
    mass.total = lk_greater(mass.total, 1); /* rank 1 weighs 1, so no log-probability is above 0 */
    return mass;
}

lk_mass lk_reported_mass(const lk_row *row, double temperature) {
    return reported_mass(row, temperature, false);
}

double lk_reported_total(const lk_row *row, double temperature) {
    return reported_mass(row, temperature, true).total;
}
