/* What a slot's history says about the next token. It is recounted at each call. */
#pragma once

#include "row.cuh"

DEVICE int history_length() { return slot.length + row.drafted; }

NOINLINE int drafted_at(int place) {
    return (int)column_integer(LK_COLUMN_target, row.first_draft + place - slot.length);
}

DEVICE int history_at(int place) {
    return place < slot.length ? *(const int *)(row.slot + lk_token_offset(place))
                               : drafted_at(place);
}

/* `act(place, id)` for this thread's share of the history from `start` on. */
template <class Act> DEVICE void for_history(int start, Act act) {
    constexpr int AT_ONCE = 4;
    const int *tokens = (const int *)(row.slot + lk_token_offset(0));
    const int recorded = slot.length, length = history_length();
#pragma unroll 1
    for (int first = start + thread(); first < length; first += AT_ONCE * LK_THREADS) {
        int ids[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            ids[i] = first + i * LK_THREADS < recorded ? tokens[first + i * LK_THREADS] : 0;
#pragma unroll
        for (int i = 0, place = first; i < AT_ONCE; i++, place += LK_THREADS)
            if (place < length) act(place, place < recorded ? ids[i] : drafted_at(place));
    }
}

DEVICE double &mu_after(int place) {
    return *(double *)(row.slot + lk_mu_offset(slot.capacity, place));
}

DEVICE double current_mu() {
    return history_length() > slot.prompt_length ? mu_after(history_length() - 1)
                                                 : lk_first_mu(&slot.config);
}

DEVICE bool set_has(lk_span set, int id) {
    return lk_has_id(in_slot<uint64_t>(set), set.count, (uint32_t)id);
}

DEVICE int window_start(int64_t window) {
    return window < 0 || window > history_length() ? 0 : history_length() - (int)window;
}

/* `act(id, whether it counts for the frequency and presence penalties)`, each time that it came. */
template <class Act> DEVICE void for_penalised(Act act) {
    const lk_sampler_config &config = slot.config;
    const lk_span exempt = slot.penalty_exempt;
    const int counts_from = config.prompt_repetition_only ? slot.prompt_length : 0;
    for_history(
        max(window_start(config.penalty_window), config.penalize_prompt ? 0 : slot.prompt_length),
        [&](int place, int id) {
            if (!exempt.count || !set_has(exempt, id)) act(id, place >= counts_from);
        });
}

/* `act(place)` for each earlier place from `start` on that holds the last token. */
template <class Act> DEVICE void for_repeats(int start, Act act) {
    const int last = history_length() - 1;
    if (last < 1) return;
    const int wanted = history_at(last);
    for_history(start, [&](int place, int id) {
        if (id == wanted && place < last) act(place);
    });
}

/* How many tokens up to `place` are also the history's last, if no more than `most` are wanted. */
NOINLINE int repeat_length(int place, int most) {
    const int last = history_length() - 1;
    int length = 1;
    while (length < most && history_at(place - length) == history_at(last - length)) length++;
    return length;
}

/* Whether the history, up to `end`, ends with the first `count` of these ids. */
NOINLINE bool ends_with(int end, const int *ids, int count) {
    for (int back = 1; back <= count; back++)
        if (back > end || history_at(end - back) != ids[count - back]) return false;
    return true;
}

/* The longest repeat that DRY counts: none reaches over the breaker that starts last. One that
 * ends before `from` cannot be that, unless all end too early to matter. */
NOINLINE int dry_longest() {
    const int length = history_length(), start = window_start(slot.config.dry_window);
    const int from = max(length - slot.dry_reach - slot.longest_breaker, 0);
    const lk_phrase *phrases = in_slot<lk_phrase>(slot.breakers.phrases);
    const size_t count = slot.breakers.phrases.count;
    uint64_t latest = 0; /* its start, and then its end */
    FOR_SHARE(place, from, count ? length : 0) {
        const uint32_t id = (uint32_t)history_at(place);
        for (size_t i = lk_first_phrase(phrases, count, id); i < count && phrases[i].key == id;
             i++) {
            const int size = (int)phrases[i].length;
            const uint64_t found = (uint64_t)(place + 1 - size) << 32 | (uint32_t)(place + 1);
            if (ends_with(place + 1, in_slot<int>(slot.breakers.ids) + phrases[i].start, size))
                latest = found > latest ? found : latest;
        }
    }
    if (count) latest = ~block_min_key(~latest);
    return min(length - (latest && (int)(latest >> 32) >= start ? (int)latest : start),
               slot.dry_reach);
}

/* `act(id)` for the tokens that the history rules out. */
template <class Act> DEVICE void for_ruled_out(Act act) {
    const lk_sampler_config &config = slot.config;
    const int length = history_length(), lead = (int)config.no_repeat_ngram_size - 1;
    if (length - slot.prompt_length < config.min_tokens)
        FOR_SHARE(i, 0, (int)slot.end_tokens.count) act(in_slot<int>(slot.end_tokens)[i]);
    if (lead == 0)
        FOR_SHARE(place, 0, length) act(history_at(place));
    if (lead > 0)
        for_repeats(lead - 1, [&](int place) {
            if (repeat_length(place, lead) == lead) act(history_at(place + 1));
        });
    const int scope = config.ban_in_prompt ? length : length - slot.prompt_length;
    FOR_SHARE(i, 0, (int)slot.banned.phrases.count) {
        const lk_phrase phrase = in_slot<lk_phrase>(slot.banned.phrases)[i];
        const int *ids = in_slot<int>(slot.banned.ids) + phrase.start;
        const int count = (int)phrase.length - 1;
        if (count <= scope && ends_with(length, ids, count)) act(ids[count]);
    }
}
