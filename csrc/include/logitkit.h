/* logitkit's C API. docs/contract.md says which token comes out.
 *
 * No function aborts. Only samplers allocate, and less often as their history grows. Inputs are
 * never written to, unless an output is laid over them. Any number of threads may call at once,
 * each with a context of its own. Set each struct's `size` to its sizeof, and zero the fields that
 * you do not use. */
#ifndef LOGITKIT_H
#define LOGITKIT_H

#include <float.h>
#include <stddef.h>
#include <stdint.h>

#include "logitkit_settings.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define LK_MAX_VOCABULARY (1 << 24)
#define LK_MAX_HISTORY (1 << 24)
#define LK_MAX_BUFFERS 1024
#define LK_MAX_THREADS 256

typedef enum lk_status {
    LK_OK,
    /* The call was refused, and no output was written. */
    LK_BAD_ARGUMENT,
    LK_NO_MEMORY,
    /* A row was refused. Its outputs are -1 or NaN; the other rows' are valid. */
    LK_ROW_NAN,
    LK_ROW_INFINITE,
    LK_ROW_EMPTY,
    LK_ROW_CHANGED, /* something wrote to the row during the call */
    /* CUDA failed, and `error` has its message. No output is valid. */
    LK_DEVICE_ERROR
} lk_status;

/* ---- Rows: what every kernel reads ---- */

typedef enum lk_dtype { LK_FLOAT32, LK_FLOAT16, LK_BFLOAT16, LK_FLOAT64 } lk_dtype;
/* Where the rows and results lie. LK_CUDA needs a launch context, which only Python makes. */
typedef enum lk_device { LK_CPU, LK_CUDA } lk_device;

/* Where each row of an array starts: at data + offsets[row] if there are offsets, or else at
 * data + row * stride. Both count bytes. */
typedef struct lk_layout {
    void *data;
    int64_t stride;
    const int64_t *offsets;
} lk_layout;

typedef struct lk_buffer {
    lk_layout layout;
    int64_t token_stride; /* in bytes; the item size is fastest */
    lk_dtype dtype;
    double weight; /* finite; a buffer of weight 0 is not read */
} lk_buffer;

typedef enum lk_mask_kind {
    LK_MASK_NONE,
    LK_MASK_BYTES, /* a byte per token; nonzero allows */
    LK_MASK_BITS   /* token t is bit t & 31 of 32-bit word t >> 5; 1 allows */
} lk_mask_kind;

typedef struct lk_mask {
    lk_mask_kind kind;
    lk_layout layout;
    int64_t length; /* bytes or words a row; tokens past them are forbidden */
} lk_mask;

typedef struct lk_bias {
    int64_t id;
    double offset; /* finite, or -inf to ban; offsets of one id add up */
} lk_bias;

/* `count` rows, each the weighted sum of its buffers. Column i holds token first_id + i, so the
 * rows may be a shard of the vocabulary: masks, biases, targets and results use token ids. */
typedef struct lk_rows {
    size_t size;
    lk_device device;
    const lk_buffer *buffers;
    int64_t buffer_count;
    int64_t count, width, first_id;
    int64_t full_width; /* of all shards together; 0 means first_id + width */
    int64_t vocab_size; /* ids from this one on are padding, whatever the settings say; 0 if none */
    /* In [0, 1]. Keeps only tokens with at least this share of the top probability in the first
     * buffer alone, which is then read whatever its weight. */
    double plausibility;
    lk_mask mask;
    const lk_bias *biases;
    int64_t bias_count;
    /* NULL if all rows share the biases; else row r has those from [r] up to [r + 1]. */
    const int64_t *bias_starts;
} lk_rows;

/* ---- Settings ---- */

#define LK_TYPE_REAL double
#define LK_TYPE_INTEGER int64_t
#define LK_TYPE_FLAG int64_t

typedef struct lk_settings {
    size_t size;
#define LK_FIELD(kind, name, ...) LK_TYPE_##kind name;
    LK_SETTINGS(LK_FIELD)
#undef LK_FIELD
} lk_settings;

typedef enum lk_setting_kind { LK_REAL, LK_INTEGER, LK_FLAG } lk_setting_kind;

typedef struct lk_setting_info {
    const char *name, *range, *help;
    lk_setting_kind kind;
    size_t offset;
    double fallback, least, most;
} lk_setting_info;

lk_settings lk_default_settings(void);

