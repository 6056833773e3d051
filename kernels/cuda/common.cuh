// The records of kernels/records.py, as kernels receive them by value, and what most kernels share.

#define KERNEL extern "C" __global__ void
#define MINUS_INFINITY __int_as_float(0xff800000)
typedef long long Index;

// A channels-last map. The images of a batch follow one another, so a pixel's number runs through all of them.
struct View {
    float* data;
    int height, width, channels, step;
    __device__ float& at(Index pixel, int channel) const { return data[pixel * step + channel]; }
    __device__ float& at(int image, int row, int column, int channel) const {
        return at(((Index)image * height + row) * width + column, channel);
    }
    __device__ bool holds(int row, int column) const {
        return row >= 0 && row < height && column >= 0 && column < width;
    }
};

struct Window { int height, width, stride, top, left; };

enum Curve { RAMP, SIGMOID, SILU, MISH, HARD_SIGMOID, HARD_SWISH };
struct Activation { int curve; float slope, cap; };

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ inline float activate(float x, Activation how) {
    switch (how.curve) {
    case SIGMOID: return sigmoid(x);
    case SILU: return x * sigmoid(x);
    case MISH: {  // tanh(ln(1 + e)) = n / (n + 2), with n = e * (e + 2)
        float e = expf(fminf(x, 20)), n = e * (e + 2);
        return x * (n / (n + 2));
    }
    case HARD_SIGMOID: return fminf(fmaxf(x / 6 + 0.5f, 0), 1);
    case HARD_SWISH: return x * fminf(fmaxf(x / 6 + 0.5f, 0), 1);
    default: return x < 0 ? x * how.slope : x > how.cap ? how.cap : x;
    }
}

// What happens to a convolution's sum on its way to memory.
struct Epilogue {
    const float* bias;
    View residual;
    Activation activation;
    __device__ float operator()(float sum, Index pixel, int channel) const {
        return activate(sum + bias[channel], activation) + (residual.data ? residual.at(pixel, channel) : 0);
    }
};

__device__ inline Index thread_number() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// The one value of y that a thread makes. Neighbouring threads take neighbouring channels, so their accesses coalesce.
struct Place {
    int channel, pixel, column, row, image;
    __device__ Place(const View& y) {
        Index number = thread_number();
        pixel = number / y.channels, channel = number - (Index)pixel * y.channels;
        column = pixel % y.width, row = pixel / y.width % y.height, image = pixel / y.width / y.height;
    }
    // x's value here. A 1x1 map spreads over the pixels, and a map of one channel over the channels.
    __device__ float& of(const View& x) const {
        return x.at(x.height * x.width == 1 ? image : pixel, x.channels == 1 ? 0 : channel);
    }
};
