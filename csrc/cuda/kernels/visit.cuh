/* Going back to the blocks that matter. */
#pragma once

#include "values.cuh"

static __shared__ uint16_t queues[WARPS][32 * MAX_ROUNDS];

/* `act(block)`, by an octet, for the slots of this warp that are wanted: a bit for each round from
 * the block `base` on. A whole warp makes each call, and octets with nothing to do get -1. */
template <int ROUNDS, class Act>
DEVICE void visit_own(const RowView &view, int base, uint32_t wanted, Act act) {
    uint16_t *queue = queues[warp()];
    int count = 0;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        uint32_t hits = __ballot_sync(ALL, wanted >> round & 1);
        if (wanted >> round & 1)
            queue[count + __popc(hits & ((1u << lane()) - 1))] =
                (uint16_t)(block_of(thread()) + round * LK_THREADS);
        count += __popc(hits);
    }
    __syncwarp();
#pragma unroll 1
    for (int half = 8 + lane(); half < 2 * count; half += 32)
        prefetch_own(view,
                     origin_of(view.begin) + (base + queue[half / 2]) * LK_BLOCK + half % 2 * 32);
#pragma unroll 1
    for (int done = 0; done < count; done += 4)
        act(done + lane() / 8 < count ? base + queue[done + lane() / 8] : -1);
    __syncwarp();
}

template <class Wanted, class Act> DEVICE void visit_blocks(Wanted wanted, Act act) {
    const int blocks = row.blocks;
    for (int base = 0; base < blocks; base += MAX_ROUNDS * LK_THREADS) {
        uint32_t hits = 0;
        for (int round = 0, slot = base + thread(); round < MAX_ROUNDS && block_of(slot) < blocks;
             round++, slot += LK_THREADS)
            hits |= (uint32_t)wanted(slot) << round;
        visit_own<MAX_ROUNDS>(row.view, base, hits, act);
    }
}

/* `act(token)` for each token from y = `floor` up to the bound, in no order. */
template <class Act> DEVICE void visit_tokens(double floor, Token last, Act act) {
    floor = fmax(fmax(floor, last.y), -DBL_MAX);
    const float least_top = __double2float_ru(floor);
    const Entry *table = row.table;
    visit_blocks([&](int slot) { return table[slot].top >= least_top; },
                 [&](int block) {
                     if (block < 0) return;
                     double y[PER_LANE];
                     load_y(block, y);
                     int first = first_own_id(block);
#pragma unroll
                     for (int i = 0; i < PER_LANE; i++) {
                         Token token = {y[i], own_id(first, i), 0};
                         if (y[i] >= floor && (y[i] > last.y || is_within(token, last))) act(token);
                     }
                 });
}
