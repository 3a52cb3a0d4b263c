/* Writing a sampler to a slot on the device, and reading its history back. */
#include <inttypes.h>

#include "sampler/sampler.h"
#include "task.h"

static char *address_of(const lk_task *task, int64_t slot) {
    const lk_slots *slots = &task->context->slots;
    return (char *)(slots->memory + (uintptr_t)(slot * slots->stride));
}

static void upload(lk_task *task, char *to, const void *from, size_t size) {
    if (!task->status && size) lk_check_cuda(task, lk_cuda_upload(task->queue, to, from, size));
}

static void download(lk_task *task, void *to, const char *from, size_t size) {
    if (!task->status && size)
        lk_check_cuda(task, lk_cuda_download(task->queue.device, to, from, size));
}

static bool rules_out(const lk_plan *plan) {
    return plan->banned.phrases.count || plan->config.no_repeat_ngram_size ||
           plan->config.min_tokens;
}

bool lk_needs_marks(const lk_sampler *sampler) {
    const lk_plan *plan = sampler->plan;
    const lk_sampler_config *config = &plan->config;
    return config->mask.kind || plan->biases.count || rules_out(plan) || plan->has_penalties ||
           plan->has_dry || config->adaptive_target >= 0 || config->typical_p < 1 ||
           config->xtc_probability > 0;
}

static lk_order order_of(const lk_plan *plan, int first, int end) {
    lk_order order = 0;
    while (end > first) order = lk_order_before(plan->stages[--end], order);
    return order;
}

static size_t lists_start(const lk_plan *plan, int64_t capacity) {
    return lk_mu_offset(capacity, !plan || plan->has_mu ? capacity : 0);
}

static size_t mask_words(const lk_mask *mask) {
    if (mask->kind == LK_MASK_NONE) return 0;
    return (size_t)lk_covering(mask->length, mask->kind == LK_MASK_BITS ? 1 : 32);
}

/* X(the span, the plan's array): those that a limit bounds, and those that the vocabulary does. */
#define LK_LISTS(X)                                                                                \
    X(biases, biases)                                                                              \
    X(end_tokens, end_tokens)                                                                      \
    X(banned.phrases, banned.phrases)                                                              \
    X(banned.ids, banned.ids) X(breakers.phrases, breakers.phrases) X(breakers.ids, breakers.ids)
#define LK_SETS(X)                                                                                 \
    X(penalty_exempt, penalty_exempt) X(xtc_exempt, xtc_exempt) X(dry_exempt, dry_exempt)
#define LK_BYTES(span, array) +(plan->array.count * sizeof *plan->array.items + 7) / 8 * 8

void lk_size_slots(lk_slots *slots, const lk_sampler *sampler, int64_t width) {
    const lk_plan *plan = sampler ? sampler->plan : NULL;
    size_t lists = plan
                       ? 4 * mask_words(&plan->config.mask) + 4 LK_LISTS(LK_BYTES) LK_SETS(LK_BYTES)
                       : 4 * 8 * (size_t)lk_covering(width, 64) + LK_SLOT_LIST_BYTES;
    int64_t moved = slots->capacity + LK_SLOT_BIASES;
    int64_t scratch = plan ? 0 : LK_SPARSE_SIZE * (moved < width ? moved : width);
    slots->size = lk_covering((int64_t)(lists_start(plan, slots->capacity) + lists), 128) * 128;
    slots->stride = slots->size + lk_covering(scratch, 128) * 128;
}

static lk_span pack_list(lk_task *task, size_t start, const void *items, size_t count,
                         size_t size) {
    lk_offset offset = lk_pack(task, &task->staging, items, count * size);
    return (lk_span){(uint32_t)start + offset, (uint32_t)count};
}

static lk_span pack_mask(lk_task *task, size_t start, const lk_mask *mask) {
    const char *flags = mask->layout.data;
    bool is_bits = mask->kind == LK_MASK_BITS;
    lk_span span = pack_list(task, start, is_bits ? flags : NULL, mask_words(mask), 4);
    for (int64_t id = 0; span.count && !is_bits && !task->status && id < mask->length; id++)
        task->staging.items[span.start - start + (size_t)id / 8] |= (char)(!!flags[id] << id % 8);
    return span;
}

static lk_status check_lists(lk_task *task, const lk_plan *plan) {
    const lk_slots *slots = &task->context->slots;
    if (slots->stride == slots->size) return LK_OK; /* it was made for this sampler */
    size_t finite = 0;
    for (size_t i = 0; i < plan->biases.count; i++)
        finite += isfinite(plan->biases.items[i].offset);
    if (finite > LK_SLOT_BIASES)
        return lk_refuse(task->call, -1,
                         "a slot on a GPU holds at most %d finite logit_bias values",
                         LK_SLOT_BIASES);
    if (0 LK_LISTS(LK_BYTES) > LK_SLOT_LIST_BYTES)
        return lk_refuse(task->call, -1,
                         "a slot on a GPU holds at most %d KiB of logit_bias, banned_sequences and "
                         "dry_breakers: ban many tokens with mask",
                         LK_SLOT_LIST_BYTES / 1024);
    return LK_OK;
}

