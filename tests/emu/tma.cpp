// Hopper's mbarriers and TMA, and shared memory as the TMA and wgmma see it: a copy that gets the
// threads' stores only at a proxy fence.
#include <map>
#include <vector>

#include "emu.h"
#include "maps.h"

using namespace emu;

namespace {

struct BarrierState {
    int arrivals, pending;
    int bytes = 0, phase = 0;
    int seen = 0, seen_by_warp[32] = {}; // phases that a wait has seen end
};

struct Box {
    CUtensorMap map;
    int x, y, z;
    uint32_t start; // in shared memory
    BarrierState *barrier;
    unsigned thread;
    Site site;
    int bytes() const { return map.box[0] * map.box[1] * (int)map.strides[0]; }
};

struct Delivery { // the last load into 128 bytes
    const BarrierState *barrier;
    int phase;
};

struct State {
    std::vector<char> view;
    std::vector<Delivery> deliveries;
    std::map<const void *, BarrierState> barriers;
    std::vector<Box> loads, adds;
} states[RESIDENT];

constexpr uint32_t FIRST_ADDRESS = 1024; // the system has what lies before
char *in_view(uint32_t address) { return &states[resident].view[address - FIRST_ADDRESS]; }
char *in_memory(uint32_t address) { return (char *)block_memory() + (address - FIRST_ADDRESS); }

BarrierState &barrier_at(const Barrier *b, Site site) {
    auto found = states[resident].barriers.find(b);
    if (found == states[resident].barriers.end())
        fault("%s:%d: an mbarrier with no init", site.file, site.line);
    return found->second;
}

void end_phase_if_due(BarrierState &b) {
    if (b.pending || b.bytes) return;
    b.phase++;
    b.pending = b.arrivals;
    note_change();
}

// Calls f(shared address, global address or NULL) for every 16 bytes.
template <typename F>
void for_each_piece(const Box &box, F f) {
    const CUtensorMap &m = box.map;
    for (int y = 0; y < m.box[1]; y++)
        for (int x = 0; x < m.box[0]; x += 16 / m.strides[0]) {
            int64_t at[3] = {box.x + x, box.y + y, box.z}, offset = 0;
            bool inside = true;
            for (int i = 0; i < 3; i++) {
                if (at[i] < 0 || at[i] >= m.sizes[i]) inside = false;
                offset += at[i] * m.strides[i];
            }
            f(box_address(m, box.start, y, x), inside ? m.data + offset : nullptr);
        }
}

Box make_box(const void *shared, const CUtensorMap &map, int x, int y, int z, Site site) {
    Box box = {map, x, y, z, shared_address(shared), nullptr, threadIdx.x, site};
    check_shared_range(shared, 128, site);
    check_shared_range((const char *)shared + box.bytes() - 16, 16, site);
    if (box.start % (8 * map.swizzle_bytes)) fault("%s:%d: a misaligned box", site.file, site.line);
    return box;
}

} // namespace

// ---- For the emulator's other files ----

void emu::tma_begin_block(size_t bytes) {
    State &s = states[resident];
    s.view.assign((char *)block_memory(), (char *)block_memory() + bytes);
    s.deliveries.assign((bytes + 127) / 128, {});
    s.barriers.clear();
}

void emu::tma_end_block() {
    if (!states[resident].loads.empty() || !states[resident].adds.empty())
        fault("a block ends while the TMA is at work on its shared memory");
}

bool emu::tma_land_one() {
    std::vector<Box> &loads = states[resident].loads;
    if (loads.empty()) return false;
    std::swap(loads[draw(loads.size())], loads.back());
    const Box &box = loads.back();
    for_each_piece(box, [](uint32_t to, const char *from) {
        static const char zeros[16] = {};
        memcpy(in_memory(to), memcpy(in_view(to), from ? from : zeros, 16), 16);
    });
    box.barrier->bytes -= box.bytes();
    end_phase_if_due(*box.barrier);
    loads.pop_back();
    return true;
}

const char *emu::read_as_proxy(uint32_t address, Site site) {
    check_shared_range(in_memory(address), 16, site);
    Delivery last = states[resident].deliveries[(address - FIRST_ADDRESS) / 128];
    if (last.barrier && last.barrier->seen_by_warp[threadIdx.x / WARP] <= last.phase)
        fault("%s:%d: a warp uses a tile before it has seen that tile's mbarrier", site.file,
              site.line);
    return in_view(address);
}

