#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

/* An argument as kernels take it: in the low bytes of eight. */
static inline uint64_t slot(const void *value, size_t size) {
    uint64_t bits = 0;
    memcpy(&bits, value, size);
    return bits;
}

/* The arithmetic of grids, as Python does it. What cannot be worked out gives NO_NUMBER, and so does all that uses it. */
#define NO_NUMBER INT64_MIN

static inline int64_t grid_add(int64_t a, int64_t b) {
    if (a == NO_NUMBER || b == NO_NUMBER || (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b)) return NO_NUMBER;
    return a + b;
}

static inline int64_t grid_subtract(int64_t a, int64_t b) { return b == NO_NUMBER ? b : grid_add(a, -b); }

static inline int64_t grid_multiply(int64_t a, int64_t b) {
    if (a == NO_NUMBER || b == NO_NUMBER || (b && llabs(a) > INT64_MAX / llabs(b))) return NO_NUMBER;
    return a * b;
}

static inline int64_t grid_divide(int64_t a, int64_t b) {
    if (a == NO_NUMBER || b == NO_NUMBER || b == 0) return NO_NUMBER;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t grid_modulo(int64_t a, int64_t b) { return grid_subtract(a, grid_multiply(grid_divide(a, b), b)); }

static inline int64_t grid_cdiv(int64_t a, int64_t b) { return grid_divide(grid_add(a, grid_subtract(b, 1)), b); }

static inline int64_t grid_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t grid_max(int64_t a, int64_t b) { return a == NO_NUMBER || (a > b && b != NO_NUMBER) ? a : b; }

static const char *describe_status(int status) {
    switch (status) {
    case TILEWRIGHT_OK: return "no error";
    case TILEWRIGHT_NO_VARIANT: return "the arguments fit none of the signatures that the kernel was built for";
    case TILEWRIGHT_BAD_GRID: return "the grid is negative, too large, or divides by zero";
    case TILEWRIGHT_NO_RESOURCES: return "the host is out of memory or threads";
    case TILEWRIGHT_WRONG_DEVICE: return "the device lacks instructions or shared memory that the kernel was built for";
    default: return "unknown status";
    }
}
