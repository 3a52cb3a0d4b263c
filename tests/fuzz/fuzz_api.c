/* libFuzzer on the C API. Each input is a call and a few kernels, run on every instruction set. */
#include "arguments.h"
#include "contract/layout.h"

enum { UNWRITTEN = 0x5a };
#define OUTPUT(type, count) ((type *)output((count) * (int64_t)sizeof(type)))

static lk_call call;
static lk_rows rows; /* as they were before `spoil` */
static bool spoiled;
static lk_sampler_config config;
static uint64_t seed;
static uint64_t digest; /* of all that instruction sets must agree on */

static const uint8_t *last_output;
static int64_t last_output_size;

static void *output(int64_t size) {
    return (void *)(last_output = filled(last_output_size = size, UNWRITTEN));
}

static void note(int64_t value) {
    digest = lk_fold_prompt(digest, &(uint32_t){(uint32_t)value}, 1);
}

/* Holds a status to the header's promises. Returns whether the outputs were written. */
static bool ran(lk_status status) {
    note(status);
    note(call.error_row);
    CHECK(status != LK_NO_MEMORY && (!spoiled || status == LK_BAD_ARGUMENT));
    CHECK(memchr(call.error, 0, LK_ERROR_SIZE) && (status == LK_OK) == !call.error[0]);
    if (status != LK_BAD_ARGUMENT) {
        CHECK(status == LK_OK ? call.error_row == -1
                              : call.error_row >= 0 && call.error_row < rows.count);
        return true;
    }
    for (int64_t i = 0; i < last_output_size; i++) CHECK(last_output[i] == UNWRITTEN);
    return false;
}

/* Nothing writes to the rows, but a penalty that overflows after a cut has that status too. */
static void check_steady(lk_status status) {
    CHECK(status != LK_ROW_CHANGED || (call.samplers && config.order));
}

static bool ran_on_steady_rows(lk_status status) {
    check_steady(status);
    return ran(status);
}

/* A row is marked if it is the one blamed, and is not if it comes before that one. */
static bool is_refused(int64_t row, bool marked) {
    if (call.error_row < 0 || row <= call.error_row) CHECK(marked == (row == call.error_row));
    return marked;
}

static const lk_settings *settings_of(int64_t row) {
    return call.samplers ? &config.settings : &call.settings[call.settings_count > 1 ? row : 0];
}

static bool allows(const lk_mask *mask, int64_t row, int64_t id) {
    if (mask->kind == LK_MASK_NONE) return true;
    const uint8_t *flags = (const uint8_t *)lk_row_start(&mask->layout, row);
    if (mask->kind == LK_MASK_BYTES) return id < mask->length && flags[id];
    return id / 32 < mask->length && flags[id / 8] >> id % 8 & 1;
}

static void check_unbanned(const lk_bias *biases, int64_t first, int64_t end, int64_t id) {
    for (int64_t i = first; i < end; i++) CHECK(biases[i].id != id || biases[i].offset > -INFINITY);
}

/* From the arguments alone: the token is in range, allowed, and has a logit that may win. */
static void check_token(int64_t row, int64_t id) {
    note(id);
    const lk_settings *settings = settings_of(row);
    CHECK(id >= rows.first_id && id < rows.first_id + rows.width);
    CHECK((!rows.vocab_size || id < rows.vocab_size) &&
          (!settings->vocab_size || id < settings->vocab_size));
    CHECK(allows(&rows.mask, row, id));
    const int64_t *starts = rows.bias_starts;
    check_unbanned(rows.biases, starts ? starts[row] : 0,
                   starts ? starts[row + 1] : rows.bias_count, id);
    if (call.samplers && !call.adjusted) {
        CHECK(allows(&config.mask, 0, id));
        check_unbanned(config.biases, 0, (int64_t)config.bias_count, id);
    }
    for (const lk_buffer *b = rows.buffers; b < rows.buffers + rows.buffer_count; b++) {
        double x = lk_widen(b->dtype,
                            lk_row_start(&b->layout, row) + (id - rows.first_id) * b->token_stride);
        CHECK(b->weight == 0 || isfinite(x) || (x > 0 && settings->softcap > 0));
    }
}

typedef lk_status row_writer(lk_call *, const lk_output *);

/* The rows in float64, or NULL if the call is refused. */
static double *written_by(row_writer *kernel) {
    double *y = OUTPUT(double, rows.count *rows.width);
    return ran_on_steady_rows(kernel(&call, &(lk_output){{y, rows.width * 8, NULL}, LK_FLOAT64}))
               ? y
               : NULL;
}

