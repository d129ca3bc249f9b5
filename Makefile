# What a contributor does. Each target installs the tools that it lacks, and uses sudo where it needs root.

export PATH := $(HOME)/.cargo/bin:$(PATH)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PATH=$(PATH))
BINARY := target/release/coracle

.PHONY: build build-tests run test test-code test-lab test-cri test-kubeadm test-guest test-lab-v2 lint bench bench-scale bench-floor tools-build tools-test

build: tools-build
	cargo build --release --locked

build-tests: tools-build
	cargo test --workspace --locked --no-run

# Runs the example pod.
run: build
	$(AS_ROOT) examples/run $(BINARY) examples/web.yaml

test: test-code test-lab test-cri test-kubeadm test-guest

# Unit and property tests, and the Rust tests on real containers.
test-code: tools-test
	cargo test --workspace --locked $(if $(AS_ROOT),--config 'target."cfg(unix)".runner="$(AS_ROOT)"')

# The lab's cases, or those of CASES.
test-lab: build tools-test
	$(AS_ROOT) tests/lab/check $(BINARY) $(CASES)

test-cri: build tools-test
	@if command -v critest >/dev/null; then $(AS_ROOT) tests/lab/critest $(BINARY); \
	else echo "The CRI validation suite was NOT run: critest, of kubernetes-sigs/cri-tools 1.34, is not on PATH."; fi

# kubeadm init and join, with two nodes.
test-kubeadm: build tools-test
	$(AS_ROOT) tests/kubeadm/run $(BINARY)

# Limits and eviction on pure cgroup v2 with each driver, in QEMU.
test-guest: build tools-test
	$(AS_ROOT) tests/guest/limits $(BINARY)

# The lab's cases on pure cgroup v2, with a control plane in QEMU. It is slow, and not a part of `test`.
test-lab-v2: build tools-test
	$(AS_ROOT) tests/lab/guest -- env LAB_SLOW=10 GOGC=400 tests/lab/check --jobs 3 --clusters 1 $(BINARY) \
		$(or $(CASES),tests/lab/cases/first tests/lab/cases/resources)

lint: tools-build
	@scripts/install-tools lint
	scripts/lint

# Ten minutes, beside the upstream node.
bench: build tools-test
	$(AS_ROOT) tests/lab/bench $(BINARY)

# What 1,000 pods and a pull of 2 GB cost.
bench-scale: build tools-test
	$(AS_ROOT) tests/lab/lab run --no-start --config '{"maxPods": 1100}' $(BINARY) -- scale

# What the API server and the CNI plugins take with no node.
bench-floor: build tools-test
	$(AS_ROOT) tests/lab/lab run --no-start $(BINARY) -- floor

tools-build:
	@scripts/install-tools build

tools-test: tools-build
	@scripts/install-tools test
