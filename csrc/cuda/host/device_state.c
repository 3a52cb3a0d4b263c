/* Keeping a sampler and its copy on the device in step. */
#include "sampler/sampler.h"
#include "task.h"

static lk_span pack_list(lk_task *task, lk_staging_buffer *image, const void *items, size_t count,
                         size_t size) {
    return (lk_span){lk_pack(task, image, items, count * size), (uint32_t)count};
}

static uint32_t order_of(const lk_plan *plan) {
    uint32_t order = 0;
    for (int i = plan->stage_count - 1; i >= plan->early_count; i--)
        order = order << 8 | plan->stages[i];
    return order;
}

static int32_t up_to_history(int64_t count) {
    return (int32_t)(count < LK_MAX_HISTORY ? count : LK_MAX_HISTORY);
}

/* Everything before the history. */
static void pack_plan(lk_task *task, lk_staging_buffer *image, const lk_sampler *sampler) {
    const lk_plan *plan = sampler->plan;
    const lk_sampler_config *config = &plan->config;
    const lk_phrase_table *banned = &plan->banned;
    lk_device_sampler head = {.settings = config->settings,
                              .penalties = lk_plan_penalties(plan),
                              .seed = sampler->text_seed,
                              .sequence = (uint32_t)config->sequence,
                              .order = order_of(plan),
                              .prompt_length = (int32_t)sampler->prompt_length,
                              .penalty_window = up_to_history(config->penalty_window),
                              .min_tokens = (int32_t)config->min_tokens,
                              .ngram_size = (int32_t)config->no_repeat_ngram_size,
                              .logprobs = (int32_t)config->logprobs,
                              .has_penalties = plan->has_penalties,
                              .penalize_prompt = config->penalize_prompt,
                              .prompt_repetition_only = config->prompt_repetition_only,
                              .ban_in_prompt = config->ban_in_prompt,
                              .final_logprobs = config->final_logprobs,
                              .mask_kind = config->mask.kind};
    lk_pack(task, image, NULL, sizeof head);
    if (config->mask.kind != LK_MASK_NONE)
        head.mask = pack_list(task, image, config->mask.layout.data, (size_t)config->mask.length,
                              config->mask.kind == LK_MASK_BITS ? 4 : 1);
#define LK_PACK(array) pack_list(task, image, (array).items, (array).count, sizeof *(array).items)
    head.biases = LK_PACK(plan->biases);
    head.exempt = LK_PACK(plan->penalty_exempt);
    head.end_tokens = LK_PACK(plan->end_tokens);
    head.phrase_ids = LK_PACK(banned->ids);
    head.phrases = pack_list(task, image, NULL, banned->phrases.count, sizeof(lk_span));
    head.history = (uint32_t)image->count;
    if (task->status) return;
    for (size_t i = 0; i < banned->phrases.count; i++)
        ((lk_span *)(image->items + head.phrases.start))[i] =
            (lk_span){banned->phrases.items[i].start, banned->phrases.items[i].length};
    memcpy(image->items, &head, sizeof head);
}

static size_t size_with(size_t history, int64_t tokens) {
    return history + 4 * (size_t)(tokens + 1);
}

static int64_t room_for(int64_t tokens) { return tokens + tokens / 2 + 1024; }

static void create(lk_task *task, const lk_sampler *sampler, int64_t index, int64_t needed) {
    lk_staging_buffer image = {0};
    pack_plan(task, &image, sampler);
    size_t history = image.count, count = sampler->tokens.count;
    lk_pack(task, &image, NULL, 4 * (count + 1));
    char *memory = lk_device_memory(task, size_with(history, room_for(needed)), index);
    if (memory) {
        memcpy(image.items + history, &(uint32_t){(uint32_t)count}, 4);
        if (count) memcpy(image.items + history + 4, sampler->tokens.items, 4 * count);
        lk_check_cuda(task, lk_cuda_upload(task->queue, memory, image.items, image.count));
    }
    if (!task->status)
        *task->context->device_states[index] =
            (lk_device_state){memory, history, room_for(needed), (int64_t)count, 0, false};
    free(image.items);
}

static void grow(lk_task *task, int64_t index, int64_t needed) {
    lk_device_state *state = task->context->device_states[index];
    char *memory = lk_device_memory(task, size_with(state->history, room_for(needed)), index);
    if (!memory) return;
    lk_check_cuda(task, lk_cuda_copy(task->queue, memory, state->memory,
                                     size_with(state->history, state->synced + state->pending)));
    state->memory = memory;
    state->room = room_for(needed);
}

void lk_update_device_state(lk_task *task, const lk_sampler *sampler, int64_t index, int64_t more) {
    lk_device_state *state = task->context->device_states[index];
    int64_t count = (int64_t)sampler->tokens.count, needed = count + state->pending + more;
    if (task->status) return;
    if (needed > LK_MAX_HISTORY)
        task->status = lk_refuse(task->call, index,
                                 "the history is full: it holds at most %d tokens", LK_MAX_HISTORY);
    else if (!state->memory)
        create(task, sampler, index, needed);
    else if (needed > state->room)
        grow(task, index, needed);
    if (task->status || (count == state->synced && !state->rewound)) return;
    uint32_t *history = (uint32_t *)(state->memory + state->history);
    lk_check_cuda(task, lk_cuda_upload(task->queue, history, &(uint32_t){(uint32_t)count}, 4));
    if (count > state->synced)
        lk_check_cuda(task, lk_cuda_upload(task->queue, history + 1 + state->synced,
                                           sampler->tokens.items + state->synced,
                                           4 * (size_t)(count - state->synced)));
    if (task->status) return;
    state->synced = count;
    state->rewound = false;
}

int64_t lk_most_adjusted(const lk_sampler *sampler, const lk_device_state *state, int64_t drafted) {
    const lk_plan *plan = sampler->plan;
    int64_t length = (int64_t)sampler->tokens.count + state->pending + drafted;
    int64_t seen = plan->has_penalties ? plan->config.penalty_window : 0;
    if (seen < 0 || seen > length || plan->config.no_repeat_ngram_size) seen = length;
    bool holds_ends = (int64_t)lk_sampler_step(sampler) < plan->config.min_tokens;
    return seen + (int64_t)(plan->biases.count + plan->banned.phrases.count +
                            (holds_ends ? plan->end_tokens.count : 0));
}

lk_status lk_fetch_tokens(lk_sampler *sampler, lk_device_state *state, int32_t device,
                          char error[LK_ERROR_SIZE]) {
    const uint32_t *history = (const uint32_t *)(state->memory + state->history);
    size_t most = (size_t)state->pending;
    uint32_t count, *tokens = malloc(4 * most);
    lk_status status = tokens ? lk_sampler_reserve(sampler, most) : LK_NO_MEMORY;
    const char *failure = status ? NULL : lk_cuda_download(device, &count, history, 4);
    if (!status && !failure && count - (uint64_t)state->synced > most)
        failure = "a sampler's history was overwritten";
    if (!status && !failure && (count -= (uint32_t)state->synced))
        failure = lk_cuda_download(device, tokens, history + 1 + state->synced, 4 * (size_t)count);
    if (failure) {
        lk_set_error(error, "%s", failure);
        status = LK_DEVICE_ERROR;
    } else if (!status) {
        for (uint32_t i = 0; i < count; i++) lk_sampler_accept(sampler, tokens[i], NULL);
        state->synced += count;
        state->pending = 0;
    }
    free(tokens);
    return status;
}
