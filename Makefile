# What a contributor does. Each target installs the tools that it lacks, and uses sudo where it needs root.

export PATH := $(HOME)/.cargo/bin:$(PATH)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PATH=$(PATH))
BINARY := target/release/coracle

.PHONY: build build-tests run package lint bench bench-scale bench-floor tools-build tools-test
.PHONY: test test-code test-lab test-cri test-e2e test-kubeadm test-guest test-lab-v2 test-power-cuts test-soak test-package test-upgrade

build: tools-build
	cargo build --release --locked

build-tests: tools-build
	cargo test --workspace --locked --no-run

# Runs the example pod.
run: build
	$(AS_ROOT) examples/run $(BINARY) examples/web.yaml

# The .deb files and the tarball, in target/package.
package: build
	@scripts/install-tools package
	scripts/package $(BINARY) target/package

test: test-code test-lab test-kubeadm test-guest
	$(AS_ROOT) tests/soak $(BINARY) --pods 200 --kills 8

# Unit and property tests, and the Rust tests on real containers.
test-code: tools-test
	cargo test --workspace --locked $(if $(AS_ROOT),--config 'target."cfg(unix)".runner="$(AS_ROOT)"')

# The lab's cases, or those of CASES.
test-lab: build tools-test
	$(AS_ROOT) tests/lab/self-test $(BINARY)
	$(AS_ROOT) tests/lab/check $(BINARY) $(CASES)

# kubeadm init and join, with two nodes.
test-kubeadm: build tools-test
	$(AS_ROOT) tests/kubeadm/run $(BINARY)

# In QEMU, on pure cgroup v2: limits and eviction with each driver, wrong clocks, and a few power cuts.
test-guest: build tools-test
	$(AS_ROOT) tests/guest/limits $(BINARY)
	$(AS_ROOT) tests/guest/clocks $(BINARY)
	$(AS_ROOT) tests/guest/power-cuts $(BINARY) --cuts 4

# The CRI validation suite. It is not a part of `test`, since it needs critest, of kubernetes-sigs/cri-tools 1.34, on PATH.
test-cri: build tools-test
	$(AS_ROOT) tests/lab/critest $(BINARY)

# Kubernetes' end-to-end suite, which needs e2e.test, ginkgo, agnhost and coredns on PATH. NODE=upstream tries that node.
test-e2e: build tools-test
	$(AS_ROOT) tests/lab/e2e $(or $(NODE),$(BINARY))

# Pods that run on the binary FROM, of an earlier release, go on under this one.
test-upgrade: build tools-test
	$(AS_ROOT) env FROM=$(abspath $(FROM)) tests/lab/check $(BINARY) tests/upgrade

# The next four are slow, and not a part of `test`.

test-power-cuts: build tools-test
	$(AS_ROOT) tests/guest/power-cuts $(BINARY)

test-soak: build tools-test
	$(AS_ROOT) tests/soak $(BINARY)

# The packages, the services and the examples in QEMU, and `cargo install`.
test-package: package tools-test
	$(AS_ROOT) tests/package/run $(BINARY)
	tests/package/cargo-install

# The lab's cases on pure cgroup v2, with a control plane in QEMU.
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
	for part in pull host cni; do \
		$(AS_ROOT) tests/lab/lab run --no-start --config '{"maxPods": 1100}' $(BINARY) -- scale $$part || exit; \
	done

# What the API server and the CNI plugins take with no node.
bench-floor: build tools-test
	$(AS_ROOT) tests/lab/lab run --no-start $(BINARY) -- floor

tools-build:
	@scripts/install-tools build

tools-test: tools-build
	@scripts/install-tools test
