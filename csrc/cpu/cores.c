#define _GNU_SOURCE
#include "cores.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "logitkit.h"

enum { PATH_SIZE = 1024 };

/* How many of the two leading numbers the file has. "max" is none. */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[2 * PATH_SIZE];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

static int64_t quota_in(const char *folder) {
    long long quota = 0, period = 0, unused;
    if (read_numbers(folder, "cpu.max", &quota, &period) != 2) { /* cgroup v1 */
        read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
        read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
    }
    return quota <= 0 || period <= 0 ? INT64_MAX : quota < period ? 1 : quota / period;
}

/* The quotas of all ancestors hold too. In a container, the mount itself may be the group. */
static int64_t least_quota(const char *mount, const char *hierarchy, const char *group) {
    char folder[PATH_SIZE];
    if (snprintf(folder, sizeof folder, "%s%s%s", mount, hierarchy, group) >= PATH_SIZE)
        return INT64_MAX;
    char *top = folder + strlen(mount) + strlen(hierarchy);
    for (int64_t least = INT64_MAX;;) {
        int64_t quota = quota_in(folder);
        least = quota < least ? quota : least;
        char *slash = strrchr(top, '/');
        if (!slash) return least;
        *slash = '\0';
    }
}

int64_t lk_cpu_quota(const char *membership, const char *mount) {
    int64_t least = least_quota(mount, "", "");
    FILE *file = fopen(membership, "re");
    /* Each line is "id:controllers:group". cgroup v2 lists no controllers. */
    for (char line[PATH_SIZE]; file && fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        if (*controllers && (!strstr(controllers, "cpu") || !strcmp(controllers, "cpuset")))
            continue;
        int64_t quota = least_quota(mount, *controllers ? "/cpu" : "", group);
        least = quota < least ? quota : least;
    }
    if (file) fclose(file);
    return least;
}

int64_t lk_usable_cores(void) {
#ifdef __linux__
    static _Atomic int64_t quota; /* read once: every large batch asks */
    if (!quota) quota = lk_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    cpu_set_t allowed;
    int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                                   : CPU_COUNT(&allowed);
    if (quota < cores) cores = quota;
#else
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
#endif
    return cores < 1 ? 1 : cores;
}
