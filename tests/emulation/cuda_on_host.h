// Lets g++ compile a .cu file. A block's threads are fibres, each running until it has to wait for the others.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>
#include <algorithm>
#include <functional>
#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define HARDWARE_CUH
using std::min;

struct Dimensions { unsigned x, y, z; };
static Dimensions threadIdx, blockIdx, blockDim, gridDim;
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __fmul_rn(float a, float b) { volatile float product = a * b; return product; }
inline int atomicAdd(int* counter, int amount) { return (*counter += amount) - amount; }

namespace host {
constexpr int MOST_THREADS = 512, STACK = 1 << 16;
struct Fibre { jmp_buf state; bool made, finished; alignas(16) char stack[STACK]; };
struct Barrier { unsigned waiting, generation; };
static Fibre fibres[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static jmp_buf scheduler;
static std::function<void()> body;
static long progress;

static void pause() { if (!_setjmp(fibres[threadIdx.x].state)) _longjmp(scheduler, 1); }

static void meet(Barrier& barrier, unsigned count) {
    unsigned generation = barrier.generation;
    progress++;
    if (++barrier.waiting == count) barrier = {0, generation + 1};
    do pause(); while (barrier.generation == generation);
}

static void live() {
    for (;; pause()) body(), fibres[threadIdx.x].finished = true, progress++;
}

static __attribute__((noinline)) void resume(Fibre& fibre) {
    if (_setjmp(scheduler)) return;
    if (fibre.made) _longjmp(fibre.state, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibre.stack, 0, STACK};
    makecontext(&context, live, 0);
    fibre.made = true;
    setcontext(&context);
}

// False if some threads wait for others that will never come.
static bool run_block(bool backwards) {
    for (unsigned i = 0; i < blockDim.x; i++) fibres[i].finished = false;
    for (bool busy = true; busy;) {
        busy = false, progress = 0;
        for (unsigned i = 0; i < blockDim.x; i++) {
            threadIdx.x = backwards ? blockDim.x - 1 - i : i;
            if (!fibres[threadIdx.x].finished) resume(fibres[threadIdx.x]), busy = true;
        }
        if (busy && !progress) return false;
    }
    return true;
}

template <class... Types, size_t... I>
void call(void (*kernel)(Types...), void** arguments, std::index_sequence<I...>) { kernel(*(Types*)arguments[I]...); }

// shape holds the grid, the threads per block, whether to run backwards, the count of arguments, and their sizes.
template <class... Types>
int launch(void (*kernel)(Types...), void** arguments, const unsigned* shape) {
    const unsigned sizes[] = {sizeof...(Types), sizeof(Types)...};
    if (shape[5] != sizes[0] || memcmp(shape + 5, sizes, sizeof sizes)) return 1;
    gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
    body = [=] { call(kernel, arguments, std::index_sequence_for<Types...>()); };
    for (unsigned blocks = gridDim.x * gridDim.y * gridDim.z, i = 0; i < blocks; i++) {
        unsigned n = shape[4] ? blocks - 1 - i : i;
        blockIdx = {n % gridDim.x, n / gridDim.x % gridDim.y, n / gridDim.x / gridDim.y};
        if (!run_block(shape[4])) return 2;
    }
    return 0;
}
}  // namespace host

inline void __syncthreads() { host::meet(host::block_barrier, blockDim.x); }

inline unsigned pack_halves(float low, float high) {
    return __builtin_bit_cast(unsigned short, (_Float16)low) | (unsigned)__builtin_bit_cast(unsigned short, (_Float16)high) << 16;
}

// By the fragment layout that the PTX manual gives for mma.m16n8k8.
inline void multiply_16x8x8(float (&sums)[4], unsigned a_upper, unsigned a_lower, unsigned b) {
    static float a_matrix[host::MOST_THREADS / 32][16][8], b_matrix[host::MOST_THREADS / 32][8][8];
    int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto half = [](unsigned pair, int i) { return (float)__builtin_bit_cast(_Float16, (unsigned short)(pair >> 16 * i)); };
    for (int i = 0; i < 2; i++) {
        a_matrix[warp][g][2 * t + i] = half(a_upper, i), a_matrix[warp][g + 8][2 * t + i] = half(a_lower, i);
        b_matrix[warp][2 * t + i][g] = half(b, i);
    }
    host::meet(host::warp_barriers[warp], 32);
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) sums[i] += a_matrix[warp][g + i / 2 * 8][k] * b_matrix[warp][k][2 * t + i % 2];
    host::meet(host::warp_barriers[warp], 32);
}
