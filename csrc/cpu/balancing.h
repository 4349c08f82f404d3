// Work stealing, for kernels whose results do not depend on how their tasks are divided. Cores
// differ in speed when they are of different kinds or share their hardware with another process.
#pragma once

#include <memory>

#include "loops.h"

namespace dnnfl {
namespace {

struct TaskRange {
  i64 begin, end;

  DNNFL_INLINE i64 size() const { return end - begin; }
};

// One thread's view of the tasks that remain.
class TaskQueue {
 public:
  DNNFL_INLINE TaskQueue(TaskRange* shares, int share_count, int index)
      : shares_(shares), share_count_(share_count), own_(shares[index]) {}

  // If `tasks` is empty, takes up to `max_count` into it. Returns whether it has any. They follow
  // this thread's previous ones until its share is empty; it then steals from the largest share.
  DNNFL_INLINE bool refill(TaskRange& tasks, i64 max_count) {
    if (tasks.size()) return true;
#pragma omp critical(dnnfl_task_queue)
    {
      if (!own_.size()) steal(max_count);
      const i64 count = own_.size() ? divide_up(own_.size(), divide_up(own_.size(), max_count)) : 0;
      tasks = {own_.begin, own_.begin + count};
      own_.begin += count;
    }
    return tasks.size();
  }

 private:
  DNNFL_INLINE void steal(i64 max_count) {
    TaskRange* largest = shares_;
    for (int index = 1; index < share_count_; ++index) {
      if (shares_[index].size() > largest->size()) largest = shares_ + index;
    }
    // The owner is still computing its last tasks, so a small remainder is not divided.
    const i64 kept_count = 2 * largest->size() <= max_count ? 0 : largest->size() / 2;
    const TaskRange stolen = {largest->begin + kept_count, largest->end};
    largest->end = stolen.begin;
    own_ = stolen;
  }

  TaskRange* const shares_;
  const int share_count_;
  TaskRange& own_;
};

// Calls `body(queue)` on each thread, which must take tasks until there are none.
template <class Body>
void run_balanced(i64 task_count, i64 element_count, int threads, Body body) {
  const std::unique_ptr<TaskRange[]> shares(new TaskRange[threads]);
  const int share_count = element_count < kParallelElements ? 1 : threads;
  for (int index = 0; index < share_count; ++index) {
    shares[index] = {task_count * index / share_count, task_count * (index + 1) / share_count};
  }
  in_parallel(share_count, element_count, threads,
              [&](i64 index, i64) { body(TaskQueue(shares.get(), share_count, index)); });
}

}  // namespace
}  // namespace dnnfl
