#include "winner.h"

#include "gumbel.h"
#include "mass.h"
#include "stages.h"

#define OPEN ((lk_token){-INFINITY, -1, 0})
/* A winner that is not typical leaves about 1 / e of the weight on its side. */
#define MAX_ATTEMPTS 8

/* The weight of the tokens above some y that lies between `low` and `high`. */
static lk_interval weight_above(const lk_candidates *whole, const lk_curve *curve, double low,
                                double high) {
    const lk_row *row = whole->row;
    const float maybe = lk_row_key_floor(row, low);
    const lk_mass_query query = {maybe, INFINITY, lk_row_key_above(row, high), maybe, -1, false};
    const lk_estimate dense = lk_estimate_dense(row, curve, &query);
    lk_interval sum = {dense.mass.sure - dense.error, dense.mass.maybe + dense.error};
    for (size_t i = 0; i < row->sparse_count; i++) {
        sum.low += row->scratch.sparse_y[i] > high ? row->scratch.sparse_weights[i] : 0;
        sum.high += row->scratch.sparse_y[i] >= low ? row->scratch.sparse_weights[i] : 0;
    }
    return sum;
}

/* As under top-p, only the winner is tested. If the tokens that are nearer to the centre hold the
 * share already, it is out, and so is all beyond it on its side. The noise stays the same. */
lk_token lk_typical_winner(lk_candidates whole, double share, double temperature,
                           const lk_noise *noise) {
    const lk_row *row = whole.row;
    const double unit = whole.temperature, margin = LK_ENTROPY_MARGIN * unit;
    lk_curve curve;
    if (!lk_fit_curve(row, unit, &curve) || fabs(whole.best) > 1e9 * unit) return OPEN;
    const lk_mass mass = lk_reported_mass(row, unit);
    const double centre = whole.best - unit * mass.moment / mass.total, wanted = share * mass.total;
    lk_weigh_sparse(row, unit);
    lk_candidates drawn = whole;
    drawn.temperature = temperature;
    double floor = -INFINITY, ceiling = INFINITY;
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        const lk_token winner = lk_gumbel_max_between(drawn, noise, floor, ceiling);
        if (winner.id < 0) break;
        /* The centre's error moves both distances of a comparison. */
        const double near = fabs(winner.y - centre) - 2 * margin, far = near + 4 * margin;
        const lk_interval lower = weight_above(&whole, &curve, centre - far, centre - near),
                          upper = weight_above(&whole, &curve, centre + near, centre + far);
        const double own = exp(lk_log_weight(winner.y, whole.best, unit));
        if (lower.high - upper.low - own < wanted * (1 - LK_TOTAL_MARGIN)) return winner;
        if (!(near > 0 && lower.low - upper.high > wanted * (1 + LK_TOTAL_MARGIN))) break;
        if (winner.y < centre)
            floor = nextafter(winner.y, INFINITY);
        else
            ceiling = winner.y;
    }
    return OPEN;
}

/* Scores are linear in 1 / temperature, so a token that wins at two temperatures wins between. */
lk_token lk_dynamic_winner(lk_candidates whole, const lk_sampler_config *config,
                           const lk_noise *noise) {
    const double count = (double)lk_row_count(whole.row);
    const double entropy = lk_entropy_of(lk_reported_mass(whole.row, whole.temperature));
    lk_token winners[2];
    for (int end = 0; end < 2; end++) {
        const double bound = lk_greater(entropy + (2 * end - 1) * LK_ENTROPY_MARGIN, 0);
        whole.temperature = lk_dynamic_temperature(config, bound, count);
        if (!(whole.temperature > 0)) return OPEN;
        winners[end] = lk_gumbel_max(whole, noise);
    }
    return winners[0].id == winners[1].id ? winners[0] : OPEN;
}

static void add_if_under(lk_candidates *listed, double y, int32_t id, double ceiling) {
    const lk_row *row = listed->row;
    /* Only a row that is being rewritten can list a token twice, and so run out of room. */
    if (!(y > -INFINITY && y < ceiling) || listed->count >= (size_t)row->end) return;
    row->scratch.y[listed->count] = y;
    row->scratch.ids[listed->count++] = id;
}

/* All rare tokens get nearly the same logit, so only those in the blocks with the best noise can
 * win. It draws among these and the likely ones, and then checks that no other could have won. */
lk_token lk_adaptive_winner(lk_candidates whole, double total, double aim, const lk_noise *noise) {
    enum { LUCKY_BLOCKS = 8 };
    const double rare = 1e-3;
    lk_row *row = whole.row;
    const lk_scratch *scratch = &row->scratch;
    const size_t blocks = (size_t)row->blocks;
    row->vector->block_ceilings(noise, row->blocks, scratch->ceilings);
    for (size_t block = 0; block < blocks; block++)
        scratch->bounds[block] =
            scratch->maxima[block] >= row->least_key ? scratch->ceilings[block] : -INFINITY;
    const float lucky =
        row->vector->floor_of_best(scratch->bounds, blocks, LUCKY_BLOCKS, 2, -FLT_MAX);
    const size_t opened = row->vector->find(scratch->bounds, blocks, lucky, scratch->open_blocks);

    const double floor = lk_least_with_weight(rare * total, whole.best, whole.temperature);
    lk_candidates few = whole;
    lk_candidates_floor(&few, floor);
    lk_candidates_list(&few);
    for (size_t i = 0; i < opened; i++) {
        double y[LK_BLOCK];
        lk_row_block_values(row, scratch->open_blocks[i], y);
        for (int32_t at = 0; at < LK_BLOCK; at++)
            add_if_under(&few, y[at], scratch->open_blocks[i] * LK_BLOCK + at, floor);
    }
    for (size_t i = 0; i < row->sparse_count; i++)
        add_if_under(&few, scratch->sparse_y[i], scratch->sparse_ids[i], floor);
    lk_candidates_mass(&few);
    lk_apply_adaptive_p(&few, total, aim);
    lk_token winner = few.count ? lk_gumbel_max(few, noise) : OPEN;
    if (winner.id < 0) return OPEN;
    const double score = lk_score(winner.y, 0, 1, lk_exponential(noise, (uint32_t)winner.id));
    winner.y = lk_row_y(row, winner.id);
    return score > lk_adaptive_logit(lk_lesser(aim, rare), aim) + lucky + 1e-6 ? winner : OPEN;
}
