//go:build linux && (amd64 || arm64) && !nocuda && !gorgoniacu

package driver_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestStandInLibrary runs the GPU tests in child processes that load testdata/libcuda.c as their driver.
// That holds the bindings to the real cuda.h on a machine without a GPU.
func TestStandInLibrary(t *testing.T) {
	nvcc, err := exec.LookPath("nvcc")
	if err != nil {
		t.Skip("the stand-in library needs nvcc, for cuda.h")
	}
	dir := t.TempDir()
	out, err := exec.CommandContext(t.Context(), nvcc, "-shared", "-cudart=none", "-cudadevrt=none", "-Xcompiler=-fPIC",
		"-o", filepath.Join(dir, "libcuda.so.1"), filepath.Join("testdata", "libcuda.c")).CombinedOutput()
	require.NoError(t, err, "%s", out)

	run := func(tests string, settings ...string) (string, error) {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run="+tests)
		child.Env = append(append(os.Environ(), "LD_LIBRARY_PATH="+dir, "MOE_REQUIRE_GPU=1"), settings...)
		out, err := child.CombinedOutput()
		return string(out), err
	}

	report, err := run("^TestGPU")
	require.NoError(t, err, report)
	assert.Contains(t, report, "{Name:Stand-in Major:9 Minor:0 Multiprocessors:132 L2Bytes:52428800 ")

	for setting, want := range map[string]string{
		"FAKE_CUDA_VERSION=11080": "CUDA 12.0 or later (release 525 or later) is needed, but this one is for CUDA 11.8",
		"FAKE_CUDA_INIT=100":      "an NVIDIA GPU that this process can use is needed: cuInit: CUDA_ERROR_NO_DEVICE",
		"FAKE_CUDA_INIT=12345":    "cuInit: CUDA error 12345",
	} {
		report, err := run("^TestGPUDescribesItself$", setting)
		assert.Error(t, err, setting)
		assert.Contains(t, report, want)
	}
}
