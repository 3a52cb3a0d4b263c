#include "write.h"

#include "mass.h"

LK_INLINE void put(const lk_row *row, lk_output_row out, int32_t id, double value) {
    lk_put(out.dtype, out.data, id - row->begin, value);
}

void lk_fill(const lk_row *row, lk_output_row out, int32_t first, double value) {
    size_t from = (size_t)(first - row->begin), to = (size_t)row->rows->width;
    if (out.dtype == LK_FLOAT32)
        row->vector->fill((float *)out.data + from, to - from, (float)value);
    else
        for (size_t i = from; i < to; i++) ((double *)out.data)[i] = value;
}

static const lk_affine IDENTITY = {0, 1, 0, true};

LK_INLINE double apply(lk_affine by, double y) {
    return lk_log_weight(y, by.best, by.temperature) + by.shift;
}

static void write_rest(const lk_row *row, lk_affine by, double floor, lk_output_row out) {
    for (size_t i = 0; i < row->sparse_count; i++)
        if (row->scratch.sparse_y[i] >= floor)
            put(row, out, row->scratch.sparse_ids[i], apply(by, row->scratch.sparse_y[i]));
    lk_fill(row, out, row->end, -INFINITY);
}

lk_status lk_write_values(lk_row *row, lk_output_row out) {
    lk_map map = {.kind = row->cap > 0 ? LK_MAP_SOFTCAP : LK_MAP_KEY, .floor = row->least_key};
    bool fast = out.dtype == LK_FLOAT32 && (row->cap == 0 || (row->cap > 1e-4 && row->cap < 1e4));
    float top = fast ? row->vector->map(row, &map, out.data)
                     : row->vector->wide_map(row, &IDENTITY, out.dtype, out.data);
    write_rest(row, IDENTITY, -INFINITY, out);
    return lk_row_validate(row, top);
}

lk_status lk_write_candidates(lk_row *row, lk_candidates *candidates, lk_output_row out) {
    if (!candidates->listed && candidates->top_p == 1) {
        if (candidates->floor == -INFINITY) return lk_write_values(row, out);
        if (row->exact_keys && row->cap == 0 && out.dtype == LK_FLOAT32) {
            lk_map map = {.kind = LK_MAP_KEY, .floor = lk_row_key_floor(row, candidates->floor)};
            if (map.floor < candidates->floor) map.floor = lk_next_key(map.floor);
            row->vector->map(row, &map, out.data);
            write_rest(row, IDENTITY, candidates->floor, out);
            return LK_OK;
        }
    }
    lk_candidates_list(candidates);
    lk_fill(row, out, row->begin, -INFINITY);
    for (size_t i = 0; i < candidates->count; i++)
        put(row, out, row->scratch.ids[i], row->scratch.y[i]);
    return candidates->count ? LK_OK : LK_ROW_CHANGED;
}

void lk_write_logprobs(const lk_row *row, double temperature, double shift, lk_output_row out) {
    double log_total = log(lk_reported_total(row, temperature));
    lk_affine by = {row->best, temperature, shift - log_total, false};
    lk_map map = {.kind = LK_MAP_LOG_WEIGHT, .floor = row->least_key};
    if (out.dtype == LK_FLOAT32 && lk_fit_curve(row, temperature, &map.curve) &&
        map.curve.absolute < 5e-6 && map.curve.relative < 5e-6 && map.curve.offset > -1e30) {
        map.shift = (float)(map.curve.offset + by.shift);
        map.scale = (float)(1 / temperature);
        row->vector->map(row, &map, out.data);
    } else {
        row->vector->wide_map(row, &by, out.dtype, out.data);
    }
    write_rest(row, by, -INFINITY, out);
}
