// A convolution with stride 1 that keeps the image's size, as one implicit matrix product: a row for each pixel,
// a column for each filter, and a reduction over the window's taps and the channels.
// x is [images, H, W, C], w is [F, R, S, C] with R and S odd, and y is [images, H, W, F].
// The grid is (cdiv(images * H * W, TM), cdiv(F, TN)).

const tunable int TM = {64, 128};
const tunable int TN = {64, 128};
const tunable int TK = {32, 64};

kernel void convolution(read_only half* x, read_only half* w, half* y,
                        int images, int H, int W, int C, int F, int R, int S) {
    int pixel[TM] = get_global_range(0);
    int filter[TN] = get_global_range(1);
    int row[TM] = pixel / W % H, column[TM] = pixel % W;
    bool exists[TM] = pixel < images * H * W;
    int parts = (C + TK - 1) / TK;
    float total[TM, TN] = 0;
    for (int step = 0; step < R * S * parts; step++) {
        int tap = step / parts, down = tap / S - R / 2, right = tap % S - S / 2;
        int channel[TK] = step % parts * TK + 0 ... TK;
        bool inside[TM] = exists && row + down >= 0 && row + down < H && column + right >= 0 && column + right < W;
        int source[TM] = pixel + down * W + right;
        half patch[TM, TK] = inside[:, newaxis] && channel < C ? x[source[:, newaxis] * C + channel] : 0;
        half weights[TN, TK] =
            filter[:, newaxis] < F && channel < C ? w[(filter[:, newaxis] * R * S + tap) * C + channel] : 0;
        total = dot(patch, trans(weights), total);
    }
    @(exists[:, newaxis] && filter < F) y[pixel[:, newaxis] * F + filter] = total;
}
