#include "rank.h"

enum { FEW = 12, BUCKETS = 512, MAX_LEVELS = 4 };

/* Equal slices of the range of y, best first. The mapping is monotone, so buckets rank as their
 * tokens do. */
typedef struct slicing {
    double top, scale, last;
} slicing;

static slicing slice_range(double least, double top, size_t buckets) {
    double scale = (double)buckets / (top - least);
    return (slicing){top, isfinite(scale) ? scale : 0, (double)buckets - 1};
}

LK_INLINE int32_t bucket_of(slicing slices, double y) {
    return (int32_t)lk_lesser((slices.top - y) * slices.scale, slices.last);
}

static void insertion_sort(const lk_row *row, lk_token *tokens, size_t count) {
    for (size_t i = 1; i < count; i++) {
        lk_token token = tokens[i];
        size_t at = i;
        for (; at > 0 && lk_ranks_before(row, token, tokens[at - 1]); at--)
            tokens[at] = tokens[at - 1];
        tokens[at] = token;
    }
}

/* Linear on input that is already in order, as ties are. */
static void merge_sort(const lk_row *row, lk_token *tokens, lk_token *spare, size_t count) {
    if (count <= FEW) {
        insertion_sort(row, tokens, count);
        return;
    }
    size_t half = count / 2, left = 0, right = half, to = 0;
    merge_sort(row, tokens, spare, half);
    merge_sort(row, tokens + half, spare, count - half);
    if (lk_ranks_before(row, tokens[half - 1], tokens[half])) return;
    memcpy(spare, tokens, half * sizeof *tokens);
    while (left < half) {
        bool take_right = right < count && lk_ranks_before(row, tokens[right], spare[left]);
        tokens[to++] = take_right ? tokens[right++] : spare[left++];
    }
}

/* A stable bucket sort, which leaves ties and hostile spreads to the merge sort. */
static void sort(const lk_row *row, lk_token *tokens, lk_token *spare, size_t count, int level) {
    double least = INFINITY, top = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        least = lk_lesser(tokens[i].y, least);
        top = lk_greater(tokens[i].y, top);
    }
    size_t buckets = 3 * count < BUCKETS ? 3 * count : BUCKETS;
    slicing slices = slice_range(least, top, buckets);
    if (count <= FEW || slices.scale == 0 || level == MAX_LEVELS) {
        merge_sort(row, tokens, spare, count);
        return;
    }
    uint32_t ends[BUCKETS], start = 0, largest = 0;
    memset(ends, 0, buckets * sizeof *ends);
    for (size_t i = 0; i < count; i++) ends[bucket_of(slices, tokens[i].y)]++;
    for (size_t bucket = 0; bucket < buckets; bucket++) {
        uint32_t size = ends[bucket];
        ends[bucket] = start;
        start += size;
        largest = size > largest ? size : largest;
    }
    memcpy(spare, tokens, count * sizeof *tokens);
    for (size_t i = 0; i < count; i++) tokens[ends[bucket_of(slices, spare[i].y)]++] = spare[i];
    start = 0;
    for (size_t bucket = 0; largest > FEW && bucket < buckets; start = ends[bucket++])
        if (ends[bucket] - start > FEW)
            sort(row, tokens + start, spare, ends[bucket] - start, level + 1);
    insertion_sort(row, tokens, count); /* finishes all the small buckets at once */
}

void lk_rank_list(const lk_row *row, size_t count) {
    const lk_scratch *scratch = &row->scratch;
    for (size_t i = 0; i < count; i++)
        scratch->ranked[i] = (lk_token){scratch->y[i], scratch->ids[i], (int32_t)i};
    sort(row, scratch->ranked, scratch->spare, count, 0);
}

size_t lk_rank_through(const lk_row *row, size_t count, lk_token last) {
    const lk_scratch *scratch = &row->scratch;
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        lk_token token = scratch->ranked[size] =
            (lk_token){scratch->y[i], scratch->ids[i], (int32_t)i};
        size += !lk_ranks_before(row, last, token);
    }
    sort(row, scratch->ranked, scratch->spare, size, 0);
    return size;
}

/* Ranks only the bucket in which the target is crossed. Returns its size, and adds the weight of
 * the buckets before it. */
static size_t rank_crossed_bucket(const lk_row *row, size_t count, const double *weights,
                                  double target, double *before) {
    const lk_scratch *scratch = &row->scratch;
    const double *y = scratch->y;
    lk_interval range = row->vector->range(y, count);
    slicing slices = slice_range(range.low, range.high, BUCKETS);
    int32_t crossed = 0;
    if (slices.scale > 0) {
        /* Neighbours often share a bucket; separate sums keep them from waiting on each other. */
        double sums[BUCKETS][4] = {{0}}, through = 0;
        for (size_t i = 0; i < count; i++)
            sums[bucket_of(slices, y[i])][i & 3] += weights ? weights[i] : 1;
        for (int32_t bucket = 0; bucket < BUCKETS; bucket++) {
            double sum = (sums[bucket][0] + sums[bucket][1]) + (sums[bucket][2] + sums[bucket][3]);
            if (sum == 0) continue;
            crossed = bucket;
            *before = through;
            through += sum;
            if (through >= target) break;
        }
    }
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        if (slices.scale == 0 || bucket_of(slices, y[i]) == crossed)
            scratch->ranked[size++] = (lk_token){y[i], scratch->ids[i], (int32_t)i};
    sort(row, scratch->ranked, scratch->spare, size, 0);
    return size;
}

/* Sorted rows and rows of ties come listed in rank order. On others this fails at once. */
static bool is_in_rank_order(const lk_row *row, size_t count) {
    const double *y = row->scratch.y;
    const int32_t *ids = row->scratch.ids;
    for (size_t i = 1; i < count; i++)
        if (!lk_ranks_before(row, (lk_token){y[i - 1], ids[i - 1], 0}, (lk_token){y[i], ids[i], 0}))
            return false;
    return true;
}

lk_crossing lk_find_crossing(const lk_row *row, size_t count, const double *weights,
                             double target) {
    const lk_scratch *scratch = &row->scratch;
    const lk_token *ranked = scratch->ranked;
    double before = 0;
    if (is_in_rank_order(row, count))
        ranked = NULL;
    else if (count > BUCKETS / 2)
        count = rank_crossed_bucket(row, count, weights, target, &before);
    else
        lk_rank_list(row, count);
    int32_t index = ranked ? ranked[0].index : 0;
    double through = before;
    for (size_t place = 0; place < count; place++) {
        int32_t next = ranked ? ranked[place].index : (int32_t)place;
        double weight = weights ? weights[next] : 1;
        if (weight == 0) break;
        index = next;
        before = through;
        through += weight;
        if (through >= target) break;
    }
    return (lk_crossing){{scratch->y[index], scratch->ids[index], index}, before, through};
}
