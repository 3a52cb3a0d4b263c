/* Choosing the instruction set. */
#include <stdatomic.h>
#include <string.h>

#include "vector/vector.h"

extern const lk_vector lk_vector_avx512, lk_vector_avx2, lk_vector_neon, lk_vector_generic;

static const lk_vector *supported(size_t index) {
    const lk_vector *tables[3];
    size_t count = 0;
#if defined(__x86_64__)
    /* These also ask whether the operating system saves the registers. Every CPU with AVX2 and FMA
     * has F16C. */
    __builtin_cpu_init();
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __builtin_cpu_supports("bmi2");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        tables[count++] = &lk_vector_avx512;
    if (avx2) tables[count++] = &lk_vector_avx2;
#else
    tables[count++] = &lk_vector_neon;
#endif
    tables[count++] = &lk_vector_generic;
    return index < count ? tables[index] : NULL;
}

static const lk_vector *_Atomic chosen;

const lk_vector *lk_current_vector(void) {
    const lk_vector *vector = chosen;
    if (!vector) atomic_compare_exchange_strong(&chosen, &vector, supported(0));
    return chosen;
}

const char *lk_isa(void) { return lk_current_vector()->name; }

const char *lk_supported_isa(size_t index) {
    const lk_vector *vector = supported(index);
    return vector ? vector->name : NULL;
}

lk_status lk_set_isa(const char *name) {
    for (size_t index = 0; name && supported(index); index++) {
        if (strcmp(name, supported(index)->name)) continue;
        chosen = supported(index);
        return LK_OK;
    }
    return LK_BAD_ARGUMENT;
}
