#include "write.h"

#include "mass.h"

LK_INLINE void put(const lk_row *row, lk_line line, int32_t id, double value) {
    lk_put(line.dtype, line.data, id - row->begin, value);
}

void lk_fill(const lk_row *row, lk_line line, int32_t first, double value) {
    size_t from = (size_t)(first - row->begin), to = (size_t)row->rows->width;
    if (line.dtype == LK_FLOAT32)
        row->vector->fill((float *)line.data + from, to - from, (float)value);
    else
        for (size_t i = from; i < to; i++) ((double *)line.data)[i] = value;
}

static const lk_affine IDENTITY = {0, 1, 0, true};

LK_INLINE double apply(lk_affine by, double y) {
    return lk_log_weight(y, by.best, by.temperature) + by.shift;
}

static void write_rest(const lk_row *row, lk_affine by, double floor, lk_line line) {
    for (size_t i = 0; i < row->sparse_count; i++)
        if (row->scratch.sparse_y[i] >= floor)
            put(row, line, row->scratch.sparse_ids[i], apply(by, row->scratch.sparse_y[i]));
    lk_fill(row, line, row->end, -INFINITY);
}

lk_status lk_write_values(lk_row *row, lk_line line) {
    lk_map map = {.kind = row->cap > 0 ? LK_MAP_SOFTCAP : LK_MAP_KEY, .floor = row->least_key};
    bool fast = line.dtype == LK_FLOAT32 && (row->cap == 0 || (row->cap > 1e-4 && row->cap < 1e4));
    float top = fast ? row->vector->map(row, &map, line.data)
                     : row->vector->wide_map(row, &IDENTITY, line.dtype, line.data);
    write_rest(row, IDENTITY, -INFINITY, line);
    return lk_row_judge(row, top);
}

lk_status lk_write_pool(lk_row *row, lk_pool *pool, lk_line line) {
    if (!pool->listed && pool->top_p == 1) {
        if (pool->floor == -INFINITY) return lk_write_values(row, line);
        if (row->exact_keys && row->cap == 0 && line.dtype == LK_FLOAT32) {
            lk_map map = {.kind = LK_MAP_KEY, .floor = lk_row_key_floor(row, pool->floor)};
            if (map.floor < pool->floor) map.floor = lk_next_key(map.floor);
            row->vector->map(row, &map, line.data);
            write_rest(row, IDENTITY, pool->floor, line);
            return LK_OK;
        }
    }
    lk_pool_list(pool);
    lk_fill(row, line, row->begin, -INFINITY);
    for (size_t i = 0; i < pool->count; i++) put(row, line, row->scratch.ids[i], row->scratch.y[i]);
    return pool->count ? LK_OK : LK_ROW_CHANGED;
}

void lk_write_logprobs(const lk_row *row, double temperature, double shift, lk_line line) {
    double log_total = log(lk_reported_total(row, temperature));
    lk_affine by = {row->best, temperature, shift - log_total, false};
    lk_map map = {.kind = LK_MAP_LOG_WEIGHT, .floor = row->least_key};
    if (line.dtype == LK_FLOAT32 && lk_fit_curve(row, temperature, &map.curve) &&
        map.curve.absolute < 5e-6 && map.curve.relative < 5e-6 && map.curve.offset > -1e30) {
        map.shift = (float)(map.curve.offset + by.shift);
        row->vector->map(row, &map, line.data);
    } else {
        row->vector->wide_map(row, &by, line.dtype, line.data);
    }
    write_rest(row, by, -INFINITY, line);
}
