/* The llama.cpp adapter where a chain does more than sample and accept. Needs no model. */
#include "../c/check.h"
#include "logitkit_llama.h"

enum { WIDTH = 500 };
static float row[WIDTH];

static llama_token apply(struct llama_sampler *chain) {
    llama_token_data data[WIDTH];
    for (llama_token id = 0; id < WIDTH; id++) data[id] = (llama_token_data){id, row[id], 0};
    llama_token_data_array list = {data, WIDTH, -1, false};
    llama_sampler_apply(chain, &list);
    CHECK(list.selected >= 0 && (size_t)list.selected < list.size);
    return list.data[list.selected].id;
}

int main(void) {
    for (int t = 0; t < WIDTH; t++) row[t] = (float)(t * 7919 % 1009) / 300;
    lk_sampler_config config = lk_default_sampler_config();
    config.mirostat = 2;
    char error[LK_ERROR_SIZE];
    struct llama_sampler *link = lk_llama_sampler_init(&config, 5, WIDTH, error);
    struct llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(chain, llama_sampler_init_top_k(50));
    llama_sampler_chain_add(chain, link);
    lk_sampler *plain;
    config.settings.top_k = 50;
    CHECK(!lk_sampler_new(&config, &plain, error) &&
          !lk_sampler_reset(plain, 5, (lk_ids){NULL, 0}));

    int64_t wanted, first = -1;
    for (int step = 0; step < 60; step++) {
        CHECK(lk_sampler_next(plain, row, WIDTH, &wanted) == LK_OK);
        CHECK(apply(chain) == wanted && apply(chain) == wanted);
        first = step ? first : wanted;
        if (step % 4 == 3) { /* the program takes another token */
            CHECK(!lk_sampler_rewind(plain, 1) && !lk_sampler_accept(plain, 7, NULL));
            wanted = 7;
        }
        llama_sampler_accept(chain, (llama_token)wanted);
    }
    struct llama_sampler *clone = llama_sampler_clone(chain);
    CHECK(!lk_sampler_next(plain, row, WIDTH, &wanted) && apply(clone) == wanted);
    llama_sampler_reset(chain);
    CHECK(apply(chain) == first);

    row[3] = NAN;
    CHECK(apply(link) == LLAMA_TOKEN_NULL && strstr(lk_llama_error(link), "token 3 is NaN"));
    config.settings.top_p = 2;
    CHECK(!lk_llama_sampler_init(&config, 5, WIDTH, error) && strstr(error, "top_p"));
    llama_sampler_free(chain);
    llama_sampler_free(clone);
    lk_sampler_free(plain);
}
