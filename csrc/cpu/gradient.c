#include "gradient.h"

#include <stdatomic.h>

#include "common/float_mode.h"
#include "row.h"
#include "threads.h"

/* Waking a thread takes about as long as this many logits do. */
#define LOGITS_PER_THREAD (1 << 16)

typedef struct shared_work {
    const lk_gradient *job;
    const lk_vector *vector;
    _Atomic int64_t next_row;
} shared_work;

static void take_rows(void *shared, int thread) {
    (void)thread;
    shared_work *work = shared;
    const int64_t count = work->job->count, size = 1 + LOGITS_PER_THREAD / 4 / work->job->width;
    lk_float_mode mode = lk_enter_float_mode();
    for (int64_t first; (first = atomic_fetch_add(&work->next_row, size)) < count;)
        for (int64_t row = first; row < first + size && row < count; row++)
            work->vector->gradient(work->job, row);
    lk_leave_float_mode(mode);
}

void lk_cpu_differentiate(const lk_gradient *job) {
    shared_work work = {.job = job, .vector = lk_current_vector()};
    const double count = (double)job->count;
    const double wanted = lk_lesser(count * (double)job->width / LOGITS_PER_THREAD, count);
    const int threads = wanted < 2 ? 1 : (int)lk_lesser(wanted, (double)lk_num_threads());
    if (threads == 1)
        take_rows(&work, 0);
    else
        lk_parallel(threads, take_rows, &work);
}
