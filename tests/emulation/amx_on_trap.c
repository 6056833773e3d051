// Runs AMX machine code on a CPU without it: each instruction traps, and is carried out here by Intel's description.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union { uint8_t bytes[16][64]; uint16_t halves[16][32]; float floats[16][16]; } Tile;
static __thread struct { Tile tiles[8]; int configured; } state;
long products;

static float widened(uint16_t half) {
    union { uint32_t bits; float value; } word = {(uint32_t)half << 16};
    return word.value;
}

static void emulate(int signal, siginfo_t* info, void* context) {
    static const int NAMES[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
    uint8_t *code = (uint8_t*)registers[REG_RIP], *next = code + 5, *address = 0;
    if (code[0] != 0xC4 || (code[1] & 31) != 2) abort();
    int form = code[3] << 8 | (code[2] & 3), mode = code[4] >> 6, base = code[4] & 7;  // the opcode and its prefix
    Tile* tile = &state.tiles[code[4] >> 3 & 7];
    int64_t stride = 0;
    if (mode != 3) {
        if (base == 4) {
            int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : registers[NAMES[index]] << (*next >> 6), base = *next++ & 7;
        }
        address = (uint8_t*)registers[NAMES[base | (~code[1] >> 2 & 8)]];
        address += mode == 1 ? *(int8_t*)next : mode == 2 ? *(int32_t*)next : 0;
        next += mode == 1 ? 1 : mode == 2 ? 4 : 0;
    }
    if (form == 0x4900) {  // ldtilecfg, or tilerelease
        memset(&state, 0, sizeof state);
        state.configured = mode != 3 && address[0] == 1;
        for (int i = 0; state.configured && i < 8; i++)
            if (((uint16_t*)address)[8 + i] != 64 || address[48 + i] != 16) abort();
    } else if (!state.configured) {
        abort();
    } else if (form == 0x4903) {  // tilezero
        memset(tile, 0, sizeof *tile);
    } else if (form == 0x4B03) {  // tileloadd
        for (int row = 0; row < 16; row++) memcpy(tile->bytes[row], address + row * stride, 64);
    } else if (form == 0x4B02) {  // tilestored
        for (int row = 0; row < 16; row++) memcpy(address + row * stride, tile->bytes[row], 64);
    } else if (form == 0x5C02) {  // tdpbf16ps
        Tile *a = &state.tiles[base], *b = &state.tiles[~code[2] >> 3 & 7];
        for (int m = 0; m < 16; m++)
            for (int k = 0; k < 32; k++)
                for (int n = 0; n < 16; n++)
                    tile->floats[m][n] += widened(a->halves[m][k]) * widened(b->halves[k / 2][2 * n + k % 2]);
        products++;
    } else {
        abort();
    }
    registers[REG_RIP] = (greg_t)next;
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, 0); }
