/* A row as the fast paths see it: each thread has ROUNDS entries of the table, in float32.
 *
 * Unless it is BARE, it may have marks. Then its table has only the dense tokens, which rank as
 * their x do, and each thread also has a share of the sparse list. */
#pragma once

#include "noise.cuh"
#include "report.cuh"

/* What differs from row to row. */
struct RowInputs {
    RowView view;
    const Entry *table;
    float *extras;
    int64_t index;
    lk_noise noise;
    int target;
};

enum RowKind { BARE, UNCAPPED, CAPPED };

/* Other rows have them in shared memory, since they would take too many registers. */
template <RowKind KIND> using Inputs = std::conditional_t<KIND == BARE, RowInputs, Row>;

enum { UNSETTLED = -2, WRITTEN = -1 }; /* or a token */

/* The best token so far. LIFT makes all scores that can win positive, so they order as bits. */
struct __align__(16) Scored {
    int score = 0, second = 0, id = -1;
    float x = 0;
    __device__ __forceinline__ void offer(float lifted, int other, float other_x) {
        int bits = __float_as_int(lifted);
        second = max(second, min(bits, score));
        if (bits > score) score = bits, id = other, x = other_x;
    }
};

constexpr float LIFT = 64;

/* Each place is written again only after another barrier. */
static __shared__ struct {
    int tops[WARPS];
    uint4 runners[WARPS];
    float2 sums[2][WARPS];
    int leads[MAX_ATTEMPTS];
    int before_target;
} shared_scratch;

DEVICE Scored warp_winner(Scored own) {
    int most = __reduce_max_sync(ALL, own.score);
    int holder = __ffs((int)__ballot_sync(ALL, own.score == most)) - 1;
    return {most, __reduce_max_sync(ALL, lane() == holder ? own.second : own.score),
            __shfl_sync(ALL, own.id, holder), __shfl_sync(ALL, own.x, holder)};
}

/* Its id is UNSETTLED if the two best scores are too close. */
DEVICE Scored block_winner(Scored own, float margin) {
    own = warp_winner(own);
    if (!lane()) memcpy(&shared_scratch.runners[warp()], &own, sizeof own);
    __syncthreads();
    own = {};
    if (lane() < WARPS) memcpy((void *)&own, &shared_scratch.runners[lane()], sizeof own);
    own = warp_winner(own);
    if (!(__int_as_float(own.score) - __int_as_float(own.second) > margin)) own.id = UNSETTLED;
    return own;
}

/* Calls in a row must alternate `side`. */
DEVICE float2 block_sums(float2 own, int side) {
    auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    own = warp_reduce<32>(own, add);
    if (!lane()) shared_scratch.sums[side][warp()] = own;
    __syncthreads();
    return warp_reduce<WARPS>(shared_scratch.sums[side][lane() % WARPS], add);
}

/* Under a softcap, the edge of a sparse token. Its x is NaN where tanh is too flat to tell. */
NOINLINE DenseEdge capped_edge(Token token) {
    const double share = token.y / row.cap;
    if (fabs(share) > 1) return {share > 0 ? INFINITY : -INFINITY, 0};
    if (fabs(share) > 0.999999) return {NAN, 0};
    const float x = (float)(row.cap * atanh(share));
    const double y = capped(x), own_x = x_at(token.id);
    return {x, y != token.y ? (y > token.y ? INT_MAX : 0)
               : x != own_x ? (x > own_x ? INT_MAX : 0)
                            : token.id};
}

/* A token, as a bound on those that rank before it. */
struct Bound {
    DenseEdge edge;
    float near, far; /* No top under the first holds one, and each top over the second is one. */
    float depth;     /* under the best */
    bool is_sparse;
    Token token; /* for the sparse tokens, if there are any */
};

#define METHOD __device__ __forceinline__

