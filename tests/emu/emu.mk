# The emulator's part of the build.
ifeq ($(BACKEND),emu)
# A GPU traps on a misaligned access and a CPU does not, so the compiler checks each one.
COMPILE_CU += -fsanitize=alignment -fno-sanitize-recover=alignment

SELFTEST := $(patsubst %,$(BUILD)/%.o,$(wildcard tests/emu/selftest/*.cu tests/emu/*.cpp))
tests: $(BUILD)/tests/emu_selftest
$(BUILD)/tests/emu_selftest: $(SELFTEST)
	$(LINK_PROGRAM)
endif
