#include "logitkit.h"

lk_settings lk_default_settings(void) {
#define LK_DEFAULT(kind, name, fallback, ...) .name = fallback,
    return (lk_settings){.size = sizeof(lk_settings), LK_SETTINGS(LK_DEFAULT)};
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
