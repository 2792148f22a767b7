package main

// blockFormats lists the quantized types. Package quant has their layouts, and their decoders in plain Go.
var blockFormats = []blockFormat{
	block("Q4_0", 32, 18, 32, q4_0).withSmallCodes(),
	block("Q4_1", 32, 20, 32, q4_1).withOffsets(32).withSmallCodes(),
	block("Q5_0", 32, 22, 32, q5_0).withSmallCodes(),
	block("Q5_1", 32, 24, 32, q5_1).withOffsets(32).withSmallCodes(),
	block("Q8_0", 32, 34, 32, q8_0),
	block("Q1_0", 128, 18, 128, q1_0),
	block("TQ1_0", 256, 54, 256, tq1_0),
	block("TQ2_0", 256, 66, 256, tq2_0),

	block("Q2_K", 256, 84, 256, q2_K).withOffsets(16).withZippedCodes(),
	block("Q3_K", 256, 110, 256, q3_K).withZippedCodes(),
	block("Q4_K", 256, 144, 256, q4_K).withOffsets(32).withSmallCodes(), // its largest word is 63·15
	block("Q5_K", 256, 176, 128, q5_K).withOffsets(32).withSmallCodes(), // 63·31
	block("Q6_K", 256, 210, 64, q6_K).withZippedCodes(),                 // 128·32

	block("IQ1_S", 256, 50, 256, iq1_s).withBook(8, 8).withSmallCodes(),
	block("IQ1_M", 256, 56, 256, iq1_m).withBook(8, 8).withZippedCodes(),
	block("IQ2_XXS", 256, 66, 128, iq2_xxs).withBook(8, 1).withSmallCodes(), // 31·43
	block("IQ2_XS", 256, 74, 128, iq2_xs).withBook(8, 1).withZippedCodes(),
	block("IQ2_S", 256, 82, 128, iq2_s).withBook(8, 1).withZippedCodes(),
	block("IQ3_XXS", 256, 98, 128, iq3_xxs).withBook(4, 1).withSmallCodes(), // 31·62
	block("IQ3_S", 256, 110, 256, iq3_s).withBook(4, 1).withSmallCodes(),
	block("IQ4_NL", 32, 18, 32, iq4_nl),
	block("IQ4_XS", 256, 136, 32, iq4_xs),

	block("MXFP4", 32, 17, 32, mxfp4).withExponents().withSmallCodes(),
	block("NVFP4", 64, 36, 16, nvfp4).withScalesBeside(),
	block("F8E4M3", 32, 32, 32, f8e4m3).withScalesBeside().asFloats(),
	block("U4", 32, 16, 32, u4).withScalesBeside().withOffsets(32).withSmallCodes(),
	block("U8", 32, 32, 32, u8).withScalesBeside().withOffsets(32),
	block("Int4G128", 32, 16, 32, int4).withScalesBeside().withSmallCodes(),
}

func block(name string, weights, bytes, group int, decode func(*decoder)) blockFormat {
	return blockFormat{name: name, weights: weights, bytes: bytes, group: group, decode: decode}
}
