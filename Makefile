# A thin layer over CMake: it installs the pinned dependencies first.
MODEL   ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT  ?= Explain in two sentences why the sky is blue.
BUILD   ?= build
DEPS    ?= build/deps
ORACLES ?= build/oracles
PREFIX  ?= /usr/local
PYTHON  ?= python3
TESTS   ?= not slow

deps      := $(abspath $(DEPS))
oracles   := $(abspath $(ORACLES))
installer := $(deps)-installer
pytest    := NIBBLE_BUILD=$(abspath $(BUILD)) $(oracles)/bin/python -m pytest
configure := $(deps)/bin/cmake -S . -G Ninja -DCMAKE_MAKE_PROGRAM=$(deps)/bin/ninja -DCMAKE_PREFIX_PATH=$(deps) \
             -DCMAKE_CXX_COMPILER_LAUNCHER=$(deps)/bin/ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=$(deps)/bin/ccache \
             --log-level=WARNING $(CMAKE_FLAGS)
compile   := $(deps)/bin/cmake --build

.PHONY: all deps install run tests test test-slow test-neon cards controls fuzz sanitize lint clean
.DELETE_ON_ERROR:

all: $(deps)/.installed
	$(configure) -B $(BUILD)
	$(compile) $(BUILD) --target nibble

deps: $(deps)/.installed

install: all
	$(compile) $(BUILD) --target nibble_shared
	$(deps)/bin/cmake --install $(BUILD) --strip --prefix $(PREFIX)

