#include "tally.h"

bool lk_tally_reserve(lk_tally *tally, size_t more) {
    size_t wanted = tally->places.count + more;
    return LK_RESERVE(tally->seen, wanted) && LK_RESERVE(tally->places, wanted) &&
           lk_index_reserve(&tally->known, wanted);
}

static int32_t *place_of(lk_tally *tally, uint32_t token) {
    int32_t known = lk_index_find(&tally->known, 0, token);
    if (known >= 0) return &tally->places.items[known];
    lk_index_add(&tally->known, 0, token);
    LK_PUSH(tally->places) = -1;
    return &LK_LAST(tally->places);
}

void lk_tally_change(lk_tally *tally, uint32_t token, int change, bool counted) {
    int32_t *place = place_of(tally, token);
    if (*place < 0) {
        *place = (int32_t)tally->seen.count;
        LK_PUSH(tally->seen) = (lk_seen){token, 0, 0};
    }
    lk_seen *seen = &tally->seen.items[*place];
    seen->times += change;
    seen->counted += counted ? change : 0;
    if (seen->times) return;
    *seen = tally->seen.items[--tally->seen.count];
    *place_of(tally, seen->token) = *place;
    *place = -1;
}
