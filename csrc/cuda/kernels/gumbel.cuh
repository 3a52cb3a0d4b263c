/* The draw. Each warp opens its most promising blocks in turn and scores them in float32. Only
 * tokens that come within SCORE_MARGIN of the winner are scored again, in float64. */
#pragma once

#include "fast_paths.cuh"
#include "plan.cuh"

static __shared__ int leading_score;

DEVICE double proposal_logit(int id) {
    RowView view = view_of(job.proposal, row.first_draft + row.drafted);
    view.end = job.width;
    return read_item(view, id);
}

/* The probability with which the draft would have proposed a token. */
NOINLINE double proposed(int id) {
    if (!job.proposed) return id == row.target;
    int64_t index = row.first_draft + row.drafted;
    double x = proposal_logit(id);
    return exp(x - job.proposed[index].best) / job.proposed[index].total;
}

/* Never more than the plain one, so the blocks' bounds hold. */
NOINLINE double residual_log_weight(Token token, double temperature) {
    double left = weight_of(token.y, temperature) / row.residual_total - proposed(token.id);
    return left > 0 ? log(left * row.residual_total) : -INFINITY;
}

/* The exact winner among the list's tokens. Those at -inf cannot win. */
NOINLINE Token gumbel_max_of_list(int count, double temperature) {
    Token own = NO_TOKEN; /* with its score for y, and its place for id */
    for (int i = thread(); i < count; i += LK_THREADS) {
        if (list[i].y == -INFINITY) continue;
        double exponential = lk_exponential(&row.noise, (uint32_t)list[i].id);
        double score = row.residual_total
                           ? residual_log_weight(list[i], temperature) - log(exponential)
                           : lk_score(list[i].y, row.best, temperature, exponential);
        if (score > own.y) own = {score, i, 0};
    }
    uint64_t key = descending(own.y), first = block_min_key(key);
    int place = block_min(key == first && own.id >= 0 ? own.id : INT_MAX);
    return place == INT_MAX ? NO_TOKEN : list[place];
}

/* A lane's blocks, from the greatest bound down. */
struct BlockBounds {
    float least_top, bound = INFINITY;
    int at = -1;
    __device__ __forceinline__ void advance(const LogWeight &log_weight) {
        float next = -INFINITY;
        int next_at = -1;
        FOR_OWN_ENTRIES(each) {
            float top = row.table[each].top;
            float own = fminf((float)log_weight(top), 0) + row.extras[each];
            bool unopened = own < bound || (own == bound && each > at);
            if (top >= least_top && unopened && own > next) next = own, next_at = each;
        }
        bound = next, at = next_at;
    }
};

DEVICE float raise_lead(int order) {
    if (!lane()) order = max(order, atomicMax(&leading_score, order));
    return lk_key_from_order(__shfl_sync(ALL, order, 0));
}

/* Sets their y. The loads of a plain row overlap. */
DEVICE void read_pair(Token tokens[2]) {
    const int ids[2] = {tokens[0].id, tokens[1].id};
    float x[2] = {};
    if (row.plain) gather_tokens<2>(row.view, ids, x);
    const Marker marker;
#pragma unroll
    for (int i = 0; i < 2; i++)
        tokens[i].y = row.marked && !marker.allows(ids[i])                     ? -INFINITY
                      : row.plain && !(row.marked && marker.is_sparse(ids[i])) ? x[i]
                                                                               : y_at(ids[i]);
}

