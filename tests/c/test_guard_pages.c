/* No kernel touches a byte outside its arrays: each ends at a page that faults, and then starts
 * after one. Unlike a sanitizer, this sees masked loads and gathers, and runs under qemu. */
#define _DEFAULT_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "narrow.h"

enum { ROOMS = 48, ROOM_SIZE = 1 << 20, ROWS = 2 };
enum { PLAIN, BYTE_MASK, BIT_MASK, BIASED, STRIDED, REVERSED, MERGED, CAPPED, SHARD, VARIANTS };

static char *rooms[ROOMS];
static int rooms_used, at_end;

static void *fenced(int64_t size) {
    CHECK(rooms_used < ROOMS && size <= ROOM_SIZE);
    return rooms[rooms_used++] + (at_end ? ROOM_SIZE - size : 0);
}

#define FENCED(type, count) ((type *)fenced((count) * (int64_t)sizeof(type)))

static lk_buffer fenced_buffer(lk_dtype dtype, int64_t width, int64_t spacing, double weight) {
    int64_t size = lk_item_size(dtype), step = size * spacing;
    int64_t span = (width - 1) * llabs(step) + size;
    char *first = (char *)fenced(ROWS * span) + (step < 0 ? span - size : 0);
    /* The first and last tokens are the best, so that their blocks are opened. */
    for (int64_t row = 0; row < ROWS; row++)
        for (int64_t t = 0; t < width; t++)
            put(first + row * span + t * step, dtype,
                t % (width > 1 ? width - 1 : 1) ? (double)(t * 37 % 61) / 8 : 8);
    return (lk_buffer){{first, span, NULL}, step, dtype, weight};
}

static lk_mask fenced_mask(lk_mask_kind kind, int64_t width) {
    int64_t length = kind == LK_MASK_BITS ? (width + 31) / 32 : width;
    int64_t size = kind == LK_MASK_BITS ? 4 * length : length;
    uint8_t *flags = fenced(ROWS * size);
    for (int64_t i = 0; i < ROWS * size; i++) flags[i] = i % size % 3 == 1 ? 0 : 0xdb;
    return (lk_mask){kind, {flags, size, NULL}, length};
}

static void whole_rows(lk_call *call, lk_dtype dtype) {
    int64_t size = call->rows.width * lk_item_size(dtype);
    lk_output out = {{fenced(ROWS * size), size, NULL}, dtype};
    CHECK(!lk_adjust(call, &out) && !lk_filter_logits(call, &out));
    CHECK(!lk_log_softmax(call, &out) && !lk_merge_probs(call, &out));
}

static void lists(lk_call *call, int64_t k, const int64_t *targets, const lk_draw *draws) {
    int64_t *ids = FENCED(int64_t, ROWS *k);
    double *values = FENCED(double, ROWS *k);
    CHECK(!lk_top_k(call, k, ids, values) && !lk_top_logprobs(call, k, ids, values));
    lk_report reports[] = {{0, 0, k, ids, values}, {0, 0, k, ids + k, values + k}};
    CHECK(!lk_report_tokens(call, targets, reports));
    CHECK(!lk_beam_step(call, (double[ROWS]){0}, k, FENCED(lk_extension, ROWS * k)));

    int64_t size = ROWS * (int64_t)(sizeof(lk_shard_summary) + (size_t)k * sizeof(lk_shard_token));
    double *table = fenced(size);
    lk_shard_query query = {
        .size = sizeof query, .k = k, .weigh = 1, .targets = targets, .ignore_index = -1};
    CHECK(!lk_summarise(call, &query, table));
    query.draws = draws;
    CHECK(!lk_summarise(call, &query, table));
    CHECK(!lk_combine(&(lk_shard_table){table, k}, 1, ROWS, k, fenced(size)));
}

static void samplers(lk_call *call, const int64_t *targets, int64_t *tokens) {
    lk_sampler_config config = lk_default_sampler_config();
    config.settings = *call->settings;
    config.repetition_penalty = 1.1;
    config.top_n_sigma = 3;
    config.typical_p = 0.95;
    lk_sampler *pair[ROWS];
    CHECK(!lk_sampler_new(&config, &pair[0], call->error));
    CHECK(!lk_sampler_accept(pair[0], (uint32_t)targets[0], NULL));
    pair[1] = lk_sampler_copy(pair[0]);
    call->samplers = pair;
    CHECK(!lk_sampler_count_leaders(call, tokens) && !lk_sampler_sample(call, NULL, tokens, NULL));
    lk_sampler_free(pair[1]);
    pair[1] = pair[0];
    lk_buffer proposal = call->rows.buffers[0];
    /* The one draft row is whichever touches the guard. */
    proposal.layout.data = (char *)proposal.layout.data + at_end * proposal.layout.stride;
    lk_drafts drafts = {sizeof drafts, 1, targets + 1, 1, &proposal};
    CHECK(call->rows.first_id || !lk_verify(call, &drafts, tokens));
    lk_sampler_free(pair[0]);
}

