/* The C API, as a C program uses it. */
#include <string.h>

#include "check.h"
#include "contract/noise.h"

enum { WIDTH = 50257, STEPS = 8 };
static float row[WIDTH];

static void known_noise(void) {
    lk_philox_words out =
        lk_philox(0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344, 0x299f31d0a4093822);
    CHECK(out.word[0] == 0xd16cfe09 && out.word[1] == 0x94fdcceb);
    CHECK(out.word[2] == 0x5001e420 && out.word[3] == 0x24126ea1);
    CHECK(fabs(lk_exponential(&(lk_noise){42, 7, 1, 0}, 255) - 3.9991129021319476) < 1e-14);
    CHECK(lk_fold_prompt(42, (uint32_t[]){1, 15043, 0, 151935}, 4) == 15110151638006495250u);
}

/* With the words all zeros or all ones, the noise is finite and a gap of 50 is never closed. */
static void extreme_noise(void) {
    double least = INFINITY, most = 0;
    for (uint32_t ones = 0; ones < 16; ones++) {
        double e =
            lk_exponential_from(-(ones & 1), -(ones >> 1 & 1), -(ones >> 2 & 1), ones & 8 ? 63 : 0);
        least = fmin(least, e);
        most = fmax(most, e);
    }
    CHECK(-log(least) < 41 && -log(most) > -3.2 && log(most / least) < LK_NOISE_REACH);
}

static void expect_draws(lk_settings settings, const int64_t wanted[STEPS]) {
    lk_buffer buffer = lk_float_buffer(row, 0);
    lk_call call = new_call(&buffer, 1, STEPS, WIDTH, 0, &settings);
    lk_draw draws[STEPS];
    int64_t tokens[STEPS];
    for (uint32_t step = 0; step < STEPS; step++)
        draws[step] = (lk_draw){.seed = 1234, .step = step, .sequence = 3};
    CHECK(lk_sample(&call, draws, tokens) == LK_OK);
    CHECK(memcmp(tokens, wanted, sizeof tokens) == 0);
    free(call.scratch);
}

static void known_draws(void) {
    lk_settings settings = lk_default_settings();
    expect_draws(settings, (int64_t[]){39404, 12214, 26610, 16942, 1774, 22232, 13625, 42919});
    settings.top_p = 0.6;
    expect_draws(settings, (int64_t[]){39404, 11996, 26610, 16942, 1774, 16296, 13625, 42919});
    settings.top_p = 0.8;
    settings.softcap = 2;
    expect_draws(settings, (int64_t[]){39404, 12214, 25042, 47464, 34275, 30740, 7573, 5152});
    settings = lk_default_settings();
    settings.temperature = 0.7;
    settings.top_k = 40;
    settings.top_p = 0.9;
    settings.min_p = 0.05;
    expect_draws(settings, (int64_t[]){23972, 32044, 33053, 34062, 1774, 4801, 12873, 34062});
}

/* A shard gives what the whole row gives when all else is masked. */
static void shards(void) {
    static uint8_t inside[WIDTH];
    static float whole_out[WIDTH], shard_out[WIDTH];
    const int64_t spans[][2] = {{0, 100}, {64, 64}, {70, 3}, {1001, 20000}, {WIDTH - 999, 999}};
    lk_settings settings = lk_default_settings();
    settings.top_p = 0.9;
    for (size_t i = 0; i < sizeof spans / sizeof *spans; i++) {
        int64_t first = spans[i][0], width = spans[i][1], a, b;
        memset(inside, 0, WIDTH);
        memset(inside + first, 1, (size_t)width);
        lk_buffer all = lk_float_buffer(row, 0), part = lk_float_buffer(row + first, 0);
        lk_call whole = new_call(&all, 1, 1, WIDTH, 0, &settings);
        lk_call shard = new_call(&part, 1, 1, width, first, &settings);
        whole.rows.mask = (lk_mask){LK_MASK_BYTES, {inside, 0, NULL}, WIDTH};
        shard.rows.full_width = WIDTH;
        lk_bias biases[] = {{71, 9}, {5000, 12}, {71, -1}};
        whole.rows.biases = shard.rows.biases = biases;
        whole.rows.bias_count = shard.rows.bias_count = 3;
        for (uint32_t step = 0; step < 20; step++) {
            settings.top_k = step % 2 * 30;
            lk_draw draw = {.seed = 5, .step = step};
            CHECK(!lk_sample(&whole, &draw, &a) && !lk_sample(&shard, &draw, &b) && a == b);
        }
        CHECK(!lk_log_softmax(&whole, &(lk_output){{whole_out, 0, NULL}, LK_FLOAT32}));
        CHECK(!lk_log_softmax(&shard, &(lk_output){{shard_out, 0, NULL}, LK_FLOAT32}));
        for (int64_t t = 0; t < width; t++)
            CHECK(fabsf(whole_out[first + t] - shard_out[t]) < 1e-5f);
        free(whole.scratch);
        free(shard.scratch);
    }
}

