version: "2"
run:
  timeout: 15m
  build-tags: [grpcnotrace, invariants, envtest, upgrade, vm, restic, browser, prometheus, conformance, extension]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - lll
    - misspell
    - nolintlint
    - unconvert
    - usestdlibvars
  settings:
    lll:
      line-length: 140
      tab-width: 4
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      checks:
        - all
        - -ST1003 # API field names follow Kubernetes' spelling
        - -ST1005 # clients match on upstream's capitalised messages
        - -SA1019 # deprecated API fields and kinds are still served
        - -QF1008 # naming an embedded field is often clearer
  exclusions:
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
