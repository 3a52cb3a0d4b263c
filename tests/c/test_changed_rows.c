/* A row that is overwritten during a call gives LK_ROW_CHANGED, or tokens that exist.
 *
 * No second thread is needed. Only the last two pages that were touched are readable, so the kernel
 * faults as it moves through the row, and the handler overwrites the row at the n-th fault. */
#define _DEFAULT_SOURCE
#include <math.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { PAGES = 6, K = 5, MOST_FAULTS = 40 };

static float *row;
static size_t page_size;
static int64_t width;
static char *open_pages[2];
static volatile int faults_left;
static volatile float new_logit;

static void on_fault(int number, siginfo_t *info, void *context) {
    (void)context;
    size_t offset = (size_t)((char *)info->si_addr - (char *)row);
    if (offset >= PAGES * page_size) {
        signal(number, SIG_DFL);
    } else if (--faults_left == 0) {
        mprotect(row, PAGES * page_size, PROT_READ | PROT_WRITE);
        for (int64_t t = 0; t < width; t++) row[t] = new_logit;
    } else {
        if (open_pages[0]) mprotect(open_pages[0], page_size, PROT_NONE);
        open_pages[0] = open_pages[1];
        open_pages[1] = (char *)row + offset / page_size * page_size;
        mprotect(open_pages[1], page_size, PROT_READ);
    }
}

/* The best tokens lie in the first page, which a scan has left by the time it ends. */
static void arm(int fault, float logit) {
    mprotect(row, PAGES * page_size, PROT_READ | PROT_WRITE);
    for (int64_t t = 0; t < width; t++) row[t] = (float)(t * 37 % 61) / 8 + (t < 128 ? 12 : 0);
    open_pages[0] = open_pages[1] = NULL;
    faults_left = fault;
    new_logit = logit;
    mprotect(row, PAGES * page_size, PROT_NONE);
}

static bool exists(int64_t token) { return token >= 0 && token < width; }

/* Each of these makes one call, and checks the result if the call claims to have one. */
typedef lk_status operation(lk_call *call);

static lk_status sample(lk_call *call) {
    int64_t token;
    lk_status status = lk_sample(call, &(lk_draw){.seed = 1}, &token);
    CHECK(status ? token == -1 : exists(token));
    return status;
}

static lk_status top_k(lk_call *call) {
    int64_t ids[K];
    double values[K];
    lk_status status = lk_top_k(call, K, ids, values);
    CHECK(status || exists(ids[0]));
    return status;
}

static lk_status report(lk_call *call) {
    int64_t ids[K];
    double values[K];
    lk_report found = {.k = K, .ids = ids, .values = values};
    lk_status status = lk_report_tokens(call, &(int64_t){3}, &found);
    CHECK(status || exists(ids[0]));
    return status;
}

static lk_status filter(lk_call *call) {
    float *out = malloc((size_t)width * sizeof *out);
    lk_status status = lk_filter_logits(call, &(lk_output){{out, 0, NULL}, LK_FLOAT32});
    int64_t dropped = 0;
    for (int64_t t = 0; t < width; t++) dropped += out[t] == -INFINITY;
    CHECK(status || dropped < width);
    free(out);
    return status;
}

static lk_status beam_step(lk_call *call) {
    lk_extension extensions[K];
    lk_status status = lk_beam_step(call, &(double){0}, K, extensions);
    CHECK(status || extensions[0].token == -1 || exists(extensions[0].token));
    return status;
}

static lk_status sampler_sample(lk_call *call) {
    int64_t token, ids[K];
    double values[K];
    lk_report found = {.k = K, .ids = ids, .values = values};
    size_t before = lk_sampler_history(call->samplers[0]).tokens.count;
    lk_status status = lk_sampler_sample(call, NULL, &token, before % 2 ? &found : NULL);
    CHECK(status ? token == -1 : exists(token));
    CHECK(status || before % 2 == 0 || exists(ids[0]));
    CHECK(lk_sampler_history(call->samplers[0]).tokens.count == before + !status);
    return status;
}

static lk_status count_survivors(lk_call *call) {
    int64_t count;
    lk_status status = lk_sampler_count_leaders(call, &count);
    CHECK(status || count > 0);
    return status;
}

static lk_status verify(lk_call *call) {
    int64_t token;
    lk_drafts drafts = {.size = sizeof drafts, .by_ratio = 1};
    lk_status status = lk_verify(call, &drafts, &token);
    CHECK(status ? token == -1 : exists(token));
    return status;
}

