/* From a call and its request to a kernel's arguments. */
#include "errand.h"

lk_offset lk_pack(lk_errand *errand, lk_parcel *parcel, const void *bytes, size_t size) {
    size_t start = parcel->count, end = start + (size + 7) / 8 * 8;
    if (!errand->status && end > INT32_MAX)
        errand->status = lk_refuse(errand->call, -1,
                                   "over 2 GB of host arrays go with these "
                                   "logits: put the mask on their device");
    if (!errand->status && !LK_RESERVE(*parcel, end)) errand->status = LK_NO_MEMORY;
    if (errand->status || !size) return (lk_offset)start;
    memset(parcel->items + start, 0, end - start);
    if (bytes) memcpy(parcel->items + start, bytes, size);
    parcel->count = end;
    return (lk_offset)start;
}

static lk_offset pack(lk_errand *errand, const void *items, int64_t count, size_t size) {
    if (!errand->parcel.count) lk_pack(errand, &errand->parcel, NULL, 8); /* offset 0 is none */
    return lk_pack(errand, &errand->parcel, items, (size_t)count * size);
}

static lk_placed place(lk_errand *errand, const lk_layout *layout, int64_t count) {
    return (lk_placed){layout->data, layout->stride, 0,
                       layout->offsets ? pack(errand, layout->offsets, count, 8) : 0};
}

static lk_source source_of(lk_errand *errand, const lk_buffer *buffer, int64_t count) {
    return (lk_source){place(errand, &buffer->layout, count), buffer->token_stride, buffer->weight,
                       buffer->dtype};
}

static void describe_sources(lk_errand *errand, lk_job *job, lk_source *sources) {
    const lk_rows *rows = &errand->call->rows;
    for (int64_t i = 0; i < rows->buffer_count; i++) {
        job->wide |= rows->buffers[i].dtype == LK_FLOAT64;
        if (rows->buffers[i].weight != 0)
            sources[job->source_count++] = source_of(errand, &rows->buffers[i], rows->count);
    }
    job->source = sources[0];
    if (job->source_count > 1)
        job->sources = pack(errand, sources, job->source_count, sizeof *sources);
    if (rows->plausibility > 0) job->judge = source_of(errand, rows->buffers, rows->count);
}

static void describe_mask(lk_errand *errand, lk_job *job) {
    const lk_mask *mask = &errand->call->rows.mask;
    job->mask_kind = mask->kind;
    job->mask_length = (int32_t)mask->length;
    if (mask->kind == LK_MASK_NONE) return;
    if (!errand->context->mask_on_host) {
        job->mask = place(errand, &mask->layout, job->count);
        return;
    }
    bool shared = !mask->layout.offsets && !mask->layout.stride;
    size_t size = (size_t)mask->length * (mask->kind == LK_MASK_BITS ? 4 : 1);
    job->mask.stride = shared ? 0 : (int64_t)size;
    job->mask.packed = pack(errand, NULL, shared ? 1 : job->count, size);
    for (int64_t row = 0; !errand->status && row < (shared ? 1 : job->count); row++)
        memcpy(errand->parcel.items + job->mask.packed + (size_t)row * size,
               lk_row_start(&mask->layout, row), size);
}

static void describe_draws(lk_errand *errand, lk_job *job, const lk_draw *draws) {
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
        job->row_draws = pack(errand, draws, job->count, sizeof *draws);
}

/* Sends host values of 8 bytes, unless the caller has that column on the device. */
static void send_column(lk_errand *errand, lk_job *job, lk_column_name name, uint8_t code,
                        const void *values, int64_t count) {
    if (!values || job->columns[name].bits) return;
    lk_offset offset = pack(errand, values, count, 8);
    job->columns[name] = (lk_column){(void *)(uintptr_t)offset, 8, code, 64, true};
}

static void describe_results(lk_job *job, const lk_results *results) {
    job->k = (int32_t)results->k;
    job->numbers = results->numbers;
    job->ranks = results->ranks;
    job->top_ids = results->top_ids;
    job->top_values = results->top_values;
    job->out_dtype = results->top_dtype;
}

static void describe_drafts(lk_errand *errand, lk_job *job, const lk_drafts *drafts) {
    int64_t drafted = job->count / (drafts->length + 1) * drafts->length;
    job->draft_length = (int32_t)drafts->length;
    job->by_ratio = drafts->by_ratio;
    send_column(errand, job, LK_COLUMN_target, LK_SIGNED, drafts->tokens, drafted);
    if (drafts->logits) job->proposal = source_of(errand, drafts->logits, drafted);
}

