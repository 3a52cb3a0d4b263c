/* A draw allocates nothing, and a lack of memory is a status that loses nothing. */
#include <string.h>

#include "check.h"

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);

static long allocations, failing_from = -1;

static int fails(void) { return ++allocations > failing_from && failing_from >= 0; }

void *__wrap_malloc(size_t size) { return fails() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) {
    return fails() ? NULL : __real_calloc(count, size);
}
void *__wrap_realloc(void *memory, size_t size) {
    return fails() ? NULL : __real_realloc(memory, size);
}

enum { WIDTH = 5000, LENGTH = 400 };
static float row[WIDTH];

/* Repeats a step that found no memory, with memory back. */
#define UNTIL_DONE(step)                                                                           \
    for (lk_status status; (status = (step)) != LK_OK; failing_from = -1)                          \
    CHECK(status == LK_NO_MEMORY && failing_from >= 0)

static lk_sampler *started(void) {
    const uint32_t prompt[] = {1, 2, 3, 1, 2};
    lk_sampler_config config = lk_default_sampler_config();
    config.frequency_penalty = 0.1;
    config.dry_multiplier = 1;
    config.mirostat = 2;
    config.banned_sequences = config.dry_breakers = (lk_phrases){&(lk_ids){prompt, 2}, 1};
    char error[LK_ERROR_SIZE];
    lk_sampler *sampler;
    UNTIL_DONE(lk_sampler_new(&config, &sampler, error));
    UNTIL_DONE(lk_sampler_reset(sampler, 1, (lk_ids){prompt, 5}));
    return sampler;
}

static uint64_t text(void) {
    lk_sampler *first = started(), *sampler = NULL;
    int64_t token;
    UNTIL_DONE((sampler = lk_sampler_copy(first)) ? LK_OK : LK_NO_MEMORY);
    for (int step = 0; step < LENGTH; step++)
        UNTIL_DONE(lk_sampler_next(sampler, row, WIDTH, &token));
    lk_ids tokens = lk_sampler_history(sampler).tokens;
    uint64_t digest = lk_fold_prompt(0, tokens.ids, tokens.count);
    lk_sampler_free(first);
    lk_sampler_free(sampler);
    return digest;
}

int main(void) {
    for (int t = 0; t < WIDTH; t++) row[t] = (float)(t * 7919 % 1009) / 64;
    uint64_t wanted = text();
    long total = allocations;
    CHECK(total > 10 && total < LENGTH / 4);
    for (long point = 0; point < total; point++) {
        allocations = 0;
        failing_from = point;
        CHECK(text() == wanted);
    }
    failing_from = -1;

    lk_sampler *sampler = started();
    int64_t token;
    CHECK(lk_sampler_next(sampler, row, WIDTH, &token) == LK_OK);
    CHECK(lk_sampler_reserve(sampler, 5000) == LK_OK);
    allocations = 0;
    for (int step = 0; step < 5000; step++)
        CHECK(lk_sampler_next(sampler, row, WIDTH, &token) == LK_OK);
    CHECK(allocations == 0);

    lk_buffer buffer = lk_float_buffer(row, WIDTH);
    lk_call call = new_call(&buffer, 1, 1, WIDTH, 0, NULL);
    lk_sampler_config config = lk_default_sampler_config();
    lk_sampler *empty;
    CHECK(lk_sampler_new(&config, &empty, call.error) == LK_OK);
    call.samplers = &empty;
    failing_from = 0;
    CHECK(lk_sampler_sample(&call, NULL, &token, NULL) == LK_NO_MEMORY);
    CHECK(call.error_row == 0 && strstr(call.error, "memory"));
    char error[LK_ERROR_SIZE] = "";
    CHECK(lk_sampler_new(&config, &empty, error) == LK_NO_MEMORY && strstr(error, "memory"));
    failing_from = -1;
    lk_sampler_free(empty);
    free(call.scratch);

    CHECK(lk_sampler_next(sampler, NULL, WIDTH, &token) == LK_BAD_ARGUMENT && token == -1);
    CHECK(lk_sampler_next(sampler, row, -1, &token) == LK_BAD_ARGUMENT);
    CHECK(strstr(lk_sampler_error(sampler), "tokens a row"));
    lk_sampler_free(sampler);
}
