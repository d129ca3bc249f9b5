# What a contributor does. Each target installs the tools that it lacks, and uses sudo where it needs root.

export PATH := $(HOME)/.cargo/bin:$(PATH)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PATH=$(PATH))
BINARY := target/release/coracle
QUICK_BINARY := target/debug/coracle
ARM64_BINARY := target/aarch64-unknown-linux-gnu/release/coracle
IS_X86 := $(filter x86_64,$(shell uname -m))

.PHONY: test-numa test-memory
.PHONY: build-quick build-arm64 package-native package-arm64 test-arm64
.PHONY: test-tools
.PHONY: build build-tests run package lint tools-build tools-test
.PHONY: bench bench-size bench-scale bench-floor bench-apps bench-peak bench-podman bench-traffic
.PHONY: test test-code test-lab test-lab-older test-cri test-e2e test-kubeadm test-join test-nodes test-guest test-volumes test-lab-v2 test-power-cuts test-soak test-package test-upgrade

build: tools-build
	cargo build --release --locked

# Not optimised, and with nothing saved for a later edit: the least time to a first run.
build-quick: tools-build
	@echo "Building coracle without optimisation. The first time, this takes three or four minutes on two cores."
	CARGO_INCREMENTAL=0 cargo build --locked

build-arm64: tools-build
	@scripts/install-tools arm64
	scripts/cargo-arm64 build --release --locked

build-tests: tools-build
	cargo test --workspace --locked --no-run

# Applies, visits and updates the example application, on a node that exists only meanwhile.
run: build-quick
	@echo "Trying examples/shop.yaml on a node that exists only meanwhile."
	$(AS_ROOT) examples/try-shop $(QUICK_BINARY)
	@echo "The node is gone again. For a real one, 'make package' builds optimised packages."

# The .deb and .rpm files, the tarballs and the install script, in target/package. On x86-64, those for arm64 too.
package: package-native $(if $(IS_X86),package-arm64)

package-native: build
	@scripts/install-tools package
	scripts/package $(BINARY) target/package

package-arm64: package-native build-arm64
	scripts/package $(ARM64_BINARY) target/package $(BINARY)

test: test-code test-lab test-kubeadm test-guest
	$(AS_ROOT) tests/nodes/run $(BINARY) quick
	$(AS_ROOT) tests/soak $(BINARY) --pods 200 --kills 8

# Unit and property tests, and the Rust tests on real containers.
test-code: tools-test
	cargo test --workspace --locked $(if $(AS_ROOT),--config 'target."cfg(unix)".runner="$(AS_ROOT)"')

# The lab's cases, or those of CASES.
test-lab: build tools-test
	$(AS_ROOT) tests/lab/self-test $(BINARY)
	$(AS_ROOT) tests/lab/check $(BINARY) $(CASES)

# The same under older releases of Kubernetes, or those of VERSIONS. It is not a part of `test`.
test-lab-older: build tools-test
	status=0; for version in $(or $(VERSIONS),1.31 1.33); do \
		$(AS_ROOT) env LAB_VERSION=$$version tests/lab/check $(BINARY) $(CASES) || status=1; \
	done; exit $$status

# kubeadm init and join, with two nodes.
test-kubeadm: build tools-test
	$(AS_ROOT) tests/kubeadm/run $(BINARY)

# A bare box joins a kubeadm cluster, from behind NAT and from the same link. It is not a part of `test`.
test-join: build tools-test
	$(AS_ROOT) tests/kubeadm/run --join $(BINARY)

# In QEMU, on pure cgroup v2: limits and eviction with each driver, wrong clocks, and a few power cuts.
test-guest: build tools-test
	$(AS_ROOT) tests/guest/limits $(BINARY)
	$(AS_ROOT) tests/guest/clocks $(BINARY)
	$(AS_ROOT) tests/guest/power-cuts $(BINARY) --cuts 4

# In QEMU: AppArmor Localhost profiles, huge-page volumes, local block devices and NFS.
test-volumes: build tools-test
	$(AS_ROOT) tests/guest/volumes $(BINARY) $(PARTS)

# In QEMU: checkpoints by CRIU, and gVisor's own network stack. It is not a part of `test`.
test-tools: build tools-test
	$(AS_ROOT) tests/guest/tools/run $(BINARY)

# The CPU, memory and topology managers, in QEMU with two NUMA nodes.
test-numa: build tools-test
	$(AS_ROOT) tests/guest/numa $(BINARY)

# Swap, memory throttling and qosReserved, in QEMU with zram.
test-memory: build tools-test
	$(AS_ROOT) tests/guest/memory $(BINARY)

# The CRI validation suite. It is not a part of `test`, since it needs critest, of kubernetes-sigs/cri-tools 1.34, on PATH.
test-cri: build tools-test
	$(AS_ROOT) tests/lab/critest $(BINARY)

