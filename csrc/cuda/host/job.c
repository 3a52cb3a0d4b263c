/* From a call and its request to a kernel's arguments. */
#include "task.h"

lk_offset lk_pack(lk_task *task, lk_staging_buffer *staging, const void *bytes, size_t size) {
    size_t start = staging->count, end = start + (size + 7) / 8 * 8;
    if (!task->status && end > INT32_MAX)
        task->status = lk_refuse(task->call, -1,
                                 "over 2 GB of host arrays go with these "
                                 "logits: put the mask on their device");
    if (!task->status && !LK_RESERVE(*staging, end)) task->status = LK_NO_MEMORY;
    if (task->status || !size) return (lk_offset)start;
    memset(staging->items + start, 0, end - start);
    if (bytes) memcpy(staging->items + start, bytes, size);
    staging->count = end;
    return (lk_offset)start;
}

static lk_offset pack(lk_task *task, const void *items, int64_t count, size_t size) {
    if (!task->staging.count) lk_pack(task, &task->staging, NULL, 8); /* offset 0 is none */
    return lk_pack(task, &task->staging, items, (size_t)count * size);
}

static lk_job_array place(lk_task *task, const lk_layout *layout, int64_t count) {
    return (lk_job_array){layout->data, layout->stride, 0,
                          layout->offsets ? pack(task, layout->offsets, count, 8) : 0};
}

static lk_source source_of(lk_task *task, const lk_buffer *buffer, int64_t count) {
    return (lk_source){place(task, &buffer->layout, count), buffer->token_stride, buffer->weight,
                       buffer->dtype};
}

static void describe_sources(lk_task *task, lk_job *job, lk_source *sources) {
    const lk_rows *rows = &task->call->rows;
    for (int64_t i = 0; i < rows->buffer_count; i++) {
        job->wide |= rows->buffers[i].dtype == LK_FLOAT64;
        if (rows->buffers[i].weight != 0)
            sources[job->source_count++] = source_of(task, &rows->buffers[i], rows->count);
    }
    job->source = sources[0];
    if (job->source_count > 1)
        job->sources = pack(task, sources, job->source_count, sizeof *sources);
    if (rows->plausibility > 0)
        job->plausibility_source = source_of(task, rows->buffers, rows->count);
}

static void describe_mask(lk_task *task, lk_job *job) {
    const lk_mask *mask = &task->call->rows.mask;
    job->mask_kind = mask->kind;
    job->mask_length = (int32_t)mask->length;
    if (mask->kind == LK_MASK_NONE) return;
    if (!task->context->mask_on_host) {
        job->mask = place(task, &mask->layout, job->count);
        return;
    }
    bool shared = !mask->layout.offsets && !mask->layout.stride;
    size_t size = (size_t)mask->length * (mask->kind == LK_MASK_BITS ? 4 : 1);
    job->mask.stride = shared ? 0 : (int64_t)size;
    job->mask.packed = pack(task, NULL, shared ? 1 : job->count, size);
    for (int64_t row = 0; !task->status && row < (shared ? 1 : job->count); row++)
        memcpy(task->staging.items + job->mask.packed + (size_t)row * size,
               lk_row_start(&mask->layout, row), size);
}

static void describe_draws(lk_task *task, lk_job *job, const lk_draw *draws) {
    if (!draws) return;
    bool alike = true, counts_rows = true, one_sequence = true;
    for (int64_t row = 0; row < job->count; row++) {
        alike &= draws[row].seed == draws->seed && draws[row].step == draws->step &&
                 draws[row].uniform == draws->uniform;
        counts_rows &= draws[row].sequence == row;
        one_sequence &= draws[row].sequence == draws->sequence;
    }
    job->draw = *draws;
    job->counts_rows = counts_rows;
    if (!alike || !(counts_rows || one_sequence))
        job->row_draws = pack(task, draws, job->count, sizeof *draws);
}

/* Sends host values of 8 bytes, unless the caller has that column on the device. */
static void send_column(lk_task *task, lk_job *job, lk_column_name name, uint8_t code,
                        const void *values, int64_t count) {
    if (!values || job->columns[name].bits) return;
    lk_offset offset = pack(task, values, count, 8);
    job->columns[name] = (lk_column){(void *)(uintptr_t)offset, 8, code, 64, true};
}

static void describe_results(lk_job *job, const lk_results *results) {
    job->k = (int32_t)results->k;
    job->numbers = results->numbers;
    job->logsumexps = results->logsumexps;
    job->entropies = results->entropies;
    job->ranks = results->ranks;
    job->top_ids = results->top_ids;
    job->top_values = results->top_values;
    job->out_dtype = results->top_dtype;
}

static void describe_drafts(lk_task *task, lk_job *job, const lk_drafts *drafts) {
    int64_t drafted = job->count / (drafts->length + 1) * drafts->length;
    job->draft_length = (int32_t)drafts->length;
    job->by_ratio = drafts->by_ratio;
    send_column(task, job, LK_COLUMN_target, LK_SIGNED, drafts->tokens, drafted);
    if (drafts->logits) job->proposal = source_of(task, drafts->logits, drafted);
}

