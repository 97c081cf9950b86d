# How the CUDA back end finds its libraries, and is compiled.

# A GPU host often has NCCL, cuBLAS or the runtime only from conda or from pip, as PyTorch brings
# them. Those have no lib64 and no unversioned names, so each library is linked by its path, and
# its header comes from the same place. The first place that has both counts.
CUDA_PLACES := $(wildcard $(foreach home,$(NCCL_HOME) $(CUDA_HOME) /usr $(CONDA_PREFIX),\
                                    $(home) $(home)/targets/*) $(WHEELS:=/*))
library_in = $(firstword $(wildcard $(foreach lib,lib64 lib lib/*-linux-gnu,$(1)/$(lib)/lib$(2).so*)))
header_in  = $(wildcard $(1)/include/$(HEADER_$(2)))
place_of   = $(firstword $(foreach place,$(CUDA_PLACES),\
                 $(and $(call library_in,$(place),$(1)),$(call header_in,$(place),$(1)),$(place))))
library    = $(foreach place,$(call place_of,$(1)),$(call library_in,$(place),$(1)))

CUDA_NAMES    := nccl cublas cudart
HEADER_nccl   := nccl.h
HEADER_cublas := cublas_v2.h
HEADER_cudart := cuda_runtime.h
CUDA_LIBS     := $(foreach name,$(CUDA_NAMES),$(or $(abspath $(call library,$(name))),-l$(name)))
CUDA_INCLUDES := $(foreach name,$(CUDA_NAMES),$(patsubst %,-I%/include,$(call place_of,$(name))))
LIBS := $(CUDA_LIBS) $(patsubst %,-Xlinker -rpath=%,$(sort $(dir $(filter /%,$(CUDA_LIBS)))))

# Machine code for each architecture, and PTX of the last one for newer GPUs.
GENCODE := $(foreach a,$(GPU_ARCHS),-gencode arch=compute_$(a),code=sm_$(a)) \
           -gencode arch=compute_$(lastword $(GPU_ARCHS)),code=compute_$(lastword $(GPU_ARCHS))
NVCC_COMMON := $(NVCC) -std=c++17 --extended-lambda -O3 -lineinfo $(DEFINES) -DHOPPER=$(HOPPER) $(CUDA_INCLUDES) \
               -Ibackend/cuda -Xcompiler -Wall,-Wextra -Xptxas -warn-spills \
               $(if $(WERROR),-Werror all-warnings -Xcompiler -Werror -Xptxas -Werror) $(NVCCFLAGS)
COMPILE_CU := $(NVCC_COMMON) $(GENCODE)

# A spill or a serialised wgmma costs these kernels their point. ptxas reports the second as mere
# information, with a code from C7500 up, and does the same when it adds a wait that the code lacks.
define COMPILE_HOPPER
$(NVCC_COMMON) -gencode arch=compute_90a,code=sm_90a $(1) -MMD -MP -c $< -o $@ >$@.log 2>&1; \
status=$$?; cat $@.log >&2; [ $$status = 0 ] && ! grep -qiE '\(C75|spilled|[1-9][0-9]* bytes spill' $@.log || { rm -f $@; \
echo "error: this nvcc does not compile the Hopper kernels well; make HOPPER=0 leaves them out" >&2; \
exit 1; }
endef

# For scripts: these succeed if there is an nvcc, and if it finds NCCL too.
.PHONY: has-nvcc has-nccl
has-nvcc:
	@$(NVCC) --version >/dev/null
has-nccl:
	@$(NVCC) $(CUDA_INCLUDES) -E -include nccl.h -x c++ /dev/null >/dev/null
