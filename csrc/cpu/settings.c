#include "logitkit.h"

lk_settings lk_default_settings(void) {
#define LK_DEFAULT(kind, name, fallback, ...) .name = fallback,
    return (lk_settings){.size = sizeof(lk_settings), LK_SETTINGS(LK_DEFAULT)};
}

#define LK_INFO(kind, name, fallback, least, most, range, help)                                    \
    {#name, range, help, LK_##kind, offsetof(lk_settings, name), fallback, least, most},
const lk_setting_info lk_setting_infos[] = {LK_SETTINGS(LK_INFO){0}};
