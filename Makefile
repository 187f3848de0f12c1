export CGO_ENABLED = 0
# The tag grpcnotrace makes the binary smaller. Tests and linters have it too, so that they share what is compiled.

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
AS_ROOT := $(if $(SUDO),-exec 'sudo --preserve-env env PATH=$(PATH)')
TOOLS := bin/kubectl bin/helm bin/etcd

PLATFORMS ?= linux/amd64 linux/arm64 darwin/arm64 darwin/amd64 windows/amd64
VERSION ?= $(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null || echo v0.0.0-devel)

# RELEASE is the commit of the latest release, from which an upgrade must work.
RELEASE := 02fa4fc
RELEASED := $(CURDIR)/bin/release-$(RELEASE)

.PHONY: build dist demo test test-operator test-upgrade test-firewall test-vm test-backup test-extension test-console test-prometheus picture conformance parity race bench soak fuzz lint tools runc generate clean

build: ## Build bin/wherry.
	go build -tags=grpcnotrace -ldflags='-s -w' -o bin/wherry ./cmd/wherry

dist: ## Fill dist/ with a binary for each of $PLATFORMS, Debian packages and checksums.
	packaging/dist $(VERSION) $(PLATFORMS)

demo: build runc ## Roll a sample application under load, and catch a broken release.
	$(SUDO) bin/wherry demo

test: tools runc test-operator ## Run every test. Those with real containers need root.
	@# Go's cache of results cannot see the programs that tests build and run.
	go test $(AS_ROOT) -tags=invariants,grpcnotrace -vet=off -ldflags='-s -w' -count=1 -timeout=20m ./...

test-operator: build ## Test examples/operator on wherrytest, and through envtest on Wherry.
	KUBEBUILDER_ASSETS= go -C examples/operator test -tags=grpcnotrace -vet=off -ldflags='-s -w' -count=1 -parallel 20 .
	KUBEBUILDER_ASSETS=$$(bin/wherry envtest --dir $(CURDIR)/bin/envtest) && export KUBEBUILDER_ASSETS && \
		go -C examples/operator test -tags=envtest,grpcnotrace -vet=off -ldflags='-s -w' -count=1 -run 'TestSite|TestEnvtest' .

RACED := ./internal/store/... ./internal/api ./test/api ./internal/controller/... ./internal/node/agent ./internal/edge/... ./wherrytest
race: tools runc ## Run the concurrent parts, and a rollout of real containers, under the race detector. It needs a C compiler.
	CGO_ENABLED=1 go test -race -tags=grpcnotrace -vet=off -ldflags='-s -w' -count=1 -timeout=20m $(RACED)
	go test $(AS_ROOT) -tags=invariants,grpcnotrace -vet=off -ldflags='-s -w' -count=1 ./test/e2e -run BehindTheIngress -race-server

test-upgrade: tools runc $(RELEASED)/wherry ## Upgrade a server and a joined node from the latest release under load, and restore its backup.
	go test $(AS_ROOT) -tags=invariants,grpcnotrace,upgrade -vet=off -ldflags='-s -w' -count=1 -timeout=20m -v ./test/e2e \
		-run TheRelease -release $(RELEASED)/wherry

test-firewall: tools runc ## Follow the production guide behind a real ufw, in private namespaces.
	@test -x /usr/sbin/ufw || tools/install-package ufw
	go test $(AS_ROOT) -tags=invariants,grpcnotrace -vet=off -ldflags='-s -w' -count=1 ./test/e2e -run ManualsCommands/production -ufw

test-vm: $(RELEASED)/wherry ## Test the Debian package on an emulated server of 512 MiB, in every case or those that match $CASE.
	@tools/install-package mmdebstrap qemu-system-x86 qemu-utils e2fsprogs openssh-client
	go test $(AS_ROOT) -tags=vm -vet=off -ldflags='-s -w' -count=1 -timeout=2h -v -run 'TestSmallServer/$(CASE)' ./test/vm \
		-release $(RELEASED)

test-backup: tools runc ## Back up PostgreSQL and a volume of 1 GiB through restic, kill 20 backups and restores, and clone on XFS.
	@tools/install-package restic
	@test -x /usr/sbin/mkfs.xfs || tools/install-package xfsprogs
	@test -d /usr/lib/postgresql || tools/install-package postgresql
	go test $(AS_ROOT) -tags=restic -ldflags='-s -w' -count=1 -timeout=1h -v -parallel 1 ./test/e2e -run 'Restic|Kill9InABackup' -backup-kills 20
	go test $(AS_ROOT) -ldflags='-s -w' -count=1 ./internal/node/snapshot -mkfs xfs -seeds 100

test-console: tools runc ## Drive the console in Chromium, and save pictures of its pages in $SCREENSHOTS if that is set.
	@test -x /usr/bin/chromedriver || tools/install-package chromium-driver
	go test $(AS_ROOT) -tags=browser -ldflags='-s -w' -count=1 -timeout=20m ./test/e2e -run InABrowser \
		-screenshots '$(abspath $(SCREENSHOTS))' -picture '$(abspath $(PICTURE))'

