/* logitkit's C sampler, to be called as the llama.cpp chain in peers.c is. */
#include <stdbool.h>

#include "logitkit.h"

typedef struct bound {
    lk_sampler *sampler;
    const float *logits;
    int64_t width;
} bound;

lk_sampler *own_sampler(double temperature, int64_t top_k, double top_p, double min_p,
                        bool temperature_last) {
    lk_sampler_config config = lk_default_sampler_config();
    config.settings.temperature = temperature;
    config.settings.top_k = top_k;
    config.settings.top_p = top_p;
    config.settings.min_p = min_p;
    config.settings.temperature_last = temperature_last;
    lk_sampler *sampler;
    char error[LK_ERROR_SIZE];
    return lk_sampler_new(&config, &sampler, error) == LK_OK ? sampler : NULL;
}

int32_t own_sample(const bound *row) {
    int64_t token;
    lk_sampler_next(row->sampler, row->logits, row->width, &token);
    return (int32_t)token;
}
