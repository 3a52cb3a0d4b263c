/* Setting up a row. Three warps do a part each. Values from device arrays are checked here.
 *
 * Code that runs once waits for its own instructions, so all that is rare is out of line. */
#pragma once

#include "plan.cuh"
#include "scan.cuh"

constexpr int IGNORED = -2; /* a target */

DEVICE void give_status(RowStatus status) { atomicMax(&row.status, status); }

DEVICE void require(bool valid) {
    if (!valid) give_status(REFUSED);
}

/* Copies the start of the row's slot, and returns its address. It `refuses` if there is no such
 * slot, or an earlier sequence has it: two would record at once. */
DEVICE char *take_slot(const lk_job &given, int64_t index, bool &refuses) {
    const int sequence = given.draft_length ? (int)index / (given.draft_length + 1) : (int)index;
    const lk_column &column = given.columns[LK_COLUMN_slot];
    const uint64_t bits = column_bits(LK_COLUMN_slot, sequence, given);
    if (!column.on_host) {
#pragma unroll 1
        FOR_SHARE(other, 0, sequence)
            refuses |= bits_in(column, (const char *)column.data, other) == bits;
    }
    const int64_t id = as_integer(column, bits);
    char *memory = (char *)(given.slots.memory + id * given.slots.stride);
    if ((uint64_t)id >= (uint64_t)given.slots.count) return refuses = true, nullptr;
    constexpr int WORDS = sizeof slot / 8;
    static_assert(WORDS <= LK_THREADS / 2, "a thread copies one word");
    if (thread() < WORDS) ((uint64_t *)&slot)[thread()] = ((const uint64_t *)memory)[thread()];
    const size_t line = 128 * (size_t)(LK_THREADS - thread());
    if (line < lk_token_offset(min((int)given.slots.capacity, 8192))) prefetch(memory + line);
    return memory;
}