static void describe_query(lk_task *task, lk_job *job, const lk_shard_query *query) {
    job->k = (int32_t)query->k;
    job->numbers = task->request->table;
    job->weighs = query->weigh;
    job->exact_total = query->exactly;
    job->ignore_index = query->ignore_index;
    job->draws = query->draws;
    describe_draws(task, job, query->draws);
    send_column(task, job, LK_COLUMN_target, LK_SIGNED, query->targets, job->count);
    if (query->limits) job->limits = pack(task, query->limits, job->count, sizeof *query->limits);
}

static void describe_request(lk_task *task, lk_job *job) {
    const lk_request *request = task->request;
    memcpy(job->columns, task->context->columns, sizeof job->columns);
    describe_results(job, &request->results);
    describe_draws(task, job, request->draws);
    send_column(task, job, LK_COLUMN_target, LK_SIGNED, request->targets, job->count);
    if (request->operation == LK_OP_SAMPLER_SAMPLE) {
        job->operation = LK_OP_SAMPLE;
        job->draw.use_uniform = request->uniforms != NULL;
        send_column(task, job, LK_COLUMN_draw, LK_FLOATING, request->uniforms, job->count);
        describe_results(job, &task->context->reports);
    } else if (request->operation == LK_OP_BEAM) {
        send_column(task, job, LK_COLUMN_score, LK_FLOATING, request->scores, job->count);
    } else if (request->operation == LK_OP_VERIFY) {
        describe_drafts(task, job, request->drafts);
    } else if (request->operation == LK_OP_SUMMARISE) {
        describe_query(task, job, request->query);
    } else if (lk_writes_rows(request->operation)) {
        job->out = place(task, &request->output->layout, job->count);
        job->out_dtype = request->output->dtype;
    }
    for (int name = 0; name <= LK_COLUMN_draw; name++) {
        bool *has = name < LK_COLUMN_seed ? &job->has_setting_columns : &job->has_draw_columns;
        *has |= job->columns[name].bits != 0;
    }
}

static void describe_biases(lk_task *task, lk_job *job) {
    const lk_rows *rows = &task->call->rows;
    if (!rows->bias_count) return;
    job->biases = pack(task, rows->biases, rows->bias_count, sizeof(lk_bias));
    job->bias_count = (int32_t)rows->bias_count;
    if (rows->bias_starts) job->bias_starts = pack(task, rows->bias_starts, rows->count + 1, 8);
}

static void describe_slots(lk_task *task, lk_job *job) {
    job->slots = task->context->slots;
    send_column(task, job, LK_COLUMN_slot, LK_SIGNED, task->context->slot_ids,
                job->count / (job->draft_length + 1));
}

static void send_staging(lk_task *task, lk_job *job) {
    const lk_staging_buffer *staging = &task->staging;
    if (task->status || !staging->count) return;
    if (staging->count <= sizeof job->staging) {
        memcpy(job->staging, staging->items, staging->count);
        return;
    }
    char *uploaded = lk_device_memory(task, staging->count);
    if (uploaded)
        lk_check_cuda(task, lk_cuda_upload(task->queue, uploaded, staging->items, staging->count));
    job->uploaded = uploaded;
}

void lk_describe_edits(lk_task *task, lk_job *job, const int64_t *values) {
    memcpy(job->columns, task->context->columns, sizeof job->columns);
    send_column(task, job, LK_COLUMN_target, LK_SIGNED, values, job->count);
    describe_slots(task, job);
    send_staging(task, job);
}

void lk_describe_job(lk_task *task, lk_job *job, lk_source *sources) {
    const lk_call *call = task->call;
    const lk_request *request = task->request;
    const lk_rows *rows = &call->rows;
    int64_t blocks = lk_covering(rows->first_id % LK_GROUP + rows->width, LK_BLOCK);
    *job = (lk_job){
        .operation = request->operation,
        .first_id = (int32_t)rows->first_id,
        .width = (int32_t)rows->width,
        .full_width = (int32_t)(rows->full_width ? rows->full_width : rows->first_id + rows->width),
        .vocab_size = (int32_t)rows->vocab_size,
        .settings = *call->settings,
        .count = rows->count,
        .ignore_index = request->ignore_index,
        .plausibility = rows->plausibility,
        .entries = (int32_t)lk_covering(blocks, LK_THREADS) * LK_THREADS,
        .adjusted = call->samplers && call->adjusted,
        .tokens = request->results.tokens};
    if (call->settings_count > 1)
        job->row_settings = pack(task, call->settings, rows->count, sizeof(lk_settings));
    describe_sources(task, job, sources);
    describe_mask(task, job);
    describe_request(task, job);
    describe_biases(task, job);
    describe_slots(task, job);
    send_staging(task, job);
}