/* Describes the fields of lk_settings and then the scalars of lk_sampler_config, for bindings. Ends
 * with a NULL name. */
extern const lk_setting_info lk_setting_infos[];

/* ---- Randomness ---- */

typedef struct lk_draw {
    uint64_t seed;
    uint32_t step, sequence;
    int32_t use_uniform; /* draw by `uniform`, in [0, 1), in place of the seed's noise */
    double uniform;
} lk_draw;

/* Differs on every call, and between forked processes. */
uint64_t lk_fresh_seed(void);

/* The seed for what follows this prompt. */
uint64_t lk_fold_prompt(uint64_t seed, const uint32_t *tokens, size_t count);

/* ---- Calls ---- */

#define LK_ERROR_SIZE 160

typedef struct lk_sampler lk_sampler;
typedef struct lk_launch_context lk_launch_context;

/* What all kernels take. After a failure, `error_row` (-1 if no row is to blame) and `error`
 * describe the first one. */
typedef struct lk_call {
    size_t size;
    lk_rows rows;
    const lk_settings *settings; /* one for all rows, or one per row */
    int64_t settings_count;
    /* In place of the settings, a sampler per row. Its mask, biases, bans and leading penalties
     * then adjust the row, unless `adjusted` says that lk_adjust has done so already. */
    lk_sampler *const *samplers;
    int32_t adjusted;
    void *scratch; /* needs no alignment or initial value, and may be used again */
    size_t scratch_size;
    int64_t error_row;
    char error[LK_ERROR_SIZE];
    const lk_launch_context *launch; /* NULL on the CPU */
} lk_call;

/* Rows of float32 that follow one another, at weight 1. */
lk_buffer lk_float_buffer(const float *logits, int64_t width);
/* A call on one buffer with the default settings. It still needs its scratch. */
lk_call lk_call_on(const lk_buffer *buffer, int64_t count, int64_t width);

/* The scratch that lets these rows use every thread that would help. With less, down to one
 * row's worth, a call uses fewer threads. Most of it is never touched. */
size_t lk_scratch_size(const lk_rows *rows);

/* Contiguous rows of float32 or float64, as wide as the input. They may lie exactly over one
 * input buffer. With NULL data, the input is only checked. */
typedef struct lk_output {
    lk_layout layout;
    lk_dtype dtype;
} lk_output;

/* These two apply all settings. `draws` has one entry per row. */
lk_status lk_sample(lk_call *call, const lk_draw *draws, int64_t *tokens);
lk_status lk_filter_logits(lk_call *call, const lk_output *out);

/* The rest make no cuts. These apply softcap and vocab_size. Results come best first, k a row,
 * padded with id -1 and value -inf; `values` may be NULL. */
lk_status lk_argmax(lk_call *call, int64_t *tokens);
lk_status lk_top_k(lk_call *call, int64_t k, int64_t *ids, double *values);
/* The adjusted logits themselves: softcap, and the weighted merge of the buffers. */
lk_status lk_adjust(lk_call *call, const lk_output *out);

/* These apply the temperature too, which must be above 0. */
lk_status lk_logsumexp(lk_call *call, double *values);
lk_status lk_entropy(lk_call *call, double *values);
lk_status lk_log_softmax(lk_call *call, const lk_output *out);
lk_status lk_top_logprobs(lk_call *call, int64_t k, int64_t *ids, double *values);
/* lk_top_k or lk_top_logprobs, with values of float32 or float64. */
lk_status lk_top_tokens(lk_call *call, int64_t k, int32_t as_logprobs, int64_t *ids, void *values,
                        lk_dtype dtype);
/* A token's log-probability and rank (from 1, or -1 if it is out), and the row's top logprobs. */
typedef struct lk_report {
    double logprob;
    int64_t rank;
    int64_t k; /* given, as are the two arrays; -1 asks for no report on this row */
    int64_t *ids;
    double *values;
} lk_report;
lk_status lk_report_tokens(lk_call *call, const int64_t *targets, lk_report *reports);
/* The same for all rows, into arrays of one entry a row, and of k. */
lk_status lk_report_arrays(lk_call *call, const int64_t *targets, double *logprobs, int64_t *ranks,
                           int64_t k, int64_t *ids, double *values);
/* A row whose target is `ignore_index` is not read, and gives 0. */
lk_status lk_nll(lk_call *call, const int64_t *targets, int64_t ignore_index, double *values);
/* The log of the weighted sum of each buffer's softmax. No weight may be negative. */
lk_status lk_merge_probs(lk_call *call, const lk_output *out);

