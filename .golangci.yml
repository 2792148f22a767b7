version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - copyloopvar
    - errorlint
    - gocheckcompilerdirectives
    - intrange
    - nolintlint
    - unconvert
    - usestdlibvars
    - wastedassign
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
