// Runs a kernel with a fiber for each thread.
//
// The order is unkind on purpose: a thread goes on until it must wait, a warp until all its threads must, and a
// block likewise. So a missing barrier shows as a wrong result. A launch goes forwards or backwards.

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <vector>

extern "C" {
int emulated_thread, emulated_block;
char* emulated_shared_memory;
}

namespace {

constexpr int LANES = 32, SLOT = 32, GUARD = 4096, STACK_BYTES = 1 << 20;
enum State { READY, AT_WARP, AT_BLOCK, PAUSED, DONE };
enum Outcome { FINE, DIVERGED, OVERRAN_SHARED_MEMORY };

struct Fiber {
    jmp_buf context;
    State state;
    int meetings;
};

struct Block {
    int index;
    std::vector<Fiber*> fibers;
    std::vector<char> shared;
    std::vector<char> slots;  // two for each thread, so that one meeting does not overwrite the last
    bool votes, verdict;
};

jmp_buf scheduler;
Fiber* fiber;
Block* block;
void (*kernel)(const void*);
const void* arguments;
std::vector<Block*> blocks;
int threads;
bool backwards;

void yield(State state) {
    fiber->state = state;
    if (!_setjmp(fiber->context)) _longjmp(scheduler, 1);
}

void resume(int thread) {
    fiber = block->fibers[thread], emulated_thread = thread;
    if (!_setjmp(scheduler)) _longjmp(fiber->context, 1);
}

void serve() {
    for (;;) {
        yield(DONE);
        kernel(arguments);
    }
}

// ucontext only starts a fiber: its switches make a system call each.
Fiber* new_fiber() {
    static ucontext_t start;
    fiber = new Fiber();
    getcontext(&start);
    start.uc_stack.ss_sp = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    start.uc_stack.ss_size = STACK_BYTES - blocks.back()->fibers.size() % 64 * 320;  // on different cache sets
    makecontext(&start, serve, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
    return fiber;
}

Block* prepared(size_t slot, int index, int shared_bytes) {
    if (slot == blocks.size()) {
        blocks.push_back(new Block());
        while ((int)blocks.back()->fibers.size() < threads) blocks.back()->fibers.push_back(new_fiber());
        blocks.back()->slots.resize(2 * threads * SLOT);
    }
    Block* result = blocks[slot];
    result->index = index, result->votes = true;
    result->shared.assign(shared_bytes + GUARD, -1);  // NaN
    for (Fiber* each : result->fibers) each->state = READY, each->meetings = 0;
    return result;
}

int count(int first, int size, State state) {
    int found = 0;
    for (int i = first; i < first + size; i++) found += block->fibers[i]->state == state;
    return found;
}

bool release(int first, int size, State state) {
    if (count(first, size, state) < size) return false;
    for (int i = first; i < first + size; i++) block->fibers[i]->state = READY;
    return true;
}

int nth(int i, int size) { return backwards ? size - 1 - i : i; }

void advance_warp(int first) {
    do {
        for (int i = 0; i < LANES; i++) {
            int thread = first + nth(i, LANES);
            if (block->fibers[thread]->state == READY || block->fibers[thread]->state == PAUSED) resume(thread);
        }
    } while (release(first, LANES, AT_WARP));
}

// Until the block is DONE, has PAUSED to wait for another, or is stuck AT_BLOCK.
State advance(Block* next) {
    block = next, emulated_block = block->index, emulated_shared_memory = block->shared.data();
    do {
        for (int warp = 0; warp < threads / LANES; warp++) advance_warp(nth(warp, threads / LANES) * LANES);
        if (count(0, threads, PAUSED)) return PAUSED;
        block->verdict = block->votes, block->votes = true;
    } while (release(0, threads, AT_BLOCK));
    return count(0, threads, DONE) == threads ? DONE : AT_BLOCK;
}

Outcome run_together(int first, int size, int shared_bytes) {
    std::vector<Block*> running;
    for (int i = 0; i < size; i++) running.push_back(prepared(i, first + nth(i, size), shared_bytes));
    while (!running.empty()) {
        std::vector<Block*> paused;
        for (Block* each : running) {
            State state = advance(each);
            if (state == AT_BLOCK) return blocks.clear(), DIVERGED;  // these fibers can never be used again
            if (state == PAUSED) paused.push_back(each);
            for (int i = 0; state == DONE && i < GUARD; i++)
                if (each->shared[shared_bytes + i] != (char)-1) return blocks.clear(), OVERRAN_SHARED_MEMORY;
        }
        running = paused;
    }
    return FINE;
}

// The `k`th number in the depth of an operand, from the words that hold it.
float unpacked(uint32_t word, int k, bool bfloat16) {
    word = !bfloat16 ? word & ~0x1fffu : k % 2 ? word & ~0xffffu : word << 16;
    float number;
    memcpy(&number, &word, 4);
    return number;
}

}  // namespace

extern "C" {

bool block_barrier_all(bool vote) {
    block->votes &= vote;
    yield(AT_BLOCK);
    return block->verdict;
}

const char* warp_exchange(const void* mine, int size) {
    char* slots = &block->slots[(fiber->meetings++ % 2 * threads + emulated_thread / LANES * LANES) * SLOT];
    if (size) memcpy(slots + emulated_thread % LANES * SLOT, mine, size);
    yield(AT_WARP);
    return slots;
}

void emulated_pause() { yield(PAUSED); }

// The fragments of mma.m16n8k8 for TF32 and mma.m16n8k16 for bfloat16.
void emulated_mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, bool bfloat16) {
    uint32_t mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
    auto lanes = (const uint32_t(*)[SLOT / 4])warp_exchange(mine, sizeof mine);
    int lane = emulated_thread % LANES, per_word = bfloat16 ? 2 : 1;
    for (int i = 0; i < 4; i++) {
        int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 8 * per_word; k++) {
            int place = k / per_word % 4, half = k / per_word / 4;
            uint32_t left = lanes[row % 8 * 4 + place][row / 8 + 2 * half], right = lanes[column * 4 + place][4 + half];
            c[i] += unpacked(left, k, bfloat16) * unpacked(right, k, bfloat16);
        }
    }
}

// Only the blocks of a cooperative launch are alive together.
int launch(void (*function)(const void*), const void* words, int grid, int size, int shared_bytes, int cooperative,
           int reversed) {
    kernel = function, arguments = words, threads = size, backwards = reversed;
    if (cooperative) return run_together(0, grid, shared_bytes);
    for (int i = 0; i < grid; i++)
        if (Outcome outcome = run_together(nth(i, grid), 1, shared_bytes)) return outcome;
    return FINE;
}
}
