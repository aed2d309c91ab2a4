version: "2"
linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
    - durationcheck
    - errorlint
    - exhaustive
    - gocognit
    - gocritic
    - intrange
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # An example shows the calls that matter, without the checks of its deferred clean-up.
      - path: example_test\.go
        linters: [errcheck]
      # This one is in the code that cgo generates.
      - path: verbs/ibverbs/
        text: "dupSubExpr:"
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/krpingd/krpingd]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
