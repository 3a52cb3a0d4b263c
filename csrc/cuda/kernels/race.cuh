/* The draw. Each warp opens its most promising blocks in turn and scores them in float32. Only
 * tokens that come within RACE_MARGIN of the winner are scored again, in float64. */
#pragma once

#include "cuts.cuh"

/* A float32 score or bound is within 5e-5: a logarithm near 1 costs 1.4e-5, and the others and the
 * sums, of numbers under 64, under 1.2e-5 each. */
constexpr float RACE_MARGIN = 2.5e-4f;
/* Each lost race leaves, on average, 1 / e of the weight. */
constexpr int MOST_RACES = 8;

static __shared__ int leading_score;

/* The probability with which the draft would have proposed a token. */
OUTLINED double proposed(int id) {
    if (!job.proposed) return id == row.target;
    int64_t index = row.first_draft + row.drafted;
    double x = read_item(job.proposal, items_of(job.proposal, index), id);
    return exp(x - job.proposed[index].best) / job.proposed[index].total;
}

/* Never more than the plain one, so the blocks' bounds hold. */
OUTLINED double residual_log_weight(Token token, double temperature) {
    double left = weight_of(token.y, temperature) / row.residual_total - proposed(token.id);
    return left > 0 ? log(left * row.residual_total) : -INFINITY;
}

/* -ln of a block's least exponential is at most this, which needs only its high word. */
DEVICE void draw_ceilings() {
    const int skew = row.first_block & 3;
    for (int group = thread(); 4 * group < row.blocks + skew; group += LK_THREADS) {
        lk_philox_words high =
            lk_noise_words(&row.noise, LK_BLOCK_HIGH, (uint32_t)(row.first_block / 4 + group));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int block = 4 * group + i - skew;
            if (block >= 0 && block < row.blocks)
                row.extras[slot_of(block)] =
                    -quick_log(fmaxf((float)high.word[i], 0x1p-21f) * 0x1p-38f);
        }
    }
}

/* (y - best) / temperature without dividing, also where the reciprocal would overflow. */
struct Cooling {
    double best, lift, factor;
    __device__ __forceinline__ explicit Cooling(double temperature)
        : best(row.best), lift(temperature < 1e-300 ? 0x1p100 : 1),
          factor(1 / (temperature * lift)) {}
    __device__ __forceinline__ float operator()(double y) const {
        return (float)((y - best) * lift * factor);
    }
};

/* -ln(1 - u), from whichever of u and 1 - u holds the precision. */
DEVICE float rough_exponential(float u, float rest) {
    if (u > 0x1p-5f) return -quick_log(rest);
    return u * fmaf(u, fmaf(u, fmaf(u, 0.25f, 1.0f / 3), 0.5f), 1);
}

/* The noise of two neighbouring tokens a lane. One Philox call a lane serves the whole block. */
DEVICE float2 rough_noise(int block) {
    uint32_t stream = lane() < 16 ? LK_TOKEN_EXCESS : lane() & 1 ? LK_BLOCK_LOW : LK_BLOCK_HIGH;
    lk_philox_words own = lk_noise_words(&row.noise, stream,
                                         (uint32_t)(lane() < 16 ? 16 * block + lane() : block / 4));
    uint32_t of_block = block & 2 ? (block & 1 ? own.word[3] : own.word[2])
                                  : (block & 1 ? own.word[1] : own.word[0]);
    uint32_t high = __shfl_sync(ALL, of_block, 16), low = __shfl_sync(ALL, of_block, 17);
    float first =
        rough_exponential(fmaf((float)(low >> 12) + 0.5f, 0x1p-20f, (float)high) * 0x1p-32f,
                          fmaf((float)(~low >> 12) + 0.5f, 0x1p-20f, (float)~high) * 0x1p-32f) /
        64;
    float noise[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t even = __shfl_sync(ALL, own.word[i], lane() / 2);
        uint32_t odd = __shfl_sync(ALL, own.word[2 + i], lane() / 2);
        uint32_t word = lane() & 1 ? odd : even;
        float excess =
            rough_exponential(((float)word + 0.5f) * 0x1p-32f, ((float)~word + 0.5f) * 0x1p-32f);
        noise[i] = -quick_log(2 * lane() + i == (int)(low & 63) ? first : first + excess);
    }
    return {noise[0], noise[1]};
}

/* The exact winner among the list's tokens. Those at -inf do not run. */
OUTLINED Token race_list(int count, double temperature) {
    Token own = NO_TOKEN; /* with its score for y, and its place for id */
    for (int i = thread(); i < count; i += LK_THREADS) {
        if (list[i].y == -INFINITY) continue;
        double exponential = lk_exponential(&row.noise, (uint32_t)list[i].id);
        double score = row.residual_total
                           ? residual_log_weight(list[i], temperature) - log(exponential)
                           : lk_score(list[i].y, row.best, temperature, exponential);
        if (score > own.y) own = {score, i, 0};
    }
    uint64_t key = descending(own.y), first = block_least_key(key);
    int place = block_least(key == first && own.id >= 0 ? own.id : INT_MAX);
    return place == INT_MAX ? NO_TOKEN : list[place];
}

