/* How much weight a scanned row holds: within a proven error from float32, or exactly. */
#pragma once

#include "row.h"

/* Tokens this far under the best, in units of T, hold under 1e-18 of the weight together. */
#define LK_WEIGHT_REACH 60.0

/* False if float32 cannot follow this row at this temperature. */
bool lk_fit_curve(const lk_row *row, double temperature, lk_curve *curve);

/* lk_row_scan, for a caller that will want the row's weight at this temperature; 0 if it will not.
 * Where it can, it sums that in the same read. */
lk_status lk_row_scan_for_mass(lk_row *row, double temperature, bool total_only);

lk_estimate lk_estimate_dense(const lk_row *row, const lk_curve *curve, const lk_mass_query *query);
/* The sum over the maxima, under `below`, of the row's blocks. */
lk_interval lk_estimate_maxima(const lk_row *row, const lk_curve *curve, float below);
/* Fills the scratch's sparse_weights. */
lk_mass lk_weigh_sparse(const lk_row *row, double temperature);

/* The whole row's total, within `tolerance` of it; with 0, exactly. */
lk_estimate lk_row_mass(const lk_row *row, double temperature, double tolerance);

/* Of the tokens from `floor` up. */
lk_mass lk_exact_mass(const lk_row *row, double temperature, double floor);
/* The whole row's total alone, a little sooner. */
double lk_exact_total(const lk_row *row, double temperature);
/* The exact total from `floor` up, given the whole row's. */
double lk_exact_total_from(const lk_row *row, double temperature, double floor, double whole);
lk_moments lk_row_moments(const lk_row *row);
/* Of its finite tokens. */
size_t lk_row_count(const lk_row *row);

/* For values that users see: the total's log is within 1e-5, and exact for a row of float64. */
lk_mass lk_reported_mass(const lk_row *row, double temperature);
/* Its total alone, a little sooner. */
double lk_reported_total(const lk_row *row, double temperature);

/* These cover the errors of a reported total, relative, and of its entropy or mean log weight. */
#define LK_TOTAL_MARGIN 2e-5
#define LK_ENTROPY_MARGIN 3e-4

static inline double lk_entropy_of(lk_mass mass) {
    return lk_greater(log(mass.total) + mass.moment / mass.total, 0);
}
