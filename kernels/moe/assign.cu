// Notes the slots that the host has given to experts, a thread to each.
// They come as arguments, because an upload would queue behind the experts themselves.
#include "moe/experts.cuh"

struct Args {
    ExpertLocation* locations;     // [expert]
    int expert_slots[THREADS][2];  // expert and slot; the expert is negative past the last pair
};

extern "C" __global__ void __launch_bounds__(THREADS) assign(const __grid_constant__ Args a) {
    await_previous_kernel();
    allow_next_kernel();
    if (a.expert_slots[threadIdx.x][0] >= 0) a.locations[a.expert_slots[threadIdx.x][0]].slot = a.expert_slots[threadIdx.x][1];
}
