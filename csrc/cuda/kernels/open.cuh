/* Setting up a row, which one thread does. Values from device arrays are checked here. */
#pragma once

#include "plan.cuh"

constexpr int IGNORED = -2; /* a target */

DEVICE void require(bool valid) {
    if (!valid) row.status = REFUSED;
}

NOINLINE void read_settings() {
#define LK_READ(kind, name, fallback, least, most, ...)                                            \
    if (has_column(LK_COLUMN_##name)) {                                                            \
        double value = column_real(LK_COLUMN_##name, row.index);                                   \
        require(value >= (least) && value <= (most));                                              \
        row.settings.name = (LK_TYPE_##kind)(LK_##kind == LK_REAL ? value : fmin(value, 0x1p62));  \
    }
    LK_SETTINGS(LK_READ)
#undef LK_READ
    require(row.settings.vocab_size <= job.full_width);
}

/* A warp's first lanes each fetch one of the draw's columns, so that their waits overlap. */
DEVICE void read_draw_columns() {
    const lk_column_name name = (lk_column_name)(LK_COLUMN_seed + min(lane(), 3));
    bool valid = true;
    if (lane() < 3 && has_column(name)) {
        int64_t value = column_integer(name, row.index);
        if (name == LK_COLUMN_seed) row.noise.seed = (uint64_t)value;
        if (name == LK_COLUMN_step) row.noise.step = (uint32_t)value;
        if (name == LK_COLUMN_sequence) row.noise.sequence = (uint32_t)value;
        valid =
            name == LK_COLUMN_seed ? is_seed(job.columns[name], value) : value == (uint32_t)value;
    } else if (lane() == 3 && has_column(name)) {
        row.uniform = column_real(name, row.index);
        valid = row.uniform >= 0 && row.uniform < 1;
    }
    if (__ballot_sync(ALL, !valid) && !lane()) row.status = REFUSED;
}

/* A sequence's rows are worked on at once, each as if the draft before it had been accepted. */
DEVICE void open_draft(int64_t sequence, int position) {
    row.first_draft = sequence * job.draft_length;
    row.drafted = position;
    for (int i = 0; i < job.draft_length; i++) {
        int64_t token = column_integer(LK_COLUMN_target, row.first_draft + i);
        bool ended = i && column_integer(LK_COLUMN_target, row.first_draft + i - 1) < 0;
        require(token == -1 || (!ended && token >= 0 && token < job.width));
        if (i < position && token < 0) row.status = REFUSED;
        if (i == position) row.target = (int)token;
    }
    if (job.by_ratio) row.noise.use = row.target < 0 ? LK_USE_BONUS : LK_USE_RESIDUAL;
}

NOINLINE void open_sampler() {
    int positions = job.draft_length + 1;
    const lk_device_sampler *sampler =
        unpack<const lk_device_sampler *>(job.samplers)[row.index / positions];
    row.settings = sampler->settings;
    if (job.operation == LK_OP_REPORT) {
        /* The model's own distribution. */
        if (sampler->logprobs < 0 || sampler->final_logprobs) row.status = SKIPPED;
        row.settings.temperature = 1;
        return;
    }
    row.sampler = sampler;
    row.history = (uint32_t *)((char *)sampler + sampler->history);
    row.recorded = (int)row.history[0];
    row.drafted = 0;
    row.noise.use = LK_USE_TOKEN;
    if (job.operation == LK_OP_VERIFY)
        open_draft(row.index / positions, (int)(row.index % positions));
    row.noise.seed = sampler->seed;
    row.noise.step = (uint32_t)(history_length() - sampler->prompt_length);
    row.noise.sequence = sampler->sequence;
    if (sampler->mask_kind != LK_MASK_NONE)
        row.masks[1] = {in_device_state<uint8_t>(sampler->mask), (int)sampler->mask.count,
                        sampler->mask_kind};
}

NOINLINE void read_target() {
    int64_t target = column_integer(LK_COLUMN_target, row.index);
    if (row.status == SKIPPED) return;
    require(target >= row.begin && target < row.end);
    row.target = (int)target;
    if (job.operation == LK_OP_NLL && target == job.ignore_index) row.status = SKIPPED;
}

NOINLINE void read_plausibility() {
    double best = job.plausibility_tops[row.index].best;
    require(!isnan(best));
    row.least_plausible = lk_least_with_weight(job.plausibility, best, 1);
}

DEVICE void read_draw(int64_t index) {
    lk_draw draw = job.row_draws ? unpack<lk_draw>(job.row_draws)[index] : job.draw;
    row.uniform = draw.uniform;
    if (row.sampler) return;
    row.noise = {draw.seed, draw.step, job.counts_rows ? (uint32_t)index : draw.sequence,
                 LK_USE_TOKEN};
}

/* Its target and its limit may be tokens of any shard. */
NOINLINE void open_shard() {
    read_draw(row.index);
    if (job.limits) {
        const lk_shard_token limit = unpack<lk_shard_token>(job.limits)[row.index];
        row.limit_x = limit.x;
        if (limit.id < 0) row.status = SKIPPED;
    }
    if (!has_column(LK_COLUMN_target) || row.status == SKIPPED) return;
    lk_rows whole = {};
    whole.vocab_size = job.vocab_size;
    const int64_t target = column_integer(LK_COLUMN_target, row.index);
    require(target >= 0 && target < lk_end_of_tokens(&whole, &row.settings, job.full_width));
    row.target = target == job.ignore_index ? IGNORED : (int)target;
    if (target == job.ignore_index) row.status = SKIPPED;
}

NOINLINE void open_row(int64_t index) {
    row.status = VALID;
    row.index = index;
    row.settings = job.row_settings ? unpack<lk_settings>(job.row_settings)[index] : job.settings;
    row.target = -1;
    row.sampler = nullptr;
    row.masks[1].data = nullptr;
    if (job.samplers) open_sampler();
    if (job.has_setting_columns) read_settings();
    plan_row(job, row);
    row.view = view_of(job.source, index);
    row.masks[0] = {job.mask_kind ? (const uint8_t *)start_of(job.mask, index) : nullptr,
                    job.mask_length, job.mask_kind};
    row.table = (Entry *)(job.tables ? job.tables + index * job.table_stride : dynamic_shared());
    row.extras = (float *)(row.table + job.slots);
    if (job.operation == LK_OP_SAMPLE) read_draw(index);
    if (job.operation == LK_OP_NLL || job.operation == LK_OP_REPORT) read_target();
    if (job.operation == LK_OP_SUMMARISE) open_shard();
    if (job.plausibility_tops) read_plausibility();
}

DEVICE void open_row_together(const lk_job &given, int64_t index) {
    take_job(given);
    await_stream();
    if (!warp()) {
        if (!lane()) open_row(index);
        __syncwarp();
        if (given.has_draw_columns) read_draw_columns();
    }
    __syncthreads();
}