static double value_of(const double *y, int64_t row, int64_t id) {
    return y[row * rows.width + id - rows.first_id];
}

static int64_t *any_targets(void) {
    int64_t *targets = NEW(int64_t, rows.count);
    for (int64_t row = 0; row < rows.count; row++)
        targets[row] = rarely() ? any_integer(1) : rows.first_id + below(rows.width);
    return targets;
}

/* Returns room for a list, which is none if the kernel must refuse this k. */
static int64_t any_k(int64_t *k) {
    *k = any_integer(sometimes() || rows.width < 8 ? rows.width + 1 : 8);
    return *k >= 0 && *k <= rows.width ? *k : 0;
}

static void sample(void) {
    const double *kept = written_by(lk_filter_logits);
    int64_t *tokens = OUTPUT(int64_t, rows.count);
    if (!ran_on_steady_rows(lk_sample(&call, any_draws(rows.count), tokens))) return;
    for (int64_t row = 0; row < rows.count; row++) {
        if (is_refused(row, tokens[row] == -1)) continue;
        check_token(row, tokens[row]);
        CHECK(isfinite(value_of(kept, row, tokens[row])));
    }
}

static void argmax(void) {
    const double *y = written_by(lk_adjust);
    int64_t *tokens = OUTPUT(int64_t, rows.count);
    if (!ran_on_steady_rows(lk_argmax(&call, tokens))) return;
    for (int64_t row = 0; row < rows.count; row++) {
        if (is_refused(row, tokens[row] == -1)) continue;
        check_token(row, tokens[row]);
        double best = value_of(y, row, tokens[row]);
        /* Rows are written with the vector tanh, which is within 1e-15 of the one that ranks. */
        if (settings_of(row)->softcap > 0) best += 2e-15 * fabs(best);
        for (int64_t i = 0; i < rows.width; i++) CHECK(y[row * rows.width + i] <= best);
    }
}

static void check_list(int64_t row, const int64_t *ids, const double *values, int64_t k) {
    for (int64_t i = 0; i < k && ids[i] != -1; i++) {
        check_token(row, ids[i]);
        CHECK(!isnan(values[i]) && (!i || (values[i] <= values[i - 1] && ids[i] != ids[i - 1])));
    }
}

static void top(void) {
    int64_t k, room = any_k(&k);
    double *values = OUTPUT(double, rows.count *room);
    int64_t *ids = OUTPUT(int64_t, rows.count *room);
    if (!ran_on_steady_rows((below(2) ? lk_top_k : lk_top_logprobs)(&call, k, ids, values))) return;
    for (int64_t row = 0; k && row < rows.count; row++)
        if (!is_refused(row, ids[row * k] == -1))
            check_list(row, ids + row * k, values + row * k, k);
}

static void write_rows(void) {
    row_writer *kernel =
        ONE_OF(row_writer *, lk_adjust, lk_filter_logits, lk_log_softmax, lk_merge_probs);
    float *out = OUTPUT(float, rows.count *rows.width);
    lk_output given = {{rarely() ? NULL : out, rows.width * 4, NULL},
                       rarely() ? LK_FLOAT16 : LK_FLOAT32};
    if (!ran_on_steady_rows(kernel(&call, &given)) || !given.layout.data) return;
    for (int64_t i = 0; i < rows.count * rows.width; i++) is_refused(i / rows.width, isnan(out[i]));
    const double *wide = written_by(kernel);
    for (int64_t i = 0; i < rows.count * rows.width; i++) {
        CHECK(isnan(wide[i]) == isnan(out[i]) && (wide[i] != -INFINITY || out[i] == -INFINITY));
        if (kernel == lk_log_softmax) CHECK(!(wide[i] > 0) && !(out[i] > 2e-5));
    }
}

static void reduce(void) {
    double *values = OUTPUT(double, rows.count);
    int64_t kernel = below(3);
    if (!ran_on_steady_rows(kernel == 2 ? lk_nll(&call, any_targets(), -1, values)
                                        : (kernel ? lk_entropy : lk_logsumexp)(&call, values)))
        return;
    for (int64_t row = 0; row < rows.count; row++)
        if (!is_refused(row, isnan(values[row])) && kernel)
            CHECK(values[row] > -2e-5 &&
                  (kernel == 2 || values[row] < log((double)rows.width) + 1e-3));
}

