/* Defaults, and the tables that describe the settings. */
#include "logitkit.h"

#define LK_DEFAULT(kind, name, fallback, ...) .name = fallback,
static const lk_settings defaults = {.size = sizeof(lk_settings), LK_SETTINGS(LK_DEFAULT)};

lk_settings lk_default_settings(void) { return defaults; }

lk_buffer lk_float_buffer(const float *logits, int64_t width) {
    return (lk_buffer){{(void *)logits, (int64_t)((uint64_t)width * 4), NULL}, 4, LK_FLOAT32, 1};
}

lk_call lk_call_on(const lk_buffer *buffer, int64_t count, int64_t width) {
    lk_rows rows = {
        .size = sizeof rows, .buffers = buffer, .buffer_count = 1, .count = count, .width = width};
    return (lk_call){
        .size = sizeof(lk_call), .rows = rows, .settings = &defaults, .settings_count = 1};
}

lk_sampler_config lk_default_sampler_config(void) {
    return (lk_sampler_config){.settings = lk_default_settings(),
                               .size = sizeof(lk_sampler_config),
                               LK_SAMPLER_SETTINGS(LK_DEFAULT)};
}

#define LK_INFO(kind, name, fallback, least, most, range, help)                                    \
    {#name, range, help, LK_##kind, offsetof(lk_settings, name), fallback, least, most},
#define LK_SAMPLER_INFO(kind, name, fallback, least, most, range, help)                            \
    {#name, range, help, LK_##kind, offsetof(lk_sampler_config, name), fallback, least, most},
const lk_setting_info lk_setting_infos[] = {LK_SETTINGS(LK_INFO)
                                                LK_SAMPLER_SETTINGS(LK_SAMPLER_INFO){0}};

#define LK_NAME(name) #name,
const char *const lk_stage_names[] = {LK_STAGES(LK_NAME)};