/* A warp's first lanes each fetch a column, so that their waits overlap. */
DEVICE void read_setting_columns(int64_t index) {
    const lk_column_name name = (lk_column_name)min(lane(), LK_COLUMN_seed - 1);
    if (lane() != name || !has_column(name)) return;
    const double value = column_real(name, index);
#define LK_READ(kind, setting, fallback, least, most, ...)                                         \
    if (name == LK_COLUMN_##setting) {                                                             \
        require(value >= (least) && value <= (most));                                              \
        row.settings.setting =                                                                     \
            (LK_TYPE_##kind)(LK_##kind == LK_REAL ? value : fmin(value, 0x1p62));                  \
    }
    LK_SETTINGS(LK_READ)
#undef LK_READ
}

NOINLINE void read_draw_columns(int64_t index) {
    const lk_column_name name = (lk_column_name)(LK_COLUMN_seed + min(lane(), 3));
    if (lane() > 3 || !has_column(name)) return;
    if (name == LK_COLUMN_draw) {
        row.uniform = column_real(name, index);
        return require(row.uniform >= 0 && row.uniform < 1);
    }
    const int64_t value = column_integer(name, index);
    if (name == LK_COLUMN_seed) row.noise.seed = (uint64_t)value;
    if (name == LK_COLUMN_step) row.noise.step = (uint32_t)value;
    if (name == LK_COLUMN_sequence) row.noise.sequence = (uint32_t)value;
    require(name == LK_COLUMN_seed ? is_seed(job.columns[name], value) : value == (uint32_t)value);
}

/* A sequence's rows are worked on at once, each as if the draft before it had been accepted. A slot
 * with a mu takes a round for each. A draft ends where the slot would be full. */
NOINLINE void open_draft(int64_t index) {
    const int position = (int)(index % (job.draft_length + 1));
    row.first_draft = index / (job.draft_length + 1) * job.draft_length;
    row.drafted = position;
    if (job.round != (slot.has_mu ? position : 0)) return give_status(SKIPPED);
    for (int i = 0; i < job.draft_length; i++) {
        int64_t token = column_integer(LK_COLUMN_target, row.first_draft + i);
        bool ended = i && column_integer(LK_COLUMN_target, row.first_draft + i - 1) < 0;
        require(token == -1 || (!ended && token >= 0 && token < job.width));
        require(i >= position || token >= 0);
        if (i + 1 == position && slot.has_mu) require(job.tokens[index - 1] == token);
        if (i == position && history_length() + 1 < slot.capacity) row.target = (int)token;
    }
    if (job.by_ratio) row.noise.use = row.target < 0 ? LK_USE_BONUS : LK_USE_RESIDUAL;
}

DEVICE void open_draw(int64_t index) {
    const lk_draw draw = job.row_draws ? unpack<lk_draw>(job.row_draws)[index] : job.draw;
    row.uniform = draw.uniform;
    row.noise = {draw.seed, draw.step, job.counts_rows ? (uint32_t)index : draw.sequence,
                 LK_USE_TOKEN};
    if (!job.slots.count) return;
    if (job.operation == LK_OP_VERIFY) open_draft(index);
    const bool records = job.operation == LK_OP_SAMPLE || job.operation == LK_OP_VERIFY;
    require(history_length() + records <= slot.capacity);
    row.noise.seed = slot.text_seed;
    row.noise.step = (uint32_t)(history_length() - slot.prompt_length);
    row.noise.sequence = (uint32_t)slot.config.sequence;
}

/* A shard's target and its limit may be tokens of any shard. */
NOINLINE void read_target(int64_t index) {
    const bool of_shard = job.operation == LK_OP_SUMMARISE;
    if (of_shard && job.limits) {
        const lk_shard_token limit = unpack<lk_shard_token>(job.limits)[index];
        row.limit_x = limit.x;
        if (limit.id < 0) return give_status(SKIPPED);
    }
    if (!has_column(LK_COLUMN_target)) return;
    lk_rows whole = {};
    whole.vocab_size = job.vocab_size;
    const int64_t target = column_integer(LK_COLUMN_target, index);
    require(of_shard
                ? target >= 0 && target < lk_end_of_tokens(&whole, &row.settings, job.full_width)
                : target >= row.begin && target < row.end);
    const bool is_ignored = job.operation != LK_OP_REPORT && target == job.ignore_index;
    row.target = is_ignored ? IGNORED : (int)target;
    if (is_ignored) give_status(SKIPPED);
}

NOINLINE void plan_own_row(int64_t index) {
    const lk_settings *given = job.slots.count    ? &slot.config.settings
                               : job.row_settings ? unpack<lk_settings>(job.row_settings) + index
                                                  : &job.settings;
    if (lane() < (int)sizeof *given / 8)
        ((uint64_t *)&row.settings)[lane()] = ((const uint64_t *)given)[lane()];
    __syncwarp();
    if (job.has_setting_columns) read_setting_columns(index);
    __syncwarp();
    if (lane()) return;
    require(row.settings.vocab_size <= job.full_width);
    plan_row(job, row, own_slot());
}

DEVICE void open_settings(int64_t index) {
    if (row.takes_slots_plan) {
        if (lane() < (int)sizeof(RowPlan) / 8) ((uint64_t *)&row)[lane()] = slot.plan[lane()];
        __syncwarp();
        if (!lane()) plan_shape(job, row, &slot);
    } else if (!row.is_planned) {
        plan_own_row(index);
    }
    if (lane()) return;
    require(!row.lacks_temperature);
    if (job.tables.data) row.sums_temperature = 0; /* They travel in shared memory. */
    row.view = view_of(job.source, index);
    const lk_operation operation = job.operation;
    if (operation == LK_OP_NLL || operation == LK_OP_REPORT || operation == LK_OP_SUMMARISE)
        read_target(index);
}

NOINLINE void read_plausibility(int64_t index) {
    const double best = job.plausibility_tops[index].best;
    require(!isnan(best));
    row.least_plausible = lk_least_with_weight(job.plausibility, best, 1);
}

DEVICE void open_memory(int64_t index, int block_rank, char *slot_memory) {
    row.index = index;
    row.slot = slot_memory;
    row.table = (Entry *)part_of(job.tables, index);
    row.extras = (float *)(row.table + job.entries);
    row.marks = marks_of(index, block_rank);
    row.starts = (int *)(row.marks + job.entries);
    if (job.plausibility_tops) read_plausibility(index);
}

/* The first logits then arrive while a row is set up, or while the one before it is answered. */
DEVICE void prefetch_share(const lk_job &given, int64_t index, int block_rank, int idle, int runs) {
    const lk_source &source = given.source;
    /* A large batch should not read the rows that it ignores. */
    if (source.rows.offsets || given.round ||
        (given.operation == LK_OP_NLL && given.cluster_size == 1))
        return;
    const RowView view =
        view_from(source.rows.data + index * source.rows.stride, source.token_stride, source.dtype,
                  given.first_id, given.first_id + given.width);
    const ScanWork work = share_of(view, block_rank, given.cluster_size, idle);
#pragma unroll 1
    for (int run = 0; run < runs; run++) prefetch_run(work, run);
}

/* All threads call it. Unless it SCANS, the row has the marks that an earlier kernel left. */
template <bool SCANS>
DEVICE void open_row(const Row &first, const lk_job &given, int64_t index, int block_rank,
                     int idle) {
    copy_argument(row, first, LK_THREADS / 2);
    copy_argument(job, given, 0);
    await_stream();
    if (SCANS && block_rank >= idle && given.phase != LK_PHASE_DECIDE)
        prefetch_share(given, index, block_rank, idle, 1);
    const bool marks = SCANS && given.has_marks && !given.unadjusted;
    if (marks) start_marks(given, marks_of(index, block_rank, given), index);
    bool refuses = false;
    char *slot_memory = given.slots.count ? take_slot(given, index, refuses) : nullptr;
    if (__syncthreads_count(refuses) || (slot_memory && !slot.capacity)) {
        if (!thread()) row.index = index, row.status = REFUSED;
        return __syncthreads();
    }
    if (warp() == 0) {
        open_settings(index);
    } else if (warp() == 1) {
        if (!lane()) open_draw(index);
        __syncwarp();
        if (job.has_draw_columns) read_draw_columns(index);
    } else if (thread() == 64) {
        open_memory(index, block_rank, slot_memory);
    }
    __syncthreads();
    if (marks && row.status == VALID && row.marked) mark_tokens();
}
