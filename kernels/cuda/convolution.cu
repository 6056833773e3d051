// Convolution as an implicit matrix product: y (pixels, filters) = patches (pixels, depth) . weights (depth, filters).
// The patches are never stored whole. A block gathers TERMS of them at a time into shared memory, while it multiplies
// the ones before.
//
// Compiled with ROWS (pixels per block), COLUMNS (filters per block), HALF (float16 operands on tensor cores) and
// ALIGNED (four terms in a row are four aligned channels of one pixel).
#include "common.cuh"
#include "hardware.cuh"

constexpr int THREADS = 256, TERMS = 32;
constexpr int QUADS = TERMS / 4, LOADING_ROWS = THREADS / QUADS;

#if HALF
typedef uint2 Quad;
constexpr int PITCH = QUADS + 4;  // the padding puts the rows that a warp reads together in different banks
__device__ inline Quad as_quad(float4 v) { return make_uint2(pack_halves(v.x, v.y), pack_halves(v.z, v.w)); }

// Eight warps, four down and two across, each hold a grid of 16x8 tiles.
struct Sums {
    static constexpr int DOWN = ROWS / 64, ACROSS = COLUMNS / 16, COUNT = DOWN * ACROSS * 4;
    float values[DOWN][ACROSS][4] = {};
    int top = threadIdx.x / 64 * (ROWS / 4), left = threadIdx.x / 32 % 2 * (COLUMNS / 2);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

    __device__ void add(const Quad (*patches)[PITCH], const Quad (*weights)[PITCH]) {
        // The order of a sum's terms is free, so a lane takes a whole quad and feeds it to two products.
#pragma unroll
        for (int quad = 0; quad < QUADS; quad += 4) {
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                Quad upper = patches[top + 16 * i + g][quad + t], lower = patches[top + 16 * i + g + 8][quad + t];
#pragma unroll
                for (int j = 0; j < ACROSS; j++) {
                    Quad w = weights[left + 8 * j + g][quad + t];
                    multiply_16x8x8(values[i][j], upper.x, lower.x, w.x);
                    multiply_16x8x8(values[i][j], upper.y, lower.y, w.y);
                }
            }
        }
    }
    __device__ float value(int n) const { return values[n / 4 / ACROSS][n / 4 % ACROSS][n % 4]; }
    __device__ int row(int n) const { return top + n / 4 / ACROSS * 16 + n % 4 / 2 * 8 + g; }
    __device__ int column(int n) const { return left + n / 4 % ACROSS * 8 + 2 * t + n % 2; }
};
#else
typedef float4 Quad;
constexpr int PITCH = QUADS + 1;
__device__ inline Quad as_quad(float4 v) { return v; }

// Sixteen by sixteen threads each hold every sixteenth row and column.
struct Sums {
    static constexpr int DOWN = ROWS / 16, ACROSS = COLUMNS / 16, COUNT = DOWN * ACROSS;
    float values[DOWN][ACROSS] = {};
    int top = threadIdx.x / 16, left = threadIdx.x % 16;

    __device__ void add(const Quad (*patches)[PITCH], const Quad (*weights)[PITCH]) {
#pragma unroll 2
        for (int quad = 0; quad < QUADS; quad++) {
            Quad w[ACROSS];
#pragma unroll
            for (int j = 0; j < ACROSS; j++) w[j] = weights[left + 16 * j][quad];
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                Quad x = patches[top + 16 * i][quad];
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    values[i][j] = values[i][j] + x.x * w[j].x + x.y * w[j].y + x.z * w[j].z + x.w * w[j].w;
            }
        }
    }
    __device__ float value(int n) const { return values[n / ACROSS][n % ACROSS]; }
    __device__ int row(int n) const { return top + n / ACROSS * 16; }
    __device__ int column(int n) const { return left + n % ACROSS * 16; }
};
#endif

// An output pixel's window: its image, and where its top left corner lies in x.
struct Corner { int image, row, column; };