static lk_report *any_reports(void) {
    lk_report *reports = NEW(lk_report, rows.count);
    for (lk_report *report = reports; report < reports + rows.count; report++) {
        int64_t room = any_k(&report->k);
        report->ids = OUTPUT(int64_t, room);
        report->values = OUTPUT(double, room);
    }
    return reports;
}

static void check_report(int64_t row, const lk_report *report) {
    if (report->k == -1 || is_refused(row, isnan(report->logprob))) return;
    note(report->rank);
    CHECK(report->logprob < 2e-5 && report->rank && report->rank <= rows.width);
    check_list(row, report->ids, report->values, report->k);
}

static void report_tokens(void) {
    last_output_size = 0;
    lk_report *reports = any_reports();
    if (!ran_on_steady_rows(lk_report_tokens(&call, any_targets(), reports))) return;
    for (int64_t row = 0; row < rows.count; row++) check_report(row, &reports[row]);
}

static void beam_step(void) {
    double *scores = NEW(double, rows.count);
    for (int64_t row = 0; row < rows.count; row++) scores[row] = any_finite();
    int64_t k = rarely() ? ONE_OF(int64_t, 0, -1, INT64_MAX) : 1 + below(20),
            room = k > 0 && k <= 20 ? k : 0;
    lk_extension *found = OUTPUT(lk_extension, rows.count * room);
    if (!ran_on_steady_rows(lk_beam_step(&call, scores, k, found))) return;
    /* Scores are rounded, so instruction sets need not agree on their order. */
    uint64_t agreed = digest;
    for (int64_t i = 0; i < rows.count * k; i++) {
        CHECK(!isnan(found[i].score) && (!i || found[i].score <= found[i - 1].score));
        CHECK(found[i].beam >= -1 && found[i].beam < rows.count);
        if (found[i].beam >= 0) check_token(found[i].beam, found[i].token);
    }
    digest = agreed;
}

static void shards(void) {
    lk_shard_query query = {.size = sizeof query, .k = below(10), .ignore_index = -1};
    query.weigh = (int32_t)below(2);
    query.exactly = sometimes();
    if (sometimes()) query.targets = any_targets();
    if (below(2)) query.draws = any_draws(rows.count);
    if (sometimes()) {
        lk_shard_token *limits = NEW(lk_shard_token, rows.count);
        for (int64_t row = 0; row < rows.count; row++) {
            limits[row].id =
                rarely() ? any_real() : (double)any_integer(rows.first_id + rows.width + 70);
            limits[row].x = limits[row].y = below(2) ? any_real() : (double)below(16) - 4;
            if (rarely()) limits[row].x = any_real();
        }
        query.limits = limits;
    }
    const int64_t head = sizeof(lk_shard_summary) / 8, length = head + 3 * query.k;
    double *table = OUTPUT(double, rows.count *length);
    if (!ran_on_steady_rows(lk_summarise(&call, &query, table))) return;
    int64_t k = below(12), joint = head + 3 * k;
    double *both = OUTPUT(double, rows.count *joint);
    CHECK(!lk_combine((lk_shard_table[]){{table, query.k}, {table, query.k}}, 2, rows.count, k,
                      both));
    for (int64_t row = 0; row < rows.count; row++) {
        const lk_shard_summary *part = (void *)(table + row * length),
                               *whole = (void *)(both + row * joint);
        const lk_shard_token *list = (void *)(part + 1), *merged = (void *)(whole + 1);
        CHECK(whole->fault == part->fault && whole->best == part->best &&
              whole->mass == 2 * part->mass);
        for (int64_t i = 0; i < query.k && list[i].id >= 0; i++)
            check_token(row, (int64_t)list[i].id);
        for (int64_t i = 0; i < k; i++)
            CHECK(merged[i].id == (i / 2 < query.k ? list[i / 2].id : -1));
    }
}

/* Columns that are named by their own ids must give lk_sample's token. */
static void sample_listed(void) {
    int64_t *ids = NEW(int64_t, rows.count *rows.width), *columns = OUTPUT(int64_t, rows.count);
    for (int64_t i = 0; i < rows.count * rows.width; i++) ids[i] = i % rows.width;
    const lk_draw *draws = any_draws(rows.count);
    if (!ran_on_steady_rows(lk_sample_listed(&call, ids, draws, columns))) return;
    int64_t *tokens = OUTPUT(int64_t, rows.count);
    CHECK(ran_on_steady_rows(lk_sample(&call, draws, tokens)));
    for (int64_t row = 0; row < rows.count; row++) CHECK(columns[row] == tokens[row]);
}