static void every_kernel(lk_dtype dtype, int64_t width, int variant) {
    rooms_used = 0;
    int64_t spacing = variant == STRIDED ? 3 : variant == REVERSED ? -1 : 1;
    int64_t first = variant == SHARD ? 37 : 0, last = first + width - 1;
    lk_buffer buffers[] = {fenced_buffer(dtype, width, spacing, 1),
                           fenced_buffer(dtype, width, 1, 0.5)};
    lk_call call = lk_call_on(buffers, ROWS, width);
    call.rows.buffer_count = variant == MERGED ? 2 : 1;
    call.rows.first_id = first;
    if (variant == BYTE_MASK) call.rows.mask = fenced_mask(LK_MASK_BYTES, width);
    if (variant == BIT_MASK) call.rows.mask = fenced_mask(LK_MASK_BITS, width);
    lk_bias *biases = FENCED(lk_bias, 2);
    call.rows.biases = memcpy(biases, (lk_bias[]){{first, 1}, {last, 2}}, 2 * sizeof *biases);
    call.rows.bias_count = variant == BIASED ? 2 : 0;
    call.scratch = fenced((int64_t)(call.scratch_size = lk_scratch_size(&call.rows)));
    lk_settings settings = lk_default_settings();
    settings.softcap = variant == CAPPED ? 30 : 0;
    call.settings = &settings;

    int64_t *targets = FENCED(int64_t, ROWS), *tokens = FENCED(int64_t, ROWS);
    targets[0] = first;
    targets[1] = last;
    double *values = FENCED(double, ROWS);
    CHECK(!lk_logsumexp(&call, values) && !lk_entropy(&call, values));
    CHECK(!lk_nll(&call, targets, -1, values));
    CHECK(!lk_argmax(&call, tokens) && (variant == BIASED || tokens[1] == first));
    lk_draw *draws = FENCED(lk_draw, ROWS);
    draws[0] = draws[1] = (lk_draw){.seed = (uint64_t)width};
    int64_t *ids = FENCED(int64_t, ROWS *width);
    for (int64_t i = 0; i < ROWS * width; i++) ids[i] = i;
    for (int cut = 0; cut < 4; cut++) {
        settings.top_k = cut == 1 ? 5 : 0;
        settings.min_p = cut == 2 ? 0.05 : 0;
        settings.top_p = cut == 3 ? 0.9 : 1;
        CHECK(!lk_sample(&call, draws, tokens));
        CHECK(first || !lk_sample_listed(&call, ids, draws, tokens));
        CHECK(!lk_sample(&call, (lk_draw[ROWS]){{.use_uniform = 1, .uniform = 0.99}}, tokens));
        whole_rows(&call, LK_FLOAT32);
        whole_rows(&call, LK_FLOAT64);
    }
    lists(&call, width < 3 ? 1 : 3, targets, draws);
    lists(&call, width, targets, draws);
    samplers(&call, targets, tokens);
}

static void every_layout(int64_t width) {
    for (lk_dtype dtype = 0; dtype <= LK_FLOAT64; dtype++)
        for (int variant = 0; variant < VARIANTS; variant++)
            for (at_end = 0; at_end < 2; at_end++) every_kernel(dtype, width, variant);
}

int main(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (int i = 0; i < ROOMS; i++) {
        char *pages = mmap(NULL, ROOM_SIZE + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
        CHECK(pages != MAP_FAILED);
        CHECK(!mprotect(rooms[i] = pages + page, ROOM_SIZE, PROT_READ | PROT_WRITE));
    }
    /* Every remainder of the widest vector, and both sides of a block and of a run of blocks. */
    const int64_t wider[] = {31, 32, 33, 47, 63, 64, 65, 127, 128, 129, 255, 257, 1023, 1025};
    for (size_t i = 0; lk_supported_isa(i); i++) {
        CHECK(lk_set_isa(lk_supported_isa(i)) == LK_OK);
        for (int64_t width = 1; width <= 17; width++) every_layout(width);
        for (size_t j = 0; j < sizeof wider / sizeof *wider; j++) every_layout(wider[j]);
        printf("%s: passed\n", lk_isa());
    }
}
