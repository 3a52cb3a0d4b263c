/* How many cores this process may keep busy. */
#pragma once

#include <stdint.h>

/* The whole cores in the tightest cgroup quota, at least 1; INT64_MAX without one. `membership` is
 * a file like /proc/self/cgroup, and `mount` is where the cgroups are mounted. */
int64_t lk_cpu_quota(const char *membership, const char *mount);