static size_t length_of(int64_t row) { return lk_sampler_history(call.samplers[row]).tokens.count; }

static void sampler_sample(void) {
    lk_report *reports = sometimes() ? any_reports() : NULL;
    double *uniforms = sometimes() ? NEW(double, rows.count) : NULL;
    size_t *lengths = NEW(size_t, rows.count);
    for (int64_t row = 0; row < rows.count; row++) {
        if (uniforms) uniforms[row] = any_uniform();
        if (call.samplers) lengths[row] = length_of(row);
    }
    int64_t *tokens = OUTPUT(int64_t, rows.count);
    bool drew = ran_on_steady_rows(lk_sampler_sample(&call, uniforms, tokens, reports));
    for (int64_t row = 0; call.samplers && row < rows.count; row++) {
        bool recorded = drew && !is_refused(row, tokens[row] == -1);
        CHECK(length_of(row) == lengths[row] + recorded);
        if (!recorded) continue;
        lk_history history = lk_sampler_history(call.samplers[row]);
        CHECK(history.tokens.ids[lengths[row]] == tokens[row]);
        check_token(row, tokens[row]);
        if (reports) check_report(row, &reports[row]);
    }
}

static void share_a_sampler(void) {
    if (!call.samplers || rows.count < 2) return;
    lk_sampler *const *own = call.samplers, **shared = NEW(lk_sampler *, rows.count);
    int64_t period = 1 + below(rows.count - 1), *tokens = OUTPUT(int64_t, rows.count);
    for (int64_t row = 0; row < rows.count; row++) shared[row] = own[row % period];
    call.samplers = shared;
    CHECK(!ran(below(2) ? lk_sampler_sample(&call, NULL, tokens, NULL)
                        : lk_verify(&call, &(lk_drafts){.size = sizeof(lk_drafts)}, tokens)));
    call.samplers = own;
}

static void count_leaders(void) {
    int64_t *counts = OUTPUT(int64_t, rows.count);
    if (!ran_on_steady_rows(lk_sampler_count_leaders(&call, counts))) return;
    for (int64_t row = 0; row < rows.count; row++) {
        note(counts[row]);
        CHECK(is_refused(row, counts[row] == -1) || (counts[row] > 0 && counts[row] <= rows.width));
    }
}

/* All rows are one sequence, whose draft is partly the target's own draw. */
static void verify(void) {
    if (!call.samplers || !rows.count) return;
    lk_sampler *const *own = call.samplers, **same = NEW(lk_sampler *, rows.count);
    int64_t *drafted = NEW(int64_t, rows.count - 1), *best = NEW(int64_t, rows.count);
    lk_argmax(&call, best);
    for (int64_t row = 0; row < rows.count; row++) same[row] = own[0];
    for (int64_t i = 0; i < rows.count - 1; i++)
        drafted[i] = sometimes() ? any_integer(rows.width) : best[i];
    lk_drafts drafts = {sizeof drafts,
                        rarely() ? ONE_OF(int64_t, -1, rows.count, INT64_MAX) : rows.count - 1,
                        drafted, (int32_t)below(2), NULL};
    lk_buffer proposal = any_buffer(rows.count - 1, rows.width);
    if (below(2)) drafts.logits = &proposal;
    size_t length = length_of(0);
    int64_t *tokens = OUTPUT(int64_t, rows.count), kept = 0;
    call.samplers = same;
    lk_status status = lk_verify(&call, &drafts, tokens);
    if ((drafts.logits ? ran : ran_on_steady_rows)(status)) {
        for (; kept < rows.count && tokens[kept] != -1; kept++) {
            check_token(kept, tokens[kept]);
            CHECK(!kept || tokens[kept - 1] == drafted[kept - 1]);
        }
        for (int64_t row = kept; row < rows.count; row++) CHECK(tokens[row] == -1);
        CHECK(kept || status != LK_OK);
    }
    call.samplers = own;
    CHECK(length_of(0) == length + (size_t)kept);
}

static lk_sampler *replay_of(const lk_sampler *sampler) {
    lk_history history = lk_sampler_history(sampler);
    lk_sampler *replay;
    CHECK(!lk_sampler_new(&config, &replay, (char[LK_ERROR_SIZE]){0}));
    CHECK(!lk_sampler_reset(replay, seed, history.prompt));
    for (size_t i = 0; i < history.tokens.count; i++)
        CHECK(!lk_sampler_accept(replay, history.tokens.ids[i],
                                 history.controls ? &history.controls[i] : NULL));
    return replay;
}

