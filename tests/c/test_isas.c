/* Every instruction set, compiler and architecture gives the same tokens on seeded random cases.
 *
 * The cases are built with exact arithmetic, so they are the same everywhere. DIGEST is what the
 * x86 builds give, which the Python tests hold to the reference. */
#include "check.h"
#include "contract/noise.h"
#include "narrow.h"

#define DIGEST 5299349472264691083u
enum { CASES = 1500, MOST = 9000, K = 20 };

static uint64_t state;

static uint32_t below(uint32_t limit) {
    state = lk_fold_token(state, 0, 0);
    return (uint32_t)(state >> 32) % limit;
}

#define ONE_OF(...) ((double[]){__VA_ARGS__})[below(sizeof((double[]){__VA_ARGS__}) / 8)]

/* Logits with few enough bits for any dtype. Allocated to size, for the address sanitizer. */
static lk_buffer random_buffer(int64_t width, double weight) {
    lk_dtype dtype = (lk_dtype)below(4);
    int64_t size = lk_item_size(dtype), stride = below(6) ? size : 3 * size;
    char *data = malloc((size_t)((width - 1) * stride + size));
    uint32_t levels = (uint32_t)ONE_OF(1, 3, 120, 120), banned = (uint32_t)ONE_OF(0, 0, 30, 95);
    for (int64_t t = 0; t < width; t++) {
        uint32_t level = below(below(below(levels) + 1) + 1);
        float x = t && below(100) < banned ? -INFINITY : (float)level / 8 - 4.0625f;
        put(data + t * stride, dtype, x);
    }
    return (lk_buffer){{data, 0, NULL}, stride, dtype, weight};
}

static uint64_t digest_of(uint64_t digest, const int64_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) digest = lk_fold_token(digest, (uint32_t)ids[i], 1);
    return digest;
}

/* The float32 results against the exact path, which a float64 output takes. */
static void check_values(lk_call *call) {
    static float narrow[MOST];
    static double y[MOST];
    double temperature = call->settings->temperature, best = -INFINITY, total = 0, found;
    CHECK(!lk_adjust(call, &(lk_output){{y, 0, NULL}, LK_FLOAT64}));
    CHECK(!lk_adjust(call, &(lk_output){{narrow, 0, NULL}, LK_FLOAT32}));
    for (int64_t t = 0; t < call->rows.width; t++) {
        CHECK(narrow[t] == y[t] || fabs(narrow[t] - y[t]) <= 5e-7 * fabs(y[t]));
        best = fmax(best, y[t]);
    }
    for (int64_t t = 0; t < call->rows.width; t++) total += exp((y[t] - best) / temperature);
    CHECK(!lk_logsumexp(call, &found) && fabs(found - best / temperature - log(total)) < 1e-5);
    CHECK(!lk_log_softmax(call, &(lk_output){{narrow, 0, NULL}, LK_FLOAT32}));
    for (int64_t t = 0; t < call->rows.width; t++) {
        double wanted = (y[t] - best) / temperature - log(total);
        CHECK(narrow[t] == wanted || fabs(narrow[t] - wanted) <= fmax(2e-5, -1e-5 * wanted));
    }
    CHECK(!lk_merge_probs(call, &(lk_output){{y, 0, NULL}, LK_FLOAT64}));
    CHECK(!lk_merge_probs(call, &(lk_output){{narrow, 0, NULL}, LK_FLOAT32}));
    for (int64_t t = 0; t < call->rows.width; t++)
        CHECK(narrow[t] == y[t] || fabs(narrow[t] - y[t]) <= fmax(2e-5, -1e-5 * y[t]));
}

static uint64_t run_case(uint64_t digest) {
    int64_t edge = 4 << below(11), width = below(2) ? 1 + below(MOST) : edge - 1 + below(3), ids[K];
    int64_t members = below(5) ? 1 : 2;
    lk_buffer buffers[2];
    for (int m = 0; m < members; m++)
        buffers[m] = random_buffer(width, members > 1 ? 0.25 + m / 2. : 1);
    lk_settings settings = lk_default_settings();
    settings.temperature = ONE_OF(1, 0.7, 1.9, 0.01);
    settings.top_k = (int64_t)ONE_OF(0, 0, 0, 7, 40, 700);
    settings.top_p = ONE_OF(1, 0.9501, 0.4999, 0.0203);
    settings.min_p = ONE_OF(0, 0, 0.05);
    settings.softcap = ONE_OF(0, 0, 0, 7);
    lk_call call = new_call(buffers, members, 1, width, 0, &settings);
    uint8_t *flags = malloc((size_t)width);
    for (int64_t t = 0; t < width; t++) flags[t] = t ? (uint8_t)(below(3) * 64) : 255;
    if (!below(4)) call.rows.mask = (lk_mask){LK_MASK_BYTES, {flags, 0, NULL}, width};
    if (!below(6) && width >= 4)
        call.rows.mask = (lk_mask){LK_MASK_BITS, {flags, 0, NULL}, (width + 31) / 32};
    lk_bias biases[4];
    for (int i = 0; i < 4; i++) {
        biases[i].id = below((uint32_t)width);
        biases[i].offset = ONE_OF(-2, 0.125, 11);
    }
    call.rows.biases = biases;
    call.rows.bias_count = below(2) * 4;

    for (uint32_t step = 0; step < 4; step++) {
        lk_draw draw = {state, step, 9, step == 3, 0.6180339887};
        CHECK(lk_sample(&call, &draw, ids) == LK_OK);
        digest = digest_of(digest, ids, 1);
    }
    int64_t k = width < K ? width : K;
    CHECK(lk_top_k(&call, k, ids, NULL) == LK_OK);
    digest = digest_of(digest, ids, k);
    check_values(&call);

    /* A NaN is seen wherever it is. */
    call.rows.mask.kind = LK_MASK_NONE;
    call.rows.buffer_count = 1;
    memset((char *)buffers->layout.data + below((uint32_t)width) * buffers->token_stride, 0xff,
           (size_t)lk_item_size(buffers->dtype));
    CHECK(lk_argmax(&call, ids) == LK_ROW_NAN);

    for (int m = 0; m < members; m++) free(buffers[m].layout.data);
    free(flags);
    free(call.scratch);
    return digest;
}

int main(void) {
    for (size_t i = 0; lk_supported_isa(i); i++) {
        CHECK(lk_set_isa(lk_supported_isa(i)) == LK_OK);
        uint64_t digest = state = 0;
        for (int n = 0; n < CASES; n++) digest = run_case(digest);
        printf("%s: %llu\n", lk_isa(), (unsigned long long)digest);
        CHECK(digest == DIGEST);
    }
}
