/* Going back to the blocks that matter. A warp queues those of its own entries, with a bit for each
 * round from the block `base` on, and each of its octets takes one at a time. */
#pragma once

#include "sums.cuh"
#include "values.cuh"

static __shared__ uint16_t queues[WARPS][32 * MAX_ROUNDS];

/* Returns the length of the queue. */
template <int ROUNDS> DEVICE int queue_own(const RowView &view, int base, uint32_t wanted) {
    uint16_t *queue = queues[warp()];
    int count = 0;
    __syncwarp();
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
    return count;
}

/* `act(first id, x)` for this lane's dense tokens in the queued blocks of a single source. `marks`
 * may be NULL. Each block is loaded while the one before it is worked on. */
template <class Act>
DEVICE void visit_dense(const RowView view, const Marks *marks, int base, int count, Act act) {
    const uint16_t *queue = queues[warp()];
    const int origin = origin_of(view.begin), start = first_own_id(view.begin, base);
    Fetched next;
    int at = lane() / 8;
    if (at < count) next.fetch(view, start + queue[at] * LK_BLOCK);
#pragma unroll 1
    while (at < count) {
        Own own = next.widened(view);
        const int first = next.first;
        if ((at += 4) < count) next.fetch(view, start + queue[at] * LK_BLOCK);
        if (marks) hide_marked(Marks(marks[(first - origin) / LK_BLOCK]), own.x);
        act(first, own.x);
    }
    __syncwarp();
}

constexpr int QUEUED_AT_ONCE = MAX_ROUNDS * LK_THREADS;

/* Queues the blocks whose top reaches this; with NaN, those whose mass is unknown. */
NOINLINE int queue_from(int base, float least_top) {
    const Entry *table = row.table + base;
    const int blocks = row.blocks - base;
    uint32_t hits = 0;
#pragma unroll
    for (int round = 0; round < MAX_ROUNDS; round++) {
        if (block_of(thread()) + round * LK_THREADS >= blocks) continue;
        const Entry entry = table[thread() + round * LK_THREADS];
        hits |= (uint32_t)(isnan(least_top) ? !(entry.mass >= 0) : entry.top >= least_top) << round;
    }
    return queue_own<MAX_ROUNDS>(row.view, base, hits);
}

DEVICE float top_reaching(double floor) { return __double2float_ru(fmax(floor, -DBL_MAX)); }

/* `act(block, y)` with this lane's y in those blocks, for any row. A whole warp makes each call,
 * and octets with nothing to do get block -1, whose y are -inf. */
template <class Act> DEVICE void visit_blocks(float least_top, bool with_sparse, Act act) {
#pragma unroll 1
    for (int base = 0; base < row.blocks; base += QUEUED_AT_ONCE) {
        const int count = queue_from(base, least_top);
#pragma unroll 1
        for (int at = lane() / 8; at < count + lane() / 8; at += 4) {
            const int block = at < count ? base + queues[warp()][at] : -1;
            double y[PER_LANE];
#pragma unroll
            for (double &each : y) each = -INFINITY;
            if (block >= 0) load_y(block, with_sparse, y);
            act(block, y);
        }
    }
}

/* Each token from y = `floor` up to the bound, in no order. The dense ones of a plain row go to
 * `dense(first id, x)`, with -inf for any that is outside, and the rest to `one(token)`. */
template <class Dense, class One>
DEVICE void visit_range(double floor, Token last, Dense dense, One one) {
    floor = fmax(fmax(floor, last.y), -DBL_MAX);
    auto offer = [&](Token token) {
        if (token.y >= floor && (token.y > last.y || is_within(token, last))) one(token);
    };
    if (row.plain) {
        const int end = floor > last.y || last.id == ANY_ID ? INT_MAX : last.id + !last.open;
        const DenseEdge edge = plain_edge(floor, end);
        const float above = lk_next_key(edge.x);
#pragma unroll 1
        for (int base = 0; base < row.blocks; base += QUEUED_AT_ONCE) {
            const int count = queue_from(base, top_reaching(floor));
            visit_dense(row.view, row.marked ? row.marks : nullptr, base, count,
                        [&](int first, float *x) {
                            const float least = first < edge.id ? edge.x : above;
#pragma unroll
                            for (int i = 0; i < PER_LANE; i++)
                                x[i] = x[i] >= least ? x[i] : -INFINITY;
                            if ((unsigned)(edge.id - first) < 36) {
#pragma unroll
                                for (int i = 0; i < PER_LANE; i++)
                                    if (!edge.has(x[i], own_id(first, i))) x[i] = -INFINITY;
                            }
                            dense(first, x);
                        });
        }
    } else {
        visit_blocks(top_reaching(floor), false, [&](int block, const double *y) {
#pragma unroll 1
            for (int i = 0; i < PER_LANE; i++) offer({y[i], own_id(first_own_id(block), i), 0});
        });
    }
#pragma unroll 1
    FOR_SHARE(place, 0, row.sparse.count) {
        const double y = row.sparse.y[place];
        offer({row.is_adapted ? adapted(y) : y, row.sparse.ids[place], 0});
    }
}

/* A lane has few tokens to act on, at places of its own, so it takes its next one, and the warp
 * does not go through all eight. */
template <class Act> DEVICE void for_finite(int first, const float *x, Act act) {
    uint32_t inside = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) inside |= (uint32_t)(x[i] > -INFINITY) << i;
#pragma unroll 1
    for (; inside; inside &= inside - 1) {
        const int i = __ffs((int)inside) - 1;
        const float low = i & 2 ? (i & 1 ? x[3] : x[2]) : (i & 1 ? x[1] : x[0]);
        const float high = i & 2 ? (i & 1 ? x[7] : x[6]) : (i & 1 ? x[5] : x[4]);
        act(Token{i & 4 ? high : low, own_id(first, i), 0});
    }
}

/* For few tokens. */
template <class Act> DEVICE void visit_tokens(double floor, Token last, Act act) {
    visit_range(floor, last, [&](int first, const float *x) { for_finite(first, x, act); }, act);
}
