// Every layer but dense convolution. Unless it says otherwise, a kernel runs one thread for each value of y.
#include "common.cuh"

// Adds up the shares of a split convolution, always in the same order.
KERNEL finish_convolution(View y, int images, Epilogue epilogue, const float* partial, int shares) {
    Place at(y);
    if (at.image >= images) return;
    Index size = (Index)images * y.height * y.width * y.channels;
    float sum = 0;
    for (int share = 0; share < shares; share++) sum += partial[share * size + thread_number()];
    at.of(y) = epilogue(sum, at.pixel, at.channel);
}

// weights (taps, channels). A depthwise-separable block is this and then a 1x1 `convolve`.
KERNEL depthwise(View y, int images, View x, Window window, const float* weights, Epilogue epilogue) {
    Place at(y);
    if (at.image >= images) return;
    float sum = 0;
    for (int i = 0, row = at.row * window.stride - window.top; i < window.height; i++, row++)
        for (int j = 0, column = at.column * window.stride - window.left; j < window.width; j++, column++)
            if (x.holds(row, column))
                sum += x.at(at.image, row, column, at.channel) * weights[(i * window.width + j) * y.channels + at.channel];
    at.of(y) = epilogue(sum, at.pixel, at.channel);
}

// SPP is three of these, each reading the one before and writing straight into the concat.
KERNEL max_pool(View y, int images, View x, Window window, float padding) {
    Place at(y);
    if (at.image >= images) return;
    float best = MINUS_INFINITY;
    for (int i = 0, row = at.row * window.stride - window.top; i < window.height; i++, row++)
        for (int j = 0, column = at.column * window.stride - window.left; j < window.width; j++, column++)
            best = fmaxf(best, x.holds(row, column) ? x.at(at.image, row, column, at.channel) : padding);
    at.of(y) = best;
}

KERNEL upsample(View y, int images, View x, int factor) {
    Place at(y);
    if (at.image < images) at.of(y) = x.at(at.image, at.row / factor, at.column / factor, at.channel);
}

// Pixel shuffle, Focus and channel shuffle. sources (up, up, C, 3): a row and column within x's cell, and a channel.
KERNEL rearrange(View y, int images, View x, const int* sources, int up, int down) {
    Place at(y);
    if (at.image >= images) return;
    const int* source = sources + 3 * ((at.row % up * up + at.column % up) * y.channels + at.channel);
    at.of(y) = x.at(at.image, at.row / up * down + source[0], at.column / up * down + source[1], source[2]);
}

// Sums, activations and BiFPN's fusion.
KERNEL weighted_sum(View y, int images, const View* terms, const float* factors, int count, Activation activation) {
    Place at(y);
    if (at.image >= images) return;
    float sum = 0;
    for (int i = 0; i < count; i++) sum += factors[i] * at.of(terms[i]);
    at.of(y) = activate(sum, activation);
}

// The gates of GAM, CAG and squeeze-excite.
KERNEL gate(View y, int images, View x, View opening, Activation activation) {
    Place at(y);
    if (at.image < images) at.of(y) = at.of(x) * activate(at.of(opening), activation);
}

// ASFF: the softmax of a pixel's logits, and the sum of the maps that it weights.
KERNEL blend(View y, int images, View logits, const View* maps) {
    Place at(y);
    if (at.image >= images) return;
    float largest = MINUS_INFINITY, total = 0, sum = 0;
    for (int i = 0; i < logits.channels; i++) largest = fmaxf(largest, logits.at(at.pixel, i));
    for (int i = 0; i < logits.channels; i++) {
        float share = expf(logits.at(at.pixel, i) - largest);
        total += share, sum += share * at.of(maps[i]);
    }
    at.of(y) = sum / total;
}

// Each thread works out its pixel's statistics for itself: GC, the one user, has one pixel of a few channels.
KERNEL layer_norm(View y, int images, View x, const float* gamma, const float* beta, float eps) {
    Place at(y);
    if (at.image >= images) return;
    float mean = 0, squares = 0;
    for (int c = 0; c < x.channels; c++) mean += x.at(at.pixel, c);
    mean /= x.channels;
    for (int c = 0; c < x.channels; c++) squares += (x.at(at.pixel, c) - mean) * (x.at(at.pixel, c) - mean);
    at.of(y) = (at.of(x) - mean) / sqrtf(squares / x.channels + eps) * gamma[at.channel] + beta[at.channel];
}

// Between PyTorch's planes and a view.
KERNEL transpose(View y, int images, float* planes, int to_planes) {
    Place at(y);
    if (at.image >= images) return;
    float& planar = planes[(((Index)at.image * y.channels + at.channel) * y.height + at.row) * y.width + at.column];
    if (to_planes) planar = at.of(y);
    else at.of(y) = planar;
}

constexpr int POOL_CHANNELS = 8, POOL_THREADS = 256;

// The sum or maximum of `value` over the block's threads that share a channel.
__device__ inline float across_pixels(float value, bool maximum) {
    __shared__ float values[POOL_THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    for (int half = POOL_THREADS / 2; half >= POOL_CHANNELS; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            float other = values[threadIdx.x + half];
            values[threadIdx.x] = value = maximum ? fmaxf(value, other) : value + other;
        }
    }
    __syncthreads();
    return values[threadIdx.x % POOL_CHANNELS];
}

// A block takes a few channels of one image: their maximum, their mean, or GC's sum under the softmax of `logits`.
KERNEL global_pool(View y, View x, View logits, int maximum) {
    int channel = min((int)(blockIdx.x * POOL_CHANNELS + threadIdx.x % POOL_CHANNELS), x.channels - 1);
    Index start = (Index)blockIdx.y * x.height * x.width, end = start + x.height * x.width;
    constexpr int STEP = POOL_THREADS / POOL_CHANNELS;
    start += threadIdx.x / POOL_CHANNELS;
    float largest = MINUS_INFINITY, total = 0, sum = 0;
    if (maximum || logits.data) {
        for (Index pixel = start; pixel < end; pixel += STEP)
            largest = fmaxf(largest, maximum ? x.at(pixel, channel) : logits.at(pixel, 0));
        largest = across_pixels(largest, true);
    }
    if (!maximum) {
        for (Index pixel = start; pixel < end; pixel += STEP) {
            float share = logits.data ? expf(logits.at(pixel, 0) - largest) : 1;
            total += share, sum += share * x.at(pixel, channel);
        }
        sum = across_pixels(sum, false), total = across_pixels(total, false);
    }
    if (threadIdx.x < POOL_CHANNELS && blockIdx.x * POOL_CHANNELS + threadIdx.x < x.channels)
        y.at(blockIdx.y, channel) = maximum ? largest : sum / total;
}