/* ---- Shards: slices of the vocabulary, reduced apart ---- */

/* All that ranks a token. Summaries hold doubles alone, so that they travel as one array. */
typedef struct lk_shard_token {
    double id, y; /* -1 and -inf for no token */
    double x;     /* the logit before a softcap; 0 without one */
} lk_shard_token;

/* One row of one shard, which may have no token left. It is followed by k lk_shard_token. */
typedef struct lk_shard_summary {
    /* The first id that is NaN; else LK_MAX_VOCABULARY + the first that is +inf; else
     * 2 * LK_MAX_VOCABULARY for another fault; else +inf. So the least of all shards' is the row's.
     */
    double fault;
    double best, temperature;
    double mass, mass_before; /* sums of exp((y - best) / temperature), or 0 if not asked for */
    double target;            /* its y; -inf if it is not here, and +inf if it is ignore_index */
} lk_shard_summary;

typedef struct lk_shard_query {
    size_t size;
    int64_t k;              /* how many of the best tokens to list; it may exceed the width */
    int32_t weigh, exactly; /* whether to give `mass`; whether masses must beat 2e-5 */
    const int64_t *targets; /* NULL, or an id of any shard for each row */
    int64_t ignore_index;
    /* NULL, or seeds: the list then holds the shard's candidates for a draw. Those are its top_k
     * best, up to k, or else its winner with top_p off; `weigh` then means the rows where top_p
     * is left to be tested. */
    const lk_draw *draws;
    /* With `draws`: NULL, or a token for each row. Only those that rank before it run, and
     * `mass_before` is their weight. A row whose limit has id -1 is not read. */
    const lk_shard_token *limits;
} lk_shard_query;

/* Fills `table` with a summary and its list for each row. Bad rows do not fail the call. */
lk_status lk_summarise(lk_call *call, const lk_shard_query *query, double *table);

typedef struct lk_shard_table {
    const double *table;
    int64_t k;
} lk_shard_table;

/* The table, with lists of k, of these shards together. It must lie apart from theirs. */
lk_status lk_combine(const lk_shard_table *parts, size_t part_count, int64_t rows, int64_t k,
                     double *table);
/* As lk_sample with seeds, where column i of a row is the token ids[row * width + i] and has that
 * token's noise. Ties rank by column. Gives the winners' columns. */
lk_status lk_sample_listed(lk_call *call, const int64_t *ids, const lk_draw *draws,
                           int64_t *columns);

/* ---- Samplers: settings with a history. docs/sampler.md defines the stages. ---- */

typedef enum lk_stage {
#define LK_STAGE(name) LK_STAGE_##name,
    LK_STAGES(LK_STAGE)
#undef LK_STAGE
        LK_STAGE_COUNT
} lk_stage;

extern const char *const lk_stage_names[LK_STAGE_COUNT];

typedef struct lk_ids {
    const uint32_t *ids;
    size_t count;
} lk_ids;

typedef struct lk_phrases {
    const lk_ids *phrases;
    size_t count;
} lk_phrases;

typedef struct lk_sampler_config {
    lk_settings settings;
    size_t size;
#define LK_FIELD(kind, name, ...) LK_TYPE_##kind name;
    LK_SAMPLER_SETTINGS(LK_FIELD)
#undef LK_FIELD
    /* NULL for the default. Penalties and DRY come first unless named; all else that is on must be
     * named. */
    const lk_stage *order;
    size_t order_count;
    const lk_bias *biases;
    size_t bias_count;
    lk_mask mask; /* one row */
    lk_ids penalty_exempt, xtc_exempt, end_tokens;
    lk_phrases banned_sequences, dry_breakers;
} lk_sampler_config;

lk_sampler_config lk_default_sampler_config(void);

/* Copies all that `config` points to. The sampler starts with seed 0 and no prompt. One thread uses
 * a sampler at a time, and a call that fails leaves it as it was. */
lk_status lk_sampler_new(const lk_sampler_config *config, lk_sampler **sampler,
                         char error[LK_ERROR_SIZE]);
/* NULL if there is no memory. */
lk_sampler *lk_sampler_copy(const lk_sampler *sampler);
void lk_sampler_free(lk_sampler *sampler);

lk_status lk_sampler_reset(lk_sampler *sampler, uint64_t seed, lk_ids prompt);
/* Records a token that was chosen elsewhere. `control` is NULL, or the value that
 * lk_sampler_history gave for it. */
