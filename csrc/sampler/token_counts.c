#include "token_counts.h"

bool lk_token_counts_reserve(lk_token_counts *counts, size_t more) {
    size_t wanted = counts->places.count + more;
    return LK_RESERVE(counts->seen, wanted) && LK_RESERVE(counts->places, wanted) &&
           lk_index_reserve(&counts->known, wanted);
}

static int32_t *place_of(lk_token_counts *counts, uint32_t token) {
    int32_t known = lk_index_find(&counts->known, 0, token);
    if (known >= 0) return &counts->places.items[known];
    lk_index_add(&counts->known, 0, token);
    LK_PUSH(counts->places) = -1;
    return &LK_LAST(counts->places);
}

void lk_token_counts_change(lk_token_counts *counts, uint32_t token, int change, bool counted) {
    int32_t *place = place_of(counts, token);
    if (*place < 0) {
        *place = (int32_t)counts->seen.count;
        LK_PUSH(counts->seen) = (lk_seen){token, 0, 0};
    }
    lk_seen *seen = &counts->seen.items[*place];
    seen->times += change;
    seen->counted += counted ? change : 0;
    if (seen->times) return;
    *seen = counts->seen.items[--counts->seen.count];
    *place_of(counts, seen->token) = *place;
    *place = -1;
}
