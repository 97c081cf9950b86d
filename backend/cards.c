#include "backend/device.h"

// Memory and peak are from NVIDIA's data sheets; a part of a GPU or a laptop's has no known peak.
// The shares are estimates. They are lower where the peak takes instructions newer than sm_80's.
const Card CARDS[] = {
    {"", "MIG", 0, 0, 0, 0},
    {"", "Laptop", 0, 0, 0, 0},
    {"b200", "NVIDIA B200", 100, 179, 2250, 0.15},
    {"h100-pcie", "H100 PCIe", 90, 79.6, 756, 0.3},
    {"h100-nvl", "H100 NVL", 90, 93.5, 835, 0.3},
    {"h200-nvl", "H200 NVL", 90, 140.4, 835, 0.3},
    {"h100", "H100", 90, 79.6, 989, 0.3},
    {"h200", "H200", 90, 140.4, 989, 0.3},
    {"a100-40", "A100-SXM4-40GB", 80, 40, 312, 0.4},
    {"a100", "A100-", 80, 80, 312, 0.4},
    {"a100-pcie", "A100 ", 80, 80, 312, 0.4},
    {"l40s", "L40S", 89, 45, 362, 0.4},
    {"3090", "RTX 3090", 86, 24, 71, 0.4},
    {"4090", "RTX 4090", 89, 24, 165, 0.4},
    {"5090", "RTX 5090", 120, 31.8, 209, 0.4},
    {0},
};
