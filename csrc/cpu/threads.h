/* A small pool of threads that sleep between batches. */
#pragma once

/* Calls work(job, 0) here, and work(job, 1), work(job, 2), ... on up to threads - 1 others. The
 * others may never come, so each call must take work until none is left. */
void lk_parallel(int threads, void (*work)(void *job, int thread), void *job);
