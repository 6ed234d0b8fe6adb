/* Multiplies small whole numbers with a bundle called matmul, and checks every element. */
#include <stdio.h>
#include <stdlib.h>

#include "matmul.h"

static int is_right(int m, int n, int k) {
    float *a = malloc(sizeof *a * m * k), *b = malloc(sizeof *b * k * n), *c = malloc(sizeof *c * m * n);
    for (int at = 0; at < m * k; at++) a[at] = rand() % 7 - 3;
    for (int at = 0; at < k * n; at++) b[at] = rand() % 7 - 3;
    int status = matmul(a, b, c, m, n, k, k, n, n), wrong = 0;
    for (int at = 0; at < m * n && !status; at++) {
        float sum = 0;
        for (int inner = 0; inner < k; inner++) sum += a[at / n * k + inner] * b[inner * n + at % n];
        wrong += c[at] != sum;
    }
    printf("%dx%dx%d: %s, %d wrong\n", m, n, k, matmul_error(status), wrong);
    free(a), free(b), free(c);
    return !status && !wrong;
}

int main(void) { return !(is_right(256, 128, 96) & is_right(67, 45, 33)); }
