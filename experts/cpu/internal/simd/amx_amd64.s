#include "go_asm.h"
#include "textflag.h"

// Go's assembler lacks the AMX instructions. Each macro takes the numbers of tile registers, and of a base register.
#define AMX(third, opcode, modrm) BYTE $0xc4; BYTE $0xe2; BYTE $(third); BYTE $(opcode); BYTE $(modrm)
#define LDTILECFG_AX AMX(0x78, 0x49, 0x00)
#define TILERELEASE AMX(0x78, 0x49, 0xc0)
#define TILEZERO(t) AMX(0x7b, 0x49, 0xc0+8*t)
#define TILELOADDT1_SI_BX(t) AMX(0x79, 0x4b, 0x04+8*t); BYTE $0x1e
#define TILELOADD_SI_DX(t) AMX(0x7b, 0x4b, 0x04+8*t); BYTE $0x16
#define TILESTORED_SI_DX(t) AMX(0x7a, 0x4b, 0x04+8*t); BYTE $0x16
#define TDPBF16PS(sum, a, b) AMX(0x7a-8*b, 0x5c, 0xc0+8*sum+a)

// PRODUCTS loads a tile of input, and adds its products with both tiles of weights to two tiles of sums.
#define PRODUCTS(address, input, first, second) \
	LEAQ address, SI;           \
	TILELOADD_SI_DX(input);     \
	TDPBF16PS(first, 4, input); \
	TDPBF16PS(second, 5, input)

// PREFETCH8 prefetches 512 bytes from an address on.
#define PREFETCH4(at) PREFETCHT1 (at)(SI); PREFETCHT1 (at+64)(SI); PREFETCHT1 (at+128)(SI); PREFETCHT1 (at+192)(SI)
#define PREFETCH8(address) LEAQ address, SI; PREFETCH4(0); PREFETCH4(256)

#define STORE(t) LEAQ matrixTile_sums+1024*t(AX), SI; TILESTORED_SI_DX(t)

// Tile registers 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 input. They are released before the function returns,
// since the goroutine may then move to another thread.
//
// func multiplyAMX(arg *matrixTile)
TEXT ·multiplyAMX(SB), NOSPLIT, $0-8
	MOVQ  arg+0(FP), AX                // it starts with the configuration
	MOVQ  matrixTile_weights(AX), R11
	MOVQ  matrixTile_weights+8(AX), R12
	MOVQ  matrixTile_stride(AX), BX
	MOVQ  matrixTile_x(AX), DI
	MOVQ  matrixTile_steps(AX), CX
	MOVQ  matrixTile_ahead(AX), R10
	MOVQ  matrixTile_tokens(AX), DX
	SHLQ  $2, DX                       // bytes in a row of a tile of input or of sums
	MOVQ  DX, R8
	SHLQ  $4, R8                       // bytes in such a tile
	MOVQ  R8, R9
	IMULQ CX, R9                       // bytes from the high parts to the low ones
	LEAQ  (R9)(R9*2), R13
	LEAQ  (BX)(BX*1), R15              // bytes in two rows of weights
	LEAQ  (BX)(BX*2), R14              // and in three
	LDTILECFG_AX
	TILEZERO(0)
	TILEZERO(1)
	TILEZERO(2)
	TILEZERO(3)

step:
	MOVQ R11, SI
	TILELOADDT1_SI_BX(4)
	MOVQ R12, SI
	TILELOADDT1_SI_BX(5)
	PREFETCH8((R10))
	PRODUCTS((DI), 6, 0, 2)
	PREFETCH8((R10)(BX*8))
	PRODUCTS((DI)(R9*1), 7, 0, 2)
	CMPQ matrixTile_streams(AX), $2
	JEQ  second
	PREFETCH8((R10)(R15*8))
	PREFETCH8((R10)(R14*8))

second:
	CMPQ matrixTile_tiles(AX), $1
	JEQ  next
	PRODUCTS((DI)(R9*2), 6, 1, 3)
	PRODUCTS((DI)(R13*1), 7, 1, 3)

next:
	ADDQ $64, R11
	ADDQ $64, R12
	ADDQ R8, DI
	ADDQ $512, R10
	DECQ CX
	JNZ  step

	STORE(0)
	STORE(1)
	STORE(2)
	STORE(3)
	TILERELEASE
	RET

// func transposeAMX(arg *columns)
TEXT ·transposeAMX(SB), NOSPLIT, $0-8
	MOVQ      arg+0(FP), AX
	VMOVDQU32 columns_starts(AX), Z0
	MOVQ      columns_to(AX), DI
	MOVQ      columns_from(AX), SI
	MOVQ      columns_stride(AX), DX
	MOVQ      columns_count(AX), CX
	MOVL      $1, BX
	SHLL      CX, BX
	DECL      BX
	KMOVW     BX, K1                   // a bit for each column
	MOVQ      columns_length(AX), CX

row:
	KMOVW      K1, K2                  // the gather clears its mask
	VPXORD     Z1, Z1, Z1
	VPGATHERDD (SI)(Z0*4), K2, Z1
	VMOVDQU32  Z1, K1, (DI)
	ADDQ       $4, SI
	LEAQ       (DI)(DX*4), DI
	DECQ       CX
	JNZ        row
	VZEROUPPER
	RET