/* A lane's blocks, from the greatest bound down. */
struct Offers {
    float least_top, bound = INFINITY;
    int slot = -1;
    __device__ __forceinline__ void advance(const Cooling &cooled) {
        float next = -INFINITY;
        int next_slot = -1;
        FOR_OWN_SLOTS(each) {
            float top = row.table[each].top;
            float own = fminf(cooled(top), 0) + row.extras[each];
            bool unopened = own < bound || (own == bound && each > slot);
            if (top >= least_top && unopened && own > next) next = own, next_slot = each;
        }
        bound = next, slot = next_slot;
    }
};

DEVICE float raise_lead(int order) {
    if (!lane()) order = max(order, atomicMax(&leading_score, order));
    return lk_key_from_order(__shfl_sync(ALL, order, 0));
}

/* The winner among the tokens up to `last`, with no list of them. It takes the list over. */
template <bool BARE> OUTLINED Token race_blocks_as(Token last, double temperature) {
    const BareBound bound = bare_bound(-INFINITY, last);
    float lead = row.residual_total ? -FLT_MAX : (float)LK_LEAST_WINNING_SCORE;
    __syncthreads();
    if (!thread()) leading_score = lk_key_order(lead), list_count = 0;
    __syncthreads();
    const Cooling cooled(temperature);
    Offers offers = {bound.y};
    offers.advance(cooled);
    for (;;) {
        Leader offer = warp_leader({lk_key_order(offers.bound), offers.slot});
        if (lk_key_from_order(offer.value) < lead - RACE_MARGIN) break;
        int block = row.first_block + block_of(offer.place), id = block * LK_BLOCK + 2 * lane();
        Token tokens[2] = {{y_at<BARE>(id), id, 0}, {y_at<BARE>(id + 1), id + 1, 0}};
        float2 noise = rough_noise(block);
        if (offers.slot == offer.place) offers.advance(cooled);
        float scores[2] = {noise.x, noise.y};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            bool runs =
                BARE ? bound.admits((float)tokens[i].y, id + i) : is_within(tokens[i], last);
            scores[i] += !runs ? -INFINITY
                         : !BARE && row.residual_total
                             ? (float)residual_log_weight(tokens[i], temperature)
                             : fminf(cooled(tokens[i].y), 0);
        }
        lead = raise_lead(__reduce_max_sync(ALL, lk_key_order(fmaxf(scores[0], scores[1]))));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (!(scores[i] >= lead - RACE_MARGIN)) continue;
            if (int place = append(list, LK_LIST, tokens[i]); place < LK_LIST)
                tally.real[place] = scores[i];
        }
    }
    __syncthreads();
    /* The list has the few tokens that ever led, or nearly did. */
    const int count = min(list_count, LK_LIST);
    const float least = lk_key_from_order(leading_score) - RACE_MARGIN;
    int finalists = 0, finalist = 0;
    for (int start = 0; start < count; start += 32) {
        uint32_t close =
            __ballot_sync(ALL, start + lane() < count && tally.real[start + lane()] >= least);
        finalists += __popc(close);
        if (close) finalist = start + __ffs((int)close) - 1;
    }
    return finalists == 1 ? list[finalist] : race_list(count, temperature);
}

DEVICE Token race_blocks(Token last, double temperature) {
    return row.bare && !row.residual_total ? race_blocks_as<true>(last, temperature)
                                           : race_blocks_as<false>(last, temperature);
}

DEVICE Token race(const Pool &pool) {
    if (pool.last.id < 0) return NO_TOKEN;
    if (pool.listed) return pool.listed == 1 ? list[0] : race_list(pool.listed, pool.temperature);
    return race_blocks(pool.last, pool.temperature);
}

/* Races first, and then asks whether the weight ranked before the winner is under the share. */
OUTLINED Token race_within_top_p(Pool &pool) {
    double limit = -1;
    for (int attempt = 0; attempt < MOST_RACES; attempt++) {
        Token winner = race(pool);
        if (winner.id < 0 || (winner.y == row.best && winner.id == first_token().id)) return winner;
        if (limit < 0) limit = pool.top_p * table_mass().total;
        double before = row.bare ? bare_mass_before(winner) : rough_mass_before(winner);
        if (before < limit * (1 - MASS_DOUBT)) return winner;
        if (before <= limit * (1 + MASS_DOUBT)) break;
        /* All that ranks after it is outside too, and the noise is the same next time. */
        keep_within(pool, {winner.y, winner.id, true});
    }
    pool.listed = 0;
    Token edge = token_at_share(WHOLE_ROW, row.mass_temperature, pool.top_p, false);
    if (edge.id < 0 || is_within(edge, pool.last)) pool.last = edge;
    return race(pool);
}

DEVICE Token draw(Pool &pool) {
    if (row.settings.temperature == 0 || pool.last.id < 0) return pool.last;
    if (row.races) return pool.top_p < 1 ? race_within_top_p(pool) : race(pool);
    if (!pool.listed) return token_at_share(pool.last, pool.temperature, row.uniform, true);
    int index = cross_list(pool.listed, pool.temperature, row.uniform, 0, true);
    return index < 0 ? NO_TOKEN : list[index];
}
