# make                       ./train, for CUDA where nvcc and a GPU are present, else for the CPU;
#                            and ./train_mini
# make BACKEND=cpu|cuda|emu  build/BACKEND/train; emu runs the CUDA source on the host, for tests
# make install | dist | mutants | clean      docs/install.md lists the variables
VERSION := 0.3.0

PREFIX    ?= /usr/local
CFLAGS    ?= -O3 -g
CXXFLAGS  ?= -O2 -g
CPU_ARCH  ?= $(if $(filter aarch64% arm%,$(shell $(CC) -dumpmachine)),-mcpu=native,-march=native)
PYTHON    ?= python3
WHEELS     = $(shell $(PYTHON) -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null)
CUDA_HOME ?= $(patsubst %/bin/nvcc,%,$(or $(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc),\
                                          $(firstword $(wildcard $(WHEELS:=/*/bin/nvcc))),/usr/local/cuda))
NVCC      ?= $(CUDA_HOME)/bin/nvcc
MPICC     ?= mpicc

ifndef BACKEND
  HAVE_GPU := $(and $(wildcard $(NVCC)),$(shell nvidia-smi -L 2>/dev/null | grep '^GPU'))
  BACKEND  := $(if $(HAVE_GPU),cuda,cpu)
  .DEFAULT_GOAL := all
endif
BUILD ?= build/$(BACKEND)
.DEFAULT_GOAL := $(or $(.DEFAULT_GOAL),$(BUILD)/train)

# By default, machine code for each GPU here that has bf16 tensor cores. With none, or for one that
# this nvcc is too old to know, it is sm_80 and sm_90, whose PTX the driver compiles for newer GPUs.
ifeq ($(BACKEND),cuda)
  GPUS_HERE := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
                       awk '/^[0-9]+\.[0-9]/ && $$1 >= 8 { print 10 * $$1 }')
  KNOWN     := $(if $(GPUS_HERE),$(filter $(GPUS_HERE),$(subst sm_,,$(shell $(NVCC) --list-gpu-code))))
  FALLBACK  := $(if $(GPUS_HERE),$(if $(filter-out $(KNOWN),$(GPUS_HERE)),80 90),80 90)
  GPU_ARCHS ?= $(shell printf '%s\n' $(KNOWN) $(FALLBACK) | sort -nu)
  HOPPER    ?= $(if $(filter 90,$(GPU_ARCHS)),1,0)
endif
HOPPER ?= 1

# The model and the schedules exist once. A back end is its folder in backend/, and the kernels
# whose files end in its name.
FOLDERS := run data model attention backend
CPU_FILES := $(wildcard backend/cpu/*.c $(FOLDERS:=/kernels/*_cpu.c))
CU_FILES := $(wildcard backend/cuda/*.cu $(FOLDERS:=/kernels/*_cuda.cu))
SOURCES := $(filter-out $(CPU_FILES),$(wildcard $(FOLDERS:=/*.c) $(FOLDERS:=/*/*.c)))
HOPPER_CU := attention/kernels/hopper/launch.cu
CU_FILES += $(if $(filter 1,$(HOPPER)),$(HOPPER_CU))

ifeq ($(BACKEND),cpu)
  SOURCES += $(CPU_FILES)
  REAL    := float
  OPENMP  := -fopenmp
  LINK    := $(CC)
else ifeq ($(BACKEND),cuda)
  SOURCES += $(CU_FILES)
  REAL    := bf16
  LINK    := $(CXX)
else ifeq ($(BACKEND),emu)
  SOURCES += $(CU_FILES) $(wildcard tests/emu/*.cpp)
  REAL    := bf16
  LIBS    := -lopenblas
  LINK    := $(CXX)
else
  $(error BACKEND is cpu, cuda or emu, not '$(BACKEND)')
endif

MPI_CFLAGS ?= $(patsubst -I%,-isystem %,$(shell $(MPICC) --showme:compile 2>/dev/null))
MPI_LIBS   ?= $(shell $(MPICC) --showme:link 2>/dev/null)
DEFINES  := -I. -D_GNU_SOURCE -DREAL=$(REAL) -DBACKEND_NAME='"$(BACKEND)"' -DVERSION='"$(VERSION)"'
WARNINGS := -Wall -Wextra -Wshadow $(if $(WERROR),-Werror)
COMMON   := $(DEFINES) $(WARNINGS) $(MPI_CFLAGS) $(CPU_ARCH) $(SANITIZE) -pthread $(CPPFLAGS)
# No -ffast-math: the order of sums is part of the result. These flags only help the vector code.
MATH     := -ffp-contract=fast -fno-math-errno -fno-trapping-math -falign-loops=64
# Many Xeons decode a loop again on every pass if its jump touches a 32-byte boundary.
JUMPS    := -Wa,-mbranches-within-32B-boundaries
JUMPS    := $(shell $(CC) $(JUMPS) -c -x c /dev/null -o /dev/null 2>/dev/null && echo $(JUMPS))
COMPILE_C   := $(CC) -std=c11 $(COMMON) $(MATH) $(JUMPS) $(OPENMP) $(CFLAGS)
COMPILE_CXX := $(CXX) -std=c++17 -Itests/emu/include $(COMMON) -Wno-unknown-pragmas \
               -fno-strict-aliasing -Wno-psabi $(CXXFLAGS)
ifeq ($(BACKEND),cuda)
  include backend/cuda/cuda.mk
else
  COMPILE_CU := $(COMPILE_CXX) -DHOPPER=$(HOPPER) -x c++
  COMPILE_HOPPER = $(COMPILE_CU) $(1) -MMD -MP -c $< -o $@
endif
LINK_PROGRAM = $(LINK) $(SANITIZE) $(OPENMP) $(LDFLAGS) -o $@ $^ $(LIBS) $(MPI_LIBS) \
               -ljansson -lm -pthread

OBJECTS := $(SOURCES:%=$(BUILD)/%.o)
C_TESTS := $(wildcard tests/*/test_*.c)
TESTS   := $(patsubst %.c,$(BUILD)/tests/%,$(notdir $(C_TESTS)))
SUPPORT := $(patsubst %,$(BUILD)/%.o,$(wildcard tests/support/*.c))

.PHONY: all train tests install dist mutants clean FORCE
.SECONDARY:

$(BUILD)/train: $(BUILD)/train.c.o $(BUILD)/libcontext.a
	$(LINK_PROGRAM)

all: train train_mini

train_mini: train_mini.c | $(BUILD)/flags
	$(CC) $(CFLAGS) $(WARNINGS) $(MPI_CFLAGS) $(LDFLAGS) -o $@ $< $(MPI_LIBS) -lm

train: $(BUILD)/train
	@cp -f $< $@
	@echo "./train uses the $(BACKEND) back end"

tests: $(BUILD)/train $(BUILD)/scripts/benchmarks/bench_kernels $(TESTS)

# The programs lie side by side in tests/, whichever folder has their source.
.SECONDEXPANSION:
$(TESTS): $(BUILD)/$$(wildcard tests/*/$$(@F).c).o $(SUPPORT) $(BUILD)/libcontext.a
	$(LINK_PROGRAM)

$(BUILD)/scripts/benchmarks/bench_kernels $(BUILD)/docs/pictures/facts: %: %.c.o $(BUILD)/libcontext.a
	$(LINK_PROGRAM)

$(BUILD)/libcontext.a: $(OBJECTS)
	@rm -f $@ && $(AR) rcs $@ $^

$(BUILD)/%.c.o: %.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(COMPILE_C) -MMD -MP -c $< -o $@

$(BUILD)/%.cpp.o: %.cpp $(BUILD)/flags
	@mkdir -p $(@D)
	$(COMPILE_CXX) -MMD -MP -c $< -o $@

$(BUILD)/%.cu.o: %.cu $(BUILD)/flags
	@mkdir -p $(@D)
	$(COMPILE_CU) -MMD -MP -c $< -o $@

$(BUILD)/$(HOPPER_CU).o: $(HOPPER_CU) $(BUILD)/flags
	@mkdir -p $(@D)
	$(COMPILE_HOPPER)

# Programs with another row of the Hopper kernels' TUNINGS, whose object takes the library's place.
$(BUILD)/tuning/%/hopper.o: $(HOPPER_CU) $(BUILD)/flags
	@mkdir -p $(@D)
	$(call COMPILE_HOPPER,-DTUNING=$*)

$(BUILD)/tuning/%/bench_kernels: $(BUILD)/tuning/%/hopper.o $(BUILD)/scripts/benchmarks/bench_kernels.c.o $(BUILD)/libcontext.a
	$(LINK_PROGRAM)

$(BUILD)/tuning/%/test_attention: $(BUILD)/tuning/%/hopper.o $(BUILD)/tests/attention/test_attention.c.o $(SUPPORT) $(BUILD)/libcontext.a
	$(LINK_PROGRAM)

# Changes when the compilers or their flags do, which rebuilds everything.
$(BUILD)/flags: FORCE
	@test -n "$(MPI_LIBS)" || { echo "error: no Open MPI; scripts/setup installs it" >&2; exit 1; }
	@mkdir -p $(@D) && echo $(COMPILE_C) $(COMPILE_CU) $(LDFLAGS) >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

install: $(BUILD)/train
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 $< "$(DESTDIR)$(PREFIX)/bin/context-train"

dist:
	@mkdir -p build
	tar -czf build/context.c-$(VERSION).tar.gz --transform 's,^,context.c-$(VERSION)/,S' \
	    --owner=0 --group=0 --sort=name --exclude=__pycache__ \
	    --exclude='*.egg-info' Makefile *.md train.c train_mini.c pyproject.toml .clang-* .ci \
	    $(FOLDERS) scripts tests docs

mutants:
	tests/mutants

clean:
	rm -rf build train train_mini

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
-include tests/emu/emu.mk
