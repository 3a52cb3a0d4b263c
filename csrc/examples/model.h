/* The llama.cpp part of both examples. Usage: PROGRAM MODEL.gguf PROMPT SEED COUNT */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "logitkit.h"

enum { CONTEXT = 512 };

typedef struct session {
    struct llama_model *model;
    struct llama_context *context;
    struct llama_batch_ext *batch;
    llama_pos position;
    const struct llama_vocab *vocab;
    llama_token prompt[CONTEXT];
    int32_t prompt_length, count;
    uint64_t seed;
} session;

static void require(int ok, const char *message) {
    if (ok) return;
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static void feed(session *run, const llama_token *tokens, int32_t count) {
    llama_batch_ext_clear(run->batch);
    for (int32_t i = 0; i < count; i++, run->position++) {
        require(llama_batch_ext_add_token(run->batch, 0, tokens[i]) == i, "cannot add a token");
        llama_batch_ext_set_pos(run->batch, i, &run->position);
    }
    llama_batch_ext_set_output_logits(run->batch, count - 1, true);
    require(!llama_process(run->context, LLAMA_PROCESS_TYPE_DECODE, run->batch), "cannot decode");
}

/* Loads the model and evaluates the prompt. */
static void start(session *run, int argc, char **argv) {
    require(argc == 5, "expected MODEL.gguf PROMPT SEED COUNT");
    run->seed = strtoull(argv[3], NULL, 10);
    run->count = atoi(argv[4]);
    llama_backend_init();
    run->model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(run->model != NULL, "cannot load the model");
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = CONTEXT;
    params.n_threads = params.n_threads_batch = 1;
    run->context = llama_init_from_model(run->model, params);
    require(run->context != NULL, "cannot make a context");
    run->batch = llama_batch_ext_init(run->context);
    run->position = 0;
    run->vocab = llama_model_get_vocab(run->model);
    run->prompt_length = llama_tokenize(run->vocab, argv[2], (int32_t)strlen(argv[2]), run->prompt,
                                        CONTEXT, true, true);
    require(run->prompt_length > 0, "the prompt is empty or too long");
    feed(run, run->prompt, run->prompt_length);
}

/* Prints the token's id and feeds it. False at an end token. */
static bool go_on(session *run, llama_token token) {
    printf("%d\n", token);
    if (llama_vocab_is_eog(run->vocab, token)) return false;
    feed(run, &token, 1);
    return true;
}

static void finish(session *run) {
    llama_batch_ext_free(run->batch);
    llama_free(run->context);
    llama_model_free(run->model);
}

static lk_sampler_config example_config(void) {
    lk_sampler_config config = lk_default_sampler_config();
    config.settings.temperature = 0.9;
    config.settings.top_p = 0.95;
    config.repetition_penalty = 1.1;
    config.dry_multiplier = 0.8;
    return config;
}
