/* Usage: test_approximations_ISA ISA [STRIDE]. A stride of 1 tries every float32. */
#include "check.h"

double sweep(uint32_t stride);

int main(int count, char **arguments) {
    CHECK(count > 1);
    if (lk_set_isa(arguments[1]) != LK_OK) return 77; /* this CPU cannot run it */
    CHECK(sweep(count > 2 ? (uint32_t)atoi(arguments[2]) : 1009) <= 1);
}
