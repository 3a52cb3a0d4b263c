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

OUTLINED void read_settings() {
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
    bool sound = true;
    if (lane() < 3 && has_column(name)) {
        int64_t value = column_integer(name, row.index);
        if (name == LK_COLUMN_seed) row.noise.seed = (uint64_t)value;
        if (name == LK_COLUMN_step) row.noise.step = (uint32_t)value;
        if (name == LK_COLUMN_sequence) row.noise.sequence = (uint32_t)value;
        sound = name == LK_COLUMN_seed ? value >= 0 || job.columns[name].code == LK_UNSIGNED
                                       : value == (uint32_t)value;
    } else if (lane() == 3 && has_column(name)) {
        row.uniform = column_real(name, row.index);
        sound = row.uniform >= 0 && row.uniform < 1;
    }
    if (__ballot_sync(ALL, !sound) && !lane()) row.standing = REFUSED;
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
    row.noise.use = LK_USE_TOKEN;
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
LK_INLINE double temperature_of_sum(lk_operation operation, const Row &of) {
    const lk_settings &settings = of.settings;
    if (operation != LK_OP_SAMPLE && operation != LK_OP_VERIFY)
        return lk_gives_probabilities(operation) ? settings.temperature : 0;
    if (settings.temperature == 0) return 0;
    if (settings.top_p == 1)
        return of.sampler && of.sampler->final_logprobs ? settings.temperature : 0;
    double temperature = 1;
    for (uint32_t order = of.order; (order & 255) != LK_STAGE_top_p; order >>= 8) {
        uint32_t stage = order & 255;
        if (stage == LK_STAGE_temperature) temperature = settings.temperature;
        if (stage == LK_STAGE_top_k && settings.top_k > 0) return 0;
        if (stage == LK_STAGE_min_p && settings.min_p > 0) return 0;
    }
    return temperature;
}

/* All that follows from a row's settings, sampler and masks. Where the rows of a call share those,
 * the host does this, since one GPU thread takes longer over it than the scan takes. */
LK_INLINE void plan_row(const lk_job &given, Row &planned) {
    const lk_settings &settings = planned.settings;
    planned.order = planned.sampler             ? planned.sampler->order
                    : settings.temperature_last ? TEMPERATURE_LAST
                                                : TEMPERATURE_FIRST;
    planned.cap = settings.softcap;

    lk_rows limits = {};
    limits.vocab_size = given.vocab_size;
    int end = (int)lk_end_of_tokens(&limits, &settings, given.first_id + given.width);
    planned.begin = given.first_id;
    planned.end = end > given.first_id ? end : given.first_id;
    planned.first_block = planned.begin / LK_BLOCK;
    planned.blocks = (planned.end + LK_BLOCK - 1) / LK_BLOCK - planned.first_block;

    planned.single =
        given.source_count == 1 && given.source.weight == 1 && !given.wide && !given.judged;
    planned.masked = (given.mask_kind || planned.masks[1].data) && !given.unmasked;
    planned.exact_tops = planned.single && planned.cap == 0;
    planned.bare = planned.exact_tops && !planned.masked;
    planned.has_sparse = false;
    planned.kept = WHOLE_ROW;
    planned.zero = planned.residual_total = 0;
    planned.unit = 1;

    planned.races = (given.operation == LK_OP_SAMPLE || given.operation == LK_OP_VERIFY) &&
                    settings.temperature > 0 && !given.draw.use_uniform;
    if (lk_gives_probabilities(given.operation) && settings.temperature == 0)
        planned.standing = REFUSED;
    double temperature = planned.standing ? 0 : temperature_of_sum(given.operation, planned);
    /* Outside this range, float32 cannot hold the reciprocal. */
    bool summable = temperature > 1e-30 && temperature < 1e30 && !given.wide && !given.exact_total;
    planned.mass_temperature = summable ? temperature : 0;
    planned.mass_scale = summable ? LOG2E / temperature : 0;
}

DEVICE void read_draw(int64_t index) {
    lk_draw draw = job.row_draws ? unpack<lk_draw>(job.row_draws)[index] : job.draw;
    row.uniform = draw.uniform;
    if (row.sampler) return;
    row.noise = {draw.seed, draw.step, job.counts_rows ? (uint32_t)index : draw.sequence,
                 LK_USE_TOKEN};
}

/* The rest, which differs from row to row. */
DEVICE void place_row(int64_t index) {
    const lk_source &source = job.source;
    row.index = index;
    row.items = start_of(source.rows, index) - row.begin * source.token_stride;
    row.packed = is_packed(source, row.items);
    row.masks[0] = {job.mask_kind ? (const uint8_t *)start_of(job.mask, index) : nullptr,
                    job.mask_length, job.mask_kind};
    row.table = (Entry *)(job.tables ? job.tables + index * job.table_stride : dynamic_shared());
    row.extras = (float *)(row.table + job.slots);
    if (job.operation == LK_OP_SAMPLE) read_draw(index);
    if (job.operation == LK_OP_NLL || job.operation == LK_OP_REPORT) read_target();
    if (job.judged) read_plausibility();
}

OUTLINED void open_row(int64_t index) {
    row.standing = SOUND;
    row.index = index;
    row.settings = job.row_settings ? unpack<lk_settings>(job.row_settings)[index] : job.settings;
    row.target = -1;
    row.sampler = nullptr;
    row.masks[1].data = nullptr;
    if (job.samplers) open_sampler();
    if (job.has_setting_columns) read_settings();
    plan_row(job, row);
    place_row(index);
}
