# The declarations of logitkit.h.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef extern from "logitkit.h" nogil:
    enum:
        LK_MAX_VOCABULARY
        LK_MAX_HISTORY
        LK_MAX_BUFFERS
        LK_ERROR_SIZE
        LK_STAGE_COUNT
        LK_MAX_THREADS

    ctypedef enum lk_status:
        LK_OK
        LK_BAD_ARGUMENT
        LK_NO_MEMORY
        LK_DEVICE_ERROR

    ctypedef enum lk_device:
        LK_CUDA

    ctypedef enum lk_dtype:
        LK_FLOAT32
        LK_FLOAT16
        LK_BFLOAT16
        LK_FLOAT64

    ctypedef struct lk_layout:
        void *data
        int64_t stride
        const int64_t *offsets

    ctypedef struct lk_buffer:
        lk_layout layout
        int64_t token_stride
        lk_dtype dtype
        double weight

    ctypedef enum lk_mask_kind:
        LK_MASK_BYTES
        LK_MASK_BITS

    ctypedef struct lk_mask:
        lk_mask_kind kind
        lk_layout layout
        int64_t length

    ctypedef struct lk_bias:
        int64_t id
        double offset

    ctypedef struct lk_rows:
        size_t size
        lk_device device
        const lk_buffer *buffers
        int64_t buffer_count, count, width, first_id, full_width, vocab_size
        double plausibility
        lk_mask mask
        const lk_bias *biases
        int64_t bias_count
        const int64_t *bias_starts

    ctypedef struct lk_settings:
        double softcap
        int64_t vocab_size

    ctypedef enum lk_setting_kind:
        LK_REAL
        LK_INTEGER
        LK_FLAG

    ctypedef struct lk_setting_info:
        const char *name
        const char *range
        const char *help
        lk_setting_kind kind
        size_t offset
        double fallback, least, most

    ctypedef struct lk_draw:
        uint64_t seed
        uint32_t step, sequence
        int32_t use_uniform
        double uniform

    ctypedef struct lk_sampler

    ctypedef enum lk_stage:
        pass

    ctypedef struct lk_ids:
        const uint32_t *ids
        size_t count

    ctypedef struct lk_phrases:
        const lk_ids *phrases
        size_t count

    ctypedef struct lk_sampler_config:
        lk_settings settings
        int64_t logprobs, final_logprobs
        const lk_stage *order
        size_t order_count
        const lk_bias *biases
        size_t bias_count
        lk_mask mask
        lk_ids penalty_exempt, xtc_exempt, end_tokens
        lk_phrases banned_sequences, dry_breakers

    ctypedef struct lk_history:
        lk_ids prompt, tokens
        const double *controls

    ctypedef struct lk_report:
        double logprob
        int64_t rank, k
        int64_t *ids
        double *values

    ctypedef struct lk_extension:
        double score, logprob
        int64_t beam, token

    ctypedef struct lk_drafts:
        size_t size
        int64_t length
        const int64_t *tokens
        int32_t by_ratio
        const lk_buffer *logits

    ctypedef struct lk_shard_token:
        pass

    ctypedef struct lk_shard_summary:
        pass

    ctypedef struct lk_shard_table:
        const double *table
        int64_t k

    ctypedef struct lk_shard_query:
        size_t size
        int64_t k
        int32_t weigh, exactly
        const int64_t *targets
        int64_t ignore_index
        const lk_draw *draws
        const lk_shard_token *limits

    ctypedef struct lk_call:
        size_t size
        lk_rows rows
        const lk_settings *settings
        int64_t settings_count
        lk_sampler **samplers
        int32_t adjusted
        void *scratch
        size_t scratch_size
        int64_t error_row
        char *error
        const void *launch

    ctypedef struct lk_output:
        lk_layout layout
        lk_dtype dtype

    const lk_setting_info *lk_setting_infos
    lk_settings lk_default_settings()
    uint64_t lk_fresh_seed()
    uint64_t lk_fold_prompt(uint64_t seed, const uint32_t *tokens, size_t count)
    size_t lk_scratch_size(const lk_rows *rows)

    lk_status lk_sample(lk_call *call, const lk_draw *draws, int64_t *tokens)
    lk_status lk_argmax(lk_call *call, int64_t *tokens)
    lk_status lk_top_tokens(
        lk_call *call, int64_t k, bint as_logprobs, int64_t *ids, void *values, lk_dtype dtype
    )
    lk_status lk_logsumexp(lk_call *call, double *values)
    lk_status lk_entropy(lk_call *call, double *values)
    lk_status lk_nll(lk_call *call, const int64_t *targets, int64_t ignore_index, double *values)
    lk_status lk_filter_logits(lk_call *call, const lk_output *out)
    lk_status lk_adjust(lk_call *call, const lk_output *out)
    lk_status lk_log_softmax(lk_call *call, const lk_output *out)
    lk_status lk_merge_probs(lk_call *call, const lk_output *out)

    lk_status lk_report_tokens(lk_call *call, const int64_t *targets, lk_report *reports)
    lk_status lk_report_arrays(
        lk_call *call, const int64_t *targets, double *logprobs, int64_t *ranks, int64_t k,
        int64_t *ids, double *values
    )

    lk_status lk_summarise(lk_call *call, const lk_shard_query *query, double *table)
    lk_status lk_combine(
        const lk_shard_table *parts, size_t part_count, int64_t rows, int64_t k, double *table
    )
    lk_status lk_sample_listed(
        lk_call *call, const int64_t *ids, const lk_draw *draws, int64_t *columns
    )

    const char **lk_stage_names
    lk_sampler_config lk_default_sampler_config()
    lk_status lk_sampler_new(const lk_sampler_config *config, lk_sampler **sampler, char *error)
    lk_sampler *lk_sampler_copy(const lk_sampler *sampler)
    void lk_sampler_free(lk_sampler *sampler)
    lk_status lk_sampler_reset(lk_sampler *sampler, uint64_t seed, lk_ids prompt)
    lk_status lk_sampler_accept(lk_sampler *sampler, uint32_t token, const double *control)
    lk_status lk_sampler_rewind(lk_sampler *sampler, size_t count)
    lk_history lk_sampler_history(const lk_sampler *sampler)
    lk_status lk_sampler_check(const lk_sampler *, int64_t width, int64_t vocab_size, char *error)
    int lk_sampler_kind(const lk_sampler *sampler)
    lk_status lk_sampler_count_leaders(lk_call *call, int64_t *counts)
    lk_status lk_sampler_sample(
        lk_call *call, const double *uniforms, int64_t *tokens, lk_report *reports
    )

    lk_status lk_verify(lk_call *call, const lk_drafts *drafts, int64_t *tokens)
    lk_status lk_beam_step(lk_call *call, const double *scores, int64_t k, lk_extension *extensions)

    const char *lk_isa()
    const char *lk_supported_isa(size_t index)
    lk_status lk_set_isa(const char *name)
    lk_status lk_set_num_threads(int64_t count)
    int64_t lk_num_threads()
    int64_t lk_usable_cores()


cdef extern from *:
    """
    #define LK_NUMBER(kind, name, ...) SETTING_##name,
    enum { LK_SETTINGS(LK_NUMBER) LK_SAMPLER_SETTINGS(LK_NUMBER) SETTING_COUNT };
    """
    # Places in lk_setting_infos.
    enum:
        SETTING_temperature
        SETTING_top_k
        SETTING_top_p
        SETTING_min_p
        SETTING_temperature_last
        SETTING_softcap
        SETTING_vocab_size
        SETTING_COUNT