# Kubernetes' end-to-end suite, which needs the programs that docs/testing.md names on PATH. NODE=upstream tries that node.
test-e2e: build tools-test
	$(AS_ROOT) tests/lab/e2e --suite node $(or $(NODE),$(BINARY))
	$(AS_ROOT) tests/lab/e2e --suite network $(or $(NODE),$(BINARY))
	$(AS_ROOT) tests/lab/e2e --suite storage $(or $(NODE),$(BINARY))

# Three nodes on the built-in network, with each backend; WireGuard, SCTP and NAT in QEMU. `test` runs the part `quick`.
test-nodes: build tools-test
	$(AS_ROOT) tests/nodes/run $(BINARY) $(or $(PARTS),quick vxlan host-gw ipv4 ipv6 wireguard)

# Pods that run on the binary FROM, of an earlier release, go on under this one.
test-upgrade: build tools-test
	$(AS_ROOT) env FROM=$(abspath $(FROM)) tests/lab/check $(BINARY) tests/upgrade

# The next five are slow, and not a part of `test`.

test-power-cuts: build tools-test
	$(AS_ROOT) tests/guest/power-cuts $(BINARY)
	$(AS_ROOT) tests/guest/apply-cuts $(BINARY)

test-soak: build tools-test
	$(AS_ROOT) tests/soak $(BINARY)

# The packages, the services and the examples in QEMU, and `cargo install`.
test-package: package-native tools-test
	$(AS_ROOT) tests/package/run $(BINARY)
	tests/package/cargo-install

# The arm64 packages in QEMU, with a pull, an application and a join; and the binaries that are refused.
test-arm64: package-arm64 tools-test
	test $$(stat -c %s $(ARM64_BINARY)) -le 20000000
	tests/package/refusals $(BINARY)
	$(AS_ROOT) tests/package/arm64 $(ARM64_BINARY) $(BINARY)

# The lab's cases on pure cgroup v2, with a control plane in QEMU.
test-lab-v2: build tools-test
	$(AS_ROOT) tests/lab/guest -- env LAB_SLOW=10 GOGC=400 tests/lab/check --jobs 3 --clusters 1 $(BINARY) \
		$(or $(CASES),tests/lab/cases/first tests/lab/cases/resources)

lint: tools-build
	@scripts/install-tools lint
	scripts/lint

# Both workloads beside the upstream node, or those of WORKLOADS. Each takes over ten minutes.
bench: build tools-test
	status=0; tests/bench/size $(BINARY) || status=1; for workload in $(or $(WORKLOADS),drop-in whole); do \
		$(AS_ROOT) tests/lab/bench --workload $$workload $(BINARY) || status=1; \
	done; exit $$status

bench-size: build
	tests/bench/size $(BINARY)

# What 1,000 pods and a pull of 2 GB cost. Here and below, OPTIONS go to the benchmark, whose --help lists them.
bench-scale: build tools-test
	status=0; for part in $(or $(PARTS),pull builtin host cni); do \
		$(AS_ROOT) tests/lab/lab run --no-start $$([ $$part != builtin ] || echo --services) --config '{"maxPods": 1100}' \
			$(BINARY) -- scale $$part $(OPTIONS) || status=1; \
	done; exit $$status

# What the API server, the CNI plugins, the kernel and the workload take with no node.
bench-floor: build tools-test
	for part in $(or $(PARTS),bursts pod change pull cpu); do \
		$(AS_ROOT) tests/lab/lab run --no-start $$([ $$part != cpu ] || echo --services) $(BINARY) -- floor $$part $(OPTIONS) || exit; \
	done

# Memory while 110 pods start and while 2,000 Services are listed.
bench-peak: build tools-test
	$(AS_ROOT) tests/lab/lab run --no-start --services $(BINARY) -- tests/bench/peak $(OPTIONS)

# A box with 20 pods, beside `podman kube play`.
bench-podman: build tools-test
	$(AS_ROOT) tests/bench/setup podman
	$(AS_ROOT) tests/lab/lab run --bare $(BINARY) -- tests/bench/beside-podman $(OPTIONS)

# From a pod to a Service on another node, beside flannel's devices and kube-proxy.
bench-traffic: build tools-test
	$(AS_ROOT) tests/bench/setup traffic
	$(AS_ROOT) tests/lab/lab run --bare $(BINARY) -- tests/bench/service-traffic $(OPTIONS)

# What an application costs beside the same pods run bare, and a change among 1,000 objects.
bench-apps: build tools-test
	$(AS_ROOT) tests/lab/lab run --bare $(BINARY) -- apps-cost

tools-build:
	@scripts/install-tools build

tools-test: tools-build
	@scripts/install-tools test