/* The winner among the tokens up to `last`, with no list of them. It takes the list over. */
NOINLINE Token gumbel_max_of_blocks(Token last, double temperature) {
    /* There, no token need have the weight 1. */
    float lead = row.residual_total || row.is_adapted ? -FLT_MAX : (float)LK_LEAST_WINNING_SCORE;
    __syncthreads();
    if (!thread()) leading_score = lk_key_order(lead), list_count = 0;
    __syncthreads();
    const LogWeight log_weight(temperature);
    BlockBounds bounds = {__double2float_ru(fmax(last.y, -DBL_MAX))};
    bounds.advance(log_weight);
    for (;;) {
        ArgMax best_bound = warp_argmax({lk_key_order(bounds.bound), bounds.at});
        if (lk_key_from_order(best_bound.value) < lead - SCORE_MARGIN) break;
        int block = row.first_block + block_of(best_bound.place),
            id = block * LK_BLOCK + 2 * lane();
        Token tokens[2] = {{0, id, 0}, {0, id + 1, 0}};
        read_pair(tokens);
        float2 noise = approx_noise_of_pairs(row.noise, id);
        if (bounds.at == best_bound.place) bounds.advance(log_weight);
        float scores[2] = {noise.x, noise.y};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            scores[i] += !is_within(tokens[i], last) ? -INFINITY
                         : row.residual_total ? (float)residual_log_weight(tokens[i], temperature)
                                              : fminf((float)log_weight(tokens[i].y), 0);
        }
        lead = raise_lead(__reduce_max_sync(ALL, lk_key_order(fmaxf(scores[0], scores[1]))));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (!(scores[i] >= lead - SCORE_MARGIN)) continue;
            if (int place = append(list, LK_LIST, tokens[i]); place < LK_LIST)
                workspace.real[place] = scores[i];
        }
    }
    __syncthreads();
    /* The list has the few tokens that ever led, or nearly did. */
    const int count = min(list_count, LK_LIST);
    const float least = lk_key_from_order(leading_score) - SCORE_MARGIN;
    int finalists = 0, finalist = 0;
    for (int start = 0; start < count; start += 32) {
        uint32_t close =
            __ballot_sync(ALL, start + lane() < count && workspace.real[start + lane()] >= least);
        finalists += __popc(close);
        if (close) finalist = start + __ffs((int)close) - 1;
    }
    return finalists == 1 ? list[finalist] : gumbel_max_of_list(count, temperature);
}

DEVICE Token gumbel_max(const Candidates &candidates) {
    if (candidates.last.id < 0) return NO_TOKEN;
    if (candidates.listed)
        return candidates.listed == 1
                   ? list[0]
                   : gumbel_max_of_list(candidates.listed, candidates.temperature);
    if (row.plain && suits_fast_paths(row) && !row.residual_total &&
        is_moderate(candidates.temperature))
        if (const int id = draw_quickly(candidates.last, candidates.temperature); id >= 0)
            return {y_at(id), id, 0};
    return gumbel_max_of_blocks(candidates.last, candidates.temperature);
}

/* Draws first, and then asks whether the weight ranked before the winner is under the share. */
NOINLINE Token gumbel_max_within_top_p(Candidates &candidates) {
    double limit = -1;
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        Token winner = gumbel_max(candidates);
        if (winner.id < 0 || is_within(winner, candidates.spared) ||
            (winner.y == row.best && winner.id == first_token().id))
            return winner;
        if (limit < 0) limit = candidates.top_p * table_mass().total;
        double before = approx_mass_before(winner);
        if (before < limit * (1 - MASS_ERROR)) return winner;
        if (before <= limit * (1 + MASS_ERROR)) break;
        /* All that ranks after it is outside too, and the noise is the same next time. */
        keep_within(candidates, {winner.y, winner.id, true});
    }
    settle(candidates);
    return gumbel_max(candidates);
}

DEVICE Token draw(Candidates &candidates) {
    if (candidates.listed == 1 || candidates.last.id < 0) return candidates.last;
    if (row.uses_noise)
        return candidates.top_p < 1 ? gumbel_max_within_top_p(candidates) : gumbel_max(candidates);
    if (!candidates.listed)
        return token_at_share(candidates.last, candidates.temperature, row.uniform, true);
    int index =
        cross_list(candidates.listed, BY_WEIGHT(candidates.temperature, 1), row.uniform, 0, true);
    return index < 0 ? NO_TOKEN : list[index];
}
