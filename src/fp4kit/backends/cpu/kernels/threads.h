// Runs tasks on torch's own threads, so that no second thread pool competes with them for the cores.
#pragma once
#include <fenv.h>
#include <stdatomic.h>

#include "vectors.h"

// This is the type of torch_parallel_for, from torch's stable C interface.
typedef int32_t (*ParallelFor)(i64 begin, i64 end, i64 grain, void (*work)(i64, i64, void*), void* context);

typedef struct {
  ParallelFor parallel_for;
  i64 count;
} Threads;

// `thread` is below the number of threads, and no two tasks have the same one at the same time. It can thus choose a
// task's scratch, but a task's result must not depend on it.
typedef void (*Task)(const void* context, i64 index, i64 thread);

typedef struct {
  Task task;
  const void* context;
  i64 tasks;
  i64 threads;
  _Alignas(128) _Atomic i64 next;  // This is the first task that no thread has claimed. It has its own cache line.
} Queue;

// Each thread runs this until the queue is empty. The range that torch assigns to the thread only numbers it.
static void drain_queue(i64 begin, i64 end, void* shared) {
  Queue* queue = shared;

  // Switch to the default floating-point mode. Otherwise torch.set_flush_denormal, which only some of the threads
  // obey, could change a result.
  fenv_t previous;
  fegetenv(&previous);
  fesetenv(FE_DFL_ENV);

  // Claim a share of the remaining tasks, as guided scheduling does. The long ranges at first keep prefetches useful,
  // and the short ones at the end let a slow or late core do less.
  for (i64 first = atomic_load(&queue->next); first < queue->tasks;) {
    const i64 last = first + ceil_div(queue->tasks - first, 2 * queue->threads - 1);
    if (!atomic_compare_exchange_weak(&queue->next, &first, last)) continue;
    for (; first < last; first++) queue->task(queue->context, first, begin);
  }
  fesetenv(&previous);
}

// Calls task(context, i, thread) for every i below `tasks`, and returns when all have ended.
static void run_tasks(Threads threads, Task task, const void* context, i64 tasks) {
  Queue queue = {.task = task, .context = context, .tasks = tasks, .threads = MIN(threads.count, tasks), .next = 0};
  if (queue.threads > 1) threads.parallel_for(0, queue.threads, 1, drain_queue, &queue);
  // The caller does all the work if it is the only thread, or if torch could start no others.
  if (atomic_load(&queue.next) < tasks) drain_queue(0, 1, &queue);
}
