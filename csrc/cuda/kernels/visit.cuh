/* Going back to the blocks that matter. */
#pragma once

#include "values.cuh"

static __shared__ uint16_t queues[WARPS][32 * MAX_ROUNDS];

/* `act(block, own)`, by an octet, for the entries of this warp that are wanted: a bit for each round
 * from the block `base` on. A whole warp makes each call, and octets with nothing to do get block
 * -1, whose x are -inf. So are all x unless it `loads`. DEEP suits long visits. */
template <int ROUNDS, bool DEEP, class Act>
DEVICE void visit_own(const RowView view, bool loads, int base, uint32_t wanted, Act act) {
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
    constexpr int AT_ONCE = DEEP ? DEPTH : 1;
#pragma unroll 1
    for (int half = 8 * AT_ONCE + lane(); half < 2 * count; half += 32)
        prefetch_own(view,
                     origin_of(view.begin) + (base + queue[half / 2]) * LK_BLOCK + half % 2 * 32);
    auto block_at = [&](int done) {
        return done + lane() / 8 < count ? base + queue[done + lane() / 8] : -1;
    };
#pragma unroll 1
    for (int done = 0; done < count; done += 4 * AT_ONCE) {
        int firsts[AT_ONCE];
        Own own[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int block = block_at(done + 4 * i);
            firsts[i] = block >= 0 && loads ? first_own_id(view.begin, block) : view.end;
        }
        if constexpr (DEEP)
            load_blocks(view, firsts, own);
        else
            load_own(view, *firsts, own->x);
#pragma unroll 1
        for (int i = 0; i < AT_ONCE && done + 4 * i < count; i++) {
            act(block_at(done + 4 * i), own[0]);
#pragma unroll
            for (int next = 1; next < AT_ONCE; next++) own[next - 1] = own[next];
        }
    }
    __syncwarp();
}

/* `act(block, y)` in the same way, with this lane's y in the blocks whose entries are wanted. */
template <class Wanted, class Act> DEVICE void visit_blocks(Wanted wanted, Act act) {
    const int blocks = row.blocks;
    for (int base = 0; base < blocks; base += MAX_ROUNDS * LK_THREADS) {
        uint32_t hits = 0;
        for (int round = 0, at = base + thread(); round < MAX_ROUNDS && block_of(at) < blocks;
             round++, at += LK_THREADS)
            hits |= (uint32_t)wanted(at) << round;
        visit_own<MAX_ROUNDS, true>(row.view, row.plain, base, hits, [&](int block, Own own) {
            double y[PER_LANE];
            y_from(block, own, y);
            act(block, y);
        });
    }
}

template <class Act> DEVICE void visit_blocks_from(double floor, Act act) {
    const float least_top = __double2float_ru(fmax(floor, -DBL_MAX));
    const Entry *table = row.table;
    visit_blocks([&](int at) { return table[at].top >= least_top; }, act);
}

/* `act(first id, y, inside)`, with a bit for each token from y = `floor` up to the bound. */
template <class Act> DEVICE void visit_range(double floor, Token last, Act act) {
    floor = fmax(fmax(floor, last.y), -DBL_MAX);
    const bool splits_ties = last.id != ANY_ID;
    visit_blocks_from(floor, [&](int block, double *y) {
        const int first = first_own_id(block);
        uint32_t inside = 0, tied = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) inside |= (uint32_t)(y[i] >= floor) << i;
        if (splits_ties) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) tied |= (uint32_t)(y[i] == last.y) << i;
        }
        for (; tied; tied &= tied - 1) {
            const int i = __ffs((int)tied) - 1;
            if (!is_within({last.y, own_id(first, i), 0}, last)) inside &= ~(1u << i);
        }
        if (inside) act(first, y, inside);
    });
}

/* Lanes have few tokens inside, at different places, so each takes its next one, and the warp does
 * not go through all eight. */
template <class Act> DEVICE void for_inside(int first, const double *y, uint32_t inside, Act act) {
#pragma unroll 1
    for (; inside; inside &= inside - 1) {
        const int i = __ffs((int)inside) - 1;
        const double low = i & 2 ? (i & 1 ? y[3] : y[2]) : (i & 1 ? y[1] : y[0]);
        const double high = i & 2 ? (i & 1 ? y[7] : y[6]) : (i & 1 ? y[5] : y[4]);
        act(Token{i & 4 ? high : low, own_id(first, i), 0});
    }
}

/* `act(token)` for each of those tokens, in no order. */
template <class Act> DEVICE void visit_tokens(double floor, Token last, Act act) {
    visit_range(floor, last, [&](int first, const double *y, uint32_t inside) {
        for_inside(first, y, inside, act);
    });
}