static void write_settings(lk_task *task, char *address, const lk_sampler *sampler) {
    const lk_plan *plan = sampler->plan;
    const lk_slots *slots = &task->context->slots;
    const size_t start = lists_start(plan, slots->capacity);
    lk_slot head = {.length = (int32_t)sampler->tokens.count,
                    .capacity = (int32_t)slots->capacity,
                    .prompt_length = (int32_t)sampler->prompt_length,
                    .dry_reach = (int32_t)plan->dry_reach,
                    .has_penalties = plan->has_penalties,
                    .has_dry = plan->has_dry,
                    .has_mu = plan->has_mu,
                    .needs_marks = lk_needs_marks(sampler),
                    .rules_out = rules_out(plan),
                    .text_seed = sampler->text_seed,
                    .early_order = order_of(plan, 0, plan->early_count),
                    .order = order_of(plan, plan->early_count, plan->stage_count),
                    .config = plan->config};
    for (size_t i = 0; i < plan->breakers.phrases.count; i++)
        if ((int32_t)plan->breakers.phrases.items[i].length > head.longest_breaker)
            head.longest_breaker = (int32_t)plan->breakers.phrases.items[i].length;
    lk_cuda_plan_slot(&head);
    task->status = check_lists(task, plan);
#define LK_PACK(span, array)                                                                       \
    head.span =                                                                                    \
        pack_list(task, start, plan->array.items, plan->array.count, sizeof *plan->array.items);
    LK_LISTS(LK_PACK)
    LK_SETS(LK_PACK)
    head.mask = pack_mask(task, start, &plan->config.mask);
    if (!task->status && (int64_t)(start + task->staging.count) > slots->size)
        task->status =
            lk_refuse(task->call, -1, "the sampler names ids that the slot has no room for");
    upload(task, address + start, task->staging.items, task->staging.count);
    upload(task, address, &head, sizeof head);
}

lk_status lk_write_slot(lk_call *call, int64_t slot, const lk_sampler *sampler, int64_t from) {
    lk_task task = lk_task_of(call, NULL);
    char *address = address_of(&task, slot);
    const int64_t capacity = task.context->slots.capacity;
    if (lk_cuda_is_capturing(task.queue))
        return lk_refuse(call, -1,
                         "a Sampler cannot be captured in a CUDA graph, nor can add or remove: "
                         "capture a BatchSampler's draws");
    if (!sampler) {
        upload(&task, address + offsetof(lk_slot, capacity), &(int32_t){0}, 4);
        return task.status;
    }
    const int64_t length = (int64_t)sampler->tokens.count, prompt = (int64_t)sampler->prompt_length;
    if (length > capacity)
        return lk_refuse(call, -1, "a slot holds %" PRId64 " tokens, got %" PRId64, capacity,
                         length);
    if (from < 0)
        write_settings(&task, address, sampler);
    else
        upload(&task, address + offsetof(lk_slot, length), &(int32_t){(int32_t)length}, 4);
    if (from < 0) from = 0;
    if (from < length)
        upload(&task, address + lk_token_offset(from), sampler->tokens.items + from,
               4 * (size_t)(length - from));
    if (from < prompt) from = prompt;
    if (from < length && sampler->plan->has_mu)
        upload(&task, address + lk_mu_offset(capacity, from), sampler->mus.items + (from - prompt),
               8 * (size_t)(length - from));
    return lk_finish_task(&task);
}

lk_status lk_read_slot(lk_call *call, int64_t slot, lk_sampler *sampler, int64_t from) {
    lk_task task = lk_task_of(call, NULL);
    const char *address = address_of(&task, slot);
    lk_slot head = {0};
    download(&task, &head, address, sizeof head);
    if (task.status) return task.status;
    if (head.capacity != task.context->slots.capacity || head.length < from ||
        head.length > head.capacity)
        return lk_refuse(call, -1, "the slot was emptied by an accept or a rewind that it refused");
    const size_t count = (size_t)(head.length - from);
    lk_pack(&task, &task.staging, NULL, 12 * count + 8);
    if (task.status) return lk_finish_task(&task);
    double *mus = (double *)task.staging.items;
    uint32_t *tokens = (uint32_t *)(mus + count);
    download(&task, tokens, address + lk_token_offset(from), 4 * count);
    if (head.has_mu) download(&task, mus, address + lk_mu_offset(head.capacity, from), 8 * count);
    if (!task.status)
        task.status = lk_sampler_rewind(sampler, sampler->tokens.count - (size_t)from);
    if (!task.status) task.status = lk_sampler_reserve(sampler, count);
    for (size_t i = 0; !task.status && i < count; i++)
        lk_sampler_record(sampler, tokens[i], mus[i]);
    return lk_finish_task(&task);
}

lk_status lk_edit_slots(lk_call *call, int64_t count, const int64_t *values, int64_t width) {
    lk_task task = lk_task_of(call, NULL);
    lk_job job = {.count = count, .width = (int32_t)width};
    lk_describe_edits(&task, &job, values);
    if (count) lk_launch(&task, LK_EDIT_SLOTS, &job, lk_covering(count, LK_THREADS));
    return lk_finish_task(&task);
}
