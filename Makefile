# The entry points: make demo, test, e2e, dist and lint. Each sets up what it needs under .tools/.

CARGO_TARGET_DIR ?= $(CURDIR)/target
export CARGO_TARGET_DIR
export PATH := $(CURDIR)/.tools/venv/bin:$(PATH)

# Everything in dist/ is linked against this glibc, so that it runs in any image from CentOS 7 on.
TRIPLE := x86_64-unknown-linux-gnu
ZIGBUILD := cargo-zigbuild zigbuild --locked --target $(TRIPLE).2.17
BUILT := $(CARGO_TARGET_DIR)/$(TRIPLE)
TOOLS := .tools/venv/installed

.PHONY: demo test e2e dist dist-pod dist-plugin simulator lint clean

need = @command -v $(1) >/dev/null || { echo "make: $(1) is missing: $(2)" >&2; exit 1; }

$(TOOLS): requirements-dev.txt
	$(call need,cargo,install Rust 1.95 or later with rustup)
	$(call need,cc,install a C compiler such as gcc)
	$(call need,python3,install Python 3.10 or later)
	python3 -m venv .tools/venv
	.tools/venv/bin/pip install --quiet -r requirements-dev.txt
	touch $@

dist: dist-pod dist-plugin

# install(1) replaces a file and does not write into it, so running programs keep their copy.
dist-pod: $(TOOLS)
	$(ZIGBUILD) --profile shim -p gpuslice-shim
	$(ZIGBUILD) --release -p gpuslice
	install -D $(BUILT)/shim/libgpuslice.so dist/lib/libgpuslice.so
	install -D $(BUILT)/release/gpuslice dist/bin/gpuslice
	install -D -m 644 -t dist/python/gpuslice sidecar/python/gpuslice/*.py sidecar/python/gpuslice/py.typed

dist-plugin: $(TOOLS)
	$(ZIGBUILD) --release -p gpuslice-plugin
	install -D $(BUILT)/release/gpuslice-plugin dist/bin/gpuslice-plugin

clean:
	rm -rf dist target .tools

simulator: $(TOOLS)
	e2e/simulator/build
	cc -O2 -shared -fPIC -o dist/simulator/libc10_cuda.so.new e2e/demo/standin/c10_cuda.c -Ldist/simulator -lcuda
	mv dist/simulator/libc10_cuda.so.new dist/simulator/libc10_cuda.so
