# What a contributor does. Each target installs the tools that it lacks, and uses sudo where it needs root.

export PATH := $(HOME)/.cargo/bin:$(PATH)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PATH=$(PATH))
BINARY := target/release/coracle

.PHONY: build run test test-code test-lab test-cri test-kubeadm test-guest lint bench tools-build tools-test

build: tools-build
	cargo build --release --locked

# Runs the example pod.
run: build
	$(AS_ROOT) examples/run $(BINARY) examples/web.yaml

test: test-code test-lab test-cri test-kubeadm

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

# Limits on pure cgroup v2 with each driver, in QEMU. It is slow, and not a part of `test`.
test-guest: build tools-test
	$(AS_ROOT) tests/guest/limits $(BINARY)

lint: tools-build
	@scripts/install-tools lint
	scripts/lint

# Ten minutes, beside the upstream node.
bench: build tools-test
	$(AS_ROOT) tests/lab/bench $(BINARY)

tools-build:
	@scripts/install-tools build

tools-test: tools-build
	@scripts/install-tools test
