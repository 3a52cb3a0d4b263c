/* One step of beam search: each beam lists its best tokens, and a second kernel merges them. */
#pragma once

#include "report.cuh"
#include "stages.cuh"

/* False if the adjustments make the row a bad one. */
NOINLINE bool extend_beam() {
    Candidates candidates = cut(false);
    if (candidates.last.id < 0) return false;
    const Scale scale = scale_of(candidates);
    if (!is_whole(candidates) || needs_marks()) {
        __syncthreads();
        start_marks(job, row.marks, row.index);
        if (!thread()) {
            /* Log-probabilities are y on another scale, so adjusting them needs no row written. */
            row.zero = scale.best + scale.temperature * scale.log_total;
            row.unit = scale.temperature;
            row.marked = true;
            row.bare = row.exact_tops = false;
            row.mass_temperature = 0;
        }
        __syncthreads();
        drop_after(candidates.last);
        mark_tokens();
        if (moves_tokens()) list_sparse();
        scan_marked_again();
        if (!find_best()) return false;
    }
    if (row.best > -INFINITY)
        write_top(WHOLE_ROW, scale);
    else
        pad_top(0, -INFINITY);
    return true;
}

/* A thread for each beam's extension finds its place among all. If a beam was refused, every score
 * is NaN and every beam is the first such. */
__global__ void __launch_bounds__(LK_THREADS) merge_beams(const __grid_constant__ lk_job given) {
    take_job(given);
    const int64_t wanted = job.extension_count;
    const int64_t own = (int64_t)blockIdx.x * LK_THREADS + thread(), beam = own / job.k;
    const double *logprobs = (const double *)job.top_values;
    if (beam >= job.count) return;
    const double score = column_real(LK_COLUMN_score, beam) + logprobs[own];
    /* As unsigned, the padding's -1 comes last. */
    const uint64_t token = (uint64_t)job.top_ids[own];
    int64_t place = 0;
    for (int64_t other = 0; other < job.count; other++) {
        if (isnan(logprobs[other * job.k])) {
            if (own < wanted) job.extensions[own] = {NAN, NAN, other, -1};
            return;
        }
        double so_far = column_real(LK_COLUMN_score, other);
        for (int64_t i = other * job.k; i < (other + 1) * job.k && place < wanted; i++) {
            double other_score = so_far + logprobs[i];
            uint64_t other_token = (uint64_t)job.top_ids[i];
            if (other_score < score) break;
            place += other_score > score || other < beam ||
                     (other == beam && (other_token != token ? other_token < token : i < own));
        }
    }
    const int64_t id = job.top_ids[own];
    if (place < wanted) job.extensions[place] = {score, logprobs[own], id < 0 ? -1 : beam, id};
}
