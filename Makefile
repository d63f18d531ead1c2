# The entry points are demo, test, e2e, dist, packages and lint. Each installs what it needs under .tools/.

CARGO_TARGET_DIR ?= $(CURDIR)/target
export CARGO_TARGET_DIR
VENV := .tools/venv
TOOLS := $(VENV)/installed
# A Python that has the cloudpickle of requirements-dev.txt.
BUNDLER ?= $(VENV)/bin/python3

# Cargo builds everything again if the linker's folder changes, so a checkout that borrows a cache sets this too.
LINKER_DIR ?= $(shell realpath -m $(VENV)/bin)
# Everything in dist/ is linked against this glibc, so that it runs in any image from CentOS 7 on.
TRIPLE := x86_64-unknown-linux-gnu
ZIGBUILD := PATH="$(LINKER_DIR):$$PATH" cargo-zigbuild zigbuild --locked --target $(TRIPLE).2.17
# Naming both packages gives their dependencies the same features, so that each is compiled once.
RELEASE := --release -p gpuslice -p gpuslice-plugin
BUILT := $(CARGO_TARGET_DIR)/$(TRIPLE)

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
PACKAGES ?= dist/packages
# The repository that names the image, and that the packaged chart pulls from. BASE and BUILDER may be set too.
IMAGE ?= gpuslice

.PHONY: demo test e2e dist dist-pod dist-python dist-plugin simulator lint clean compilers
.PHONY: packages wheel tarball image chart test-packages version
.NOTPARALLEL:
.DEFAULT_GOAL := dist

need = @$(1) >/dev/null 2>&1 || { echo "make: $(2)" >&2; exit 1; }

# The build is quiet, so that the story fits on one screen.
demo: $(TOOLS)
	@echo "Building; the first time takes a few minutes."
	@CARGO_TERM_QUIET=true $(MAKE) --silent dist-pod simulator
	@e2e/demo/run

test: dist-pod simulator
	cargo test --locked --workspace
	$(VENV)/bin/pytest -q -n 5 --dist worksteal -m 'not alone' lint e2e/simulator e2e/local
	$(VENV)/bin/pytest -q -m alone e2e/simulator e2e/local
	e2e/engine/run

e2e: dist simulator
	e2e/cluster/run

lint: $(TOOLS)
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/python lint/cycles.py api/src arbiter/src arbiter/lending/src plugin/src sidecar/src sidecar/compute/src sidecar/engine/src sidecar/ledger/src sidecar/shim/src \
		sidecar/steady/src
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy sidecar/python sidecar/shim/src/residency/frameworks.py packaging lint/cycles.py
	MYPYPATH=e2e/demo/standin $(VENV)/bin/mypy e2e/demo/*.py e2e/demo/standin/torch
	$(VENV)/bin/mypy e2e/kit/*.py e2e/kit/cluster e2e/benchmarks/*.py e2e/gpu/kubelet e2e/cluster/conftest.py \
		e2e/cluster/workloads e2e/kit/programs/orders.py e2e/kit/programs/tenant.py
	e2e/cluster/lint

dist: dist-pod dist-plugin

# install(1) replaces a file and does not write into it, so running programs keep their copy.
dist-pod: compilers $(TOOLS) dist-python
	$(ZIGBUILD) --profile shim -p gpuslice-shim
	$(ZIGBUILD) $(RELEASE) --bin gpuslice
	install -D $(BUILT)/shim/libgpuslice.so dist/lib/libgpuslice.so
	install -D $(BUILT)/release/gpuslice dist/bin/gpuslice
	mkdir -p dist/share/bash-completion/completions dist/share/zsh/site-functions dist/share/fish/vendor_completions.d
	dist/bin/gpuslice completions bash >dist/share/bash-completion/completions/gpuslice
	dist/bin/gpuslice completions zsh >dist/share/zsh/site-functions/_gpuslice
	dist/bin/gpuslice completions fish >dist/share/fish/vendor_completions.d/gpuslice.fish

# A pod has nothing installed, so the package brings cloudpickle along.
dist-python: compilers $(TOOLS)
	$(ZIGBUILD) --profile shim -p gpuslice-steady
	rm -rf dist/python
	cd sidecar/python && find gpuslice -name __pycache__ -prune -o -type f -print0 | \
		xargs -0 -I {} install -D -m 644 {} ../../dist/python/{}
	"$(BUNDLER)" packaging/bundle.py cloudpickle dist/python/gpuslice/_bundled
	install $(BUILT)/shim/libsteady.so dist/python/gpuslice/_bundled/

dist-plugin: $(TOOLS)
	$(ZIGBUILD) $(RELEASE) --bin gpuslice-plugin
	install -D $(BUILT)/release/gpuslice-plugin dist/bin/gpuslice-plugin
	ln -sf gpuslice-plugin dist/bin/kubectl-gpuslice

packages: wheel tarball image chart

wheel: $(TOOLS)
	$(VENV)/bin/hatchling build --target wheel --directory "$(PACKAGES)"

# With the commit's time and no owners, the same files make the same bytes.
tarball: dist-pod
	mkdir -p "$(PACKAGES)"
	tar --create --gzip --file "$(PACKAGES)/gpuslice-$(VERSION)-linux-x86_64.tar.gz" \
		--transform 's|^dist/||;s|^LICENSE|share/doc/gpuslice/&|;s|^|gpuslice-$(VERSION)/|' \
		--sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX \
		--mtime=@$$(git log -1 --format=%ct 2>/dev/null || date +%s) \
		dist/bin/gpuslice dist/lib/libgpuslice.so dist/python dist/share LICENSE

image: dist
	mkdir -p "$(PACKAGES)"
	packaging/image "$(IMAGE):$(VERSION)" "$(PACKAGES)/gpuslice-$(VERSION)-image.tar" "$(BASE)"

chart:
	packaging/chart "$(IMAGE)" "$(PACKAGES)"

test-packages: dist simulator
	$(VENV)/bin/pytest -q e2e/packages

version:
	@echo $(VERSION)

simulator: compilers
	e2e/simulator/build
	cc -O2 -shared -fPIC -o dist/simulator/c10.new e2e/demo/standin/c10_cuda.c -Ldist/simulator -lcuda
	mv dist/simulator/c10.new dist/simulator/libc10_cuda.so

compilers:
	$(call need,command -v cargo,cargo is missing: install Rust 1.95 or later with rustup)
	$(call need,command -v cc,cc is missing: install a C compiler such as gcc)

$(TOOLS): requirements-dev.txt | compilers
	$(call need,python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))',Python 3.10 or later is missing)
	$(call need,python3 -c 'import ensurepip',Python's venv module is missing: install python3-venv)
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r requirements-dev.txt
	touch $@

clean:
	rm -rf dist target .tools
