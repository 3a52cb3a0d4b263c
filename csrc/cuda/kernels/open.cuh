/* Setting up a row, which one thread does. Values from device arrays are checked here. */
#pragma once

#include "row.cuh"

constexpr uint32_t stage_order(lk_stage a, lk_stage b, lk_stage c, lk_stage d) {
    return (uint32_t)(a | b << 8 | c << 16 | d << 24);
}
constexpr uint32_t TEMPERATURE_FIRST =
    stage_order(LK_STAGE_temperature, LK_STAGE_top_k, LK_STAGE_top_p, LK_STAGE_min_p);
constexpr uint32_t TEMPERATURE_LAST =
    stage_order(LK_STAGE_top_k, LK_STAGE_top_p, LK_STAGE_min_p, LK_STAGE_temperature);

DEVICE void require(bool sound) {
    if (!sound) row.standing = REFUSED;
}

DEVICE void read_counter(lk_column_name name, uint32_t &counter) {
    if (!has_column(name)) return;
    int64_t value = column_integer(name, row.index);
    require(value >= 0 && value <= UINT32_MAX);
    counter = (uint32_t)value;
}

OUTLINED void read_columns() {
#define LK_READ(kind, name, fallback, least, most, ...)                                            \
    if (has_column(LK_COLUMN_##name)) {                                                            \
        double value = column_real(LK_COLUMN_##name, row.index);                                   \
        require(value >= (least) && value <= (most));                                              \
        row.settings.name = (LK_TYPE_##kind)(LK_##kind == LK_REAL ? value : fmin(value, 0x1p62));  \
    }
    LK_SETTINGS(LK_READ)
#undef LK_READ
    require(row.settings.vocab_size <= job.full_width);
    if (has_column(LK_COLUMN_seed)) {
        int64_t seed = column_integer(LK_COLUMN_seed, row.index);
        require(seed >= 0 || job.columns[LK_COLUMN_seed].code == LK_UNSIGNED);
        row.noise.seed = (uint64_t)seed;
    }
    read_counter(LK_COLUMN_step, row.noise.step);
    read_counter(LK_COLUMN_sequence, row.noise.sequence);
    if (has_column(LK_COLUMN_draw)) {
        row.uniform = column_real(LK_COLUMN_draw, row.index);
        require(row.uniform >= 0 && row.uniform < 1);
    }
}

/* A sequence's rows are worked on at once, each as if the draft before it had been accepted. */
DEVICE void open_draft(int64_t sequence, int position) {
    row.first_draft = sequence * job.draft_length;
    row.drafted = position;
    for (int i = 0; i < job.draft_length; i++) {
        int64_t token = column_integer(LK_COLUMN_target, row.first_draft + i);
        bool ended = i && column_integer(LK_COLUMN_target, row.first_draft + i - 1) < 0;
        require(token == -1 || (!ended && token >= 0 && token < job.width));
        if (i < position && token < 0) row.standing = REFUSED;
        if (i == position) row.target = (int)token;
    }
    if (job.by_ratio) row.noise.use = row.target < 0 ? LK_USE_BONUS : LK_USE_RESIDUAL;
}

OUTLINED void open_sampler() {
    int positions = job.draft_length + 1;
    const lk_mirrored *sampler = unpack<const lk_mirrored *>(job.samplers)[row.index / positions];
    row.settings = sampler->settings;
    if (job.operation == LK_OP_REPORT) {
        /* The model's own distribution. */
        if (sampler->logprobs < 0 || sampler->final_logprobs) row.standing = PASSED_OVER;
        row.settings.temperature = 1;
        return;
    }
    row.sampler = sampler;
    row.history = (uint32_t *)((char *)sampler + sampler->history);
    row.recorded = (int)row.history[0];
    row.drafted = 0;
    if (job.operation == LK_OP_VERIFY)
        open_draft(row.index / positions, (int)(row.index % positions));
    row.noise.seed = sampler->seed;
    row.noise.step = (uint32_t)(history_length() - sampler->prompt_length);
    row.noise.sequence = sampler->sequence;
    if (sampler->mask_kind != LK_MASK_NONE)
        row.masks[1] = {in_mirror<uint8_t>(sampler->mask), (int)sampler->mask.count,
                        sampler->mask_kind};
}

OUTLINED void read_target() {
    int64_t target = column_integer(LK_COLUMN_target, row.index);
    if (row.standing == PASSED_OVER) return;
    require(target >= row.begin && target < row.end);
    row.target = (int)target;
    if (job.operation == LK_OP_NLL && target == job.ignore_index) row.standing = PASSED_OVER;
}

OUTLINED void read_plausibility() {
    double best = job.judged[row.index].best;
    require(!isnan(best));
    row.least_plausible = lk_least_with_weight(job.plausibility, best, 1);
}

/* The temperature at which the whole row will be summed; 0 if it will not. */
DEVICE double temperature_of_sum() {
    const lk_settings &settings = row.settings;
    switch (job.operation) {
    case LK_OP_ARGMAX:
    case LK_OP_TOP_K:
    case LK_OP_ADJUST:
    case LK_OP_FILTER: return 0;
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY: break;
    default: require(settings.temperature > 0); return settings.temperature;
    }
    if (settings.temperature == 0) return 0;
    if (settings.top_p == 1)
        return row.sampler && row.sampler->final_logprobs ? settings.temperature : 0;
    double temperature = 1;
    for (uint32_t order = row.order; (order & 255) != LK_STAGE_top_p; order >>= 8) {
        uint32_t stage = order & 255;
        if (stage == LK_STAGE_temperature) temperature = settings.temperature;
        if (stage == LK_STAGE_top_k && settings.top_k > 0) return 0;
        if (stage == LK_STAGE_min_p && settings.min_p > 0) return 0;
    }
    return temperature;
}

DEVICE void open_source() {
    const lk_source &source = job.source;
    int64_t size = lk_item_size(source.dtype);
    row.items = start_of(source.rows, row.index) - row.begin * source.token_stride;
    row.single = job.source_count == 1 && source.weight == 1 && !job.wide && !job.judged;
    row.packed = source.token_stride == size && !((uintptr_t)row.items & (4 * size - 1));
    row.masks[0] = {job.mask_kind ? (const uint8_t *)start_of(job.mask, row.index) : nullptr,
                    job.mask_length, job.mask_kind};
    row.masked = (row.masks[0].data || row.masks[1].data) && !job.unmasked;
    row.exact_tops = row.single && row.cap == 0;
    row.bare = row.exact_tops && !row.masked;
    row.has_sparse = false;
    row.kept = WHOLE_ROW;
    row.zero = 0;
    row.unit = 1;
}

DEVICE void open_row(int64_t index) {
    row.standing = SOUND;
    row.index = index;
    row.settings = job.row_settings ? unpack<lk_settings>(job.row_settings)[index] : job.settings;
    lk_draw draw = job.row_draws ? unpack<lk_draw>(job.row_draws)[index] : job.draw;
    row.noise = {draw.seed, draw.step, job.counts_rows ? (uint32_t)index : draw.sequence,
                 LK_USE_TOKEN};
    row.by_uniform = draw.use_uniform;
    row.uniform = draw.uniform;
    row.target = -1;
    row.sampler = nullptr;
    row.masks[1].data = nullptr;
    if (job.samplers) open_sampler();
    if (job.has_columns) read_columns();
    row.order = row.sampler                     ? row.sampler->order
                : row.settings.temperature_last ? TEMPERATURE_LAST
                                                : TEMPERATURE_FIRST;
    row.cap = row.settings.softcap;

    lk_rows limits = {};
    limits.vocab_size = job.vocab_size;
    row.begin = job.first_id;
    row.end = max((int)lk_end_of_tokens(&limits, &row.settings, row.begin + job.width), row.begin);
    row.first_block = row.begin / LK_BLOCK;
    row.blocks = (row.end + LK_BLOCK - 1) / LK_BLOCK - row.first_block;
    if (job.operation == LK_OP_NLL || job.operation == LK_OP_REPORT) read_target();
    if (job.judged) read_plausibility();
    open_source();

    row.races = (job.operation == LK_OP_SAMPLE || job.operation == LK_OP_VERIFY) &&
                row.settings.temperature > 0 && !row.by_uniform;
    double temperature = row.standing == SOUND ? temperature_of_sum() : 0;
    /* Outside this range, float32 cannot hold the reciprocal. */
    bool summable = temperature > 1e-30 && temperature < 1e30 && !job.wide && !job.exact_total;
    row.mass_temperature = summable ? temperature : 0;
    row.table = (Entry *)(job.tables ? job.tables + index * job.table_stride : dynamic_shared());
    row.extras = (float *)(row.table + job.slots);
}