// The input under term k of a window, or null in the padding. Terms run over rows, then columns, then channels.
__device__ inline const float* under(const View& x, Window window, Corner corner, int k) {
    int tap = k / x.channels, row = corner.row + tap / window.width, column = corner.column + tap % window.width;
    bool inside = tap < window.height * window.width && x.holds(row, column);
    return inside ? &x.at(corner.image, row, column, k - tap * x.channels) : nullptr;
}

__device__ inline float4 gather(const View& x, Window window, Corner corner, int k) {
#if ALIGNED
    const float* quad = under(x, window, corner, k);
    return quad ? *(const float4*)quad : make_float4(0, 0, 0, 0);
#else
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float* term = under(x, window, corner, k + i);
        v[i] = term ? *term : 0;
    }
    return make_float4(v[0], v[1], v[2], v[3]);
#endif
}

// weights (groups, filters per group, depth), both padded with zeros to whole blocks. The grid runs over pixels, over
// groups and their filters, and over shares of the depth. With several shares, the sums go to `partial` unfinished.
KERNEL __launch_bounds__(THREADS, 1) convolve(
    View x, View y, Window window, const Quad* weights, Epilogue epilogue, float* partial,
    int pixels, int groups, int depth
) {
    __shared__ Quad patch_tile[ROWS][PITCH], weight_tile[COLUMNS][PITCH];
    int filters = y.channels / groups, blocks_per_group = gridDim.y / groups;
    int group = blockIdx.y / blocks_per_group, first_filter = blockIdx.y % blocks_per_group * COLUMNS;
    int quad = threadIdx.x % QUADS, own_row = threadIdx.x / QUADS, steps = depth / TERMS;
    int first = steps * blockIdx.z / gridDim.z * TERMS, last = steps * (blockIdx.z + 1) / gridDim.z * TERMS;
    x.channels /= groups, x.data += group * x.channels;
    weights += (Index)(blockIdx.y * COLUMNS + own_row) * depth / 4 + quad;

    constexpr int PATCHES = ROWS / LOADING_ROWS, FILTERS = COLUMNS / LOADING_ROWS;
    Corner corners[PATCHES];
#pragma unroll
    for (int i = 0; i < PATCHES; i++) {  // rows past the end repeat the last pixel, and are never stored
        int pixel = min((int)blockIdx.x * ROWS + own_row + i * LOADING_ROWS, pixels - 1), line = pixel / y.width;
        int row = line % y.height * window.stride - window.top, column = pixel % y.width * window.stride - window.left;
        corners[i] = {line / y.height, row, column};
    }
    float4 next_patches[PATCHES];
    Quad next_weights[FILTERS];
    Sums sums;
    for (int k = first; k <= last; k += TERMS) {
        if (k < last) {
#pragma unroll
            for (int i = 0; i < PATCHES; i++) next_patches[i] = gather(x, window, corners[i], k + 4 * quad);
#pragma unroll
            for (int i = 0; i < FILTERS; i++) next_weights[i] = weights[(i * LOADING_ROWS * depth + k) / 4];
        }
        if (k > first) sums.add(patch_tile, weight_tile);
        if (k == last) break;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PATCHES; i++) patch_tile[own_row + i * LOADING_ROWS][quad] = as_quad(next_patches[i]);
#pragma unroll
        for (int i = 0; i < FILTERS; i++) weight_tile[own_row + i * LOADING_ROWS][quad] = next_weights[i];
        __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < Sums::COUNT; n++) {
        int pixel = blockIdx.x * ROWS + sums.row(n), filter = first_filter + sums.column(n);
        int channel = group * filters + filter;
        if (pixel >= pixels || filter >= filters) continue;
        if (gridDim.z > 1) partial[((Index)blockIdx.z * pixels + pixel) * y.channels + channel] = sums.value(n);
        else y.at(pixel, channel) = epilogue(sums.value(n), pixel, channel);
    }
}
