// Runs one kernel operation for each message of qemu.py: regions of memory, then the pointers between them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int run(const void *ops, int64_t count, int threads);

static void take(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(0);
}

int main(void) {
    for (;;) {
        struct { char name[32]; int64_t regions, links; } head;
        take(&head, sizeof head);
        void **region[head.regions];
        int64_t size[head.regions], link[3];
        for (int i = 0; i < head.regions; i++) {
            take(size + i, 8);
            take(region[i] = malloc(size[i] + 1), size[i]);
        }
        for (int i = 0; i < head.links; i++) {
            take(link, sizeof link);
            region[link[0]][link[1]] = region[link[2]];
        }
        region[0][0] = dlsym(RTLD_DEFAULT, head.name);
        if (run(region[0], 1, 3)) return 1;
        for (int i = 0; i < head.regions; i++) fwrite(region[i], 1, size[i], stdout), free(region[i]);
        fflush(stdout);
    }
}
