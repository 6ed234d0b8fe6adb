// C = A * B^T, where A is M x K, B is N x K and C is M x N, all with contiguous rows.
// The grid is (cdiv(M, TM), cdiv(N, TN)).

const tunable int TM = {64, 128};
const tunable int TN = {64, 128, 256};
const tunable int TK = {64};

kernel void matmul(read_only half* a, read_only half* b, half* c, int M, int N, int K) {
    int m[TM] = get_global_range(0);
    int n[TN] = get_global_range(1);
    int k[TK] = 0 ... TK;
    half* pa[TM, TK] = a + m[:, newaxis] * K + k;
    half* pb[TN, TK] = b + n[:, newaxis] * K + k;
    float total[TM, TN] = 0;
    for (int left = K; left > 0; left -= TK) {
        half x[TM, TK] = m[:, newaxis] < M && k < left ? *pa : 0;
        half y[TN, TK] = n[:, newaxis] < N && k < left ? *pb : 0;
        total = dot(x, trans(y), total);
        pa += TK;
        pb += TK;
    }
    @(m[:, newaxis] < M && n < N) *(c + m[:, newaxis] * N + n) = total;
}
