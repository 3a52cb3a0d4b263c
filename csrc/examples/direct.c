/* Sampling straight from llama.cpp's logits. */
#include "model.h"

int main(int argc, char **argv) {
    session run;
    start(&run, argc, argv);

    lk_sampler_config config = example_config();
    lk_sampler *sampler;
    char error[LK_ERROR_SIZE] = "out of memory";
    require(lk_sampler_new(&config, &sampler, error) == LK_OK, error);
    lk_ids prompt = {(const uint32_t *)run.prompt, (size_t)run.prompt_length};
    require(lk_sampler_reset(sampler, run.seed, prompt) == LK_OK, "cannot record the prompt");

    for (int32_t step = 0; step < run.count; step++) {
        const float *logits = llama_get_logits_ith(run.context, -1);
        int64_t token;
        lk_status status =
            lk_sampler_next(sampler, logits, llama_vocab_n_tokens(run.vocab), &token);
        require(status == LK_OK, lk_sampler_error(sampler));
        if (!go_on(&run, (llama_token)token)) break;
    }
    lk_sampler_free(sampler);
    finish(&run);
}
