/* Many callers share the thread pool while its size changes. Meant for ThreadSanitizer too. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#include "check.h"
#include "cpu/threads.h"

enum { CALLERS = 6, ROUNDS = 12, ROWS = 120, WIDTH = 700, BAD_ROW = 77, SLOTS = 5 };
static float logits[ROWS][WIDTH];
static lk_sampler *parent;

typedef struct results {
    int64_t drawn[ROWS], continued[ROWS], verified[ROWS];
} results;

static results wanted;

static void run_batches(results *out) {
    lk_buffer buffer = lk_float_buffer(logits[0], WIDTH);
    lk_settings settings = lk_default_settings();
    settings.top_p = 0.9;
    lk_call call = new_call(&buffer, 1, ROWS, WIDTH, 0, &settings);
    lk_draw draws[ROWS];
    for (uint32_t row = 0; row < ROWS; row++) draws[row] = (lk_draw){.seed = 5, .step = row};
    CHECK(lk_sample(&call, draws, out->drawn) == LK_ROW_NAN && call.error_row == BAD_ROW);

    /* Copies share their plan, with other callers too. */
    lk_sampler *own[ROWS], *paired[ROWS];
    for (int row = 0; row < ROWS; row++) CHECK((own[row] = lk_sampler_copy(parent)));
    call.samplers = own;
    CHECK(lk_sampler_sample(&call, NULL, out->continued, NULL) == LK_ROW_NAN);
    int64_t drafted[ROWS / 2];
    for (int row = 0; row < ROWS; row++) paired[row] = own[row / 2];
    for (int i = 0; i < ROWS / 2; i++) drafted[i] = out->drawn[2 * i];
    call.samplers = paired;
    CHECK(lk_verify(&call, &(lk_drafts){sizeof(lk_drafts), 1, drafted, 1, NULL}, out->verified) ==
          LK_ROW_NAN);
    for (int row = 0; row < ROWS; row++) lk_sampler_free(own[row]);
    free(call.scratch);
}

static atomic_int callers_left = CALLERS;

static void *keep_calling(void *seed) {
    for (int round = 0; round < ROUNDS; round++) {
        *(uint64_t *)seed = lk_fresh_seed();
        results found;
        run_batches(&found);
        CHECK(!memcmp(&found, &wanted, sizeof found));
    }
    callers_left--;
    return NULL;
}

typedef struct meeting {
    atomic_int arrived;
    int visits[SLOTS]; /* not atomic: the pool must order these before it returns */
} meeting;

/* No slot is left until all are taken, so each must have a thread of its own. */
static void meet(void *job, int slot) {
    meeting *all = job;
    all->arrived++;
    for (time_t start = time(NULL); all->arrived < SLOTS; sched_yield())
        CHECK(time(NULL) < start + 60);
    all->visits[slot]++;
}

static void check_that_work_spreads(void) {
    meeting all = {0};
    lk_parallel(SLOTS, meet, &all);
    for (int slot = 0; slot < SLOTS; slot++) CHECK(all.visits[slot] == 1);
}

int main(void) {
    for (int i = 0; i < ROWS * WIDTH; i++)
        logits[i / WIDTH][i % WIDTH] = (float)(i * 7919 % 1009) / 64;
    logits[BAD_ROW][3] = logits[ROWS - 2][5] = strtof("nan", NULL);
    lk_sampler_config config = lk_default_sampler_config();
    config.frequency_penalty = config.dry_multiplier = 0.5;
    config.mirostat = 2;
    CHECK(!lk_sampler_new(&config, &parent, (char[LK_ERROR_SIZE]){0}));
    CHECK(!lk_set_num_threads(1));
    run_batches(&wanted);

    /* The callers also race to start the pool's threads. */
    pthread_t callers[CALLERS];
    uint64_t seeds[CALLERS];
    CHECK(!lk_set_num_threads(4));
    for (int i = 0; i < CALLERS; i++)
        CHECK(!pthread_create(&callers[i], NULL, keep_calling, &seeds[i]));
    for (int spin = 0; callers_left; spin++) {
        CHECK(!lk_set_num_threads(spin % 7));
        const char *isa = lk_supported_isa((size_t)spin % 2);
        CHECK(!lk_set_isa(isa));
        nanosleep(&(struct timespec){0, 200000}, NULL);
    }
    for (int i = 0; i < CALLERS; i++) {
        CHECK(!pthread_join(callers[i], NULL));
        for (int j = 0; j < i; j++) CHECK(seeds[i] != seeds[j]);
    }
    for (int round = 0; round < 20; round++) check_that_work_spreads();
    lk_sampler_free(parent);
}