/* Three shards' best tokens, combined, give the whole row's draw and log-sum-exp. */
static void combined_shards(void) {
    enum { K = 30, SHARDS = 3 };
    struct {
        lk_shard_summary summary;
        lk_shard_token list[K];
    } each[SHARDS], all;
    const int64_t edges[] = {0, 7, 20001, WIDTH};
    lk_settings settings = lk_default_settings();
    settings.top_k = K;
    settings.top_p = 0.9;
    lk_shard_table parts[SHARDS];
    for (int i = 0; i < SHARDS; i++) {
        lk_buffer part = lk_float_buffer(row + edges[i], 0);
        lk_call call = new_call(&part, 1, 1, edges[i + 1] - edges[i], edges[i], &settings);
        lk_shard_query query = {.size = sizeof query, .k = K, .weigh = 1};
        CHECK(!lk_summarise(&call, &query, (double *)&each[i]));
        parts[i] = (lk_shard_table){(double *)&each[i], K};
        query.k = -1;
        CHECK(lk_summarise(&call, &query, (double *)&all) == LK_BAD_ARGUMENT);
        free(call.scratch);
    }
    CHECK(!lk_combine(parts, SHARDS, 1, K, (double *)&all) && all.summary.fault == INFINITY);
    int64_t ids[K], token, column;
    for (int i = 0; i < K; i++) ids[i] = (int64_t)all.list[i].id;
    lk_buffer dense = lk_float_buffer(row, 0);
    lk_buffer listed = {{&all.list[0].y, 0, NULL}, sizeof *all.list, LK_FLOAT64, 1};
    lk_call whole = new_call(&dense, 1, 1, WIDTH, 0, &settings);
    lk_call finalists = new_call(&listed, 1, 1, K, 0, &settings);
    double total;
    CHECK(!lk_logsumexp(&whole, &total));
    CHECK(fabs(all.summary.best + log(all.summary.mass) - total) < 2e-5);
    for (uint32_t step = 0; step < 20; step++) {
        lk_draw draw = {.seed = 5, .step = step};
        CHECK(!lk_sample(&whole, &draw, &token));
        CHECK(!lk_sample_listed(&finalists, ids, &draw, &column) && ids[column] == token);
    }
    free(whole.scratch);
    free(finalists.scratch);
}

static void refusals(void) {
    const float logits[] = {0, 9, 0, 1, NAN, 2, -INFINITY, -INFINITY, -INFINITY};
    lk_buffer buffer = lk_float_buffer(logits, 3);
    lk_settings settings = lk_default_settings();
    lk_call good = new_call(&buffer, 1, 3, 3, 0, &settings), call = good;
    int64_t tokens[3];
    CHECK(lk_argmax(&call, tokens) == LK_ROW_NAN && call.error_row == 1);
    CHECK(strstr(call.error, "token 1 is NaN"));
    CHECK(tokens[0] == 1 && tokens[1] == -1 && tokens[2] == -1);
    CHECK(lk_argmax(NULL, tokens) == LK_BAD_ARGUMENT);
#define REFUSES(change, words)                                                                     \
    call = good;                                                                                   \
    change;                                                                                        \
    CHECK(lk_argmax(&call, tokens) == LK_BAD_ARGUMENT && strstr(call.error, words))
    REFUSES(call.scratch_size = 100, "scratch");
    REFUSES(call.scratch = NULL, "scratch");
    REFUSES(call.rows.size = 8, "rows.size");
    REFUSES(call.rows.width = 0, "tokens a row");
    REFUSES(call.rows.width = INT64_MAX, "tokens a row");
    REFUSES(call.rows.buffers = NULL, "buffers");
    REFUSES(call.rows.bias_count = 1, "biases");
    REFUSES(call.rows.mask.kind = LK_MASK_BITS, "bitmask");
    REFUSES(call.settings_count = 2, "settings");
    REFUSES(settings.top_p = NAN, "top_p must be in [0, 1]");
    CHECK(lk_set_isa("mmx") == LK_BAD_ARGUMENT && lk_set_num_threads(-1) == LK_BAD_ARGUMENT);
    free(good.scratch);
}

static void threads(void) {
    enum { ROWS = 64 };
    lk_buffer buffer = lk_float_buffer(row, 100);
    lk_settings settings = lk_default_settings();
    double values[2][ROWS];
    for (int run = 0; run < 2; run++) {
        CHECK(lk_set_num_threads(run ? 3 : 1) == LK_OK);
        lk_call call = new_call(&buffer, 1, ROWS, 40000, 0, &settings);
        CHECK(lk_logsumexp(&call, values[run]) == LK_OK);
        free(call.scratch);
    }
    CHECK(memcmp(values[0], values[1], sizeof values[0]) == 0);
}