/* However a history came about, a copy and a replay of it go on as it does. */
static void edit_history(void) {
    if (!call.samplers || !rows.count) return;
    lk_sampler *sampler = call.samplers[0];
    float *logits = NEW(float, rows.width);
    for (int64_t i = 0; i < rows.width; i++) logits[i] = (float)(i % 7) / 4 + (i < 4) * 6;
    int64_t token, twin_token;
    for (int64_t left = below(16); left; left--) {
        int64_t edit = below(5);
        if (edit == 0) note(lk_sampler_next(sampler, logits, rows.width, &token));
        if (edit == 1) note(lk_sampler_rewind(sampler, (size_t)any_integer(4)));
        if (edit == 2) CHECK(!lk_sampler_reserve(sampler, (size_t)below(100)));
        if (edit < 3) continue;
        uint32_t accepted = (uint32_t)any_integer(4);
        note(lk_sampler_accept(sampler, accepted, edit == 3 ? NULL : &(double){any_real()}));
    }
    lk_sampler *twins[] = {lk_sampler_copy(sampler), replay_of(sampler)};
    lk_status status = lk_sampler_next(sampler, logits, rows.width, &token);
    check_steady(status);
    CHECK(token < rows.width);
    CHECK((status == LK_OK) == (token >= 0) && (status == LK_OK) == !*lk_sampler_error(sampler));
    note(token);
    for (int i = 0; i < COUNT_OF(twins); i++) {
        CHECK(lk_sampler_next(twins[i], logits, rows.width, &twin_token) == status);
        CHECK(twin_token == token && lk_sampler_kind(twins[i]) == lk_sampler_kind(sampler));
        lk_sampler_free(twins[i]);
    }
}

/* A sampler for each row, or NULL if the settings are refused. */
static lk_sampler **any_samplers(int64_t width) {
    config = any_config(width);
    char error[LK_ERROR_SIZE] = "";
    lk_sampler *first;
    lk_status status = lk_sampler_new(&config, &first, error);
    CHECK(status == LK_OK || (status == LK_BAD_ARGUMENT && *error));
    if (status != LK_OK) return NULL;
    seed = next_byte();
    if (lk_sampler_reset(first, seed, any_ids(below(sometimes() ? 600 : 20), width))) seed = 0;
    lk_sampler **samplers = NEW(lk_sampler *, rows.count);
    for (int64_t row = 0; row < rows.count; row++) samplers[row] = lk_sampler_copy(first);
    lk_sampler_free(first);
    return samplers;
}

static void run_input(void) {
    call = (lk_call){.size = sizeof call, .rows = rows = any_rows()};
    int64_t width = rows.full_width ? rows.full_width : rows.first_id + rows.width;
    call.settings_count = sometimes() ? rows.count : 1;
    lk_settings *settings = NEW(lk_settings, call.settings_count);
    for (int64_t row = 0; row < call.settings_count; row++) {
        settings[row] = lk_default_settings();
        change_settings(&settings[row], sizeof *settings, width);
    }
    call.settings = settings;
    if (below(2)) call.samplers = any_samplers(width);
    call.adjusted = sometimes();
    call.scratch_size = lk_scratch_size(&rows);
    int64_t skew = below(64);
    call.scratch = (char *)filled((int64_t)call.scratch_size + skew, (int)next_byte()) + skew;
    if ((spoiled = rarely())) spoil(&call);

    typedef void exercise(void);
    for (int64_t left = 1 + below(4); left; left--)
        ONE_OF(exercise *, sample, argmax, top, write_rows, reduce, report_tokens, beam_step,
               shards, sample_listed, sampler_sample, sampler_sample, share_a_sampler,
               count_leaders, verify, edit_history)();
    for (int64_t row = 0; call.samplers && row < rows.count; row++)
        lk_sampler_free(call.samplers[row]);
    free_arrays();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint64_t first_digest = 0;
    for (size_t i = 0; lk_supported_isa(i); i++) {
        CHECK(!lk_set_isa(lk_supported_isa(i)) && !lk_set_num_threads(i % 2 ? 1 : 2));
        start_input(data, size);
        digest = 0;
        run_input();
        if (!i) first_digest = digest;
        CHECK(digest == first_digest);
    }
    return 0;
}
