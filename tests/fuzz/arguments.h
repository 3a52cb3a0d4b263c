/* Rows, settings and samplers from a fuzzer's choices. Any value may be bad, but no pointer or
 * length lies about the memory behind it. */
#pragma once

#include "../c/narrow.h"
#include "input.h"

static lk_layout any_layout(char *first, int64_t count, int64_t stride) {
    if (!sometimes()) return (lk_layout){first, stride, NULL};
    if (!sometimes()) return (lk_layout){first, 0, NULL};
    int64_t *offsets = NEW(int64_t, count);
    for (int64_t row = 0; row < count; row++) offsets[row] = (count - 1 - row) * stride;
    return (lk_layout){first, 0, offsets};
}

/* A long row comes from a few choices: a shape, and some logits set one by one. */
static lk_buffer any_buffer(int64_t count, int64_t width) {
    lk_dtype dtype = (lk_dtype)below(4);
    int64_t size = lk_item_size(dtype), step = size * (sometimes() ? below(5) - 2 : 1);
    int64_t span = (width - 1) * llabs(step) + size;
    char *first = (char *)filled(count * span, 0xff) + (step < 0 ? span - size : 0);
    uint64_t state = next_byte();
    uint32_t levels = ONE_OF(uint32_t, 1000, 1, 3, 1 << 30), banned = sometimes() ? next_byte() : 0;
    double scale = sometimes() ? any_finite() : 12, shift = sometimes() ? any_finite() : -4;
    double slope = sometimes() ? any_real() / (double)width : 0;
    for (int64_t i = 0; i < count * width; i++) {
        double level = (double)(scramble(&state) % levels) / levels;
        double x = level * level * level * scale + shift + slope * (double)(i % width);
        put(first + i / width * span + i % width * step, dtype,
            scramble(&state) % 256 < banned ? -INFINITY : x);
    }
    for (int64_t left = count ? below(4) : 0; left; left--) {
        char *row = first + below(count) * span, *place = row + below(width) * step;
        put(place, dtype, any_real());
    }
    return (lk_buffer){any_layout(first, count, span), step, dtype, sometimes() ? any_finite() : 1};
}

static lk_mask any_mask(int64_t count, int64_t width) {
    if (!sometimes()) return (lk_mask){0};
    bool bits = below(2);
    int64_t length = bits ? (width + 31) / 32 : width;
    if (bits ? sometimes() : rarely()) length = below(length + 2);
    int64_t size = bits ? 4 * length : length;
    uint8_t *data = filled(count * size, 0);
    uint64_t state = next_byte();
    uint32_t forbidden = next_byte();
    for (int64_t i = 0; i < count * size; i++)
        data[i] = scramble(&state) % 256 < forbidden ? 0 : (uint8_t)scramble(&state);
    return (lk_mask){rarely() ? 3
                     : bits   ? LK_MASK_BITS
                              : LK_MASK_BYTES,
                     any_layout((char *)data, count, size), length};
}

static lk_bias *any_biases(int64_t count, int64_t width) {
    lk_bias *biases = NEW(lk_bias, count);
    for (int64_t i = 0; i < count; i++) {
        biases[i].id = any_integer(width);
        biases[i].offset = sometimes() ? -INFINITY : any_finite();
    }
    return biases;
}

static lk_rows any_rows(void) {
    lk_rows rows = {.size = sizeof rows, .buffer_count = sometimes() ? 1 + below(3) : 1};
    rows.width = 1 + below(rarely() ? 20000 : sometimes() ? 2100 : 200);
    /* 70 rows are enough for threads. */
    rows.count = rows.width < 100 && rarely() ? 70 : sometimes() ? below(7) : 1;
    rows.first_id = sometimes() ? below(200) : 0;
    int64_t full = rows.first_id + rows.width;
    if (sometimes()) rows.full_width = full += below(100);
    if (sometimes()) rows.vocab_size = any_integer(full + 1);
    if (sometimes()) rows.plausibility = real_in(0, 1);
    lk_buffer *buffers = NEW(lk_buffer, rows.buffer_count);
    for (int64_t i = 0; i < rows.buffer_count; i++) buffers[i] = any_buffer(rows.count, rows.width);
    rows.buffers = buffers;
    rows.mask = any_mask(rows.count, full);
    rows.bias_count = sometimes() ? below(12) : 0;
    rows.biases = any_biases(rows.bias_count, full);
    if (rows.bias_count && sometimes()) {
        int64_t *starts = NEW(int64_t, rows.count + 1);
        for (int64_t row = 1; row <= rows.count; row++)
            starts[row] = starts[row - 1] + below(rows.bias_count + 1 - starts[row - 1]);
        if (rarely()) starts[rows.count] = any_integer(20);
        rows.bias_starts = starts;
    }
    return rows;
}

