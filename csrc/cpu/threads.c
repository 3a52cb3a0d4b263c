#define _GNU_SOURCE
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "logitkit.h"

typedef struct thread_pool {
    pthread_mutex_t lock;
    pthread_cond_t slots_open, all_done;
    bool in_use;
    int started, next_slot, slots;
    _Atomic int working;
    void (*work)(void *, int);
    void *job;
} thread_pool;

#define EMPTY_POOL                                                                                 \
    {.lock = PTHREAD_MUTEX_INITIALIZER,                                                            \
     .slots_open = PTHREAD_COND_INITIALIZER,                                                       \
     .all_done = PTHREAD_COND_INITIALIZER}

static thread_pool pool = EMPTY_POOL;
static _Atomic int64_t thread_limit;

/* A forked child has none of the threads, and nothing that they had locked matters. */
static void forget_threads(void) { pool = (thread_pool)EMPTY_POOL; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }

static void *serve(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (pool.next_slot >= pool.slots) pthread_cond_wait(&pool.slots_open, &pool.lock);
        int slot = pool.next_slot++;
        pool.working++;
        pthread_mutex_unlock(&pool.lock);
        pool.work(pool.job, slot);
        pthread_mutex_lock(&pool.lock);
        if (--pool.working == 0) pthread_cond_signal(&pool.all_done);
    }
    return unused;
}

static void start_threads(int wanted) {
    /* They inherit a full mask, so that signals go to the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.started < wanted && !pthread_create(&thread, NULL, serve, NULL);) {
        pthread_detach(thread);
        pool.started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void lk_parallel(int threads, void (*work)(void *, int), void *job) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&pool.lock);
    bool alone = pool.in_use; /* another caller has the cores */
    if (!alone) {
        if (pool.started < threads - 1) start_threads(threads - 1);
        pool.in_use = true;
        pool.work = work;
        pool.job = job;
        pool.next_slot = 1;
        pool.slots = threads;
    }
    pthread_mutex_unlock(&pool.lock);
    for (int slot = 1; !alone && slot < threads; slot++) pthread_cond_signal(&pool.slots_open);
    work(job, 0);
    if (alone) return;

    /* The others are on their last row, which is sooner waited out than slept through. */
    for (int spin = 0; spin < 100 && pool.working; spin++) sched_yield();
    pthread_mutex_lock(&pool.lock);
    pool.slots = 0;
    while (pool.working) pthread_cond_wait(&pool.all_done, &pool.lock);
    pool.in_use = false;
    pthread_mutex_unlock(&pool.lock);
}

lk_status lk_set_num_threads(int64_t count) {
    if (count < 0 || count > LK_MAX_THREADS) return LK_BAD_ARGUMENT;
    thread_limit = count;
    return LK_OK;
}

int64_t lk_num_threads(void) {
    int64_t count = thread_limit;
    if (!count) count = lk_usable_cores();
    return count > LK_MAX_THREADS ? LK_MAX_THREADS : count;
}
