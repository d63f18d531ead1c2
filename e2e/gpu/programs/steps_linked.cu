// Walks a list whose links are device pointers kept in device memory, so no block may change its address.
// The commands and events are those of workloads/stepping.py.

#include <poll.h>
#include <unistd.h>

#include "fill.h"

constexpr int BLOCKS = 24;

struct Block {
    Block *next;
    size_t count;
    unsigned cells[1];
};

__global__ void stir(Block *block, unsigned step, unsigned long long *sum) {
    unsigned long long own = 0;
    for (; block; block = block->next)
        for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < block->count; at += gridDim.x * blockDim.x)
            own += block->cells[at] = block->cells[at] * 1664525u + step + at;
    atomicAdd(sum, own);
}

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    setvbuf(stdin, nullptr, _IONBF, 0);
    Block *first = nullptr;
    for (size_t number = 0; number < BLOCKS; number++) {
        Block head = {first, 1000 + number * number * 20011};
        size_t bytes = sizeof head + head.count * sizeof(unsigned);
        MUST(cudaMalloc(&first, bytes));
        MUST(cudaMemset(first, 0, bytes));
        MUST(cudaMemcpy(first, &head, sizeof head, cudaMemcpyHostToDevice));
    }
    unsigned long long *sum, digest;
    MUST(cudaMalloc(&sum, sizeof *sum));
    MUST(cudaMemset(sum, 0, sizeof *sum));
    puts("{\"event\": \"ready\"}");

    char line[64];
    unsigned number, steps = 0;
    if (!fgets(line, sizeof line, stdin) || sscanf(line, "%*s %u", &number) != 1) return 2;
    bool dawdles = line[0] == 'd';
    pollfd input = {0, POLLIN};
    srand(number);
    while (dawdles ? poll(&input, 1, rand() % 100) == 0 : steps < number) {
        stir<<<256, 256>>>(first, steps++, sum);
        if (dawdles) puts("{\"event\": \"step\"}");
    }
    if (dawdles && !fgets(line, sizeof line, stdin)) return 2;
    MUST(cudaMemcpy(&digest, sum, sizeof digest, cudaMemcpyDeviceToHost));
    printf("{\"event\": \"result\", \"digest\": \"%llx\", \"steps\": %u}\n", digest, steps);
    return !fgets(line, sizeof line, stdin);
}
