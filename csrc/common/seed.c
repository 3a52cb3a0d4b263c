#define _DEFAULT_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "contract/noise.h"
#include "logitkit.h"

static uint64_t process_key;
static _Atomic uint64_t seeds_given;

static void draw_process_key(void) {
    /* The clock and process id keep processes apart even if the kernel gives no entropy. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t entropy = 0;
    if (getentropy(&entropy, sizeof entropy)) entropy = (uint64_t)now.tv_sec;
    process_key = lk_fold_token(entropy, (uint32_t)getpid(), (uint32_t)now.tv_nsec);
}

static void start(void) {
    draw_process_key();
    pthread_atfork(NULL, NULL, draw_process_key);
}

uint64_t lk_fresh_seed(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    uint64_t number = atomic_fetch_add_explicit(&seeds_given, 1, memory_order_relaxed);
    return lk_fold_token(process_key, (uint32_t)number, (uint32_t)(number >> 32));
}

uint64_t lk_fold_prompt(uint64_t seed, const uint32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++) seed = lk_fold_token(seed, tokens[i], (uint32_t)i);
    return seed;
}