static lk_status sample_listed(lk_call *call) {
    int64_t *ids = malloc((size_t)width * sizeof *ids), column = -1;
    for (int64_t t = 0; t < width; t++) ids[t] = t;
    lk_status status = lk_sample_listed(call, ids, &(lk_draw){.seed = 1}, &column);
    CHECK(status || exists(column));
    free(ids);
    return status;
}

/* Here the draft's row changes, and the target's two stay as they are. */
static lk_status verify_draft(lk_call *call) {
    float *zeros = calloc(2 * (size_t)width, sizeof *zeros);
    lk_buffer target = lk_float_buffer(zeros, width);
    lk_call own = new_call(&target, 1, 2, width, 0, call->settings);
    own.samplers = (lk_sampler *const[]){call->samplers[0], call->samplers[0]};
    lk_drafts drafts = {sizeof drafts, 1, &(int64_t){3}, 1, call->rows.buffers};
    int64_t tokens[2];
    lk_status status = lk_verify(&own, &drafts, tokens);
    CHECK(status || exists(tokens[0]));
    memcpy(call->error, own.error, sizeof own.error);
    free(own.scratch);
    free(zeros);
    return status;
}

/* A weighted row's best token is read again after the scan. */
static lk_status weighted_total(lk_call *call) {
    lk_buffer weighted = call->rows.buffers[0];
    weighted.weight = 0.3;
    lk_call own = *call;
    own.rows.buffers = &weighted;
    double total;
    lk_status status = lk_logsumexp(&own, &total);
    memcpy(call->error, own.error, sizeof own.error);
    return status;
}

/* Overwrites the row at each point of the call in turn. One of them must be noticed as that. */
static void sweep(operation *run, const lk_sampler_config *config, int drawn_before) {
    lk_buffer buffer = lk_float_buffer(row, width);
    lk_call call = new_call(&buffer, 1, 1, width, 0, &config->settings);
    lk_sampler *sampler;
    CHECK(!lk_sampler_new(config, &sampler, call.error));
    if (run == sampler_sample || run == count_survivors || run == verify || run == verify_draft)
        call.samplers = &sampler;
    int noticed = 0;
    const float logits[] = {-INFINITY, NAN, INFINITY, -100};
    for (size_t i = 0; i < sizeof logits / sizeof *logits; i++) {
        for (int fault = 1; fault <= MOST_FAULTS; fault++) {
            CHECK(!lk_sampler_reset(sampler, 1, (lk_ids){NULL, 0}));
            if (drawn_before) CHECK(!lk_sampler_accept(sampler, 0, NULL));
            arm(fault, logits[i]);
            lk_status status = run(&call);
            CHECK(status == LK_OK || call.error[0]);
            noticed += status == LK_ROW_CHANGED && strstr(call.error, "changed during the call");
            if (faults_left > 0) break; /* the call was over first */
        }
    }
    CHECK(noticed);
    lk_sampler_free(sampler);
    free(call.scratch);
}

int main(void) {
    page_size = (size_t)sysconf(_SC_PAGESIZE);
    width = (int64_t)(PAGES * page_size / sizeof *row);
    row = mmap(NULL, PAGES * page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(row != MAP_FAILED);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    CHECK(!sigaction(SIGSEGV, &action, NULL) && !sigaction(SIGBUS, &action, NULL));

    for (size_t isa = 0; lk_supported_isa(isa); isa++) {
        CHECK(!lk_set_isa(lk_supported_isa(isa)));
        lk_sampler_config plain = lk_default_sampler_config();
        lk_sampler_config cut = plain, nucleus = plain, adaptive = plain, mirostat = plain;
        cut.settings.top_k = 40;
        nucleus.settings.top_p = 0.9;
        adaptive.adaptive_target = 0.3;
        mirostat.mirostat = 2;
        lk_sampler_config later = cut;
        later.mirostat = 1;
        sweep(verify_draft, &plain, 0);
        operation *const all[] = {sample,        top_k,          report,          filter,
                                  beam_step,     sampler_sample, count_survivors, verify,
                                  sample_listed, weighted_total};
        for (size_t i = 0; i < sizeof all / sizeof *all; i++) sweep(all[i], &cut, 0);
        const lk_sampler_config *const configs[] = {&plain, &nucleus, &adaptive, &mirostat, &later};
        for (size_t i = 0; i < sizeof configs / sizeof *configs; i++) {
            sweep(sample, configs[i], 0);
            sweep(verify, configs[i], 0);
            sweep(sampler_sample, configs[i], 0);
            sweep(sampler_sample, configs[i], 1);
        }
    }
    return 0;
}
