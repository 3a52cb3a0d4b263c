/* Sums of weights. */
#pragma once

#include "scan.cuh"

/* Bounds the relative error of a float32 sum, with room to spare. */
constexpr double MASS_ERROR = 2e-5;

NOINLINE double weight_of(double y, double temperature) {
    return exp(lk_log_weight(y, row.best, temperature));
}

struct Mass {
    double total, moment; /* of w, and of w ln w */
};

/* What lies further down than the noise reaches weighs under 1e-12 in all. */
DEVICE double least_weighed(double temperature) {
    return lk_least_with_weight(exp(-LK_NOISE_REACH), row.best, temperature);
}

NOINLINE Mass exact_mass(Token last, double temperature) {
    Mass own = {0, 0};
    const double best = row.best;
    visit_tokens(least_weighed(temperature), last, [&](Token token) {
        double exponent = lk_log_weight(token.y, best, temperature), weight = exp(exponent);
        own.total += weight;
        own.moment += weight * exponent;
    });
    return {block_sum(own.total), wants_moments() ? block_sum(own.moment) : 0};
}

/* A top that was rounded must lie near its block's best token, as this temperature sees it. */
DEVICE bool table_has_mass(double temperature) {
    return row.mass_temperature == temperature &&
           (row.exact_tops || fabs(row.best) + 1e-30 < fmin(temperature * 0x1p22, 1e38));
}

NOINLINE Mass table_mass() {
    const double best = row.best, scale = row.mass_scale;
    const bool moments = wants_moments();
    Mass own = {0, 0};
    FOR_OWN_SLOTS(slot) {
        Entry entry = row.table[slot];
        float exponent = (float)((entry.top - best) * scale), factor = fast_exp2(exponent);
        if (!(factor > 0)) continue;
        own.total += factor * entry.mass;
        if (moments) own.moment += factor * fmaf(exponent, entry.mass, row.extras[slot]);
    }
    return {block_sum(own.total), moments ? block_sum(own.moment) / LOG2E : 0};
}

/* As precise as a reported value must be. */
DEVICE Mass reported_mass(double temperature) {
    return table_has_mass(temperature) ? table_mass() : exact_mass(WHOLE_ROW, temperature);
}

/* Within MASS_ERROR, at the table's temperature. */
NOINLINE double approx_mass_before(Token token) {
    const double best = row.best, scale = row.mass_scale;
    double own = 0;
    visit_tokens(-INFINITY, {token.y, token.id, true},
                 [&](Token other) { own += fast_exp2((float)((other.y - best) * scale)); });
    return block_sum(own);
}
