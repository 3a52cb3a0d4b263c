/* Verifying drafts: each row gives the token that would follow the draft before it, and a second
 * kernel keeps those up to the first miss. */
#pragma once

#include "gumbel.cuh"

NOINLINE Token by_ratio(const Candidates &candidates) {
    Token token = {y_at(row.target), row.target, 0};
    if (job.proposed) {
        int64_t index = row.first_draft + row.drafted;
        double x = proposal_logit(token.id);
        if (isnan(job.proposed[index].best) || !isfinite(x)) return NO_TOKEN;
    }
    if (candidates.last.id < 0) return NO_TOKEN;
    double total = candidates_mass(candidates).total;
    double p =
        is_within(token, candidates.last) ? weight_of(token.y, candidates.temperature) / total : 0;
    lk_noise test = row.noise;
    test.use = LK_USE_RATIO;
    if (lk_uniform(&test) * proposed(token.id) < p) return token;
    for (bool on = true;; on = false) {
        __syncthreads();
        if (!thread()) row.residual_total = on ? total : 0;
        __syncthreads();
        token = gumbel_max(candidates);
        if (token.id >= 0 || !on) return token; /* else p is q but for rounding */
    }
}

DEVICE bool is_end(const lk_slot *own, int64_t token) {
    const uint32_t *ends = (const uint32_t *)((const char *)own + own->end_tokens.start);
    for (uint32_t i = 0; i < own->end_tokens.count; i++)
        if (ends[i] == token) return true;
    return false;
}

/* Each row has left its token's mu in the slot already. */
__global__ void __launch_bounds__(LK_THREADS) settle_drafts(const __grid_constant__ lk_job given) {
    take_job(given);
    const int positions = job.draft_length + 1;
    const int64_t sequence = (int64_t)blockIdx.x * LK_THREADS + thread();
    if (sequence >= job.count / positions) return;
    int64_t *tokens = job.tokens + sequence * positions;
    int count = 0;
    if (tokens[0] >= 0) { /* So the slot is in use, and is this sequence's alone. */
        lk_slot *own = (lk_slot *)slot_at(column_integer(LK_COLUMN_slot, sequence));
        const int most = min(positions, own->capacity - own->length);
        for (count = 1; count < most && tokens[count - 1] >= 0; count++)
            if (is_end(own, tokens[count - 1]) ||
                tokens[count - 1] !=
                    column_integer(LK_COLUMN_target, sequence * job.draft_length + count - 1))
                break;
        if (tokens[count - 1] < 0) count = 0;
        for (int i = 0; i < count; i++)
            *(int *)((char *)own + lk_token_offset(own->length++)) = (int)tokens[i];
    }
    for (int i = count; i < positions; i++) tokens[i] = -1;
}
