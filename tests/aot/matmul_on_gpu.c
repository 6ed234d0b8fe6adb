/* Multiplies small whole numbers in f16 with a bundle called matmul, checks some of every row, and times it.
 * It declares the driver's functions itself, and so builds with no toolkit:  cc ... -l:libcuda.so.1 */
#include <stdio.h>
#include <stdlib.h>

#include "matmul.h"

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(void **, size_t);
int cuMemcpyHtoD_v2(void *, const void *, size_t), cuMemcpyDtoH_v2(void *, void *, size_t);
int cuEventCreate(void **, unsigned), cuEventRecord(void *, void *), cuEventSynchronize(void *);
int cuEventElapsedTime(float *, void *, void *);

static void check(int status) {
    if (status) printf("%s\n", matmul_error(status)), exit(1);
}

static uint16_t half(int whole) {
    int size = abs(whole), exponent = 0;
    while (size >> (exponent + 1)) exponent++;
    return size ? (whole < 0) << 15 | (exponent + 15) << 10 | ((size << (10 - exponent)) & 1023) : 0;
}

static void *random_matrix(signed char **host, size_t count) {
    void *device;
    uint16_t *bits = malloc(2 * count);
    *host = malloc(count);
    for (size_t at = 0; at < count; at++) bits[at] = half((*host)[at] = rand() % 3 - 1);
    check(cuMemAlloc_v2(&device, 2 * count)), check(cuMemcpyHtoD_v2(device, bits, 2 * count)), free(bits);
    return device;
}

static int is_right(int m, int n, int k) {
    signed char *a, *b;
    void *on_a = random_matrix(&a, (size_t)m * k), *on_b = random_matrix(&b, (size_t)k * n), *on_c, *start, *end;
    uint16_t *c = malloc(2 * (size_t)m * n);
    float least = 1e9, elapsed;
    int wrong = 0;
    check(cuMemAlloc_v2(&on_c, 2 * (size_t)m * n)), check(cuEventCreate(&start, 0)), check(cuEventCreate(&end, 0));
    for (int round = 0; round < 20; round++) {
        check(cuEventRecord(start, NULL));
        for (int repeat = 0; repeat < 5; repeat++) check(matmul(NULL, on_a, on_b, on_c, m, n, k, k, n, n));
        check(cuEventRecord(end, NULL)), check(cuEventSynchronize(end)), check(cuEventElapsedTime(&elapsed, start, end));
        if (elapsed / 5 < least) least = elapsed / 5;
    }
    check(cuMemcpyDtoH_v2(c, on_c, 2 * (size_t)m * n));
    for (int row = 0; row < m; row++)
        for (int column = row % 521 % n; column < n; column += 521) {
            int sum = 0;
            for (int inner = 0; inner < k; inner++) sum += a[(size_t)row * k + inner] * b[(size_t)inner * n + column];
            uint16_t got = c[(size_t)row * n + column];
            wrong += (got == 0x8000 ? 0 : got) != half(sum);
        }
    printf("%dx%dx%d: %d wrong, %.4f ms\n", m, n, k, wrong, least);
    return !wrong;
}

int main(void) {
    void *context;
    check(cuInit(0)), check(cuDevicePrimaryCtxRetain(&context, 0)), check(cuCtxSetCurrent(context));
    return !(is_right(4096, 4096, 4096) & is_right(1000, 1008, 528) & is_right(333, 77, 129));
}
