/* How much weight a scanned row holds: within a proven error from float32, or exactly. */
#pragma once

#include "row.h"

/* Tokens this far under the best, in units of T, hold under 1e-18 of the weight together. */
#define LK_WEIGHT_REACH 60.0

/* False if float32 cannot follow this row at this temperature. */
bool lk_fit_curve(const lk_row *row, double temperature, lk_curve *curve);

typedef struct lk_estimate {
    lk_mass mass;
    double error; /* of the total, or of any part of it */
} lk_estimate;

lk_estimate lk_estimate_dense(const lk_row *row, const lk_curve *curve, const lk_mass_query *query);
/* The sum over the maxima, under `below`, of the row's blocks. */
lk_interval lk_estimate_maxima(const lk_row *row, const lk_curve *curve, float below);
/* Fills the scratch's sparse_weights. */
lk_mass lk_weigh_sparse(const lk_row *row, double temperature);

/* The whole row, within `tolerance` of its total; with 0, exactly. */
lk_estimate lk_row_mass(const lk_row *row, double temperature, double tolerance);

/* Of the tokens from `floor` up. */
lk_mass lk_exact_mass(const lk_row *row, double temperature, double floor);
lk_moments lk_row_moments(const lk_row *row);

/* For values that users see: the total's log is within 1e-5, and exact for a row of float64. */
lk_mass lk_reported_mass(const lk_row *row, double temperature);
/* Its total alone, a little sooner. */
double lk_reported_total(const lk_row *row, double temperature);

static inline double lk_entropy_of(lk_mass mass) {
    return lk_greater(log(mass.total) + mass.moment / mass.total, 0);
}
