#include <string.h>

#include "runtime/device.h"

// From NVIDIA's data sheets. A part of a GPU has no known peak.
const Card CARDS[] = {
    {"", "MIG", 0, 0},
    {"h100-pcie", "H100 PCIe", 79.6, 756},
    {"h100-nvl", "H100 NVL", 93.5, 835},
    {"h200-nvl", "H200 NVL", 140.4, 835},
    {"h100", "H100", 79.6, 989},
    {"h200", "H200", 140.4, 989},
    {"a100-40", "A100-SXM4-40GB", 40, 312},
    {"a100", "A100-", 80, 312},
    {"a100-pcie", "A100 ", 80, 312},
    {"4090", "RTX 4090", 24, 165},
    {0},
};

double peak_flops_of(const char *device_name) {
    for (const Card *card = CARDS; card->name; card++)
        if (strstr(device_name, card->device_name)) return card->teraflops * 1e12;
    return 0;
}
