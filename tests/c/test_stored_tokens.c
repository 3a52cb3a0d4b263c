/* Usage: test_stored_tokens TABLE. Every instruction set and dtype gives the table's tokens.
 * tests/library/test_stored_tokens.py holds the table to the reference, and describes it. */
#include <math.h>

#include "check.h"
#include "narrow.h"

enum { STEPS = 24 };
static const uint64_t SEED = 0xfedcba9876543210u;
static const uint32_t PROMPT[] = {0, 5, 9, 0, 5};

typedef struct stored {
    char kind[8];
    long width, grain, tokens[STEPS];
    lk_sampler_config config;
} stored;

static void set(lk_sampler_config *config, const char *name, double value) {
    const lk_setting_info *info = lk_setting_infos;
    for (; strcmp(info->name, name); info++) CHECK(info[1].name);
    void *field = (char *)config + info->offset;
    if (info->kind == LK_REAL)
        *(double *)field = value;
    else
        *(int64_t *)field = (int64_t)value;
}

static int read_case(FILE *table, stored *next) {
    if (fscanf(table, "%7s %ld %ld", next->kind, &next->width, &next->grain) != 3) return 0;
    next->config = lk_default_sampler_config();
    char name[32];
    for (double value; fscanf(table, " %31[a-z_]=%lf", name, &value) == 2;)
        set(&next->config, name, value);
    for (int step = 0; step < STEPS; step++) CHECK(fscanf(table, "%ld", &next->tokens[step]) == 1);
    return 1;
}

static void check_case(const stored *wanted, lk_dtype dtype) {
    int64_t size = lk_item_size(dtype), token;
    char *row = malloc((size_t)(wanted->width * size));
    for (int64_t t = 0; t < wanted->width; t++) {
        double place = (double)(t * 7919 % 100003) * (double)wanted->width / 100003,
               grain = (double)wanted->grain;
        put(row + t * size, dtype, floor((400 / (place + 40) - place / 16384) * grain) / grain);
    }
    lk_buffer buffer = {{row, 0, NULL}, size, dtype, 1};
    lk_call call = new_call(&buffer, 1, 1, wanted->width, 0, &wanted->config.settings);
    lk_sampler *sampler = NULL;
    if (!strcmp(wanted->kind, "sampler")) {
        CHECK(!lk_sampler_new(&wanted->config, &sampler, call.error));
        CHECK(!lk_sampler_reset(sampler, SEED, (lk_ids){PROMPT, 5}));
        call.samplers = &sampler;
    }
    for (uint32_t step = 0; step < STEPS; step++) {
        lk_draw draw = {SEED, step, 3, !strcmp(wanted->kind, "uniform"), (step + 0.37) / STEPS};
        CHECK(!(sampler ? lk_sampler_sample(&call, NULL, &token, NULL)
                        : lk_sample(&call, &draw, &token)));
        CHECK(token == wanted->tokens[step]);
    }
    lk_sampler_free(sampler);
    free(call.scratch);
    free(row);
}

int main(int count, char **arguments) {
    FILE *table = count == 2 ? fopen(arguments[1], "r") : NULL;
    CHECK(table);
    int cases = 0;
    for (stored next; read_case(table, &next);) {
        printf("line %d\n", 2 * ++cases - 1);
        for (size_t i = 0; lk_supported_isa(i); i++) {
            CHECK(lk_set_isa(lk_supported_isa(i)) == LK_OK);
            for (lk_dtype dtype = 0; dtype <= LK_FLOAT64; dtype++)
                if (next.grain <= 8 || lk_item_size(dtype) > 2) check_case(&next, dtype);
        }
    }
    CHECK(cases && feof(table));
    fclose(table);
}
