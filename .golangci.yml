version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - errorlint
    - gocheckcompilerdirectives
    - intrange
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    revive:
      rules:
        - name: exported # everything that a user can import has a doc comment
          arguments: [disable-stuttering-check]
        - name: package-comments
    depguard:
      rules:
        # The first rules hold the order of CONTRIBUTING.md: of our packages, each group may import only those that it allows.
        leaves:
          list-mode: lax
          files:
            - "${base-path}/mask/**"
            - "${base-path}/kernels/**"
            - "${base-path}/cuda/driver/**"
            - "${base-path}/models/tensorfile/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/cuda/internal
          deny: &above
            - {pkg: github.com/moe/moe, desc: "imports run one way: see CONTRIBUTING.md"}
        # The routing rule.
        router:
          list-mode: lax
          files:
            - "${base-path}/router/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
          deny: *above
        # The contract of a back end, and the foundations. The compiler refuses a cycle among them.
        foundations:
          list-mode: lax
          files:
            - "${base-path}/experts/*.go"
            - "${base-path}/internal/**"
            - "!${base-path}/internal/{testkit,capture,prune}/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
            - github.com/moe/moe/router
            - github.com/moe/moe/experts$
          deny: *above
        # No back end but CUDA knows CUDA, and none knows the layer.
        back-ends:
          list-mode: lax
          files:
            - "${base-path}/experts/{cpu,reference,webgpu,internal}/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
            - github.com/moe/moe/router
            - github.com/moe/moe/experts
          deny: *above
        cuda:
          list-mode: lax
          files:
            - "${base-path}/cuda/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
            - github.com/moe/moe/router
            - github.com/moe/moe/experts$
            - github.com/moe/moe/cuda
          deny: *above
        # A checkpoint is read into a description, without a device.
        models:
          list-mode: lax
          files:
            - "${base-path}/models/**"
            - "${base-path}/internal/{capture,prune}/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
            - github.com/moe/moe/router
            - github.com/moe/moe/experts$
            - github.com/moe/moe/models
          deny: *above
        # The root package reaches no GPU back end, so a program without one links none.
        layer:
          list-mode: lax
          files:
            - "${base-path}/*.go"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
            - github.com/moe/moe/router
            - github.com/moe/moe/experts$
            - github.com/moe/moe/experts/cpu
            - github.com/moe/moe/experts/reference
            - github.com/moe/moe/models
          deny: *above
        # Layers that outgrow one GPU work on any device. Only the NCCL transport needs CUDA.
        outgrown:
          list-mode: lax
          files:
            - "${base-path}/offload/**"
            - "${base-path}/parallel/**"
            - "!${base-path}/parallel/nccl/**"
            - "!$test"
          allow:
            - github.com/moe/moe/internal
            - github.com/moe/moe/mask
            - github.com/moe/moe/router
            - github.com/moe/moe/experts$
            - github.com/moe/moe/experts/cpu
            - github.com/moe/moe/experts/reference
            - github.com/moe/moe$
            - github.com/moe/moe/parallel
          deny: *above
        # The examples must build when they are copied out of the module.
        examples:
          list-mode: lax
          files:
            - "${base-path}/examples/**"
          deny:
            - {pkg: github.com/moe/moe/internal, desc: "an example uses public packages only"}
        # Heavy libraries stay with those who ask for them.
        command:
          list-mode: lax
          files:
            - "$all"
            - "!${base-path}/cli/**"
            - "!${base-path}/cmd/**"
            - "!${base-path}/.ci/**"
            - "!$test"
          deny:
            - {pkg: github.com/moe/moe/cli, desc: "only a main package imports the command"}
            - {pkg: gonum.org/v1/plot, desc: "only the command draws"}
            - {pkg: github.com/alecthomas/kong, desc: "only the command parses flags"}
            - {pkg: github.com/schollz/progressbar, desc: "only the command shows progress"}
        # A program that links gorgonia.org/cu ends before main on a machine without a GPU.
        gorgoniacu:
          list-mode: lax
          files:
            - "$all"
            - "!${base-path}/cuda/gorgoniacu/**"
            - "!${base-path}/examples/longcat-shortcut/**"
          deny:
            - {pkg: gorgonia.org/cu, desc: "only its driver and its example import it"}
        # Test equipment stays out of the product.
        test-equipment:
          list-mode: lax
          files:
            - "$all"
            - "!${base-path}/internal/testkit/**"
            - "!${base-path}/experts/conformance/**"
            - "!${base-path}/**/*test/**"
            - "!$test"
          deny:
            - {pkg: github.com/moe/moe/internal/testkit, desc: "it is for tests only"}
            - {pkg: github.com/moe/moe/experts/conformance, desc: "it is for tests only"}
            - {pkg: github.com/stretchr/testify, desc: "it is for tests only"}
  exclusions:
    presets:
      - std-error-handling
    rules:
      - {path: (^|/)internal/, linters: [revive], text: "^exported:"}

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
