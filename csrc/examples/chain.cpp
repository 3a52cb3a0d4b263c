// Sampling through one of llama.cpp's own chains.
#include "logitkit_llama.h"
#include "model.h"

int main(int argc, char **argv) {
    session run;
    start(&run, argc, argv);

    lk_sampler_config config = example_config();
    char error[LK_ERROR_SIZE];
    llama_sampler *link =
        lk_llama_sampler_init(&config, run.seed, llama_vocab_n_tokens(run.vocab), error);
    require(link != nullptr, error);
    lk_llama_set_prompt(link, run.prompt, static_cast<size_t>(run.prompt_length));
    llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(chain, link);

    for (int32_t step = 0; step < run.count; step++) {
        llama_token token = llama_sampler_sample(chain, run.context, -1);
        require(token != LLAMA_TOKEN_NULL, lk_llama_error(link));
        if (!go_on(&run, token)) break;
    }
    llama_sampler_free(chain);
    finish(&run);
}
