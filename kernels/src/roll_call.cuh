// Lets the blocks of a launch wait for each other without a risk of deadlock. A grid is sized to be resident at once,
// but other streams or processes may hold multiprocessors. So the blocks that have started by a deadline become the
// team and share all the work, and any that start later have none.
#pragma once
#include "hopper.cuh"

struct Team {
    uint32_t rank, size;

    // This block's run of so many things.
    INLINE int2 share(uint32_t total) const {
        const uint32_t each = total / size, more = total - each * size, first = rank * each + min(rank, more);
        return {int(first), int(first + each + (rank < more))};
    }
};

// The roll has three fields: blocks that have come, blocks that have gone, and the team's size if it was closed early.
constexpr uint32_t kRollField = 1 << 10, kRollClosed = kRollField * kRollField;

// One thread of each block calls this. The deadline runs from the end of the previous kernel.
INLINE Team answer_roll(Board& board) {
    constexpr int kPollsAhead = 4, kPolls = kPollsAhead + 12;
    uint32_t roll = atomicAdd(&board.roll, 1) + 1;
    const uint32_t rank = roll % kRollField - 1;
    for (int polls = 0; roll < kRollClosed && roll % kRollField < gridDim.x; polls++) {
        if (polls == kPollsAhead) wait_alone_for_previous_kernel();
        if (polls >= kPolls) atomicCAS(&board.roll, roll, roll + roll % kRollField * kRollClosed);
        roll = load_acquire(&board.roll);
    }
    return {rank, roll < kRollClosed ? gridDim.x : roll / kRollClosed};
}

// The same thread then calls this, and only it lets the next kernel in, which finds the roll empty.
INLINE void leave_roll(Board& board) {
    if (atomicAdd(&board.roll, kRollField) / kRollField % kRollField == gridDim.x - 1) {
        atomicExch(&board.roll, 0);
        __threadfence();
    }
    let_next_kernel_in();
}

// One thread of each member reaches the meeting, and one waits for all and leaves. It then sees what the others wrote before they came.
INLINE void reach_meeting(Board& board) { increment_release(&board.meeting); }
INLINE void wait_for_members(const Board& board, int count) {
    while (load_acquire(&board.meeting) < count) {}
}
INLINE void leave_meeting(Board& board, const Team& team) { atomicInc(&board.meeting, 2 * team.size - 1); }  // the last one resets it
