# The committed kernels are what their sources give.
step go run ./kernels/internal/build -check

generated() { sha256sum experts/cpu/internal/simd/generated_*; }
committed=$(generated)
step go generate ./experts/cpu/...
generated | step diff - <(echo "$committed")
