// Moves each channel by its own small offset and then applies a 1x1 convolution, without storing the moved image.
// x is [C, images, H, W], w is [F, C] and y is [F, images, H, W]. The host fills the two tables, one entry a channel.
// The grid is (cdiv(images * H * W, TM), cdiv(F, TN)).

const tunable int TM = {64, 128};
const tunable int TN = {64, 128};
const tunable int TK = {32};

__constant__ int* downs = alloc_const int[2048];
__constant__ int* rights = alloc_const int[2048];

kernel void shift_convolution(read_only half* x, read_only half* w, half* y, int images, int H, int W, int C, int F) {
    int pixels = images * H * W;
    int pixel[TM] = get_global_range(0);
    int filter[TN] = get_global_range(1);
    float total[TN, TM] = 0;
    for (int first = 0; first < C; first += TK) {
        int channel[TK] = first + 0 ... TK;
        int down[TK, 1] = (channel < C ? downs[channel] : 0)[:, newaxis];
        int right[TK, 1] = (channel < C ? rights[channel] : 0)[:, newaxis];
        int row[TK, TM] = pixel / W % H + down, column[TK, TM] = pixel % W + right;
        bool inside[TK, TM] =
            channel[:, newaxis] < C && pixel < pixels && row >= 0 && row < H && column >= 0 && column < W;
        half moved[TK, TM] = inside ? x[channel[:, newaxis] * pixels + down * W + right + pixel] : 0;
        half weights[TN, TK] = filter[:, newaxis] < F && channel < C ? w[filter[:, newaxis] * C + channel] : 0;
        total = dot(weights, moved, total);
    }
    @(filter[:, newaxis] < F && pixel < pixels) y[filter[:, newaxis] * pixels + pixel] = total;
}
