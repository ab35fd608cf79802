/* Preloaded into redis-server: adds the seconds in the file that CLOCK_OFFSET_FILE names to its time of day.
   libfaketime would do the same, but it deadlocks with the allocator that Debian's Redis uses. */

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

static volatile int64_t *offset;

__attribute__((constructor)) static void map_offset(void) {
    offset = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, open(getenv("CLOCK_OFFSET_FILE"), O_RDONLY), 0);
}

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    struct timespec real;
    clock_gettime(CLOCK_REALTIME, &real);
    now->tv_sec = real.tv_sec + (offset ? *offset : 0);
    now->tv_usec = real.tv_nsec / 1000;
    return 0;
}