test-prometheus: PATH := $(CURDIR)/bin/conda/bin:$(PATH)
test-prometheus: tools runc ## Scrape nodes and the API with conda-forge's Prometheus, which micromamba installs.
	@test -x bin/conda/bin/prometheus || micromamba create --yes --quiet --prefix $(CURDIR)/bin/conda --channel conda-forge prometheus
	go test $(AS_ROOT) -tags=prometheus -ldflags='-s -w' -count=1 -timeout=20m -v ./test/e2e -run TestPrometheus

picture: ## Redraw the README's picture of the console.
	$(MAKE) test-console PICTURE=docs/console.png

conformance: tools runc ## Run others' conformance suites with real containers: Cyclonus, for NetworkPolicy, and the Gateway API's.
	go -C tools build -ldflags='-s -w' -o ../bin/ ./cyclonus sigs.k8s.io/gateway-api/conformance/echo-basic
	go -C tools test -c -vet=off -ldflags='-s -w' -o ../bin/gateway-conformance ./gateway
	go test $(AS_ROOT) -tags=conformance -vet=off -ldflags='-s -w' -count=1 -timeout=2h -v ./test/e2e -run TestConformance

test-extension: tools runc ## Run an extension API server on k8s.io/apiserver, which is slow to build, in a pod.
	go -C tools build -ldflags='-s -w' -o ../bin/ ./extension
	go test $(AS_ROOT) -tags=extension -vet=off -ldflags='-s -w' -count=1 -v ./test/e2e -run ExtensionServer

parity: tools runc ## Compare the API with upstream's binaries in $WHERRY_UPSTREAM, and rewrite the golden verdicts.
	go test -ldflags='-s -w' -count=1 -timeout=1h -v ./test/parity -upstream -update
	go test $(AS_ROOT) -ldflags='-s -w' -count=1 -v ./test/e2e -run 'TestProxy$$' -upstream

bench: build ## Measure beside upstream's binaries in $WHERRY_UPSTREAM, and redraw the chart.
	@tools/install-package wrk
	go run ./test/bench/control -chart docs/performance.svg
	go run ./test/bench/control growth
	go run ./test/bench/control limits
	go test -run '^$$' -p 1 -bench 'ToAn|Quota|Allocation|Churn|NewPod' ./wherrytest ./test/api ./internal/controller ./internal/registry/ownership
	go run $(AS_ROOT) ./test/bench/node
	go run $(AS_ROOT) ./test/bench/edge

soak: tools ## Kill the server under load 200 times, put etcd's servers through 5 rounds of faults, and an operator through 200 seeds.
	go test $(AS_ROOT) -count=1 -timeout=1h -v ./test/e2e -run 'TestKill9|TestHistoriesAreLinearizable' -kills 200 -fault-rounds 5
	go -C examples/operator test -count=1 -parallel 20 -run Survives . -seeds 200

FUZZTIME ?= 10s
fuzz: ## Run each fuzz target for $FUZZTIME, or those whose names match $FUZZ.
	SUDO=$(SUDO) tools/fuzz $(FUZZTIME) '$(FUZZ)' $(FUZZFLAGS)

# The linter caches findings by content, with their paths, so each checkout needs a cache of its own.
lint: export GOLANGCI_LINT_CACHE ?= $(HOME)/.cache/golangci-lint$(CURDIR)
lint: bin/golangci-lint ## Vet and lint all code.
	go vet -tags=grpcnotrace,upgrade,vm,restic,browser,prometheus,extension,conformance ./...
	bin/golangci-lint run ./...
	cd examples/operator && go vet -tags=envtest,grpcnotrace . && ../../bin/golangci-lint run .

tools: $(TOOLS) ## Build the programs that tests run, at the versions in tools/go.mod.

$(TOOLS) &: tools/go.mod
	go -C tools build -ldflags='-s -w' -o ../bin/ ./kubectl ./etcd helm.sh/helm/v4/cmd/helm
	touch $(TOOLS)

# The release's binary is kept with what packages it. The rest of its source goes.
$(RELEASED)/wherry:
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive -o $(@D)/source/all.tar $(RELEASE) && tar -C $(@D)/source -xf $(@D)/source/all.tar
	go -C $(@D)/source build -buildvcs=false -tags=grpcnotrace -ldflags='-s -w' ./cmd/wherry
	cd $(@D) && mv source/packaging source/LICENSE source/wherry . && rm -r source

bin/golangci-lint: tools/install-linter
	tools/install-linter bin

runc: ## Install runc from the system's packages, if it is missing.
	@tools/install-package runc

generate: ## Regenerate the embedded schemas, and the AppArmor profile.
	tools/schemas/generate
	go test ./internal/node/oci -run DefaultProfile -update-profile

clean:
	rm -rf bin dist