/* Follows the table, so that a new setting is fuzzed too. A config starts with its lk_settings. */
static void change_settings(void *settings, size_t size, int64_t width) {
    int64_t known = 0;
    while (lk_setting_infos[known].name && lk_setting_infos[known].offset < size) known++;
    for (int64_t left = below(8); left; left--) {
        const lk_setting_info *info = &lk_setting_infos[below(known)];
        void *field = (char *)settings + info->offset;
        if (info->kind == LK_REAL)
            *(double *)field = real_in(info->least, info->most);
        else
            *(int64_t *)field = any_integer(info->most < 4 ? (int64_t)info->most + 1
                                            : below(2)     ? width + 1
                                                           : 4);
    }
}

/* Mostly of few ids, so that they repeat. */
static lk_ids any_ids(int64_t count, int64_t width) {
    uint32_t *ids = NEW(uint32_t, count);
    int64_t limit = sometimes() || width < 4 ? width : 4;
    for (int64_t i = 0; i < count; i++) ids[i] = (uint32_t)below(limit);
    if (count && rarely()) ids[0] = (uint32_t)any_integer(width);
    return (lk_ids){ids, (size_t)count};
}

static lk_phrases any_phrases(int64_t width) {
    int64_t count = sometimes() ? below(5) : 0;
    lk_ids *phrases = NEW(lk_ids, count);
    for (int64_t i = 0; i < count; i++) phrases[i] = any_ids(rarely() ? 0 : 1 + below(4), width);
    return (lk_phrases){phrases, (size_t)count};
}

static lk_sampler_config any_config(int64_t width) {
    lk_sampler_config config = lk_default_sampler_config();
    change_settings(&config.settings, sizeof config.settings, width);
    change_settings(&config, sizeof config, width);
    if (sometimes()) config.dry_multiplier = real_in(0, DBL_MAX);
    if (sometimes()) config.repetition_penalty = real_in(0, DBL_MAX);
    if (sometimes()) {
        lk_stage *order = NEW(lk_stage, LK_STAGE_COUNT);
        for (int i = 0; i < LK_STAGE_COUNT; i++) {
            int64_t other = below(i + 1);
            order[i] = order[other];
            order[other] = (lk_stage)i;
        }
        if (rarely()) order[0] = (lk_stage)any_integer(LK_STAGE_COUNT);
        config.order = order;
        config.order_count = rarely() ? (size_t)below(LK_STAGE_COUNT) : LK_STAGE_COUNT;
    }
    config.bias_count = sometimes() ? (size_t)below(5) : 0;
    config.biases = any_biases((int64_t)config.bias_count, width);
    config.mask = any_mask(1, width);
    lk_ids *lists[] = {&config.penalty_exempt, &config.xtc_exempt, &config.end_tokens};
    for (int i = 0; i < COUNT_OF(lists); i++)
        if (sometimes()) *lists[i] = any_ids(below(4), width);
    config.banned_sequences = any_phrases(width);
    config.dry_breakers = any_phrases(width);
    return config;
}

static lk_draw *any_draws(int64_t count) {
    lk_draw *draws = NEW(lk_draw, count), draw = {.seed = next_byte(), .use_uniform = sometimes()};
    if (draw.use_uniform) draw.uniform = any_uniform();
    for (int64_t row = 0; row < count; row++, draw.step--) draws[row] = draw;
    return draws;
}

/* Spoils the call in a way that every kernel must refuse. */
static void spoil(lk_call *call) {
    lk_rows *rows = &call->rows;
    int64_t *numbers[] = {&rows->width,      &rows->buffer_count, &rows->first_id,
                          &rows->full_width, &rows->vocab_size,   &rows->count};
    int64_t choice = below(COUNT_OF(numbers) + 5);
    if (choice < COUNT_OF(numbers)) *numbers[choice] = ONE_OF(int64_t, -1, INT64_MIN, INT64_MAX);
    choice -= COUNT_OF(numbers);
    if (choice == 0) rows->size--;
    if (choice == 1) rows->device = LK_CUDA;
    if (choice == 2) rows->buffers = NULL;
    if (choice == 3) call->scratch = NULL;
    if (choice == 4) call->scratch_size = (size_t)below(256);
}
