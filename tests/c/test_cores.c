/* CPU quotas, in folders laid out as cgroups are. */
#define _DEFAULT_SOURCE
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"
#include "cpu/cores.h"

static void put(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && !fclose(file));
}

int main(void) {
    char folder[] = "cgroups-XXXXXX";
    CHECK(mkdtemp(folder) && !chdir(folder));
    CHECK(lk_cpu_quota("groups", ".") == INT64_MAX);

    put("cpu.max", "max 100000\n");
    CHECK(lk_cpu_quota("groups", ".") == INT64_MAX);
    put("cpu.max", "850000 100000\n");
    CHECK(lk_cpu_quota("groups", ".") == 8);

    /* A group below the mount, whose parent is the tighter. */
    CHECK(!mkdir("pod", 0700) && !mkdir("pod/app", 0700));
    put("groups", "0::/pod/app\n");
    put("pod/app/cpu.max", "600000 100000\n");
    CHECK(lk_cpu_quota("groups", ".") == 6);
    put("pod/cpu.max", "400000 100000\n");
    CHECK(lk_cpu_quota("groups", ".") == 4);

    /* cgroup v1, in a container that sees its own group as the mount. */
    CHECK(!mkdir("cpu", 0700));
    put("groups", "5:cpuset:/pod\n4:cpu,cpuacct:/docker/abc\n");
    put("cpu/cpu.cfs_period_us", "100000\n");
    put("cpu/cpu.cfs_quota_us", "-1\n");
    CHECK(lk_cpu_quota("groups", ".") == 8);
    put("cpu/cpu.cfs_quota_us", "50000\n");
    CHECK(lk_cpu_quota("groups", ".") == 1);

    CHECK(lk_num_threads() == lk_usable_cores() || lk_usable_cores() > LK_MAX_THREADS);
    return 0;
}