static int64_t next_token(lk_sampler *sampler, int64_t shift) {
    lk_buffer buffer = lk_float_buffer(row + shift, 0);
    lk_call call = new_call(&buffer, 1, 1, 3000, 0, NULL);
    int64_t token, ids[2];
    lk_report report = {.k = 2, .ids = ids};
    call.samplers = &sampler;
    CHECK(lk_sampler_sample(&call, NULL, &token, &report) == LK_OK);
    CHECK(report.rank > 2 || ids[report.rank - 1] == token);
    free(call.scratch);
    return token;
}

/* Every stage at once. A copy that is rewound must repeat the text, whose digest is the same on
 * every machine. */
static uint64_t sampler_text(int64_t mirostat, int64_t dry_window, int late) {
    enum { LENGTH = 300 };
    const uint32_t prompt[] = {765, 521, 765, 521, 33};
    const lk_stage order[] = {LK_STAGE_xtc,   LK_STAGE_top_n_sigma, LK_STAGE_eta_cutoff,
                              LK_STAGE_top_p, LK_STAGE_typical_p,   LK_STAGE_temperature,
                              LK_STAGE_top_h, LK_STAGE_dry,         LK_STAGE_penalties};
    lk_sampler_config config = lk_default_sampler_config();
    config.settings.top_p = 0.9901;
    config.frequency_penalty = 0.01;
    config.penalty_window = 50;
    config.dry_multiplier = 0.3;
    config.dry_allowed_length = 1;
    config.dry_window = dry_window;
    config.no_repeat_ngram_size = 4;
    config.top_n_sigma = 0.7;
    config.typical_p = 0.9501;
    config.eta_cutoff = 1e-4;
    config.top_h = 0.4;
    config.xtc_probability = 0.3;
    config.xtc_threshold = 0.005;
    config.dynatemp_range = 0.5;
    config.min_keep = 3;
    config.mirostat = mirostat;
    config.adaptive_target = mirostat ? -1 : 0.2;
    config.order = order;
    config.order_count = late ? 9 : 7;
    config.banned_sequences = (lk_phrases){&(lk_ids){prompt + 1, 2}, 1};
    config.dry_breakers = (lk_phrases){(lk_ids[]){{prompt + 4, 1}, {prompt, 2}}, 2};
    char error[LK_ERROR_SIZE];
    lk_sampler *sampler;
    CHECK(lk_sampler_new(&config, &sampler, error) == LK_OK);
    CHECK(lk_sampler_reset(sampler, 7, (lk_ids){prompt, 5}) == LK_OK);
    for (int step = 0; step < LENGTH; step++) next_token(sampler, step % 3);

    lk_sampler *copy = lk_sampler_copy(sampler);
    lk_ids text = lk_sampler_history(sampler).tokens;
    CHECK(lk_sampler_rewind(copy, LENGTH + 1) == LK_BAD_ARGUMENT);
    CHECK(lk_sampler_rewind(copy, LENGTH - 10) == LK_OK);
    for (int step = 10; step < LENGTH; step++) CHECK(next_token(copy, step % 3) == text.ids[step]);
    uint64_t digest = lk_fold_prompt(0, text.ids, text.count);
    lk_sampler_free(sampler);
    lk_sampler_free(copy);

    config.min_tokens = 1;
    CHECK(lk_sampler_new(&config, &sampler, error) == LK_BAD_ARGUMENT &&
          strstr(error, "end_tokens"));
    return digest;
}

static void samplers(void) {
    uint64_t digest = sampler_text(0, -1, 0) ^ sampler_text(1, 40, 1) ^ sampler_text(2, 600, 0);
    printf("samplers: %llu\n", (unsigned long long)digest);
    CHECK(digest == 18433706364955661876u);
}

static lk_sampler *penalising(void) {
    lk_sampler_config config = lk_default_sampler_config();
    config.settings.top_p = 0.9;
    config.repetition_penalty = 1.5;
    char error[LK_ERROR_SIZE];
    lk_sampler *sampler;
    CHECK(lk_sampler_new(&config, &sampler, error) == LK_OK);
    CHECK(lk_sampler_reset(sampler, 3, (lk_ids){(uint32_t[]){765}, 1}) == LK_OK);
    return sampler;
}