// ---- In a kernel ----

uint32_t shared_address(const void *p) {
    return FIRST_ADDRESS + ((const char *)p - (char *)block_memory());
}

void barrier_init(Barrier *b, int arrivals, Site site) {
    if (architecture() != 90)
        fault("%s:%d: this needs a Hopper: EMU_ARCH=90", site.file, site.line);
    check_shared_range(b, sizeof *b, site);
    states[resident].barriers[b] = {arrivals, arrivals};
}

void barrier_arrive_and_expect(Barrier *b, int bytes, Site site) {
    BarrierState &state = barrier_at(b, site);
    if (state.seen < state.phase)
        fault("%s:%d: an arrival at an mbarrier whose last phase no wait has seen", site.file,
              site.line);
    if (state.pending == 0)
        fault("%s:%d: one arrival too many at an mbarrier", site.file, site.line);
    state.bytes += bytes;
    state.pending--;
    end_phase_if_due(state);
}

bool barrier_passed(Barrier *b, unsigned parity, Site site) {
    BarrierState &state = barrier_at(b, site);
    if (parity == state.phase % 2u) return false;
    state.seen = state.phase;
    state.seen_by_warp[threadIdx.x / WARP] = state.phase;
    return true;
}

// A real load lands at any time. So the old bytes go at once, and the new ones come when no thread
// of the block can go on without them.
void tma_load(void *shared, const CUtensorMap &map, int x, int y, int z, Barrier *b, Site site) {
    State &s = states[resident];
    Box box = make_box(shared, map, x, y, z, site);
    box.barrier = &barrier_at(b, site);
    poison(shared, box.bytes());
    poison(in_view(box.start), box.bytes());
    for (int at = 0; at < box.bytes(); at += 128)
        s.deliveries[(box.start - FIRST_ADDRESS + at) / 128] = {box.barrier, box.barrier->phase};
    s.loads.push_back(box);
}

void tma_add(const CUtensorMap &map, int x, int y, int z, const void *shared, Site site) {
    if (map.strides[0] != 4 || x < 0 || y < 0 || z < 0)
        fault("%s:%d: only floats are added, and not before the tensor's start", site.file,
              site.line);
    states[resident].adds.push_back(make_box(shared, map, x, y, z, site));
}

void tma_add_wait() {
    std::vector<Box> &adds = states[resident].adds;
    for (auto box = adds.begin(); box != adds.end();) {
        if (box->thread != threadIdx.x) {
            box++;
            continue;
        }
        for_each_piece(*box, [&](uint32_t from, char *to) {
            const float *terms = (const float *)read_as_proxy(from, box->site);
            for (int i = 0; to && i < 4; i++) {
                float sum = ((float *)to)[i] + terms[i];
                ((float *)to)[i] = fabsf(sum) < 0x1p-126f ? 0 : sum;
            }
        });
        box = adds.erase(box);
    }
}

// Kinder than a real fence, which passes on only this thread's stores.
void proxy_fence(Site site) {
    auto fence = [](void *const *, Site) {
        memcpy(states[resident].view.data(), block_memory(), states[resident].view.size());
    };
    meet(fence, nullptr, site);
}

// ---- On the host ----

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *data, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    std::lock_guard<std::recursive_mutex> held(hold_device());
    int64_t element = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2, bytes = element;
    *map = {(char *)data, {}, {}, {}, 16 << swizzle};
    bool valid = rank == 3 && box[2] == 1 && box[0] * element == map->swizzle_bytes;
    for (int i = 0; valid && i < 3; i++) {
        map->sizes[i] = sizes[i];
        map->strides[i] = i ? strides[i - 1] : element;
        map->box[i] = box[i];
        valid = sizes[i] >= 1 && box[i] >= 1 && box[i] <= 256 && steps[i] == 1 &&
                (!i || strides[i - 1] % 16 == 0);
        bytes += (map->sizes[i] - 1) * map->strides[i];
    }
    if (!valid) fault("a tensor map that the TMA does not take, or that is not emulated");
    check_device_range(data, bytes, 16, "the tensor of a map");
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *) {
    CUDA_CALL;
    *function = strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : (void *)cuTensorMapEncodeTiled;
    return cudaSuccess;
}
