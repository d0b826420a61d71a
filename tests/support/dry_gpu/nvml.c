// Stands in for libnvidia-ml, under the real nvidia-ml-py and Ray's copy of it. The structures and
// codes are those that pynvml.py declares. A handle is the device's line in the machine, plus one.
#include "machine.h"

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, NO_FUNCTION = 13 };
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; } Process;

// Each declares its name, and returns the error that has been set for it.
#define DRIVER(m) Machine m = machine(); if (m.error) return m.error
#define DEVICE(d) DRIVER(m); if (handle - 1 >= (size_t)m.count) return INVALID_ARGUMENT; \
    Device *d = &m.devices[handle - 1]; if (d->error) return d->error

int nvmlInitWithFlags(unsigned flags) { DRIVER(m); return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { DRIVER(m); return *version = m.cuda, 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    DRIVER(m);
    for (*count = 0; *count < m.count && m.devices[*count].parent < 0;) ++*count;
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *out) { size_t handle = index + 1; DEVICE(d); return *out = handle, 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *out) {
    DRIVER(m);
    for (int i = 0; i < m.count; i++)
        if (!strcmp(m.devices[i].uuid, uuid)) return *out = i + 1, 0;
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(size_t handle, char *text) { DEVICE(d); return strcpy(text, d->uuid), 0; }
int nvmlDeviceGetName(size_t handle, char *text) { DEVICE(d); return strcpy(text, d->name), 0; }
int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) { DEVICE(d); return *major = d->major, *minor = d->minor, 0; }
int nvmlDeviceGetMaxClockInfo(size_t handle, int kind, unsigned *mhz) { return *mhz = 10501, 0; }
int nvmlDeviceGetMemoryBusWidth(size_t handle, unsigned *bits) { return *bits = 384, 0; }

int nvmlDeviceGetMigMode(size_t handle, unsigned *now, unsigned *pending) { DEVICE(d); return *now = *pending = 1, d->mig ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(size_t handle, unsigned *count) { return *count = 7, 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(size_t handle, unsigned slot, size_t *out) {
    DEVICE(d);
    for (int i = 0; i < m.count; i++)
        if (m.devices[i].parent + 1 == handle && m.devices[i].slot == slot) return *out = i + 1, 0;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(size_t handle, Memory *memory) {
    DEVICE(d);
    int64_t used = used_bytes(d);
    *memory = (Memory){d->total, free_bytes(d, used), used + d->reserved};
    return d->memory_error ?: d->mig ? NO_PERMISSION : 0;
}
int nvmlDeviceGetMemoryInfo_v2(size_t handle, Memory2 *memory) {
    DEVICE(d);
    Memory first;
    int error = nvmlDeviceGetMemoryInfo(handle, &first);
    *memory = (Memory2){memory->version, first.total, d->reserved, first.free, first.used - d->reserved};
    return error ?: m.v2 ? 0 : NO_FUNCTION;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned *count, Process *list) {
    DEVICE(d);
    if (!strcmp(m.processes, "refused")) return NO_PERMISSION;
    Holder found[HOLDERS];
    unsigned room = *count;
    *count = strcmp(m.processes, "empty") ? holders(d, found) : 0;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        list[i] = (Process){found[i].pid + (strcmp(m.processes, "host_pids") ? 0 : 1 << 23),
                            strcmp(m.processes, "no_sizes") ? found[i].bytes : -1, -1, -1};
    return 0;
}