static void drafts(void) {
    lk_sampler *sampler = penalising();
    int64_t plain[3], tokens[3];
    for (int i = 0; i < 3; i++) CHECK(!lk_sampler_next(sampler, row + 1000 * i, 1000, &plain[i]));
    lk_buffer buffer = lk_float_buffer(row, 1000);
    lk_call call = new_call(&buffer, 1, 3, 1000, 0, NULL);
    call.samplers = (lk_sampler *[]){sampler, sampler, sampler};
    int64_t drafted[] = {plain[0], plain[1]};
    lk_drafts draft = {.size = sizeof draft, .length = 2, .tokens = drafted};
    CHECK(!lk_sampler_rewind(sampler, 3) && !lk_verify(&call, &draft, tokens));
    CHECK(memcmp(tokens, plain, sizeof plain) == 0);

    drafted[1] = 0; /* the worst token of its row, which top-p cuts */
    for (int t = 0; t < 1000; t++)
        drafted[1] = row[1000 + t] < row[1000 + drafted[1]] ? t : drafted[1];
    draft.by_ratio = 1;
    draft.logits = &buffer;
    CHECK(!lk_sampler_rewind(sampler, 3) && !lk_verify(&call, &draft, tokens));
    CHECK(tokens[0] == plain[0] && tokens[1] >= 0 && tokens[1] != drafted[1] && tokens[2] == -1);
    free(call.scratch);
    lk_sampler_free(sampler);
}

/* Room is made for one token a sampler, so a second row would write past its history. */
static void one_sampler_twice(void) {
    enum { ROWS = 200 };
    lk_sampler *pair[] = {penalising(), penalising()}, *by_row[ROWS];
    for (int i = 0; i < ROWS; i++) by_row[i] = pair[i / 2 % 2];
    lk_buffer buffer = lk_float_buffer(row, 0);
    lk_call call = new_call(&buffer, 1, ROWS, 1000, 0, NULL);
    call.samplers = by_row;
    int64_t tokens[ROWS];
    CHECK(lk_sampler_sample(&call, NULL, tokens, NULL) == LK_BAD_ARGUMENT && call.error_row == 1);
    lk_drafts draft = {.size = sizeof draft, .length = 1, .tokens = (int64_t[ROWS / 2]){0}};
    CHECK(lk_verify(&call, &draft, tokens) == LK_BAD_ARGUMENT && call.error_row == 4);
    CHECK(strstr(call.error, "row 0") && !lk_sampler_history(pair[0]).tokens.count);
    free(call.scratch);
    for (int i = 0; i < 2; i++) lk_sampler_free(pair[i]);
}

/* DRY's window is looked through for each buffer, in scratch that must not hold the sums. */
static void mixture_with_dry(void) {
    lk_sampler_config config = lk_default_sampler_config();
    config.dry_multiplier = 1;
    config.dry_window = 16;
    lk_buffer halves[] = {lk_float_buffer(row, 0), lk_float_buffer(row, 0)};
    halves[0].weight = halves[1].weight = 0.5;
    lk_call call = new_call(halves, 2, 1, 8, 0, NULL);
    lk_sampler *sampler;
    CHECK(!lk_sampler_new(&config, &sampler, call.error));
    CHECK(!lk_sampler_reset(sampler, 0, (lk_ids){(uint32_t[]){1, 2, 3, 1, 2}, 5}));
    call.samplers = &sampler;
    double mixed[8], alone[8];
    CHECK(!lk_merge_probs(&call, &(lk_output){{mixed, 0, NULL}, LK_FLOAT64}));
    CHECK(!lk_log_softmax(&call, &(lk_output){{alone, 0, NULL}, LK_FLOAT64}));
    for (int t = 0; t < 8; t++) CHECK(fabs(mixed[t] - alone[t]) < 2e-5);
    free(call.scratch);
    lk_sampler_free(sampler);
}

static void beams(void) {
    lk_sampler *sampler = penalising();
    lk_buffer buffer = lk_float_buffer(row, 0);
    lk_call call = new_call(&buffer, 1, 2, 1000, 0, NULL);
    call.samplers = (lk_sampler *[]){sampler, sampler};
    lk_extension best[2 * 2];
    CHECK(lk_beam_step(&call, (double[]){-1, -0.99}, 2, best) == LK_OK);
    /* 765 is the best token, but was seen. */
    CHECK(best[0].beam == 1 && best[1].beam == 0 && best[0].token == best[1].token);
    CHECK(row[best[0].token] == row[765] - 1 / 64.f && best[0].score == best[0].logprob - 0.99);
    free(call.scratch);
    lk_sampler_free(sampler);
}

int main(void) {
    for (int t = 0; t < WIDTH; t++) row[t] = (float)(t * 7919 % 1009) / 64 - 8;
    known_noise();
    extreme_noise();
    for (size_t i = 0; lk_supported_isa(i); i++) {
        CHECK(lk_set_isa(lk_supported_isa(i)) == LK_OK);
        known_draws();
        shards();
        combined_shards();
        refusals();
        threads();
        samplers();
        drafts();
        one_sampler_twice();
        mixture_with_dry();
        beams();
        printf("%s: passed\n", lk_isa());
    }
}
