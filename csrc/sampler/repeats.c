#include "repeats.h"

/* n tokens make at most 2n states and 3n edges. */
bool lk_repeats_reserve(lk_repeats *repeats, size_t tokens) {
    size_t edges = 3 * tokens + 1;
    if (!LK_RESERVE(repeats->states, 2 * tokens + 1) || !LK_RESERVE(repeats->edges, edges) ||
        !lk_index_reserve(&repeats->index, edges) || !LK_RESERVE(repeats->undos, tokens))
        return false;
    if (!repeats->states.count) LK_PUSH(repeats->states) = (lk_state){0, -1, -1};
    return true;
}

static int32_t add_state(lk_repeats *repeats, int32_t length, int32_t link) {
    LK_PUSH(repeats->states) = (lk_state){length, link, -1};
    return (int32_t)repeats->states.count - 1;
}

static void add_edge(lk_repeats *repeats, int32_t state, uint32_t token, int32_t target) {
    int32_t *first = &repeats->states.items[state].first_edge;
    lk_index_add(&repeats->index, (uint32_t)state, token);
    LK_PUSH(repeats->edges) = (lk_edge){target, *first};
    *first = (int32_t)repeats->edges.count - 1;
}

static int32_t *target_of(const lk_repeats *repeats, int32_t state, uint32_t token) {
    return &repeats->edges.items[lk_edge_from(repeats, state, token)].target;
}

static void redirect(lk_repeats *repeats, int32_t state, uint32_t token, int32_t from, int32_t to) {
    for (; state >= 0; state = repeats->states.items[state].link) {
        int32_t *target = target_of(repeats, state, token);
        if (*target != from) break;
        *target = to;
    }
}

void lk_repeats_append(lk_repeats *repeats, uint32_t token) {
    lk_state *states = repeats->states.items;
    int32_t state = repeats->undos.count ? LK_LAST(repeats->undos).whole : 0;
    int32_t whole = add_state(repeats, states[state].length + 1, 0);
    lk_undo undo = {(int32_t)repeats->edges.count, whole, -1, -1};
    for (; state >= 0 && lk_edge_from(repeats, state, token) < 0; state = states[state].link)
        add_edge(repeats, state, token, whole);
    if (state >= 0) {
        int32_t next = states[whole].link = *target_of(repeats, state, token);
        if (states[next].length > states[state].length + 1) {
            /* Only the shorter runs of `next` end here too, so they get a state of their own. */
            int32_t part = add_state(repeats, states[state].length + 1, states[next].link);
            LK_FOR_EDGES(edge, repeats, next) {
                add_edge(repeats, part, lk_edge_token(repeats, edge),
                         repeats->edges.items[edge].target);
            }
            redirect(repeats, state, token, next, part);
            states[next].link = states[whole].link = part;
            undo.split = next;
            undo.split_from = state;
        }
    }
    LK_PUSH(repeats->undos) = undo;
}

void lk_repeats_drop_last(lk_repeats *repeats, uint32_t token) {
    lk_state *states = repeats->states.items;
    lk_undo undo = repeats->undos.items[--repeats->undos.count];
    if (undo.split >= 0) {
        int32_t part = undo.whole + 1;
        states[undo.split].link = states[part].link;
        redirect(repeats, undo.split_from, token, part, undo.split);
    }
    while (repeats->edges.count > (size_t)undo.edges_before)
        states[lk_index_pop(&repeats->index).first].first_edge =
            repeats->edges.items[--repeats->edges.count].sibling;
    repeats->states.count = (size_t)undo.whole;
}

static int32_t shorten(const lk_state *states, int32_t state, int64_t length) {
    while (state > 0 && states[states[state].link].length >= length) state = states[state].link;
    return state;
}

int32_t lk_repeats_follow(const lk_repeats *repeats, int32_t state, uint32_t token,
                          int64_t length) {
    const lk_state *states = repeats->states.items;
    return shorten(states, *target_of(repeats, shorten(states, state, length), token), length);
}
