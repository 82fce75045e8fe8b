/* Stands in for libcuda.so.1: a node's GPUs, as CUDA_VISIBLE_DEVICES shows and renumbers them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3"; }

int cuInit(unsigned flags) { return *visible() ? 0 : 100; }

int cuDeviceGetCount(int *count) {
    *count = (strlen(visible()) + 1) / 2;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    if (2 * ordinal >= strlen(visible())) return 101;
    *device = visible()[2 * ordinal] - '0';
    return 0;
}

int cuDeviceGetUuid_v2(char uuid[16], int device) {
    memset(uuid, 0, 16);
    snprintf(uuid, 16, "%s/%d", getenv("SLURMD_NODENAME") ?: "node1", device);
    return 0;
}