template <int ROUNDS, RowKind KIND> struct FastRow {
    static constexpr bool ADJUSTED = KIND != BARE, HAS_CAP = KIND == CAPPED;
    const Plan &plan;
    const Inputs<KIND> &inputs;
    const int blocks;
    const Marks *const marks = ADJUSTED && row.marked ? row.marks : nullptr;
    const int sparse_count = ADJUSTED ? row.sparse.count : 0;
    const float cap = HAS_CAP ? (float)row.cap : 0;
    const float slope = HAS_CAP ? (float)(2 * LOG2E) / cap : 0;
    const float ban = HAS_CAP ? (float)lk_lowest_finite(inputs.view.dtype) : -INFINITY;
    float best = 0; /* the greatest top: no less than any y, and no more than `blur` greater */

    METHOD bool is_rounded() const { return HAS_CAP || sparse_count; }

    /* How far two rounded y of about this size may be off together. */
    METHOD float blur(float y) const {
        return is_rounded() ? fmaf(fminf(fabsf(y), FLT_MAX), 2.5e-7f, fmaf(cap, 1e-6f, 1e-30f)) : 0;
    }

    /* Under a softcap it is within 4.5e-7 of the cap. */
    METHOD float y_of(float x) const {
        if (!HAS_CAP) return x;
        return x <= ban ? -INFINITY
                        : fmaf(-2 * cap, fast_reciprocal(1 + fast_exp2(x * slope)), cap);
    }

    METHOD float depth_of(double y) const { return (float)(y - best); }
    METHOD float weight_at(float depth) const { return fast_exp2(depth * plan.cut_scale); }
    METHOD int first_id(int block) const { return origin_of(inputs.view.begin) + block * LK_BLOCK; }
    METHOD int block_at(int id) const { return (id - origin_of(inputs.view.begin)) / LK_BLOCK; }

    METHOD Entry entry(int round) const {
        bool exists = block_of(thread()) + round * LK_THREADS < blocks;
        return exists ? inputs.table[thread() + round * LK_THREADS] : Entry{-INFINITY, 0};
    }

    METHOD uint32_t rounds_from(float floor) const {
        uint32_t wanted = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            wanted |= (uint32_t)(entry(round).top >= floor) << round;
        return wanted;
    }

    /* `act(first id, x)` for this lane's dense tokens in the blocks of the wanted rounds. */
    template <class Act> METHOD void visit(uint32_t wanted, Act act) const {
        visit_dense(inputs.view, marks, 0, queue_own<ROUNDS>(inputs.view, 0, wanted), act);
    }

    /* `act(place, y)` for this thread's sparse tokens. */
    template <class Act> METHOD void visit_sparse(Act act) const {
        if constexpr (ADJUSTED) {
            const double *y = row.sparse.y;
#pragma unroll 2
            FOR_SHARE(place, 0, sparse_count) act(place, y[place]);
        }
    }

    /* The x of two tokens of a block, or -inf for one that is not dense. */
    METHOD void read_pair(int id, int step, float x[2]) const {
        const int ids[2] = {id, id + step};
        gather_tokens<2>(inputs.view, ids, x);
        if (!marks) return;
        const Marks own = marks[block_at(id)];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t dense =
                ids[i] & 32 ? own.allowed[1] & ~own.sparse[1] : own.allowed[0] & ~own.sparse[0];
            if (!(dense >> (ids[i] & 31) & 1)) x[i] = -INFINITY;
        }
    }

    METHOD Bound no_bound() const {
        return {{ban, 0}, -FLT_MAX, -INFINITY, -INFINITY, false, WHOLE_ROW};
    }

    METHOD Bound dense_bound(float x, int id) const {
        const float y = y_of(x), near = HAS_CAP ? blur(y) : 0;
        const double exact = HAS_CAP && sparse_count ? capped(x) : x;
        return {{x, id}, y - near, y + near, y - best, false, {exact, id, 0}};
    }

    METHOD Bound sparse_bound(Token token) const {
        const float y = lk_narrow(token.y);
        DenseEdge edge = HAS_CAP ? capped_edge(token) : plain_edge(token.y, token.id);
        if (edge.x <= ban) edge = {ban, 0};
        return {edge, fmaxf(y - blur(y), -FLT_MAX), y + blur(y), depth_of(token.y), true, token};
    }

    METHOD bool has_sparse(const Bound &bound, int place, double y) const {
        if (y != bound.token.y) return y > bound.token.y;
        const int id = row.sparse.ids[place];
        return y > -INFINITY && id != bound.token.id &&
               (HAS_CAP ? capped_tie_goes_to(id, bound.token.id) : id < bound.token.id);
    }

    /* The sum of `value(x)` over those of a lane's tokens that are before the edge. */
    template <class Value>
    METHOD static auto sum_before(const DenseEdge &edge, int first, const float *x, Value value) {
        const float least = first + 36 <= edge.id ? edge.x : lk_next_key(edge.x);
        decltype(value(0)) sum = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) sum += x[i] >= least ? value(x[i]) : 0;
        if ((unsigned)(edge.id - first) >= 36) return sum;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (x[i] == edge.x && own_id(first, i) < edge.id) sum += value(edge.x);
        return sum;
    }

    /* This thread's greatest top. `best` is then NaN or -inf for a bad row. */
    METHOD float find_best() {
        float own = entry(0).top;
#pragma unroll
        for (int round = 1; round < ROUNDS; round++) own = max_or_nan(own, entry(round).top);
        visit_sparse([&](int, double y) { own = max_or_nan(own, __double2float_ru(y)); });
        int top = __reduce_max_sync(ALL, isnan(own) ? INT_MAX : lk_key_order(own));
        if (!lane()) shared_scratch.tops[warp()] = top;
        if (thread() < MAX_ATTEMPTS) shared_scratch.leads[thread()] = 0;
        if (!thread()) list_count = shared_scratch.before_target = 0;
        __syncthreads();
        best = lk_key_from_order(__reduce_max_sync(ALL, shared_scratch.tops[lane() % WARPS]));
        return own;
    }

    /* It is not positive if a mass is unknown. */
    METHOD float total() const {
        float own = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            own = fmaf(entry(round).mass, weight_at(entry(round).top - best), own);
        visit_sparse([&](int, double y) { own += weight_at(depth_of(y)); });
        return block_sums({own, 0}, 1).x;
    }
};