lk_status lk_sampler_accept(lk_sampler *sampler, uint32_t token, const double *control);
/* Forgets the last tokens, but none of the prompt. */
lk_status lk_sampler_rewind(lk_sampler *sampler, size_t count);

/* After this, and until the next reset, the next `count` tokens allocate nothing. */
lk_status lk_sampler_reserve(lk_sampler *sampler, size_t count);

/* The short way: draws from one row of float32 and records the token, or gives -1. It keeps a
 * scratch of its own, allocated at the first call. */
lk_status lk_sampler_next(lk_sampler *sampler, const float *logits, int64_t width, int64_t *token);
/* Why the last lk_sampler_next failed, or "". */
const char *lk_sampler_error(const lk_sampler *sampler);

/* Valid until the sampler changes. */
typedef struct lk_history {
    lk_ids prompt, tokens;
    const double *controls; /* mirostat's mu or adaptive-p's mean after each token; else NULL */
} lk_history;
lk_history lk_sampler_history(const lk_sampler *sampler);
/* Whether its ids and its mask suit rows of this width and vocab_size, as each call would check. */
lk_status lk_sampler_check(const lk_sampler *sampler, int64_t width, int64_t vocab_size,
                           char error[LK_ERROR_SIZE]);

/* Draws a token for each of the call's samplers, which must all differ, and records it. `uniforms`
 * is NULL, or replaces the noise. `reports` is NULL, or gets the final distribution's reports. */
lk_status lk_sampler_sample(lk_call *call, const double *uniforms, int64_t *tokens,
                            lk_report *reports);

/* For constraints that are costly to evaluate. A sampler's *leading cuts* are its first stages that
 * are temperature, top-k, top-p or min-p: more tokens under their survivors never leave fewer. */
typedef enum lk_chain_kind {
    LK_CHAIN_GREEDY,  /* the best token wins */
    LK_CHAIN_UNCUT,   /* a winner stays the winner if other tokens are banned */
    LK_CHAIN_PLAIN,   /* it has a leading top-k, top-p or min-p, and then only the draw */
    LK_CHAIN_LEADING, /* it has one, and more stages or a report on the survivors */
    LK_CHAIN_OTHER
} lk_chain_kind;
lk_chain_kind lk_sampler_kind(const lk_sampler *sampler);
lk_status lk_sampler_count_leaders(lk_call *call, int64_t *counts);

/* ---- Speculative decoding ---- */

typedef struct lk_drafts {
    size_t size;
    int64_t length;
    const int64_t *tokens; /* `length` a sequence, with -1 after a shorter draft */
    /* 0 accepts a token that is the target's own draw; 1, with probability min(1, p / q). */
    int32_t by_ratio;
    /* For the ratio: a row for each token, whose softmax is q. NULL if the tokens were certain. */
    const lk_buffer *logits;
} lk_drafts;

/* The call has length + 1 rows a sequence, each with that sequence's sampler. `tokens` gets an
 * entry a row: the accepted tokens and one more, or up to an end token, all recorded; then -1. */
lk_status lk_verify(lk_call *call, const lk_drafts *drafts, int64_t *tokens);

/* ---- Beam search ---- */

typedef struct lk_extension {
    double score; /* the beam's, plus `logprob` */
    double logprob;
    int64_t beam, token; /* -1 if fewer are finite */
} lk_extension;

/* One step, with a row and a score so far for each beam. The temperature and the cuts of
 * lk_settings come before the log-softmax. Masks, biases and a sampler's bans and leading penalties
 * come after it, with no renormalising. `extensions` needs room for k a beam, and comes back best
 * first: its first k are the best of all. */
lk_status lk_beam_step(lk_call *call, const double *scores, int64_t k, lk_extension *extensions);

/* ---- The machine ---- */

/* The instruction set in use: the best one that this CPU runs, until lk_set_isa. */
const char *lk_isa(void);
/* The index-th instruction set that this build and CPU can run, best first; NULL past them. */
const char *lk_supported_isa(size_t index);
lk_status lk_set_isa(const char *name);

/* The cores that this process may use: those of its affinity mask, within any cgroup CPU quota. */
int64_t lk_usable_cores(void);
/* The most threads that one batch uses. 0 restores the default, lk_usable_cores. */
lk_status lk_set_num_threads(int64_t count);
int64_t lk_num_threads(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
