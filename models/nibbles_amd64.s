#include "textflag.h"

// func joinBlocks(dst, codes, scales []byte)
TEXT ·joinBlocks(SB), NOSPLIT, $0-72
	MOVQ dst_base+0(FP), DI
	MOVQ codes_base+24(FP), SI
	MOVQ scales_base+48(FP), BX
	MOVQ scales_len+56(FP), CX
	MOVQ $0x0f0f0f0f0f0f0f0f, AX
	MOVQ AX, X3

block:
	// Exchange the high nibbles of the first eight bytes with the low nibbles of the last eight.
	MOVQ  (SI), X0
	MOVQ  8(SI), X1
	MOVO  X0, X2
	PSRLQ $4, X2
	PXOR  X1, X2
	PAND  X3, X2
	PXOR  X2, X1
	PSLLQ $4, X2
	PXOR  X2, X0

	// Write the scale, and then the bytes of the two halves in turn.
	PUNPCKLBW X1, X0
	MOVB      (BX), AX
	MOVB      AX, (DI)
	MOVOU     X0, 1(DI)

	ADDQ $16, SI
	ADDQ $17, DI
	INCQ BX
	DECQ CX
	JNZ  block
	RET
