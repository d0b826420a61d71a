// The fake machine that nvml.c and cuda.c share. It is read afresh at each call, from the
// first folder on LD_LIBRARY_PATH, which an engine inherits. fake_nvml.py writes it:
//   machine    the driver's settings, then a line for each card and MIG instance
//   held/PID   a line of "UUID BYTES" for each card that the process holds memory on
#define _GNU_SOURCE
#include <dirent.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 32, HOLDERS = 256, MIB = 1 << 20 };

typedef struct {
    char uuid[64], name[64];
    int64_t total, foreign, reserved;
    int error, memory_error, major, minor;
    int mig;     // whether the card is in MIG mode
    int parent;  // an instance's card, or -1
    int slot;
} Device;

typedef struct {
    int error, v2, cuda, count;
    int64_t context;
    char processes[16];
    Device devices[DEVICES];  // cards first
} Machine;

typedef struct { int pid; int64_t bytes; } Holder;

static char *path_of(const char *name, char path[static 4096]) {
    const char *folders = getenv("LD_LIBRARY_PATH") ?: "";
    snprintf(path, 4096, "%.*s/%s", (int)strcspn(folders, ":"), folders, name);
    return path;
}

// With no such file, it has no card.
static Machine machine(void) {
    Machine m = {0};
    FILE *file = fopen(path_of("machine", (char[4096]){0}), "r");
    if (!file) return m;
    if (fscanf(file, "%d %d %d %ld %15s", &m.error, &m.v2, &m.cuda, &m.context, m.processes) != 5) abort();
    for (Device *d = m.devices; m.count < DEVICES; d++, m.count++)
        if (fscanf(file, "%63s %ld %ld %ld %d %d %d %d %d %d %d %63[^\n]", d->uuid, &d->total, &d->foreign,
                   &d->reserved, &d->error, &d->memory_error, &d->major, &d->minor, &d->mig, &d->parent,
                   &d->slot, d->name) != 12) break;
    fclose(file);
    return m;
}

static int running(int pid) {
    char path[64], line[512] = "";
    sprintf(path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return name_end && name_end[2] != 'Z';
}

static int holders(const Device *device, Holder found[static HOLDERS]) {
    char path[4096], name[300], uuid[64];
    int count = 0;
    DIR *all = opendir(path_of("held", path));
    if (!all) return 0;
    for (struct dirent *entry; count < HOLDERS && (entry = readdir(all));) {
        int pid = atoi(entry->d_name);
        sprintf(name, "held/%s", entry->d_name);
        FILE *file = pid && running(pid) ? fopen(path_of(name, path), "r") : NULL;
        if (!file) continue;
        for (int64_t bytes; fscanf(file, "%63s %ld", uuid, &bytes) == 2;)
            if (bytes && !strcmp(uuid, device->uuid)) found[count++] = (Holder){pid, bytes};
        fclose(file);
    }
    closedir(all);
    return count;
}

static int64_t used_bytes(const Device *device) {
    Holder found[HOLDERS];
    int64_t sum = device->foreign;
    for (int i = holders(device, found); i--;) sum += found[i].bytes;
    return sum;
}

static int64_t free_bytes(const Device *device, int64_t used) {
    int64_t left = device->total - device->reserved - used;
    return left > 0 ? left : 0;
}
