/* What each operation does with one row. batch.c marks the outputs of a row that is refused. */
#pragma once

#include "common/request.h"
#include "cpu/open.h"

typedef lk_status lk_row_function(lk_row *row, const lk_request *request);

lk_row_function lk_sample_row, lk_argmax_row, lk_sampler_sample_row, lk_count_survivors_row;
lk_row_function lk_top_row, lk_report_row, lk_reduce_row, lk_verify_row, lk_beam_row;
lk_row_function lk_adjust_row, lk_filter_row, lk_log_softmax_row, lk_merge_probs_row;
lk_row_function lk_summarise_row, lk_sample_listed_row, lk_stages_row;

/* beam.c */
void lk_pad_extensions(const lk_row *row, const lk_request *request, int64_t from);
void lk_sort_extensions(lk_extension *extensions, size_t count);
