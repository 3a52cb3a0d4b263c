/* Going back to the blocks that matter. */
#pragma once

#include "values.cuh"

constexpr int ROUNDS_PER_QUEUE = 8;
static __shared__ uint8_t queues[WARPS][32 * ROUNDS_PER_QUEUE];

/* `act(block)` for each slot that is `wanted`, by an octet. A whole warp makes each call, and
 * octets with nothing to do get -1. */
template <class Wanted, class Act> DEVICE void visit_blocks(Wanted wanted, Act act) {
    uint8_t *queue = queues[warp()];
    const int blocks = row.blocks;
    for (int base = 32 * warp(); block_of(base) < blocks; base += ROUNDS_PER_QUEUE * LK_THREADS) {
        int count = 0;
        for (int round = 0; round < ROUNDS_PER_QUEUE; round++) {
            int slot = base + round * LK_THREADS + lane(), block = block_of(slot);
            if (block_of(slot - lane()) >= blocks) break;
            bool hit = block < blocks && wanted(slot);
            uint32_t hits = __ballot_sync(ALL, hit);
            if (hit) {
                queue[count + __popc(hits & ((1u << lane()) - 1))] = (uint8_t)(32 * round + lane());
                int id = max((row.first_block + block) * LK_BLOCK, row.begin);
                prefetch(row.items + id * job.source.token_stride);
                prefetch(row.items + min(id + 32, row.end - 1) * job.source.token_stride);
            }
            count += __popc(hits);
        }
        __syncwarp();
#pragma unroll 1
        for (int done = 0; done < count; done += 4) {
            int place = done + lane() / 8, entry = place < count ? queue[place] : 0;
            act(place < count ? block_of(base + entry / 32 * LK_THREADS + entry % 32) : -1);
        }
        __syncwarp();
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
                     double y[OWN];
                     load_y(block, y);
                     int first = first_own_id(block);
#pragma unroll
                     for (int i = 0; i < OWN; i++) {
                         Token token = {y[i], own_id(first, i), 0};
                         if (y[i] >= floor && (y[i] > last.y || is_within(token, last))) act(token);
                     }
                 });
}

/* A bound on a bare row, where float32 holds every y and ties go by id alone. */
struct BareBound {
    float y;
    int last_id;
    __device__ __forceinline__ bool admits(float x, int id) const {
        return x > y || (x == y && id <= last_id);
    }
};

DEVICE BareBound bare_bound(double floor, Token last) {
    float y = __double2float_ru(fmax(fmax(floor, last.y), -DBL_MAX));
    return {y, y != last.y ? INT_MAX : last.id - last.open};
}

/* The same for a bare row, with no call in the loop: `act(x, id)`. */
template <class Act> DEVICE void visit_bare(double floor, Token last, Act act) {
    const BareBound bound = bare_bound(floor, last);
    const Entry *table = row.table;
    visit_blocks([&](int slot) { return table[slot].top >= bound.y; },
                 [&](int block) {
                     if (block < 0) return;
                     float x[OWN];
                     int first = first_own_id(block);
                     load_narrow(job.source, row.items, row.packed, first, x);
#pragma unroll
                     for (int i = 0; i < OWN; i++)
                         if (bound.admits(x[i], own_id(first, i))) act(x[i], own_id(first, i));
                 });
}
