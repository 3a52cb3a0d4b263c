/* The vector loops. table.c compiles them once per instruction set; the logic above them is
 * compiled once. They bound and sum, and never decide. */
#pragma once

#include <stdbool.h>

#include "contract/gradient.h"
#include "contract/noise.h"
#include "contract/rules.h"

typedef struct lk_row lk_row;

typedef struct lk_interval {
    double low, high;
} lk_interval;

/* A dense token's log weight z = (y - best) / T, in float32: z = offset + ln 2 * gap(key), within
 * absolute + relative * |z - offset|. */
typedef struct lk_curve {
    float top, slope, least_key;
    float constant, linear; /* with softcap, else 0: see gap() */
    double offset, absolute, relative;
} lk_curve;

/* Which blocks to sum, and where the tokens that rank before some token begin. */
typedef struct lk_mass_query {
    float from, to;    /* the blocks whose maximum lies in [from, to) */
    float sure, maybe; /* keys from `sure` up rank before it, and keys from `maybe` up may */
    int32_t tie_block; /* if not -1, ties rank before it in earlier blocks and not in later ones */
    bool total_only;   /* the moment may be left at 0 */
} lk_mass_query;

typedef struct lk_mass {
    double total;
    double moment; /* the sum of w * -z */
    double sure, maybe;
} lk_mass;

/* A token weighs exp((y - best) / temperature), or 0 under the floor. */
typedef struct lk_weighing {
    double best, temperature, floor;
} lk_weighing;

/* Of y - best, over the finite tokens. */
typedef struct lk_moments {
    double count, sum, squares;
} lk_moments;

typedef enum lk_map_kind { LK_MAP_KEY, LK_MAP_SOFTCAP, LK_MAP_LOG_WEIGHT } lk_map_kind;

typedef struct lk_map {
    lk_map_kind kind;
    float floor;    /* lower keys give -inf */
    lk_curve curve; /* LK_MAP_LOG_WEIGHT gives shift + ln 2 * gap(key) */
    float shift;
    float scale; /* 1 / temperature */
} lk_map;

/* (y - best) / temperature + shift */
typedef struct lk_affine {
    double best, temperature, shift;
    bool is_identity;
} lk_affine;

LK_INLINE void lk_put(lk_dtype dtype, void *out, int32_t place, double value) {
    if (dtype == LK_FLOAT32)
        ((float *)out)[place] = lk_narrow(value);
    else
        ((double *)out)[place] = value;
}

typedef struct lk_vector {
    const char *name;

    /* load.h: the x of a block's tokens, dense or not. */
    void (*exact_block)(const lk_row *row, int32_t block, double x[LK_BLOCK]);
    /* The same with -inf for all but the dense ones. */
    void (*dense_block)(const lk_row *row, int32_t block, double x[LK_BLOCK]);
    void (*pack_mask)(const uint8_t *bytes, size_t count, uint64_t *bits);

    /* scan.h: fills the scratch's maxima. Returns the greatest key, or NaN if any is. */
    float (*scan)(const lk_row *row);
    /* scan_mass.h: also makes `mass` of the whole row, more roughly. It has no mask or softcap, and
     * its keys lie in place. The total is NaN if the row is bad. */
    float (*scan_with_mass)(const lk_row *row, float slope, bool total_only, lk_mass *sum);

    /* select.h: lists, in the scratch's keys and ids, the dense tokens from `floor` up, by id. Once
     * `ties` of them equal the floor, later ones that do may be left out. */
    size_t (*collect)(const lk_row *row, float floor, size_t ties);
    size_t (*collect_block)(const lk_row *row, int32_t block, float floor, float *keys,
                            int32_t *ids);
    /* The same for the finite keys under `ceiling`. It gives up once there are more than `most`. */
    size_t (*collect_under)(const lk_row *row, float ceiling, size_t most);
    size_t (*count_finite)(const lk_row *row);
    size_t (*keep_keys)(float *keys, int32_t *ids, size_t count, float floor);
    size_t (*find)(const float *values, size_t count, float floor, int32_t *indices);
    /* A floor, from `least` up, that k to k + slack keys reach, ties permitting; else `least`.
     * Pads the keys in place. */
    float (*floor_of_best)(float *keys, size_t count, size_t k, size_t slack, float least);
    /* The maxima of `groups` interleaved groups, a multiple of 16, of the row's blocks. */
    void (*group_maxima)(const lk_row *row, size_t groups, float *maxima);
    lk_interval (*range)(const double *values, size_t count);

    /* noise.h: an upper bound on -ln E for each block's tokens. */
    void (*block_ceilings)(const lk_noise *noise, int32_t blocks, float *ceilings);
    /* Fills the scratch's bounds with each block's best possible ln 2 * gap - ln E, or -inf if it
     * is all under `floor`. Returns the block with the greatest, or -1. */
    int32_t (*bound_blocks)(const lk_row *row, const lk_curve *curve, float floor);
    /* Upper bounds on the tokens' scores. Returns the greatest. Reads and writes whole vectors. */
    double (*bound_scores)(const lk_noise *noise, const double *y, const int32_t *ids, size_t count,
                           double best, double temperature, double *bounds);

    /* mass.h: sums of 2^gap. */
    lk_mass (*mass)(const lk_row *row, const lk_curve *curve, const lk_mass_query *query);
    double (*mass_of_maxima)(const lk_row *row, const lk_curve *curve, float below);

    /* exact.h: float64 sums with the same bits on every instruction set. `weigh` stores the weights
     * too. `weigh_keys` takes the blocks that reach `least`, of a row whose keys are its y. */
    lk_mass (*weigh_keys)(const lk_row *row, lk_weighing by, float least, bool total_only);
    lk_mass (*weigh)(const double *y, size_t count, lk_weighing by, double *weights);
    lk_moments (*moments)(const double *y, size_t count, double best);

    /* map.h: writes the dense tokens, from out[0] for the row's first id. Returns NaN or
     * +inf if a key is, and else a key that is no ban if there is one. */
    float (*map)(const lk_row *row, const lk_map *map, float *out);
    void (*fill)(float *out, size_t count, float value);
    /* sums = ln(e^sums + e^terms). Reads and writes whole vectors. */
    void (*add_logs)(float *sums, const float *terms, size_t count);

    /* wide.h: `mass` and `map` in float64. The mass is of the blocks that reach `floor`, at a
     * temperature whose reciprocal is finite. */
    lk_mass (*wide_mass)(const lk_row *row, const lk_affine *by, float floor);
    float (*wide_map)(const lk_row *row, const lk_affine *by, lk_dtype dtype, void *out);

    /* gradient.h */
    void (*gradient)(const lk_gradient *job, int64_t row);
} lk_vector;

const lk_vector *lk_current_vector(void);

#define LK_LN2 0x1.62e42fefa39efp-1