# A GGUF model, local or on the hub, runs as it is. Any other is quantised once, under a name that its path decides.
run: export MODEL := $(value MODEL)
run: export PROMPT := $(value PROMPT)
run: all
	@set -e; model=$$MODEL; \
	if [ -d "$$MODEL" ] || ! { [ -f "$$MODEL" ] || echo "$$MODEL" | grep -qi ':\|[-.]gguf$$'; }; then \
	  path=$$(realpath -m -- "$$MODEL"); \
	  model=$(BUILD)/models/$${path##*/}-$$(echo "$$path" | cksum | cut -d' ' -f1)-gqh4.gguf; \
	  mkdir -p $(BUILD)/models; \
	  [ -f "$$model" ] || $(BUILD)/nibble quantize "$$MODEL" "$$model" --type gqh4; \
	fi; \
	$(BUILD)/nibble run "$$model" -p "$$PROMPT" --max-tokens 200

tests: $(deps)/.installed $(oracles)/.installed
	$(configure) -B $(BUILD) -DNIBBLE_TEST_PREFIX=$(oracles)
	$(compile) $(BUILD)

test: tests
	$(deps)/bin/ctest --test-dir $(BUILD) --output-on-failure
	$(pytest) -m "$(TESTS)"

test-slow: tests
	$(pytest) -m slow

# The cpu back end's tests for 64-bit Arm, emulated. Needs Debian's g++-aarch64-linux-gnu and qemu-user. The installed
# libraries are for this machine, so it takes only their headers.
ARM_ARCH    ?= armv8-a
arm_build   := $(BUILD)/$(ARM_ARCH)
arm_cxx     := aarch64-linux-gnu-g++ -march=$(ARM_ARCH) -std=c++20 -O2 -ffp-contract=off -fopenmp-simd -pthread -Wno-psabi
arm_layers  := core formats ops selftest backends/host backends/reference backends/cpu
arm_sources := $(wildcard $(arm_layers:%=src/%/*.cpp)) tests/main.cpp tests/cpu/backend_test.cpp
test-neon: $(arm_sources:%.cpp=$(arm_build)/%.o)
	$(arm_cxx) $^ -o $(arm_build)/cpu_test
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(arm_build)/cpu_test

-include $(arm_sources:%.cpp=$(arm_build)/%.d)
$(arm_build)/%.o: %.cpp | $(BUILD)/generated $(oracles)/.installed
	@mkdir -p $(@D)
	$(arm_cxx) -DFMT_HEADER_ONLY -DHWY_COMPILE_ONLY_STATIC -Iinclude -Isrc -I$(BUILD)/generated \
	  -isystem $(deps)/include -idirafter $(oracles)/include -MMD -c $< -o $@

$(BUILD)/generated: | $(deps)/.installed
	$(configure) -B $(BUILD)
# Compiles the kernels for every card but Hopper. Needs nvcc.
cards: $(deps)/.installed
	$(configure) -B $(BUILD)
	$(compile) $(BUILD) --target every_card

# A build of its own, in which faults can be injected. It must never be shipped. It lies beside the other, so that
# ccache sees the same relative paths.
controls_build := $(BUILD)-controls
controls: $(deps)/.installed
	$(configure) -B $(controls_build) -DNIBBLE_FAULTS=ON
	$(compile) $(controls_build) --target nibble
	$(PYTHON) tools/controls.py $(controls_build)/nibble

# Needs clang with libFuzzer. The corpora, and any input that fails, stay in $(fuzz_build).
FUZZERS      ?= $(patsubst tests/fuzz/%_fuzzer.cpp,%,$(wildcard tests/fuzz/*_fuzzer.cpp))
FUZZ_SECONDS ?= 600
FUZZ_CXX     ?= clang++
fuzz_build   := $(BUILD)/fuzz
fuzz: $(deps)/.installed $(oracles)/.installed
	$(configure) -B $(fuzz_build) -DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DNIBBLE_FUZZ=ON -DNIBBLE_CUDA=OFF
	$(compile) $(fuzz_build) --target $(FUZZERS:=_fuzzer)
	set -e; for name in $(FUZZERS); do \
	  corpus=$(fuzz_build)/corpus/$$name; mkdir -p $$corpus; \
	  PYTHONPATH=tests $(oracles)/bin/python tests/fuzz/$${name}_seeds.py $$corpus; \
	  $(fuzz_build)/$${name}_fuzzer $$corpus -max_total_time=$(FUZZ_SECONDS) -timeout=60 -verbosity=0 \
	    -print_funcs=0 -print_final_stats=1 -artifact_prefix=$(fuzz_build)/$$name-; \
	done

# The scheduler's tests and a short soak of the server.
SANITIZERS ?= thread address
sanitize: $(deps)/.installed $(oracles)/.installed
	set -e; for name in $(SANITIZERS); do \
	  folder=$(abspath $(BUILD))/$$name; \
	  $(configure) -B $$folder -DNIBBLE_SANITIZE=$$name -DNIBBLE_CUDA=OFF -DNIBBLE_TEST_PREFIX=$(oracles); \
	  $(compile) $$folder --target nibble engine_test; \
	  $$folder/tests/engine_test --source-file='*scheduler_test*'; \
	  NIBBLE_BUILD=$$folder $(oracles)/bin/python -m pytest -m slow tests/server/test_soak.py -k short; \
	done

sources = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.hpp' '*.inc' '*.cu' '*.cuh')
lint: tests
	clang-format --dry-run --Werror $(sources)
	$(oracles)/bin/ruff check
	$(oracles)/bin/ruff format --check
	$(oracles)/bin/mypy
	run-clang-tidy -p $(BUILD) -quiet '^$(CURDIR)/(apps|python|src|tests)/.*\.cpp$$'

clean:
	$(compile) $(BUILD) --target clean

$(installer):
	$(PYTHON) -m pip install --quiet --target $@ py-rattler==0.30.0 pyyaml==6.0.5

$(deps)/.xgrammar: tools/install_xgrammar.py
	@cmp -s $< $@ || { rm -f $@; $(PYTHON) $< $(deps); }
	@cp $< $@

$(deps)/.installed: environment.yml | $(installer) $(deps)/.xgrammar
$(oracles)/.installed: tests/environment.yml | $(installer)
# The stamp is a copy of what was installed, so a file that is only newer, as after a checkout, installs nothing.
$(deps)/.installed $(oracles)/.installed:
	@cmp -s $^ $@ || { rm -f $@; PYTHONPATH=$(installer) $(PYTHON) tools/install_environment.py $^ $(@D); }
	@cp $^ $@
