version: "2"
linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
    - depguard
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
    revive:
      enable-default-rules: true
      rules:
        - name: var-naming
          arguments: [[QPS], []] # QPs is a plural here, and not queries a second
    depguard:
      rules:
        # The bottom layer, which public packages may import too.
        base:
          list-mode: lax
          files: ["**/internal/base/**", "!$test"]
          deny: &project [{pkg: github.com/krpingd/krpingd, desc: docs/contributing/architecture.md has the layers}]
          allow:
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/verbs/fault$
        # The RDMA interface knows no test. Its conformance suite is one.
        verbs:
          list-mode: lax
          files: ["**/verbs/**", "!**/verbstest/**", "!**/verbs/devices/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs
            - github.com/krpingd/krpingd/internal/base/errno
            - github.com/krpingd/krpingd/internal/base/inet
            - github.com/krpingd/krpingd/internal/base/loop
            - github.com/krpingd/krpingd/internal/base/route
            - github.com/krpingd/krpingd/internal/base/sysfs
            - github.com/krpingd/krpingd/internal/base/timeout
        # This one hands the program's own choice of device to other programs.
        choice:
          list-mode: lax
          files: ["**/verbs/devices/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/internal/devices
        # The FUSE tree knows no RDMA.
        procfs:
          list-mode: lax
          files: ["**/procfs/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/internal/base/errno
            - github.com/krpingd/krpingd/internal/base/osutil
        # The other public packages know no daemon, and no provider.
        libraries:
          list-mode: lax
          files: ["**/krping/*.go", "**/kdapl/*.go", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/verbs/fault$
            - github.com/krpingd/krpingd/internal/base
        # Sessions, devices and the log know no tool.
        services:
          list-mode: lax
          files: ["**/internal/session/**", "**/internal/devices/**", "**/internal/kmsg/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/verbs/fault$
            - github.com/krpingd/krpingd/verbs/ibverbs$
            - github.com/krpingd/krpingd/verbs/iwarp$
            - github.com/krpingd/krpingd/verbs/roce$
            - github.com/krpingd/krpingd/kdapl
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/kmsg
            - github.com/krpingd/krpingd/internal/session/guard
        # The causes and the protocol depend on nothing above the bottom layer.
        vocabulary:
          list-mode: lax
          files: ["**/internal/finding/**", "**/internal/rpc/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/internal/base
        # A snapshot of a host runs no test.
        host:
          list-mode: lax
          files: ["**/internal/host/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs/gpu$
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/verbs/ibverbs$
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/devices
        # Probes and the agent that offers them need no session, and draw no conclusion.
        probes:
          list-mode: lax
          files: ["**/internal/probe/**", "**/internal/agent/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs/gpu$
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/krping$
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/devices
            - github.com/krpingd/krpingd/internal/finding
            - github.com/krpingd/krpingd/internal/host
            - github.com/krpingd/krpingd/internal/probe
            - github.com/krpingd/krpingd/internal/rpc
            - github.com/krpingd/krpingd/internal/session/guard
        # The doctor and fabric reach a host only through an agent or a snapshot.
        diagnosis:
          list-mode: lax
          files: ["**/internal/doctor/**", "**/internal/fabric/**", "**/internal/hostlist/**", "**/internal/locate/**", "**/internal/topology/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/verbs/ibverbs$
            - github.com/krpingd/krpingd/krping$
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/agent
            - github.com/krpingd/krpingd/internal/devices
            - github.com/krpingd/krpingd/internal/doctor
            - github.com/krpingd/krpingd/internal/fabric
            - github.com/krpingd/krpingd/internal/finding
            - github.com/krpingd/krpingd/internal/host
            - github.com/krpingd/krpingd/internal/locate
            - github.com/krpingd/krpingd/internal/probe
            - github.com/krpingd/krpingd/internal/rpc
            - github.com/krpingd/krpingd/internal/topology
        # A tool knows nothing of who runs it.
        tools:
          list-mode: lax
          files: ["**/internal/tool/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs/gpu$
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/verbs/fault$
            - github.com/krpingd/krpingd/kdapl
            - github.com/krpingd/krpingd/krping$
            - github.com/krpingd/krpingd/procfs
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/agent
            - github.com/krpingd/krpingd/internal/devices
            - github.com/krpingd/krpingd/internal/doctor
            - github.com/krpingd/krpingd/internal/fabric
            - github.com/krpingd/krpingd/internal/finding
            - github.com/krpingd/krpingd/internal/host
            - github.com/krpingd/krpingd/internal/probe
            - github.com/krpingd/krpingd/internal/rpc
            - github.com/krpingd/krpingd/internal/session
            - github.com/krpingd/krpingd/internal/tool
            - github.com/krpingd/krpingd/internal/topology
        # Both ends of what a command asks of a daemon.
        attach:
          list-mode: lax
          files: ["**/internal/attach/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/agent
            - github.com/krpingd/krpingd/internal/finding
            - github.com/krpingd/krpingd/internal/rpc
            - github.com/krpingd/krpingd/internal/session
        # The daemon and the commands reach the tools only through their table.
        front-ends:
          list-mode: lax
          files: ["**/internal/daemon/**", "**/internal/cli/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/verbs$
            - github.com/krpingd/krpingd/krping$
            - github.com/krpingd/krpingd/procfs
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/attach
            - github.com/krpingd/krpingd/internal/daemon
            - github.com/krpingd/krpingd/internal/agent
            - github.com/krpingd/krpingd/internal/finding
            - github.com/krpingd/krpingd/internal/host
            - github.com/krpingd/krpingd/internal/probe
            - github.com/krpingd/krpingd/internal/rpc
            - github.com/krpingd/krpingd/internal/devices
            - github.com/krpingd/krpingd/internal/kmsg
            - github.com/krpingd/krpingd/internal/session
            - github.com/krpingd/krpingd/internal/tool$
        # The sandbox reaches a daemon only through its files.
        sandbox:
          list-mode: lax
          files: ["**/internal/sandbox/**", "!$test"]
          deny: *project
          allow:
            - github.com/krpingd/krpingd/internal/base
            - github.com/krpingd/krpingd/internal/sandbox
    exhaustive:
      ignore-enum-types: ^syscall\.(Errno|Signal)$
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # An example shows the calls that matter, without the checks of its deferred clean-up.
      - path: example_test\.go
        linters: [errcheck]
      # This one is in the code that cgo generates.
      - path: verbs/(ibverbs|gpu)/
        text: "dupSubExpr:"
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/krpingd/krpingd]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