static void describe_query(lk_errand *errand, lk_job *job, const lk_shard_query *query) {
    job->k = (int32_t)query->k;
    job->numbers = errand->request->table;
    job->weighs = query->weigh;
    job->exact_total = query->exactly;
    job->ignore_index = query->ignore_index;
    job->draws = query->draws;
    describe_draws(errand, job, query->draws);
    send_column(errand, job, LK_COLUMN_target, LK_SIGNED, query->targets, job->count);
    if (query->limits) job->limits = pack(errand, query->limits, job->count, sizeof *query->limits);
}

static void describe_request(lk_errand *errand, lk_job *job) {
    const lk_request *request = errand->request;
    memcpy(job->columns, errand->context->columns, sizeof job->columns);
    describe_results(job, &request->results);
    describe_draws(errand, job, request->draws);
    send_column(errand, job, LK_COLUMN_target, LK_SIGNED, request->targets, job->count);
    if (request->operation == LK_OP_SAMPLER_SAMPLE) {
        job->operation = LK_OP_SAMPLE;
        job->draw.use_uniform = request->uniforms != NULL;
        send_column(errand, job, LK_COLUMN_draw, LK_FLOATING, request->uniforms, job->count);
        describe_results(job, &errand->context->reports);
    } else if (request->operation == LK_OP_BEAM) {
        send_column(errand, job, LK_COLUMN_score, LK_FLOATING, request->scores, job->count);
    } else if (request->operation == LK_OP_VERIFY) {
        describe_drafts(errand, job, request->drafts);
    } else if (request->operation == LK_OP_SUMMARISE) {
        describe_query(errand, job, request->query);
    } else if (lk_writes_rows(request->operation)) {
        job->out = place(errand, &request->output->layout, job->count);
        job->out_dtype = request->output->dtype;
    }
    for (int name = 0; name <= LK_COLUMN_draw; name++) {
        bool *has = name < LK_COLUMN_seed ? &job->has_setting_columns : &job->has_draw_columns;
        *has |= job->columns[name].bits != 0;
    }
}

static void describe_adjustments(lk_errand *errand, lk_job *job) {
    const lk_call *call = errand->call;
    const lk_rows *rows = &call->rows;
    int64_t most = 0, positions = job->draft_length + 1;
    if (rows->bias_count) {
        job->biases = pack(errand, rows->biases, rows->bias_count, sizeof(lk_bias));
        job->bias_count = (int32_t)(most = rows->bias_count);
    }
    if (rows->bias_count && rows->bias_starts) {
        job->bias_starts = pack(errand, rows->bias_starts, rows->count + 1, 8);
        most = 0;
        for (const int64_t *start = rows->bias_starts; start < rows->bias_starts + rows->count;
             start++)
            if (start[1] - start[0] > most) most = start[1] - start[0];
    }
    int64_t most_of_samplers = 0;
    bool records = job->operation == LK_OP_SAMPLE || job->operation == LK_OP_VERIFY;
    for (int64_t i = 0; call->samplers && i < rows->count / positions; i++) {
        const lk_sampler *sampler = call->samplers[i * positions];
        const lk_mirror *mirror = errand->context->mirrors[i];
        lk_update_mirror(errand, sampler, i, records ? positions : 0);
        lk_offset offset = pack(errand, &mirror->memory, 1, 8);
        if (!i) job->samplers = offset;
        int64_t own = lk_most_adjusted(sampler, mirror, job->draft_length);
        if (own > most_of_samplers) most_of_samplers = own;
    }
    most += most_of_samplers;
    job->sparse_room = (int32_t)(most < rows->width ? most : rows->width);
}

void lk_describe_job(lk_errand *errand, lk_job *job, lk_source *sources) {
    const lk_call *call = errand->call;
    const lk_request *request = errand->request;
    const lk_rows *rows = &call->rows;
    int64_t blocks = (rows->first_id % LK_GROUP + rows->width + LK_BLOCK - 1) / LK_BLOCK;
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
        .slots = (int32_t)((blocks + LK_THREADS - 1) / LK_THREADS * LK_THREADS),
        .tokens = request->results.tokens};
    if (call->settings_count > 1)
        job->row_settings = pack(errand, call->settings, rows->count, sizeof(lk_settings));
    describe_sources(errand, job, sources);
    describe_mask(errand, job);
    describe_request(errand, job);
    describe_adjustments(errand, job);

    const lk_parcel *parcel = &errand->parcel;
    if (errand->status || !parcel->count) return;
    if (parcel->count <= sizeof job->parcel) {
        memcpy(job->parcel, parcel->items, parcel->count);
        return;
    }
    char *uploaded = lk_device_memory(errand, parcel->count, -1);
    if (uploaded)
        lk_note(errand, lk_cuda_upload(errand->queue, uploaded, parcel->items, parcel->count));
    job->uploaded = uploaded;
}
