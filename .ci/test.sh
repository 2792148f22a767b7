# The tests. Without MOE_FULL, the host devices run only a sample of the conformance suite.
step env MOE_FULL=1 MOE_REQUIRE_MPI=1 MOE_REQUIRE_PYTHON=1 go test ./...
step python3 -m unittest discover bench

# The portable back end runs on Mesa's lavapipe: the whole suite once, and a sample of it in every other setting.
lavapipe=(env MOE_REQUIRE_WEBGPU=1 LD_LIBRARY_PATH="$tools/conda/lib" VK_DRIVER_FILES="$tools/conda/share/vulkan/icd.d/lvp_icd.x86_64.json")
step "${lavapipe[@]}" go test ./experts/webgpu -run Conformance/Default
step "${lavapipe[@]}" go test -short ./experts/webgpu/... -skip Conformance/Default
step "${lavapipe[@]}" go test ./cli -run 'Device|GPU|Test/webgpu'
step "${lavapipe[@]}" go test ./parallel -run ThroughTheHost
step "${lavapipe[@]}" go test ./docs -run Commands/backends

step go test -short -race ./experts/cpu/... ./experts/internal/... -skip Conformance/go
