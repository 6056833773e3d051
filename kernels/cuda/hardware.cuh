// The instructions that only a GPU has, each behind one function.
#ifndef HARDWARE_CUH
#define HARDWARE_CUH

// Two floats as a pair of float16, with `low` in the low bits.
__device__ inline unsigned pack_halves(float low, float high) {
    unsigned pair;
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// On a warp's tensor cores: sums (16,8) += a (16,8) . b (8,8). With g = lane / 4 and t = lane % 4, a lane holds
// terms 2t and 2t+1 of rows g and g+8 of a and of column g of b, and columns 2t and 2t+1 of rows g and g+8 of sums.
__device__ inline void multiply_16x8x8(float (&sums)[4], unsigned a_upper, unsigned a_lower, unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a_upper), "r"(a_lower), "r"(b));
}

#endif
